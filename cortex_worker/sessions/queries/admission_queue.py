"""SQL for admission: the admission queues (table `lanes`), the current load, and session starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import FromClause, Integer, case, delete, exists, func, or_, select, true, update
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.query import NOW, Query, Row, bind_arg, bind_column, match_any, match_columns
from cortex_worker.db.tables import (
    batches,
    is_active,
    is_admitted,
    is_queued,
    is_root,
    lanes,
    sessions,
    steps,
)
from cortex_worker.models.records import SessionRecord
from cortex_worker.models.states import BatchStatus, SessionStatus, check_transition
from cortex_worker.sessions.fairness import AdmissionQueue

ADMISSION_LOCK = 0x636F7274_0002
_session_columns, _queue_columns = sessions.c, lanes.c
_KEY_COLUMNS = (
    _queue_columns.owner,
    _queue_columns.user_id,
    _queue_columns.priority,
    _queue_columns.lane,
)
is_queue_open = or_(
    _queue_columns.lane == "",
    exists().where(batches.c.id == _queue_columns.lane, batches.c.status == BatchStatus.RUNNING),
)


def build_resize_upsert(size_change: Any, *sources: FromClause) -> Any:
    """Return an upsert that adds `size_change` to a queue's size. A new queue is served last."""
    queue_row = (
        select(*map(bind_column, _KEY_COLUMNS), size_change, NOW, NOW)
        .select_from(*sources)
        .where(true())
    )
    return (
        insert(lanes)
        .from_select(lanes.c.keys(), queue_row)
        .on_conflict_do_update(
            index_elements=_KEY_COLUMNS, set_={"queued": _queue_columns.queued + size_change}
        )
        .returning(_queue_columns.queued)
    )


_RESIZE_QUEUE = Query(build_resize_upsert(bind_arg("by", Integer)))
_ANY_OPEN_QUEUE = Query(
    select(_queue_columns.queued)
    .where(*match_columns(_queue_columns.owner), is_queue_open)
    .limit(1)
)
_DELETE_IF_EMPTY = Query(
    delete(lanes).where(*match_columns(*_KEY_COLUMNS), _queue_columns.queued <= 0)
)
_is_served_queue, _served_at = (
    _queue_columns.lane == bind_column(_queue_columns.lane),
    NOW + bind_column(_queue_columns.served_at, "lag"),
)
_MARK_SERVED = Query(
    update(lanes)
    .where(*match_columns(_queue_columns.owner, _queue_columns.user_id, _queue_columns.priority))
    .values(
        queued=_queue_columns.queued
        - case((_is_served_queue, bind_arg("count", Integer)), else_=0),
        served_at=_served_at,
        used_at=case((_is_served_queue, _served_at), else_=_queue_columns.used_at),
    )
)
_RUNNING_SESSIONS_BY_USER = Query(
    select(_session_columns.user_id, func.count().label("count"))
    .where(is_admitted, is_root, *match_columns(_session_columns.owner))
    .group_by(_session_columns.user_id)
)
_ACTIVE_STEPS_BY_QUEUE = Query(
    select(steps.c.queue, func.count().label("count"))
    .join_from(steps, sessions)
    .where(is_active, *match_columns(_session_columns.owner))
    .group_by(steps.c.queue)
)
_NEXT_QUEUES = Query(
    select(*(_queue_columns[name] for name in AdmissionQueue._fields))
    .where(
        *match_columns(_queue_columns.owner),
        ~match_any(_queue_columns.user_id, "full"),
        is_queue_open,
    )
    .order_by(_queue_columns.priority.desc(), _queue_columns.served_at, _queue_columns.used_at)
    .limit(bind_arg("limit", Integer))
)
_QUEUED_SESSIONS_BY_USER = Query(
    select(_queue_columns.user_id, func.sum(_queue_columns.queued).label("count"))
    .where(*match_columns(_queue_columns.owner), is_queue_open)
    .group_by(_queue_columns.user_id)
)
_oldest_sessions = (
    select(_session_columns.id)
    .where(
        is_queued,
        *match_columns(
            _session_columns.owner,
            _session_columns.user_id,
            _session_columns.priority,
            _session_columns.lane,
        ),
    )
    .order_by(_session_columns.id)
    .limit(bind_arg("count", Integer))
    .with_for_update(skip_locked=True, key_share=True)
    .cte("oldest")  # A plain subquery may be re-evaluated, and so exceed its limit.
    .prefix_with("MATERIALIZED")
)
_START_SESSIONS = Query(
    update(sessions)
    .where(_session_columns.id.in_(select(_oldest_sessions.c.id)))
    .values(
        status=check_transition(SessionStatus.QUEUED, SessionStatus.RUNNING),
        changed_at=NOW,
        started_at=case(
            (_session_columns.started_at.is_(None), NOW), else_=_session_columns.started_at
        ),
    )
    .returning(_session_columns.id)
)


class Load(NamedTuple):
    sessions_by_user: dict[str, int]
    steps_by_queue: dict[str, int]


async def has_queued_sessions(db: Database, owner: str) -> bool:
    return bool(await db.run(_ANY_OPEN_QUEUE, owner=owner))


async def fetch_load(db: QueryRunner, owner: str) -> Load:
    session_rows, step_rows = await db.run_all(
        [(query, {"owner": owner}) for query in (_RUNNING_SESSIONS_BY_USER, _ACTIVE_STEPS_BY_QUEUE)]
    )
    return Load(
        {row["user_id"]: row["count"] for row in session_rows},
        {row["queue"]: row["count"] for row in step_rows},
    )


async def count_queued_by_user(db: QueryRunner, owner: str) -> dict[str, int]:
    return {
        row["user_id"]: row["count"] for row in await db.run(_QUEUED_SESSIONS_BY_USER, owner=owner)
    }


async def fetch_next_queues(
    tx: Connection, owner: str, excluded_user_ids: list[str], limit: int
) -> list[AdmissionQueue]:
    """Return the next `limit` queues in serving order, except those of `excluded_user_ids`."""
    return [
        AdmissionQueue(**row)
        for row in await tx.run(_NEXT_QUEUES, owner=owner, full=excluded_user_ids, limit=limit)
    ]


async def start_sessions(
    tx: Connection, owner: str, counts_by_queue: Mapping[AdmissionQueue, int]
) -> list[str]:
    """Start the oldest sessions of each queue, and return their ids.

    The queues move to the end of the serving order, in the order of `counts_by_queue`.
    """
    started_ids: list[str] = []
    served_rows: list[dict[str, Any]] = []
    for queue, count in counts_by_queue.items():
        key = {"owner": owner, **queue._asdict()}
        rows = await tx.run(_START_SESSIONS, **key, count=count)
        started_ids += [row["id"] for row in rows]
        served_rows.append(key | {"count": len(rows), "lag": len(served_rows) * 1e-6})
    await tx.run_each(_MARK_SERVED, served_rows)
    await tx.run_each(_DELETE_IF_EMPTY, served_rows)
    return started_ids


def get_session_key(session: SessionRecord) -> tuple[Any, ...] | None:
    """Return the key of the admission queue of `session`, or None if it is not queued."""
    is_in_queue = session.status is SessionStatus.QUEUED
    return tuple(getattr(session, column.name) for column in _KEY_COLUMNS) if is_in_queue else None


def get_row_key(row: Row) -> tuple[Any, ...] | None:
    """Return `get_session_key` for a `sessions` row, which may lack later revisions' columns."""
    is_queued = row["status"] is SessionStatus.QUEUED
    return tuple(row[column.name] for column in _KEY_COLUMNS) if is_queued else None


async def resize_queue(tx: Connection, queue_key: tuple[Any, ...], size_change: int) -> None:
    key_arguments = {
        column.name: value for column, value in zip(_KEY_COLUMNS, queue_key, strict=True)
    }
    await tx.run(_RESIZE_QUEUE, **key_arguments, by=size_change)
    await tx.run(_DELETE_IF_EMPTY, **key_arguments)
