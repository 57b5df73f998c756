"""`cortex agents` and `cortex ants`."""

from pathlib import Path
from typing import Any

import click

from cortex_api.cli.backend import run_with_backend
from cortex_api.cli.options import common_options, paging_options, parse_options, user_option
from cortex_api.cli.output.tables import print_page, print_row
from cortex_worker.models.common import UserScope
from cortex_worker.models.teams import Ant, AntFilter, AntStatus, Hatching


@click.command()
@common_options
def agents(path: Path | None, as_json: bool) -> None:
    """List the agents that --agent accepts. The first is the default."""
    print_page(
        run_with_backend(path, lambda backend: backend.services.agents.find()),
        as_json,
        lambda agent: {
            "name": agent.name,
            "mode": "routes" if agent.routes else agent.execution_mode,
            "hands off to": ", ".join(agent.handoffs),
            "description": agent.description,
        },
    )


@click.group()
def ants() -> None:
    """Manage ants: specialist agents created from a description.

    An ant has a subset of its parent agent's tools.
    """


def _build_ant_row(ant: Ant) -> dict[str, Any]:
    row = {"name": ant.name, "status": ant.status, "tools": ", ".join(ant.tools) or "none"}
    if isinstance(ant, AntStatus):
        row["sessions"] = (
            ", ".join(f"{count} {status}" for status, count in ant.sessions.items()) or "none"
        )
    return row | {"about": ant.description[:80]}


@ants.command()
@click.argument("name")
@click.argument("description")
@click.option("--tool", "tools", multiple=True, help="A parent's tool, as NAME or SERVER/NAME.")
@click.option("--agent", help="Parent agent.  [default: the team's lead]")
@click.option("--type", help="The parent's task type.  [default: the first that a model runs]")
@user_option
@common_options
def hatch(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Create an ant. To use it: cortex run --agent NAME REQUEST"""
    hatching = parse_options(Hatching, arguments)
    print_row(
        run_with_backend(path, lambda backend: backend.services.ants.hatch(hatching)),
        as_json,
        _build_ant_row,
    )


@ants.command("list")
@user_option
@paging_options
@common_options
def list_ants(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List a user's ants, including those that the user's sessions created."""
    filters = parse_options(AntFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.ants.find(filters)),
        as_json,
        _build_ant_row,
    )


@ants.command()
@click.argument("name")
@user_option
@common_options
def status(name: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Show an ant and its session counts."""
    user_scope = parse_options(UserScope, arguments)
    print_row(
        run_with_backend(path, lambda backend: backend.services.ants.status(name, user_scope)),
        as_json,
        _build_ant_row,
    )


@ants.command()
@click.argument("name")
@user_option
@common_options
def stop(name: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Cancel an ant's sessions and reject new ones."""
    user_scope = parse_options(UserScope, arguments)
    print_row(
        run_with_backend(path, lambda backend: backend.services.ants.stop(name, user_scope)),
        as_json,
        _build_ant_row,
    )
