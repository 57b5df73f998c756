"""Renders Markdown in a terminal without dropping content."""

from collections.abc import Iterator

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions
from rich.table import Table


class _FoldedTable(markdown.TableElement):
    """Wraps a word or number that is wider than its column, which Rich would truncate."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Markdown(markdown.Markdown):
    elements = markdown.Markdown.elements | {"table_open": _FoldedTable}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        # HTML parsing is disabled, because Rich drops anything that resembles a tag, as in
        # `List<String>`.
        self.parsed = MarkdownIt("js-default").parse(text)
