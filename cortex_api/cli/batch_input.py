"""Options and parsing for batch input files, shared by `batch`, `schedules` and `eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cortex_api.cli import options
from cortex_api.cli.options import parse_options
from cortex_worker.formats.batch_items import ParsedItems, read_items_file
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions

reading_options = options.combine_options(
    click.option(
        "--id-column", help="Column of item IDs.  [default: custom_id, or the item's number]"
    ),
    click.option("--sheet", help="Worksheet to read, if several have the required columns."),
    click.option(
        "--encoding", help="Text file encoding.  [default: Unicode, or else Windows-1252]"
    ),
    click.option(
        "--total-rows",
        type=click.Choice(["skip", "keep"]),
        help='How to handle a "Total" summary row.  [default: reject the file]',
    ),
)
file_options = options.combine_options(
    reading_options,
    click.option("--plan-once", is_flag=True, help="Plan the template once for all items."),
    click.option("--report", metavar="REQUEST", help="Write one report over all the results."),
    click.option("--keep-going", is_flag=True, help="Continue even if nearly every item fails."),
)


def read_batch_items(
    file: Path,
    batch_options: BatchSubmitOptions,
    arguments: dict[str, Any],
    template_values: Mapping[str, str] = {},
) -> ParsedItems:
    parsed_file = read_items_file(
        file, batch_options, parse_options(FileOptions, arguments), template_values
    )
    warn_if_encoding_guessed(file, parsed_file.guessed_encoding)
    return parsed_file


def warn_if_encoding_guessed(file: Path, encoding: str | None) -> None:
    if encoding:
        click.echo(f"{file} is not Unicode, and was read as {encoding}. See --encoding.", err=True)
