"""Opens a database and migrates its schema."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import URL, NullPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError
lazy from alembic import command, config, util

from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.db.sqlite import Sqlite
lazy from cortex_worker.db.postgresql import Postgres, build_connection_options

MIGRATIONS = Path(__file__).parent / "migrations"
REVISIONS = sorted(path.name[:4] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
HEAD = REVISIONS[-1]
_MIGRATION_LOCK = 0x636F7274_0001


async def open_database(
    location: str | Path, cipher: Cipher, should_use_wal: bool = True
) -> Database:
    """Open `location`. Create and migrate a SQLite file; PostgreSQL needs `cortex migrate`."""
    if isinstance(location, str):
        return Postgres(location, cipher)
    database = Sqlite(location, cipher)
    await retry_while_unavailable(lambda: database.set_journal_mode(should_use_wal))
    if (await database.fetch_revision() or "") < HEAD:
        await asyncio.to_thread(migrate_database, location)
    return database


async def upgrade_database(location: str | Path, should_use_wal: bool) -> None:
    """Apply pending migrations. A database one revision ahead, as after a rollback, is valid."""
    database = await open_database(location, Cipher(), should_use_wal)
    try:
        if (await database.fetch_revision() or "") < HEAD:
            await asyncio.to_thread(migrate_database, location)
        await require_current_schema(database)
    finally:
        await database.close()


async def require_current_schema(database: Database) -> None:
    """Raise ConfigError unless the database is at `HEAD` or one revision ahead.

    The next revision is compatible, because migrations are additive and queries name their columns.
    """
    if (revision := await database.fetch_revision() or "") < HEAD:
        raise ConfigError("The database is not up to date. Run `cortex migrate`.")
    if int(revision) > int(HEAD) + 1:
        raise ConfigError(
            f"The database is at revision {revision}, written by a newer Cortex. Upgrade Cortex."
        )


def get_revision_columns(revision: str) -> dict[str, list[str]]:
    """Return the column names of each table at `revision`, by migrating a temporary database."""
    with TemporaryDirectory() as directory:
        migrate_database(path := Path(directory) / "schema.db", revision)
        engine = create_engine(URL.create("sqlite", database=str(path)), poolclass=NullPool)
        return {
            table: [column["name"] for column in columns]
            for (_, table), columns in inspect(engine).get_multi_columns().items()
        }


def migrate_database(location: str | Path, revision: str = "head") -> None:
    """Migrate to `revision` in one transaction under a lock, so that concurrent runs are safe."""
    if isinstance(location, Path):
        url = URL.create("sqlite", database=str(location))
        engine = create_engine(url, poolclass=NullPool, connect_args={"timeout": 60})
        lock_sql = "BEGIN IMMEDIATE"
    else:
        options = build_connection_options(location) | {"prepare_threshold": None}  # For PgBouncer.
        engine = create_engine("postgresql+psycopg://", poolclass=NullPool, connect_args=options)
        lock_sql = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
    alembic_config = config.Config()
    alembic_config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(lock_sql)
            alembic_config.attributes["connection"] = connection
            command.upgrade(alembic_config, revision)
    except DBAPIError as error:
        cause = " ".join(str(error.orig).split())
        raise Unavailable(f"The database could not be migrated: {cause}") from error
    except util.CommandError as error:
        raise ConfigError(f"The database was written by a newer Cortex: {error}") from error
