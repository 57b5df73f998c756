"""`cortex token`."""

import json
from pathlib import Path
from typing import Any

import click

from cortex_api.cli.backend import get_local_actor, run_with_database
from cortex_api.cli.options import common_options, config_option, parse_options
from cortex_api.cli.output.tables import print_page
from cortex_worker.models.common import Page
from cortex_worker.models.identity import Grant
lazy from cortex_worker.admin import tokens


@click.group()
def token() -> None:
    """Create, list and revoke users' API tokens."""


@token.command()
@click.option("--user", "user_id", required=True, help="Such as ana or system:nightly.")
@click.option(
    "--scopes", default="read,write", show_default=True, help="Any of read, write and admin."
)
@click.option("--requests-per-minute", type=int, help="[default: api.requests_per_minute]")
@common_options
def create(scopes: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Print a new token, once. Only its hash is stored."""
    grant = parse_options(Grant, arguments, scopes=scopes.lower().replace(",", " ").split())
    secret, token_record = run_with_database(
        path, lambda db, _: tokens.create_token(db, get_local_actor(), grant)
    )
    click.echo(
        json.dumps({"token": secret, **token_record.model_dump(mode="json")}) if as_json else secret
    )
    click.echo(f"To revoke it: cortex token revoke {token_record.id}", err=True)


@token.command("list")
@common_options
def list_tokens(path: Path | None, as_json: bool) -> None:
    """List tokens, oldest first."""
    print_page(
        Page(data=run_with_database(path, lambda db, _: tokens.list_tokens(db))),
        as_json,
        lambda token_record: {
            "id": token_record.id,
            "user": token_record.user_id,
            "scopes": ",".join(sorted(token_record.scopes)),
            "a minute": token_record.requests_per_minute,
            "created": token_record.created_at,
            "revoked": token_record.revoked_at,
        },
    )


@token.command()
@click.argument("token_id", metavar="ID")
@config_option
def revoke(token_id: str, path: Path | None) -> None:
    """Revoke a token by its ID or its value. Takes effect immediately."""
    revoked = run_with_database(
        path, lambda db, _: tokens.revoke_token(db, get_local_actor(), token_id)
    )
    click.echo(f"Revoked {revoked.id}.", err=True)
