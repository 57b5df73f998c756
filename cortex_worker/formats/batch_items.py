"""Reads a batch's items from JSON Lines, CSV or xlsx. The format is detected from the content."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue, ValidationError

from cortex_worker.base.errors import InvalidRequest, format_validation_error
from cortex_worker.base.templates import list_placeholders, normalize_name
from cortex_worker.base.text import to_json
from cortex_worker.formats.rows import InvalidLine, Record
from cortex_worker.formats.text import (
    decode_text,
    is_json_lines,
    parse_csv_records,
    parse_json_lines,
)
from cortex_worker.models.batches import (
    MAX_BATCH_BYTES,
    MAX_ITEMS,
    BatchSubmitOptions,
    FileOptions,
    Item,
    render_items,
)
lazy from cortex_worker.formats.workbook import read_workbook_records

_ZIP_SIGNATURE, _OLE_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_TOTAL_ROW_MESSAGE = (
    "the row looks like a total, not an item; set `total_rows` (--total-rows) to skip or keep"
)
# No-break spaces, as pasted from web pages. One between digits is a thousands separator, and is not
# matched.
_NO_BREAK_SPACE = re.compile(r"\xa0(?:(?<!\d\xa0)|(?!\d))")


class ParsedItems(NamedTuple):
    items: list[Item]  # With the template applied.
    rows: list[Item]  # The unrendered items, for a template that is applied later.
    guessed_encoding: str | None


class ExtraColumns(NamedTuple):
    """Columns that are not part of an item. `on_record` receives each item's record, in order."""

    required_columns: tuple[str, ...] = ()
    optional_columns: tuple[str, ...] = ()
    on_record: Callable[[Record], None] = lambda _: None


_NO_EXTRA_COLUMNS = ExtraColumns()


def read_items_file(
    path: Path,
    batch_options: BatchSubmitOptions,
    options: FileOptions,
    template_values: Mapping[str, str] = {},
    extra_columns: ExtraColumns = _NO_EXTRA_COLUMNS,
) -> ParsedItems:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BATCH_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}.") from None
    return read_items(content, str(path), batch_options, options, template_values, extra_columns)


def read_items(
    content: bytes,
    file_name: str,
    batch_options: BatchSubmitOptions,
    options: FileOptions,
    template_values: Mapping[str, str] = {},
    extra_columns: ExtraColumns = _NO_EXTRA_COLUMNS,
) -> ParsedItems:
    """Parse `content`. Every error starts with `file_name`, and the line number if it is known."""
    items: list[Item] = []
    line_numbers: list[int] = []
    fields = [
        field
        for field in list_placeholders(batch_options.template or "")
        if field not in template_values
    ]
    if batch_options.template and not fields:
        raise InvalidRequest("The template names no {column}, so every item would be the same.")
    id_column = normalize_name(options.id_column or "custom_id")
    required_columns = (
        (fields or ["request"])
        + [id_column] * bool(options.id_column)
        + [*extra_columns.required_columns]
    )
    optional_columns = [id_column, *extra_columns.optional_columns]
    try:
        records, guessed_encoding = _parse_records(
            content, options, list(dict.fromkeys(required_columns)), optional_columns
        )
        for record in records:
            if record.is_total and options.total_rows is None:
                raise InvalidLine(record.line, _TOTAL_ROW_MESSAGE)
            if record.is_total and options.total_rows == "skip":
                continue
            if len(items) == MAX_ITEMS:
                raise InvalidLine(record.line, f"the file is over the limit of {MAX_ITEMS:,} items")
            items.append(_build_item(record, required_columns, fields, id_column))
            line_numbers.append(record.line)
            extra_columns.on_record(record)
        if not items:
            raise InvalidRequest("the file has no items")
    except InvalidLine as error:
        raise InvalidRequest(f"{file_name}:{error.line}: {error}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{file_name}: {error}") from None
    return ParsedItems(
        render_items(
            items,
            batch_options,
            lambda index: f"{file_name}:{line_numbers[index]}",
            template_values,
        ),
        items,
        guessed_encoding,
    )


def _parse_records(
    content: bytes, options: FileOptions, required_columns: list[str], optional_columns: list[str]
) -> tuple[Iterator[Record], str | None]:
    if len(content) > MAX_BATCH_BYTES:
        raise InvalidRequest(f"the file is over the limit of {MAX_BATCH_BYTES:,} bytes")
    if content.startswith(_OLE_SIGNATURE):
        raise InvalidRequest(
            "the file is an .xls workbook, or has a password; save it as plain .xlsx"
        )
    if content.startswith(_ZIP_SIGNATURE):
        return read_workbook_records(
            content, options.sheet, required_columns, optional_columns
        ), None
    text, guessed_encoding = decode_text(content, options.encoding)
    if "\0" in text[:1000]:
        raise InvalidRequest(
            "the file contains a NUL character; use text or .xlsx, or set its `encoding`"
        )
    return parse_json_lines(text) if is_json_lines(text) else parse_csv_records(
        text, required_columns, optional_columns
    ), guessed_encoding


def _build_item(
    record: Record, required_columns: list[str], fields: list[str], id_column: str
) -> Item:
    values = record.values
    # Neither including nor skipping a hidden row is a safe default.
    if record.is_hidden:
        raise InvalidLine(record.line, "the row is hidden or filtered out; unhide it or delete it")
    if not fields and "request" in record.hidden_names:
        raise InvalidRequest("the column 'request' is hidden; unhide it, or name it in a template")
    for name in required_columns:
        if name not in values:
            raise InvalidLine(record.line, f"the row has no '{name}'")
    if id_column in values and not _format_value(values[id_column]):
        raise InvalidLine(record.line, f"'{id_column}' is empty")
    try:
        return Item(
            request=None if fields else _normalize_text(values["request"]),
            fields={name: _normalize_text(values[name]) for name in fields},
            custom_id=_format_value(values.get(id_column)) or None,
            metadata=values.get("metadata") if "metadata" not in fields else None,
        )
    except ValidationError as error:
        raise InvalidLine(record.line, format_validation_error(error)) from None


def _normalize_text(value: JsonValue) -> str:
    return _NO_BREAK_SPACE.sub(" ", _format_value(value))


def _format_value(value: JsonValue) -> str:
    return value if isinstance(value, str) else "" if value is None else to_json(value)
