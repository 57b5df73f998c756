"""Locks a session, reads it with its steps, and writes back the changes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import insert, select, update

from cortex_worker.audit import queries as audit_queries
from cortex_worker.db.connection import Connection, Database, QueryCall
from cortex_worker.db.query import (
    NOW,
    Query,
    Row,
    SessionLocks,
    bind_column,
    bind_columns,
    get_field_values,
    match_columns,
)
from cortex_worker.db.tables import events, sessions, steps
from cortex_worker.models.events import copy_with_id
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import SessionRecord, Step
from cortex_worker.sessions.queries import admission_queue, journal
from cortex_worker.sessions.queries.sessions import (
    STEP_COLUMNS_WITHOUT_TASK_OUTPUT,
    require_session_row,
)

_LOCK_SESSIONS = Query(select(SessionLocks("ids").label("locked")))


def build_lock_call(session_ids: Iterable[str]) -> QueryCall:
    """Return the call that locks `session_ids`, which must be first in its transaction.

    The ids are sorted, so that all transactions lock in one order and cannot deadlock.
    """
    return _LOCK_SESSIONS, {"ids": sorted(set(session_ids))}


class _PendingWrite(NamedTuple):
    db: Database
    call: QueryCall
    shared_row_key: tuple[str, ...]


async def write_under_lock(
    db: Database, query: Query, arguments: Row, shared_row_key: tuple[str, ...] = ()
) -> list[Row]:
    """Run `query` under its session's lock in a group commit, and return its rows once committed.

    `shared_row_key` identifies a row that other sessions also write. Writes are sorted by it to
    avoid deadlocks.
    """
    return await db.group_committer.submit(
        _commit_writes, _PendingWrite(db, (query, arguments), shared_row_key)
    )


async def _commit_writes(writes: list[_PendingWrite]) -> list[list[Row]]:
    order = sorted(range(len(writes)), key=lambda index: writes[index].shared_row_key)
    calls = [writes[index].call for index in order]
    lock_call = build_lock_call(arguments["session_id"] for _, arguments in calls)
    _, *results = await writes[0].db.run_atomically([lock_call, *calls])
    return [rows for _, rows in sorted(zip(order, results, strict=True))]


_MUTABLE_SESSION_COLUMNS = (
    *("owner", "status", "response", "report", "error", "cause", "event_count"),
    *("agent", "terms", "lane", "steps_running", "busy_seconds", "changed_at", "finished_at"),
)
_MUTABLE_STEP_COLUMNS = (
    *("state", "wave", "width", "round", "failures", "rescues", "strikes", "outage_since"),
    *("due_at", "sent_at", "question", "error", "finished_at"),
)

# The row lock stops admission from starting a queued session during this transaction.
_SESSION_FOR_UPDATE = Query(
    select(sessions, NOW.label("now"))
    .where(sessions.c.id == bind_column(steps.c.session_id))
    .with_for_update(key_share=True)
)
_SESSION_STEPS = Query(
    select(*STEP_COLUMNS_WITHOUT_TASK_OUTPUT)
    .where(*match_columns(steps.c.session_id))
    .order_by(steps.c.position)
)
_SAVE_SESSION = Query(
    update(sessions)
    .where(*match_columns(sessions.c.id))
    .values(bind_columns(sessions, _MUTABLE_SESSION_COLUMNS))
)
_INSERT_STEP = Query(insert(steps).values(bind_columns(steps, steps.c.keys())))
_SAVE_STEP = Query(
    update(steps)
    .where(*match_columns(*steps.primary_key))
    .values(bind_columns(steps, _MUTABLE_STEP_COLUMNS))
)
_INSERT_EVENT = Query(insert(events).values(bind_columns(events, events.c.keys())))


async def lock_sessions(tx: Connection, session_ids: Sequence[str]) -> list[LockedSession]:
    reads = [
        (query, {"session_id": session_id})
        for session_id in session_ids
        for query in (_SESSION_FOR_UPDATE, _SESSION_STEPS)
    ]
    _, *results = await tx.run_all([build_lock_call(session_ids), *reads])
    return list(map(_build_locked_session, session_ids, results[::2], results[1::2], strict=True))


def _build_locked_session(
    session_id: str, session_rows: list[Row], step_rows: list[Row]
) -> LockedSession:
    row = require_session_row(session_rows, session_id)
    now = row.pop("now")
    return LockedSession(
        SessionRecord(**row), {step_row["name"]: Step(**step_row) for step_row in step_rows}, now
    )


async def save_session(tx: Connection, locked: LockedSession) -> None:
    """Write the changes in `locked`, and assign ids to its events."""
    session = locked.session
    old_queue_key, new_queue_key = (
        admission_queue.get_session_key(locked.original_session),
        admission_queue.get_session_key(session),
    )
    await audit_queries.insert_entries(tx, *locked.audit_entries)
    if old_queue_key == new_queue_key and not locked.changed_steps and not locked.events:
        return
    first_event_id = session.event_count + 1
    locked.events = [
        copy_with_id(event, event_id)
        for event_id, event in enumerate(locked.events, start=first_event_id)
    ]
    session.event_count += len(locked.events)
    await tx.run_each(_SAVE_SESSION, [get_field_values(session)])
    changed_steps = locked.changed_steps.items()
    await tx.run_each(
        _SAVE_STEP,
        (
            get_field_values(step)
            for name, step in changed_steps
            if name not in locked.added_step_names
        ),
    )
    await tx.run_each(
        _INSERT_STEP,
        (get_field_values(step) for name, step in changed_steps if name in locked.added_step_names),
    )
    await tx.run_each(
        _INSERT_EVENT,
        ({"session_id": session.id, "id": event.id, "body": event} for event in locked.events),
    )
    for step, key, note in locked.answers:
        await journal.insert_entry(tx, step, key, note)
    for queue_key, size_change in ((old_queue_key, -1), (new_queue_key, +1)):
        if queue_key and old_queue_key != new_queue_key:
            await admission_queue.resize_queue(tx, queue_key, size_change)
