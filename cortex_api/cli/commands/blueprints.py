"""`cortex blueprints`."""

from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter

from cortex_api.cli import options
from cortex_api.cli.backend import run_with_backend
from cortex_api.cli.options import parse_options
from cortex_api.cli.output.tables import print_page
from cortex_api.cli.output.terminal import format_json, sanitize_text
from cortex_worker.base.errors import InvalidRequest, convert_validation_errors
from cortex_worker.base.text import Name
from cortex_worker.models.common import UserScope
from cortex_worker.models.learning import BlueprintText, BlueprintVersion, VersionSelection


def _validate_type_name(_: click.Context, __: click.Parameter, name: str) -> str:
    with convert_validation_errors():
        return str(TypeAdapter(Name).validate_python(name))


_user_options = options.combine_options(
    click.option("--user", "user_id", help="[default: shared, or the user of a user token]"),
    options.common_options,
)
_blueprint_options = options.combine_options(
    click.argument("type", callback=_validate_type_name), _user_options
)


def _build_version_row(version: BlueprintVersion) -> dict[str, object]:
    return {
        "type": version.type,
        "user": version.user_id or "(shared)",
        "version": version.version,
        "lessons": len(version.lessons),
        "cause": version.cause,
        "made": version.created_at,
    }


def _print_version(version: BlueprintVersion, as_json: bool) -> None:
    if as_json:
        click.echo(format_json(version))
        return
    user_label = version.user_id or "everyone"
    click.echo(
        sanitize_text(f"{version.type}, for {user_label}: version {version.version}"), err=True
    )
    for lesson in version.lessons:
        click.echo(sanitize_text("- " + lesson.text.replace("\n", "\n  ")))


@click.group()
def blueprints() -> None:
    """Show, set and roll back the lessons in a task type's prompt."""


@blueprints.command("list")
@_user_options
def list_blueprints(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List the newest version of each blueprint."""
    user_scope = parse_options(UserScope, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.blueprints.find(user_scope)),
        as_json,
        _build_version_row,
    )


@blueprints.command()
@_blueprint_options
@click.option("--version", type=int, help="[default: the newest]")
def show(type: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Print the lessons of the task type TYPE."""
    version_choice = parse_options(VersionSelection, arguments)
    _print_version(
        run_with_backend(
            path, lambda backend: backend.services.blueprints.get(type, version_choice)
        ),
        as_json,
    )


@blueprints.command()
@_blueprint_options
def history(type: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List the blueprint versions of the task type TYPE, newest first."""
    user_scope = parse_options(UserScope, arguments)
    versions = run_with_backend(
        path, lambda backend: backend.services.blueprints.history(type, user_scope)
    )
    print_page(versions, as_json, _build_version_row)


@blueprints.command("set")
@_blueprint_options
@click.argument("lessons", nargs=-1)
@click.option("--empty", is_flag=True, help="Add a version with no lessons.")
def set_lessons(type: str, empty: bool, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Add a version that contains only LESSONS."""
    if empty == bool(arguments["lessons"]):
        raise InvalidRequest("Give one or more lessons, or --empty.")
    text = parse_options(BlueprintText, arguments, lessons=list(arguments["lessons"]))
    _print_version(
        run_with_backend(path, lambda backend: backend.services.blueprints.put(type, text)), as_json
    )


@blueprints.command()
@_blueprint_options
@click.option("--to", "version", type=int, help="[default: the version before the newest]")
def rollback(type: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Add a version that restores the lessons of an earlier version."""
    version_choice = parse_options(VersionSelection, arguments)
    _print_version(
        run_with_backend(
            path, lambda backend: backend.services.blueprints.rollback(type, version_choice)
        ),
        as_json,
    )
