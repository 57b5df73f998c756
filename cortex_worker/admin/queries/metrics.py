"""SQL for the fleet's counters and gauges. No query's cost grows with the finished work."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import case, func, select
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Database
from cortex_worker.db.query import NOW, Query, Row, bind_columns, match_columns
from cortex_worker.db.tables import (
    batch_is_open,
    batches,
    is_active,
    is_queued,
    is_root,
    lanes,
    outbox,
    schedules,
    sessions,
    steps,
    ticks,
    totals,
)
from cortex_worker.models.schedules import TickState
from cortex_worker.models.states import BatchStatus, SessionStatus, StepState
from cortex_worker.sessions.queries.admission_queue import is_queue_open

_session_columns, _queue_columns, _tick_columns = sessions.c, lanes.c, ticks.c
_insert_total = insert(totals).values(bind_columns(totals, totals.c.keys()))
_INCREMENT_TOTAL = Query(
    _insert_total.on_conflict_do_update(
        index_elements=totals.primary_key,
        set_={"value": totals.c.value + _insert_total.excluded.value},
    )
)
_TOTALS = Query(select(totals))


def _build_count_query(column: Any, *conditions: Any) -> Query:
    return Query(
        select(column.label("of"), func.count().label("value")).where(*conditions).group_by(column)
    )


_queue_head_changed_at = (
    select(_session_columns.changed_at)
    .where(
        is_queued,
        *(
            _session_columns[name] == _queue_columns[name]
            for name in ("owner", "user_id", "priority", "lane")
        ),
    )
    .order_by(_session_columns.id)
    .limit(1)
    .scalar_subquery()
)
_queue_type = case((_queue_columns.lane == "", "session"), else_="batch_item")
_queue_heads = (
    select(_queue_type.label("of"), _queue_head_changed_at.label("at"))
    .where(*match_columns(_queue_columns.owner), is_queue_open)
    .subquery()
)
GAUGE_QUERIES = {
    "queued": Query(
        select(func.sum(_queue_columns.queued).label("value")).where(
            *match_columns(_queue_columns.owner)
        )
    ),
    "sessions": _build_count_query(
        _session_columns.status,
        (_session_columns.status == SessionStatus.RUNNING)
        | (_session_columns.status == SessionStatus.WAITING),
        is_root,
        *match_columns(_session_columns.owner),
    ),
    "batches": _build_count_query(batches.c.status, batch_is_open, *match_columns(batches.c.owner)),
    "webhooks": Query(select(func.count().label("value")).where(outbox.c.attempts > 1)),
    "oldest_queued": Query(
        select(_queue_heads.c.of, (NOW - func.min(_queue_heads.c.at)).label("value")).group_by(
            _queue_heads.c.of
        )
    ),
    "oldest_sent": Query(
        select(steps.c.queue.label("of"), (NOW - func.min(steps.c.sent_at)).label("value"))
        .join_from(steps, sessions)
        .where(is_active, steps.c.state == StepState.SENT, *match_columns(_session_columns.owner))
        .group_by(steps.c.queue)
    ),
}

_ended_at = func.coalesce(_session_columns.finished_at, batches.c.finished_at)
_has_succeeded = (_session_columns.status == SessionStatus.COMPLETED) | (
    batches.c.status == BatchStatus.COMPLETED
)


def _select_from_latest_run(column: Any, *conditions: Any) -> Any:
    return (
        select(column)
        .outerjoin_from(ticks, sessions, _session_columns.id == _tick_columns.session_id)
        .outerjoin(batches, batches.c.id == _tick_columns.batch_id)
        .where(_tick_columns.schedule == schedules.c.name, *conditions)
        .order_by(_tick_columns.scheduled_for.desc())
        .limit(1)
        .scalar_subquery()
    )


_has_ended = _ended_at.is_not(None) | (_tick_columns.state == TickState.FAILED)
_SCHEDULE_OUTCOMES = Query(
    select(
        schedules.c.name,
        _select_from_latest_run(_ended_at, _has_succeeded).label("succeeded_at"),
        _select_from_latest_run(case((_has_succeeded, 0), else_=1), _has_ended).label("failed"),
    )
)


async def increment_totals(db: Database, increments: Mapping[tuple[str, ...], float]) -> None:
    """Add `increments` to the totals, in sorted order so that two processes never deadlock."""
    async with db.transaction() as tx:
        await tx.run_each(
            _INCREMENT_TOTAL,
            ({"series": key, "value": increments[key]} for key in sorted(increments)),
        )


async def fetch_totals(db: Database) -> dict[tuple[str, ...], float]:
    return {row["series"]: row["value"] for row in await db.run(_TOTALS)}


async def fetch_gauge_values(db: Database, owner: str) -> dict[str, dict[str, float]]:
    """Return the values of each of `GAUGE_QUERIES`, by gauge name and then by label."""
    return {
        name: {
            row.get("of", ""): float(row["value"] or 0) for row in await db.run(query, owner=owner)
        }
        for name, query in GAUGE_QUERIES.items()
    }


async def fetch_schedule_outcomes(db: Database) -> list[Row]:
    return await db.run(_SCHEDULE_OUTCOMES)
