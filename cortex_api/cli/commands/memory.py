"""`cortex memory`."""

from pathlib import Path
from typing import Any

import click

from cortex_api.cli import options
from cortex_api.cli.backend import run_with_backend
from cortex_api.cli.options import normalize_timestamp, parse_options
from cortex_api.cli.output.tables import print_page
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.models.common import UserScope
from cortex_worker.models.memory import (
    Change,
    ChangeFilter,
    Fact,
    FactFilter,
    FactScope,
    FactSearch,
    TimelineFilter,
)

_user_options = options.combine_options(
    click.option("--user", "user_id", help="[default: the user of a user token, or `default`]"),
    options.common_options,
)
_list_options = options.combine_options(options.paging_options, _user_options)


def _build_fact_row(fact: Fact) -> dict[str, object]:
    column_names = ("id", "scope", "entity", "key", "text", "date", "since", "until")
    return {name: getattr(fact, name) for name in column_names}


def _build_change_row(change: Change) -> dict[str, object]:
    return _build_fact_row(change.after) | {"before": change.before and change.before.text}


@click.group()
def memory() -> None:
    """List, search and erase a user's stored facts."""


@memory.command("list")
@click.option("--scope", type=click.Choice(list(map(str, FactScope))))
@click.option("--history", is_flag=True, help="Include superseded values.")
@_list_options
def list_facts(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List the facts, newest first."""
    filters = parse_options(FactFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.memory.find(filters)),
        as_json,
        _build_fact_row,
    )


@memory.command()
@click.argument("query")
@click.option("--limit", default=20, show_default=True)
@_user_options
def search(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List the facts that match keywords in QUERY, best match first."""
    filters = parse_options(FactSearch, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.memory.search(filters)),
        as_json,
        _build_fact_row,
    )


@memory.command()
@click.argument("key")
@click.option("--entity", help="The entity that the fact describes.  [default: the user]")
@_list_options
def timeline(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List every value that KEY has had, oldest first."""
    filters = parse_options(TimelineFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.memory.timeline(filters)),
        as_json,
        _build_fact_row,
    )


@memory.command()
@click.option(
    "--since", required=True, metavar="TIME", help="A date in UTC, or a time with its offset."
)
@_list_options
def changes(since: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List each new fact with the one that it replaced, oldest first."""
    filters = parse_options(ChangeFilter, arguments, since=normalize_timestamp(since))
    page = run_with_backend(path, lambda backend: backend.services.memory.changes(filters))
    print_page(page, as_json, _build_change_row)


@memory.command()
@click.argument("fact_id", required=False)
@click.option("--all", "erase_all", is_flag=True, help="Erase all of the user's facts.")
@_user_options
def erase(
    fact_id: str | None, erase_all: bool, path: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Permanently erase a fact and its earlier values."""
    if erase_all == bool(fact_id):
        raise InvalidRequest("Give a fact's id, or --all.")
    user_scope = parse_options(UserScope, arguments)
    if fact_id:
        result = run_with_backend(
            path, lambda backend: backend.services.memory.erase(fact_id, user_scope)
        )
    else:
        result = run_with_backend(
            path, lambda backend: backend.services.memory.erase_all(user_scope)
        )
    click.echo(result.model_dump_json() if as_json else f"Erased: {result.erased:,}")
