"""Reads Excel workbooks. Dates, percentages and padded numbers follow the cell's display format."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

import openpyxl
from defusedxml.ElementTree import DefusedXMLParser  # type: ignore[import-untyped]
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.xml.constants import SHEET_MAIN_NS

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.internals import require_attributes
from cortex_worker.base.text import suggest_name
from cortex_worker.formats.archives import open_checked_archive
from cortex_worker.formats.rows import (
    HEADER_SEARCH_ROWS,
    Cells,
    InvalidLine,
    Record,
    parse_table_records,
    score_header,
)

_COLUMN_LIMIT = 2**14  # Excel's maximum column count.
_CHUNK_BYTES = 2**16
_ROW, _COLUMN, _FORMAT = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "col", "sheetFormatPr"))


class SheetVisibility:
    """Excel marks the members of a collapsed group, and filtered rows, as hidden too."""

    def __init__(self, sheet_xml: IO[bytes]) -> None:
        self.hidden_rows: set[int] = set()  # One-based row numbers.
        self._column_flags = bytearray(_COLUMN_LIMIT)  # 1 for each hidden column.
        self._row_number = 0
        parser = DefusedXMLParser(target=self)
        while chunk := sheet_xml.read(_CHUNK_BYTES):
            parser.feed(chunk)
        parser.close()
        self.hidden_columns = {index for index, flag in enumerate(self._column_flags) if flag}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        """Handle a start tag. The XML parser calls this method."""
        if tag == _ROW:
            self._row_number = int(float(attributes.get("r", self._row_number + 1)))
            if _is_hidden(attributes, "ht"):
                self.hidden_rows.add(self._row_number)
        elif tag == _COLUMN:
            start = max(int(attributes["min"]) - 1, 0)
            stop = min(int(attributes.get("max", start + 1)), _COLUMN_LIMIT)
            flag = bytes([_is_hidden(attributes, "width")])
            self._column_flags[start:stop] = flag * (stop - start)
        elif tag == _FORMAT and _is_hidden(attributes, "defaultColWidth"):
            self._column_flags[:] = b"\1" * _COLUMN_LIMIT  # The `col` elements come later.


def _is_hidden(attributes: dict[str, str], size_attribute: str) -> bool:
    size = attributes.get(size_attribute)
    return attributes.get("hidden") in ("1", "true") or bool(size and float(size) == 0)


require_attributes(ReadOnlyWorksheet, "_get_source")

MAX_ROWS, MAX_COLUMNS = 2**20, 500  # MAX_ROWS is Excel's maximum.
_ERROR_MARKER = "\0"  # Prefixes the text of an error cell. No cell value can contain NUL.
_WORKBOOK_PART, _RECALCULATE_ON_LOAD = "xl/workbook.xml", re.compile(rb'fullCalcOnLoad="(1|true)"')
_UNSAVED_FORMULA_MESSAGE = "(a formula with no saved value; open the workbook and save it)"


def read_workbook_records(
    content: bytes,
    sheet_name: str | None,
    required_columns: Collection[str],
    optional_columns: Collection[str],
) -> Iterator[Record]:
    try:
        for record in _read_records(content, sheet_name, required_columns, optional_columns):
            for name, value in record.values.items():
                if str(value).startswith(_ERROR_MARKER):
                    raise InvalidLine(record.line, f"'{name}' shows the error {str(value)[1:]}")
            yield record
    except InvalidLine, InvalidRequest:
        raise
    except Exception as error:  # noqa: BLE001 - A corrupt file can raise any exception.
        raise InvalidRequest(f"the file is not a valid .xlsx workbook ({error})") from None


def _open_workbook(content: bytes, data_only: bool = True) -> openpyxl.Workbook:
    # openpyxl warns about styles and extensions, which are not read.
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(
            open_checked_archive(content), read_only=True, data_only=data_only
        )


def _load_formula_sheets(content: bytes) -> dict[str, Any]:
    """Return the sheets with their formulas, if the workbook requests recalculation on load.

    Libraries set that flag, because they save no computed values. Other workbooks are not read
    twice.
    """
    archive = zipfile.ZipFile(open_checked_archive(content))
    if _WORKBOOK_PART in archive.namelist() and _RECALCULATE_ON_LOAD.search(
        archive.read(_WORKBOOK_PART)
    ):
        return {sheet.title: sheet for sheet in _open_workbook(content, data_only=False).worksheets}
    return {}


def read_visible_lines(content: bytes) -> Iterator[str]:
    formula_sheets = _load_formula_sheets(content)
    sheets = _open_workbook(content).worksheets
    visible_sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if len(visible_sheets) < len(sheets):
        yield "[Hidden sheets were left out.]"
    for sheet in visible_sheets:
        yield f"[sheet {sheet.title}]"
        visibility = _read_visibility(sheet)
        if hidden_columns := visibility.hidden_columns:
            yield "[Hidden columns were left out.]"
        if visibility.hidden_rows:
            yield "[Hidden rows were left out.]"
        for line_number, cells in _read_rows(
            sheet, formula_sheets.get(sheet.title), column_count=None
        ):
            visible_cells = [
                text for index, text in enumerate(cells) if index not in hidden_columns
            ]
            if line_number not in visibility.hidden_rows and any(visible_cells):
                yield " | ".join(visible_cells).rstrip("| ").replace(_ERROR_MARKER, "")


def _read_visibility(sheet: Any) -> SheetVisibility:
    with sheet._get_source() as sheet_xml:
        return SheetVisibility(sheet_xml)


def _read_records(
    content: bytes,
    sheet_name: str | None,
    required_columns: Collection[str],
    optional_columns: Collection[str],
) -> Iterator[Record]:
    workbook = _open_workbook(content)
    sheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
    sheet_names = [name for name, worksheet in sheets.items() if worksheet.sheet_state == "visible"]
    if sheet_name and not (
        sheet_names := [name for name in sheets if name.casefold() == sheet_name.casefold()]
    ):
        raise InvalidRequest(
            f"there is no sheet '{sheet_name}'; {suggest_name(sheet_name, sheets)}"
        )
    formula_sheets = _load_formula_sheets(content)
    rows = {name: _read_rows(sheets[name], formula_sheets.get(name)) for name in sheet_names}
    leading_rows = {name: list(islice(rows[name], HEADER_SEARCH_ROWS)) for name in sheet_names}
    header_scores = {
        name: max(
            (score_header(row, required_columns) for _, row in leading_rows[name]), default=(0, 0)
        )
        for name in sheet_names
    }
    if (
        len(
            matching_names := [
                name for name in sheet_names if header_scores[name][0] == len(required_columns)
            ]
        )
        > 1
    ):
        raise InvalidRequest(
            f"several sheets have these columns; choose a `sheet`: {matching_names}"
        )
    best_name = max(sheet_names, key=header_scores.__getitem__)
    visibility = _read_visibility(sheets[best_name])
    for record in parse_table_records(
        leading_rows[best_name],
        rows[best_name],
        required_columns,
        optional_columns,
        visibility.hidden_columns,
    ):
        yield record._replace(is_hidden=record.line in visibility.hidden_rows)


def _read_rows(
    sheet: Any, formula_sheet: Any, column_count: int | None = MAX_COLUMNS
) -> Iterator[tuple[int, Cells]]:
    formula_rows = _enumerate_rows(formula_sheet)  # Consumed lazily.
    for line_number, row in _enumerate_rows(sheet):
        if line_number > MAX_ROWS:
            raise InvalidRequest(f"a sheet is over the limit of {MAX_ROWS:,} rows")
        cells = [_format_cell(cell) for cell in row[:column_count]]
        if formula_sheet and (
            blank_indexes := [index for index in range(len(cells)) if _is_blank(row[index])]
        ):
            formula_row = next(row for row_number, row in formula_rows if row_number == line_number)
            for index in blank_indexes:
                cells[index] = (_ERROR_MARKER + _UNSAVED_FORMULA_MESSAGE) * (
                    formula_row[index].data_type == "f"
                )
        if any(cells):
            yield line_number, cells + [""] * ((column_count or 0) - len(cells))


def _enumerate_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    # Some programs write wrong dimensions, which would drop rows.
    sheet.reset_dimensions()
    yield from enumerate(sheet.iter_rows(), start=1)


def _is_blank(cell: Any) -> bool:
    """Return whether `cell` is stored without a value, not even a formula's empty string."""
    return cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            text = unescape(value).replace("\r\n", "\n").strip()
            return f"{_ERROR_MARKER}{text}" if cell.data_type == "e" else text
        case bool():
            return str(value).upper()
        case datetime() if value.time() == time():
            return str(value.date())
        case int() if re.fullmatch("0+", cell.number_format):
            return f"{value:0{len(cell.number_format)}d}"
        case int() | float() if cell.number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        case float():
            return f"{value:.15g}"
    return str(value)
