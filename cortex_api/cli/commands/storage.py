"""`cortex migrate`, `export`, `import` and `storage`."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import click

from cortex_api.cli.backend import get_local_actor, load_runtime, run_with_database
from cortex_api.cli.files import open_atomic_output, open_input_lines, translate_file_errors
from cortex_api.cli.options import common_options, config_option
from cortex_api.cli.process import run_async
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.text import to_json
from cortex_worker.config.settings import resolve_database_location
lazy from cortex_worker.admin import storage as admin_storage
lazy from cortex_worker.db import schema
lazy from cortex_worker.db.connection import Database
lazy from cortex_worker.runtime import Runtime
lazy from cortex_worker.schedules.config_sync import sync_schedules


@click.command()
@config_option
def migrate(path: Path | None) -> None:
    """Check the config, upgrade the database, and apply the config's schedules.

    Safe to run concurrently.
    """
    runtime = load_runtime(path)
    runtime.validate_config()
    database_location = resolve_database_location(runtime.settings, runtime.config)

    async def main() -> None:
        db = await runtime.connect_database()
        try:
            await schema.upgrade_database(database_location, runtime.config.sqlite.wal_mode)
            for difference in await sync_schedules(db, runtime.config):
                click.echo(
                    f"The schedule {difference.name} was {difference.change_type}.", err=True
                )
        finally:
            await db.close()

    run_async(main())
    click.echo("The database is up to date.", err=True)


_PATH_TYPE = click.Path(path_type=Path)


def _format_row_counts(counts: Counter[str]) -> str:
    table_counts = ", ".join(
        f"{name}: {counts[name]:,}" for name in ("sessions", "batches", "schedules")
    )
    return f"{counts.total():,} rows ({table_counts})"


async def _export_database(db: Database, file: Path | None) -> None:
    with open_atomic_output(file, private=True) as output_file:
        counts = await admin_storage.export_database(db, get_local_actor(), output_file)
    click.echo(f"Wrote {_format_row_counts(counts)}.", err=True)


@click.command()
@click.argument("file", type=_PATH_TYPE, required=False)
@config_option
def export(file: Path | None, path: Path | None) -> None:
    """Write the whole database as JSON Lines, to FILE or to standard output."""
    run_with_database(path, lambda db, _: _export_database(db, None if file == Path("-") else file))


@click.command("import")
@click.argument("file", type=_PATH_TYPE)
@config_option
def import_(file: Path, path: Path | None) -> None:
    """Import an export or a backup into the database, atomically."""

    async def import_rows(db: Database, runtime: Runtime) -> Counter[str]:
        is_fleet = bool(runtime.settings.database_url)
        with open_input_lines(Path("/dev/stdin") if file == Path("-") else file) as lines:
            return await admin_storage.import_database(
                db, get_local_actor(), lines, str(file), is_fleet
            )

    click.echo(f"Added {_format_row_counts(run_with_database(path, import_rows))}.", err=True)


@click.group()
def storage() -> None:
    """Back up and restore the database, and prune finished work."""


storage.add_command(import_, "restore")


@storage.command()
@click.argument("file", type=_PATH_TYPE, required=False)
@config_option
def backup(file: Path | None, path: Path | None) -> None:
    """Write an online backup and print its path. The default file is gzip-compressed."""

    async def write_backup(db: Database, runtime: Runtime) -> None:
        name = f"backups/{datetime.now(UTC):%Y%m%dT%H%M%SZ}.jsonl.gz"
        target = file or runtime.config.storage.base_path / name
        with translate_file_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
        await _export_database(db, target)
        click.echo(target)

    run_with_database(path, write_backup)


@storage.command()
@click.option("--days", type=click.IntRange(0, 36_500), help="[default: history.retention_days]")
@common_options
def prune(days: int | None, path: Path | None, as_json: bool) -> None:
    """Delete work that finished more than --days days ago. Unfinished work is always kept."""

    async def prune_database(db: Database, runtime: Runtime) -> None:
        if (
            retention_days := runtime.config.history.retention_days if days is None else days
        ) is None:
            raise InvalidRequest("Give --days, or set `history.retention_days`.")
        pruned = await admin_storage.prune_database(db, get_local_actor(), retention_days)
        summary = f"Removed sessions: {pruned.sessions:,}, batches: {pruned.batches:,}."
        click.echo(to_json(pruned._asdict()) if as_json else summary)

    run_with_database(path, prune_database)
