"""`cortex delta`."""

from pathlib import Path
from typing import Any

import click

from cortex_api.cli.backend import run_with_backend
from cortex_api.cli.options import common_options, paging_options, parse_options
from cortex_api.cli.output.tables import print_page
from cortex_worker.models.common import Paging
from cortex_worker.models.learning import (
    MIN_PRINCIPALS_BY_CONFIDENCE,
    Delta,
    DeltaApplication,
    DeltaSelection,
)

_names_argument = click.argument("names", nargs=-1)


def _build_delta_row(learned_type: Delta) -> dict[str, object]:
    return {
        "name": learned_type.name,
        "state": learned_type.state,
        "confidence": learned_type.confidence,
        "principals": learned_type.principals,
        "narrows": learned_type.base,
        "to": ", ".join(learned_type.tools),
    }


@click.group()
def delta() -> None:
    """Review, apply and roll back learned task types, which are stored in the database."""


@delta.command()
@paging_options
@common_options
def review(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List learned task types, with the number of principals that needed each."""
    paging = parse_options(Paging, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.delta.review(paging)),
        as_json,
        _build_delta_row,
    )


@delta.command()
@_names_argument
@click.option(
    "--min-confidence",
    type=click.Choice(list(MIN_PRINCIPALS_BY_CONFIDENCE)),
    help="[default: medium, or no minimum if NAMES are given]",
)
@common_options
def apply(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Make the task types NAMES available to every planner.

    Without NAMES, apply the staged types that meet --min-confidence.
    """
    choice = parse_options(DeltaApplication, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.delta.apply(choice)),
        as_json,
        _build_delta_row,
    )


@delta.command()
@_names_argument
@common_options
def rollback(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Roll back the task types NAMES, or by default the most recently applied types."""
    choice = parse_options(DeltaSelection, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.delta.rollback(choice)),
        as_json,
        _build_delta_row,
    )
