"""Prints lists as tables or as JSON."""

import sys
from collections.abc import Callable, Mapping
from datetime import datetime

import click
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cortex_api.cli.output.terminal import format_json, truncate_line
from cortex_worker.models.common import Page

_MIN_WRAPPED_WIDTH = 41  # Shorter cells, such as IDs and times, are never wrapped.


def create_console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 400)


def format_cost(usd: float | None) -> str:
    return "cost unknown" if usd is None else f"${usd:,.4f}"


def _format_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S %Z}"
        case int():
            return f"{value:,}"
    return truncate_line(str(value), 200)


def print_row[Model: BaseModel](
    item: Model, as_json: bool, build_row: Callable[[Model], Mapping[str, object]]
) -> None:
    if as_json:
        click.echo(format_json(item))
    else:
        print_page(Page(data=[item]), False, build_row)


def print_page[T](
    page: Page[T], as_json: bool, build_row: Callable[[T], Mapping[str, object]]
) -> None:
    """Print `page` as JSON or as a table.

    `build_row` maps an item to its cells, keyed by heading. Empty columns are omitted.
    """
    if as_json:
        click.echo(format_json(page))
        return
    rows = [
        {heading: _format_cell(value) for heading, value in build_row(item).items()}
        for item in page.data
    ]
    headings = [
        heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)
    ]
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        width = max(len(row[heading]) for row in rows)
        table.add_column(
            Text(heading), overflow="fold", min_width=width if width < _MIN_WRAPPED_WIDTH else 20
        )
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in headings))
    if rows:
        create_console().print(table, crop=False)
    else:
        click.echo("No results.", err=True)
    if page.next_cursor:
        click.echo(f"For more: --cursor {page.next_cursor}", err=True)
