import asyncio
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest
import uvloop
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import NullPool, create_engine, inspect

from cortex_worker.base.errors import Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.db.schema import migrate_database, open_database
from cortex_worker.db.tables import metadata
from harness.servers import PostgresServer, execute_sql
from tests.conftest import call_or_skip


@pytest.fixture(params=["sqlite", "postgresql"])
def database_location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "new.db"
    return request.getfixturevalue("postgres").create_database()


def test_the_migrations_build_the_declared_schema(database_location):
    migrate_database(database_location)
    migrate_database(database_location)
    url = (
        database_location.replace("://", "+psycopg://")
        if isinstance(database_location, str)
        else f"sqlite:///{database_location}"
    )
    with create_engine(url, poolclass=NullPool).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        constraint_names = {
            constraint["name"]
            for constraint in inspect(connection).get_check_constraints("sessions")
        }
    assert constraint_names == {"finished", "ok"}


async def test_failed_transaction_rolls_back_and_releases_its_connection(database_location):
    await asyncio.to_thread(migrate_database, database_location)
    db = await open_database(database_location, Cipher())
    with pytest.raises(KeyError):
        async with db.transaction() as tx:
            await tx.execute("INSERT INTO rounds VALUES ('x', 1, 1)")
            raise KeyError
    async with db.transaction() as tx:
        assert not await tx.execute("SELECT * FROM rounds")
    await db.close()


async def test_lock_of_a_frozen_client_is_released(database_url):
    db = await open_database(database_url, Cipher())
    with pytest.raises(Unavailable):
        async with db.transaction(lock=7) as frozen_tx:
            await frozen_tx.execute("SELECT 1")
            await asyncio.to_thread(execute_sql, database_url, "SELECT pg_advisory_xact_lock(7)")
    await db.close()


async def test_connection_terminated_by_the_server_is_not_reused(database_url):
    db = await open_database(database_url, Cipher())
    revision = await db.fetch_revision()
    other_connections_clause = (
        "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    await asyncio.to_thread(
        execute_sql,
        database_url,
        f"SELECT pg_terminate_backend(pid, 9000) {other_connections_clause}",
    )

    assert await db.fetch_revision() == revision
    await db.close()


async def test_the_sqlite_file_is_private(tmp_path):
    path = tmp_path / "deep/er/cortex.db"
    await (await open_database(path, Cipher())).close()

    assert path.stat().st_mode & 0o077 == 0
    assert sqlite3.connect(path).execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_statement_fails_without_hanging_when_the_backend_crashes():
    """The suspended backend never reads the statement, so a TCP reset follows its final message."""

    async def crash_backend(server):
        db = await open_database(server.url(), Cipher())
        async with db.connect() as connection:
            [[pid]] = await connection.execute("SELECT pg_backend_pid()")
            backend = psutil.Process(pid)
            backend.suspend()
            query_task = asyncio.create_task(connection.execute("SELECT 1"))
            await asyncio.sleep(0)
            backend.send_signal(signal.SIGQUIT)
            backend.resume()
            backend.wait(30)
            await asyncio.wait_for(query_task, 30)

    with closing(call_or_skip(PostgresServer)) as server, pytest.raises(Unavailable):
        uvloop.run(crash_backend(server))
