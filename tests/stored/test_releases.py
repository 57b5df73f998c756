"""The data that each release stored loads intact, and its unfinished sessions can be resumed."""

import asyncio
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin.queries import export as export_queries
from cortex_worker.base.errors import Conflict
from cortex_worker.config.settings import Settings
from cortex_worker.db.schema import migrate_database
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.models.sessions import SessionFilter
from cortex_worker.runtime import Runtime
from tests.api.conftest import ApiClient
from tests.running_agent import RunningAgent
from tests.stored.sample import ENVIRONMENT_VARIABLES, ask_user_then_echo, write_sample_config

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/cortex.db"))


def contains_expected(actual, expected):
    """Return whether `actual` has every value in `expected`. A later release may add fields."""
    if isinstance(expected, dict):
        return all(
            key in actual and contains_expected(actual[key], value)
            for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            map(contains_expected, actual, expected, strict=True)
        )
    return actual == expected


def read_row_counts(release):
    return json.loads((release / "export.jsonl").read_text().splitlines()[-1])["end"]


def copy_release_to_postgresql(release, url):
    """Create the schema and rows of `release` in the PostgreSQL database at `url`."""
    with closing(sqlite3.connect(f"file:{release}/cortex.db?immutable=1", uri=True)) as source:
        [[revision]] = source.execute("SELECT version_num FROM alembic_version")
        migrate_database(url, revision)
        with psycopg.connect(url) as destination:
            for table in [*read_row_counts(release), "lanes", "fact_words"]:
                rows = source.execute(f"SELECT * FROM {table} ORDER BY 1")
                column_names = sql.SQL(", ").join(
                    sql.Identifier(column[0]) for column in rows.description
                )
                statement = sql.SQL("COPY {} ({}) FROM STDIN").format(
                    sql.Identifier(table), column_names
                )
                with destination.cursor().copy(statement) as copy:
                    for row in rows:
                        copy.write_row(row)
            for table in ("sessions", "batches", "lanes"):
                destination.execute(f"UPDATE {table} SET owner = 'fleet'")


@pytest.fixture(params=["database", "export"])
async def loaded_release(request, release, urls, tmp_path, model, tools, monkeypatch):
    for name, value in ENVIRONMENT_VARIABLES.items():
        monkeypatch.setenv(name, value)
    config_path = write_sample_config(tmp_path, model, tools)
    if request.param == "database" and urls:
        urls = urls | {"database_url": request.getfixturevalue("postgres").create_database()}
        await asyncio.to_thread(copy_release_to_postgresql, release, urls["database_url"])
        await asyncio.to_thread(migrate_database, urls["database_url"])
    elif request.param == "database":
        (tmp_path / "cortex_storage").mkdir()
        shutil.copy(release / "cortex.db", tmp_path / "cortex_storage")
    async with Runtime.load(Settings(**urls), config_path).open_engine() as engine:
        if request.param == "export":
            with (release / "export.jsonl").open() as lines:
                await admin_storage.import_database(
                    engine.db, SYSTEM_ACTOR, lines, "export", is_for_fleet=bool(urls)
                )
        row_counts = Counter([table async for table, _ in export_queries.export_rows(engine.db)])
        async with engine.db.transaction() as tx:
            # The stored webhook URL is not a server that this test started.
            await tx.execute("DELETE FROM outbox")
            # The stored question's deadline is a fixed date, which has passed since the release.
            await tx.execute("UPDATE steps SET due_at = NULL WHERE state = 'waiting'")
    row_counts["ledger"] -= request.param == "export"
    async with AsyncExitStack() as stack:
        yield await RunningAgent.open(stack, config_path, urls, workers=0), row_counts


def test_the_newest_release_has_a_row_in_every_table():
    empty_tables = export_queries.EXPORTED_TABLES.keys() - read_row_counts(RELEASES[-1]).keys()
    # Such a row would refer to a server that no longer exists.
    assert empty_tables == {"remote_tasks"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
async def test_released_data_loads_intact_and_unfinished_sessions_resume(
    release, loaded_release, model
):
    agent, row_counts = loaded_release
    assert contains_expected(row_counts, read_row_counts(release))
    async with ApiClient(agent) as api:
        for path, expected in json.loads((release / "answers.json").read_text()).items():
            assert contains_expected((await api.get(f"/v1/{path}")).json(), expected), path

    model.set_response("answer", ask_user_then_echo)
    await agent.add_worker()
    sessions = agent.services.sessions
    [waiting_session], [partial_session] = [
        (await sessions.find(SessionFilter(status=status))).data
        for status in ("waiting", "partial")
    ]
    await agent.answer_question(waiting_session.session_id, "That one.")
    with suppress(Conflict):  # Only an embedded process's session must be taken over.
        await sessions.resume(waiting_session.session_id)
    assert (await agent.wait_for_session(waiting_session.session_id)).node_outputs[
        "h"
    ] == "That one."
    assert (await agent.resume_session(partial_session)).status == "completed"
    assert [call.task for call in model.calls if call.role == "task"] == ["answer", "broken"]
