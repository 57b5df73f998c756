"""Fills a database with history: SQL copies of real sessions, dated 30 s apart into the past.

Half belong to one user, and the rest are spread over 600 users. One in 100 failed, one in 10 is in
a thread, one in 10 was run by one of 100 schedules, and one in 5 is an item of a batch of 1,000.
"""

import time
from contextlib import closing
from pathlib import Path
from sqlite3 import connect as sqlite

from psycopg import connect as postgresql

from cortex_worker.db.tables import metadata
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until

CREATE_COPIES_SQL = """
CREATE TEMPORARY TABLE copies AS
WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last}),
times AS (SELECT n, CAST({now} - 30 * n AS bigint) AS at FROM numbers)
SELECT n, at, {id} || '0000000000000000' AS id,
    CASE WHEN n % 100 = 7 THEN '{failed}' ELSE '{completed}' END AS seed,
    CASE WHEN n / 1000 % 5 = 4 THEN 'batch' || (n / 1000) END AS batch_id,
    CASE WHEN n / 1000 % 5 < 4 AND n % 8 = 3 THEN 'nightly' || (n / 8 % 100) END AS schedule,
    CASE WHEN n / 1000 % 5 < 4 AND n % 8 = 4 THEN 'thread' || (n / 80) END AS thread_id,
    CASE WHEN n / 1000 % 5 = 4 OR n % 8 IN (0, 2, 4) THEN 'ana'
        WHEN n % 8 = 3 THEN 'system:nightly' || (n / 8 % 100)
        ELSE 'user' || (n / 8 % 500) END AS user_id
FROM times ORDER BY at
"""
INSERT_TICKS_SQL = """
INSERT INTO ticks (schedule, scheduled_for, state, extra, session_id)
SELECT schedule, at, 'ran', false, id FROM copies WHERE schedule IS NOT NULL
"""
INSERT_SPENDING_SQL = """
INSERT INTO spending (user_id, day, model, schedule, batch_id, shard,
    calls, prompt_tokens, completion_tokens, cost_usd, unpriced)
SELECT user_id, {day}, 'stand-in', coalesce(schedule, ''), coalesce(batch_id, ''), n % 17 % 16,
    4 * count(*), 280 * count(*), 120 * count(*), 0, 0
FROM copies GROUP BY 1, 2, 4, 5, 6 ON CONFLICT DO NOTHING
"""


def create_seed_sessions(api, model):
    """Run the sessions and the batch to copy; return the keyword arguments of `insert_history`."""
    model.plan, session_fields = [build_task("a")], {"metadata": {"team": "sales"}}
    completed_id = api.wait_for_session(api.submit_session(**session_fields))["session_id"]
    model.set_response("a", HttpErrorReply(400))
    failed_id = api.wait_for_session(api.submit_session(**session_fields))["session_id"]
    model.clear_responses()
    batch_id = api.post("/batches", json={"items": [{"request": "Go."}]}).json()["batch_id"]
    wait_until(lambda: api.get_json(f"/batches/{batch_id}")["finished_at"])
    return {
        "now": int(time.time()) - 60,
        "completed": completed_id,
        "failed": failed_id,
        "batch": batch_id,
    }


def _build_copy_statement(table, condition, **overrides):
    column_names = metadata.tables[table].c.keys()
    expressions = ", ".join(overrides.get(name, f'seed."{name}"') for name in column_names)
    columns = ", ".join(f'"{name}"' for name in column_names)
    return (
        f"INSERT INTO {table} ({columns}) SELECT {expressions} "
        f"FROM copies, {table} seed WHERE {condition}"
    )


def insert_history(database_location, numbers, now, completed, failed, batch):
    """Insert one session copy for each of `numbers`, with its related rows.

    `completed` and `failed` are the ids of the seed sessions, and `batch` is the id of a finished
    batch.
    """
    is_sqlite = isinstance(database_location, Path)
    id_expression = "printf('%016x', at * 1000000000)" if is_sqlite else "to_hex(at * 1000000000)"
    day_expression = (
        "date(at, 'unixepoch')" if is_sqlite else "to_char(to_timestamp(at), 'YYYY-MM-DD')"
    )
    identity_overrides = {name: f"copies.{name}" for name in ("id", "user_id")}
    timestamp_overrides = dict.fromkeys(
        ("created_at", "started_at", "finished_at", "changed_at"), "at"
    )
    statements = [
        CREATE_COPIES_SQL.format(
            first=numbers[0],
            last=numbers[-1],
            now=now,
            id=id_expression,
            completed=completed,
            failed=failed,
        ),
        "ANALYZE copies",
        _build_copy_statement(
            "sessions",
            "seed.id = copies.seed",
            **identity_overrides
            | timestamp_overrides
            | {name: f"copies.{name}" for name in ("batch_id", "schedule", "thread_id")},
            custom_id="""CASE WHEN copies.batch_id IS NOT NULL THEN '"' || n || '"' END""",
        ),
        *(
            _build_copy_statement(table, "session_id = copies.seed", session_id="copies.id")
            for table in ("steps", "journal", "events")
        ),
        _build_copy_statement(
            "ledger",
            "subject = copies.seed",
            **identity_overrides | {"id": "copies.id || seed.id", "subject": "copies.id"},
        ),
        _build_copy_statement(
            "batches",
            f"seed.id = '{batch}' AND n % 5000 = 4000",
            **identity_overrides | timestamp_overrides | {"id": "copies.batch_id", "total": "1000"},
        ),
        INSERT_TICKS_SQL,
        INSERT_SPENDING_SQL.format(day=day_expression),
    ]
    with closing(
        sqlite(database_location) if is_sqlite else postgresql(database_location)
    ) as connection:
        # Skip the foreign key checks, which are slow. The copies are consistent.
        if not is_sqlite:
            connection.execute("SET session_replication_role = replica")
        for statement in statements:
            connection.execute(statement)
        connection.commit()
