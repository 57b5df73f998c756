"""Writes CSV and xlsx tables whose text a spreadsheet never evaluates as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

lazy import openpyxl

MAX_CELL_CHARS = 32_767  # Excel's limit.
_FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def escape_formula(cell: object) -> object:
    """Prefix formula-like text with an apostrophe, so that a spreadsheet displays it literally."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def render_csv(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(rows)
    return buffer.getvalue()


def render_xlsx(rows: Iterable[list[str | float]]) -> bytes:
    workbook = openpyxl.Workbook()
    sheet = workbook.worksheets[0]
    for row in rows:
        # openpyxl would truncate it.
        if any(len(str(cell)) > MAX_CELL_CHARS for cell in row):
            raise ValueError(f"A cell is over the limit of {MAX_CELL_CHARS:,} characters.")
        sheet.append(row)
    for cell in (cell for row in sheet.iter_rows() for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"  # Store as a string, even if it resembles a formula.
    workbook.save(file := io.BytesIO())
    return file.getvalue()
