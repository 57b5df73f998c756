"""Finds a table's header row, and converts the rows below it to records."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.templates import normalize_name
from cortex_worker.base.text import suggest_name

HEADER_SEARCH_ROWS = 50  # A title and notes may precede the header.
Cells = Sequence[str]
_TOTAL_LABEL = re.compile(
    r"((grand |sub-? ?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totaal|total (général|general)"
    r"|totale|suma|summa|итого|合計|合计|总计) ?:?"
)
# A number with sign, separators and currency, or a dash.
_NUMERIC_CELL = re.compile(r"[\W\d]*")
_SEPARATOR_CELL = re.compile(r"[-\u2013\u2014=`]+")


class Record(NamedTuple):
    line: int
    values: dict[str, JsonValue]  # Keyed by normalized column name.
    # The row has a label such as "Total", followed only by numbers.
    is_total: bool = False
    is_hidden: bool = False  # A hidden row of a workbook.
    hidden_names: Collection[str] = ()  # The keys of `values` that come from hidden columns.


class InvalidLine(Exception):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(cause)
        self.line = line


def score_header(cells: Cells, required_columns: Collection[str]) -> tuple[int, int]:
    """Score a row as a header: by its count of `required_columns`, then by its count of names."""
    names = {normalize_name(cell[:300]) for cell in cells} - {""}
    return len(names.intersection(required_columns)), len(names)


def parse_table_records(
    leading_rows: Sequence[tuple[int, Cells]],
    remaining_rows: Iterable[tuple[int, Cells]],
    required_columns: Collection[str],
    optional_columns: Collection[str],
    hidden_columns: Collection[int] = (),
) -> Iterator[Record]:
    if not leading_rows:
        raise InvalidRequest("the file has no rows")
    header_index = max(
        range(len(leading_rows)),
        key=lambda index: score_header(leading_rows[index][1], required_columns),
    )
    line_number, header = (
        leading_rows[header_index][0],
        [normalize_name(cell) for cell in leading_rows[header_index][1]],
    )
    for name in required_columns:
        if name not in header:
            hint = suggest_name(
                name, [column_name[:40] for column_name in header[:30] if column_name]
            )
            advice = " Or pass a template that uses the columns." if name == "request" else ""
            raise InvalidLine(
                line_number, f"there is no column '{name}'; {hint}{advice and '.'}{advice}"
            )
    column_indexes = {
        name: header.index(name)
        for name in (*required_columns, *optional_columns)
        if name in header
    }
    for name in column_indexes:
        if header.count(name) > 1:
            raise InvalidLine(line_number, f"there are two columns named '{name}'")
    hidden_names = {name for name, index in column_indexes.items() if index in hidden_columns}
    for rows in (leading_rows[header_index + 1 :], remaining_rows):
        for line_number, cells in rows:
            if any(cells[len(header) :]) or len(cells) <= max(column_indexes.values()):
                raise InvalidLine(
                    line_number, f"the row has {len(cells)} cells, and the header has {len(header)}"
                )
            values: dict[str, JsonValue] = {
                name: cells[index] for name, index in column_indexes.items()
            }
            non_empty_cells = list(filter(None, cells))
            if all(map(_SEPARATOR_CELL.fullmatch, non_empty_cells)):
                raise InvalidLine(
                    line_number,
                    f"the row has only '{non_empty_cells[0][:10]}' and no data; remove it",
                )
            yield Record(
                line_number, values, _is_total(*non_empty_cells), hidden_names=hidden_names
            )


def _is_total(label: str, *other_cells: str) -> bool:
    return bool(
        other_cells
        and _TOTAL_LABEL.fullmatch(label.lower())
        and all(map(_NUMERIC_CELL.fullmatch, other_cells))
    )
