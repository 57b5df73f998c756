"""Group commit: sessions share a transaction, and one write never fails or blocks another."""

import asyncio

import psycopg
import pytest

from cortex_worker.base.errors import Unavailable
from cortex_worker.db import group_commit
from cortex_worker.db.columns import Cipher
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.db.group_commit import GroupCommitter
from cortex_worker.db.query import POSTGRESQL, compile_query
from cortex_worker.db.schema import open_database
from cortex_worker.sessions.queries import locking
from harness.model import build_task
from harness.waiting import wait_until_async
from tests.conftest import fleet_only


def build_commit_function(committed_groups, get_error=lambda items: None):
    async def commit_group(items):
        committed_groups.append(items)
        if error := get_error(items):
            raise error
        return [-item for item in items]

    return commit_group


async def submit_items(commit_group, items):
    committer = GroupCommitter()
    return await asyncio.gather(
        *(committer.submit(commit_group, item) for item in items), return_exceptions=True
    )


async def test_items_are_grouped_up_to_the_limit_and_get_their_own_results():
    committed_groups, items = [], range(group_commit.MAX_GROUP_SIZE + 3)

    assert await submit_items(build_commit_function(committed_groups), items) == [
        -item for item in items
    ]
    assert list(map(len, committed_groups)) == [group_commit.MAX_GROUP_SIZE, 3]


async def test_only_the_invalid_item_fails():
    item_error = ValueError()
    assert await submit_items(
        build_commit_function([], lambda items: 2 in items and item_error), [1, 2, 3]
    ) == [
        -1,
        item_error,
        -3,
    ]


async def test_outage_is_not_retried_per_item():
    committed_groups, outage = [], Unavailable("Away.")

    assert await submit_items(
        build_commit_function(committed_groups, lambda _: outage), [1, 2]
    ) == [outage, outage]
    assert len(committed_groups) == 1


async def test_blocked_commit_does_not_block_later_commits():
    committer, commit_started, commit_released = GroupCommitter(), asyncio.Event(), asyncio.Event()

    async def commit_group(items):
        if items == ["stuck"]:
            commit_started.set()
            await commit_released.wait()
        return items

    blocked_write = asyncio.create_task(committer.submit(commit_group, "stuck"))
    await commit_started.wait()
    assert await committer.submit(commit_group, "next") == "next"
    commit_released.set()
    assert await blocked_write == "stuck"


@fleet_only
async def test_workers_that_share_sessions_commit_together_and_never_deadlock(start_agent):
    agent = await start_agent(workers=3)
    plan = [build_task(f"t{index}") for index in range(8)]
    session_ids = [await agent.submit_session("Go.", plan) for _ in range(20)]
    sessions = [await agent.wait_for_session(session_id) for session_id in session_ids]

    assert {session.status for session in sessions} == {"completed"}
    [(call_count, commit_count)] = await agent.execute_sql(
        "SELECT count(*), count(DISTINCT xmin::text) FROM journal"
    )
    assert commit_count < call_count == 200
    from_clause = "FROM pg_stat_database WHERE datname = current_database()"
    assert await agent.execute_sql(f"SELECT deadlocks {from_clause}") == [(0,)]


async def test_locks_are_released_if_a_client_freezes_during_a_round_trip(database_url):
    query, _ = call = locking.build_lock_call(["s"])
    db = await open_database(database_url, Cipher())
    with psycopg.connect(
        database_url, application_name="cortex", autocommit=True
    ) as frozen_connection:
        frozen_connection.pgconn.enter_pipeline_mode()
        frozen_connection.pgconn.send_query_params(
            compile_query(query, POSTGRESQL)[0].sql.encode(), [b'["s"]']
        )
        frozen_connection.pgconn.send_flush_request()
        frozen_connection.pgconn.flush()
        await wait_until_async(
            lambda: (
                frozen_connection.pgconn.consume_input() or not frozen_connection.pgconn.is_busy()
            )
        )
        with pytest.raises(Unavailable):
            await db.run_atomically([call])
        assert await asyncio.wait_for(
            retry_while_unavailable(lambda: db.run_atomically([call])), 30
        )
        frozen_connection.close()
    await db.close()
