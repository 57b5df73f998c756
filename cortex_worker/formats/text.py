"""Decodes text files, and parses CSV and JSON Lines into records."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice

from pydantic_core import from_json
lazy from bs4 import UnicodeDammit

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.templates import normalize_name
from cortex_worker.formats.rows import (
    HEADER_SEARCH_ROWS,
    Cells,
    InvalidLine,
    Record,
    parse_table_records,
    score_header,
)
from cortex_worker.models.batches import MAX_BATCH_BYTES

# Python codecs for host names and source code, not for files.
_NON_FILE_ENCODINGS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7")


def decode_text(content: bytes, encoding: str | None) -> tuple[str, str | None]:
    """Return the text, and its encoding if that had to be guessed."""
    try:
        if encoding and codecs.lookup(encoding).name in _NON_FILE_ENCODINGS:
            raise LookupError("not a file encoding")
        if encoding or not content:
            return content.decode(encoding or "utf-8").removeprefix("\ufeff"), None
    except (LookupError, ValueError) as error:
        raise InvalidRequest(f"the file cannot be read as {encoding}: {error}") from None
    detection = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, detected_encoding = detection.unicode_markup or "", str(detection.original_encoding)
    is_supported = detected_encoding.startswith(("utf", "windows-1252"))
    if text and (detection.contains_replacement_characters or not is_supported):
        raise InvalidRequest(
            "the file is neither Unicode nor Windows-1252 text; set its `encoding`"
        )
    return text, None if detected_encoding.startswith("utf") else detected_encoding


def decode_plain_text(content: bytes) -> str:
    """Decode `content`, and normalize its line endings to \\n."""
    return decode_text(content, None)[0].replace("\r\n", "\n").replace("\r", "\n")


# The first delimiter occurs in no real file. It selects a single column, in which commas and
# semicolons are part of the text.
_DELIMITERS = "\x1f,;\t|"
MAX_LINE_CHARS = 16_000_000

# `_iter_lines` limits each line instead.
csv.field_size_limit(max(csv.field_size_limit(), MAX_BATCH_BYTES))
csv_reader = csv.reader


def is_json_lines(text: str) -> bool:
    """Return whether `text` resembles JSON Lines.

    Near misses, such as a leading comment, also match, so that they get a JSON Lines error.
    """
    return bool(re.match(r"\s*((#|//|```).*\s*)?\[?\s*\{", text[:1000]))


def _iter_lines(text: str) -> Iterator[str]:
    """Yield lines with endings normalized to \\n. StringIO would use four bytes per character."""
    file = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
    for line_number, line in enumerate(
        iter(partial(file.readline, MAX_LINE_CHARS + 1), ""), start=1
    ):
        if len(line) > MAX_LINE_CHARS:
            raise InvalidLine(
                line_number, f"the line is over the limit of {MAX_LINE_CHARS:,} characters"
            )
        yield line


def parse_json_lines(text: str) -> Iterator[Record]:
    for line_number, line in enumerate(_iter_lines(text), start=1):
        if line.strip():
            try:
                value = from_json(line, allow_inf_nan=False)
            except ValueError as error:
                cause = str(error).replace("line 1 ", "").replace("line 2 column 0", "its end")
                raise InvalidLine(
                    line_number, f"each line must be a complete JSON object: {cause}"
                ) from None
            if not isinstance(value, dict):
                raise InvalidLine(line_number, "each line must be one JSON object")
            yield Record(
                line_number,
                {normalize_name(name): field_value for name, field_value in value.items()},
            )


def parse_csv_records(
    text: str, required_columns: Collection[str], optional_columns: Collection[str]
) -> Iterator[Record]:
    sample = text[:200_000]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(_iter_lines(sample), delimiter=delimiter, skipinitialspace=True)
        return max(
            (score_header(row, required_columns) for row in islice(rows, HEADER_SEARCH_ROWS)),
            default=(0, 0),
        )

    rows = _parse_rows(text, max(_DELIMITERS, key=score_delimiter))
    return parse_table_records(
        list(islice(rows, HEADER_SEARCH_ROWS)), rows, required_columns, optional_columns
    )


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, Cells]]:
    reader = csv.reader(_iter_lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InvalidLine(line_number, f"invalid CSV quoting ({error})") from None
