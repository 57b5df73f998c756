"""Listing, reports and pruning, over more rows than a single query processes."""

import time
from itertools import product

from cortex_worker.admin.queries import reports, retention
from cortex_worker.audit import queries as audit_queries
from cortex_worker.models.reports import SummaryFilter
from cortex_worker.models.schedules import ScheduleSpec
from cortex_worker.models.sessions import SessionFilter
from tests.conftest import embedded_only, fleet_only

FILTERS = {"user_id": "ana", "status": "cancelled", "thread_id": "t"}


async def create_sessions(agent):
    for user_id, thread_id, should_cancel in product(("ana", "bob"), ("t", None), (True, False)):
        session_id = await agent.submit_session(
            user_id=user_id, thread_id=thread_id, metadata={"in": thread_id}
        )
        if should_cancel:
            await agent.services.sessions.cancel(session_id)


async def test_filters_combine(start_agent):
    agent = await start_agent(workers=0)
    await create_sessions(agent)
    all_sessions = (await agent.services.sessions.find(SessionFilter())).data
    for filter_mask in product((True, False), repeat=len(FILTERS)):
        filters = dict(
            pair
            for pair, is_enabled in zip(FILTERS.items(), filter_mask, strict=True)
            if is_enabled
        )
        sessions = (await agent.services.sessions.find(SessionFilter(**filters))).data
        assert sessions == [
            session for session in all_sessions if filters.items() <= dict(session).items()
        ]
        assert len(sessions) == 8 // 2 ** len(filters)


@embedded_only
async def test_sqlite_uses_the_most_selective_index(start_agent):
    agent, statements = await start_agent(workers=0), []
    async with agent.engine.db.connect() as connection:
        connection.raw.set_trace_callback(statements.append)
    for index_name, filters in {
        "sessions_by_batch": {"batch_id": "b", "user_id": "ana", "status": "completed"},
        "sessions_by_schedule": {"schedule": "s", "user_id": "ana"},
        "sessions_by_thread": {"thread_id": "t", "status": "completed"},
        "sessions_by_status": {"user_id": "ana", "status": "failed"},
        "sessions_by_user": {"user_id": "ana", "status": "completed"},
    }.items():
        await agent.services.sessions.find(SessionFilter(**filters))
        *_, list_statement = (
            statement for statement in statements if "ORDER BY sessions.id DESC" in statement
        )
        assert index_name in str(await agent.execute_sql(f"EXPLAIN QUERY PLAN {list_statement}"))


@fleet_only
async def test_postgresql_forces_custom_plans_only_for_page_queries(start_agent):
    agent = await start_agent(workers=0)
    async with agent.engine.db.connect() as connection:
        for _ in range(10):
            await audit_queries._LIST_ENTRIES.fetch_page(connection, 1, subject="s")
        plan_counts_query = (
            "SELECT generic_plans, custom_plans FROM pg_prepared_statements WHERE statement"
        )
        assert await connection.execute(f"{plan_counts_query} LIKE 'SELECT ledger.id%'") == [
            (0, 10)
        ]
        assert await connection.execute("SHOW plan_cache_mode") == [("auto",)]


async def test_summary_counts_each_session_once(start_agent, monkeypatch):
    monkeypatch.setattr(reports, "_SESSION_PAGE_SIZE", 3)
    monkeypatch.setattr(reports, "_build_count_query", reports._build_count_query.__wrapped__)
    agent = await start_agent(workers=0)
    await create_sessions(agent)

    async def fetch_summary(**filters):
        page = await agent.services.reports.summary(SummaryFilter(**filters))
        return {row.label: row.counts for row in page.data}

    assert await fetch_summary() == {None: {"queued": 4, "cancelled": 4}}
    assert await fetch_summary(by="in") == {
        key: {"queued": 2, "cancelled": 2} for key in ("t", None)
    }
    assert await fetch_summary(label=["in=t"], user_id="ana") == {
        None: {"queued": 1, "cancelled": 1}
    }


async def test_schedule_list_includes_each_last_tick(start_agent):
    schedules = (await start_agent(workers=0)).services.schedules
    for name in "abc":
        await schedules.put(name, ScheduleSpec(cron="0 0 29 2 *", request="Report."))
    last_ticks = {name: await schedules.trigger(name) for name in "abab"}

    listed_ticks = {schedule.name: schedule.last_tick for schedule in (await schedules.find()).data}
    assert listed_ticks == last_ticks | {"c": None}


async def test_pruning_continues_past_retained_sessions(start_agent):
    agent = await start_agent(workers=0)
    batch_ids = [await agent.submit_batch(250) for _ in range(3)]
    await agent.execute_sql("UPDATE sessions SET status = 'cancelled', finished_at = 1")
    await agent.execute_sql(f"DELETE FROM batches WHERE id <> '{batch_ids[1]}'")
    cutoff_time = time.time()
    await agent.execute_sql(
        f"UPDATE batches SET status = 'cancelled', finished_at = {cutoff_time + 60}"
    )

    assert await retention.prune_finished_work(agent.engine.db, cutoff_time) == (500, 0)
    assert await agent.execute_sql("SELECT DISTINCT batch_id FROM sessions") == [(batch_ids[1],)]
