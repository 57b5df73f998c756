"""Exports a batch's results as JSON Lines, as CSV, or as a directory with one file per result."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from pathlib import Path
from typing import Literal

from cortex_worker.base.text import to_json, truncate_to_bytes
from cortex_worker.formats.table_writer import escape_formula, render_csv
from cortex_worker.models.batches import Result
from cortex_worker.models.states import SessionStatus

ResultFormat = Literal["jsonl", "csv"]
RESULT_COLUMNS = (
    *("custom_id", "status", "request", "response", "error_code", "error_message"),
    *("validation_score", "total_tokens", "cost_usd", "session_id", "metadata"),
)
# Valid in JSON, but many readers treat these characters as line breaks.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")
_SUFFIXES = {SessionStatus.COMPLETED: ".md", SessionStatus.PARTIAL: ".partial.md"}


async def serialize_results(
    pages: AsyncIterable[Sequence[Result]], format: ResultFormat
) -> AsyncIterator[str]:
    if format == "csv":
        yield "\ufeff" + render_csv([RESULT_COLUMNS])  # Excel requires the BOM to detect UTF-8.
    async for results in pages:
        if format == "csv":
            yield render_csv(map(_build_row, results))
        else:
            yield "".join(
                f"{_LINE_SEPARATORS.sub(_escape_character, result.model_dump_json())}\n"
                for result in results
            )


def _escape_character(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def _build_row(result: Result) -> list[object]:
    error_fields = {f"error_{name}": text for name, text in result.error or ()}
    values = (
        dict(result)
        | error_fields
        | {"metadata": to_json(result.metadata) if result.metadata else ""}
    )
    return [escape_formula(values.get(name)) for name in RESULT_COLUMNS]


def write_report(output_directory: Path, stem: str, result: Result) -> None:
    """Write `result` to a file, replacing any earlier export of the same item.

    The suffix includes the status if the item did not complete.
    """
    suffix, text = _SUFFIXES.get(result.status, f".{result.status}.txt"), result.response
    if text is None:
        text = str(result.error or result.status)
    for previous_suffix in (*_SUFFIXES.values(), *(f".{status}.txt" for status in SessionStatus)):
        (output_directory / f"{stem}{previous_suffix}").unlink(missing_ok=True)
    (output_directory / f"{stem}{suffix}").write_text(f"{text}\n", "utf-8")


def build_file_stem(item_number: int, item_count: int, result: Result) -> str:
    """Return a stem that sorts in input order, and is unique even if ids differ only by case."""
    padded_number = f"{item_number:0{len(str(item_count))}d}"
    name = truncate_to_bytes(re.sub(r"[^\w-]+", "_", result.custom_id or ""), 100)
    return padded_number if name == str(item_number) else f"{padded_number}-{name}"
