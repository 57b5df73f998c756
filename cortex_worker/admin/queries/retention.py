"""SQL that deletes finished work. The ledger and the spending totals are kept."""

from typing import NamedTuple

from sqlalchemy import Double, delete, exists, select

from cortex_worker.base.ids import get_min_id_at
from cortex_worker.db.connection import Database
from cortex_worker.db.query import Query, bind_arg, bind_column
from cortex_worker.db.tables import batches, is_root, sessions, tick_is_open, ticks
from cortex_worker.learning.queries import task_types as task_type_queries

_session_columns, _cutoff = sessions.c, bind_arg("before", Double)
_expired_sessions = (
    select(_session_columns.id)
    .where(
        _session_columns.id > bind_column(_session_columns.id, "after"),
        _session_columns.id < bind_column(_session_columns.id),
        _session_columns.finished_at < _cutoff,
    )
    # A batch keeps all of its items until the batch is deleted.
    .where(~exists().where(batches.c.id == _session_columns.batch_id))
    .where(is_root)  # Child sessions are deleted with their root.
    .order_by(_session_columns.id)
    .limit(200)
    .cte("some")
    .prefix_with("MATERIALIZED")
)
_DELETE_BATCHES = Query(
    delete(batches).where(batches.c.finished_at < _cutoff).returning(batches.c.id)
)
# The time is checked again under the row's lock, as the session may just have been resumed.
_DELETE_SESSIONS = Query(
    delete(sessions)
    .where(
        _session_columns.id.in_(select(_expired_sessions.c.id)),
        _session_columns.finished_at < _cutoff,
    )
    .returning(_session_columns.id)
)
# A scalar subquery instead of NOT EXISTS, for which PostgreSQL may scan every session.
_tick_session_id = (
    select(_session_columns.id).where(_session_columns.id == ticks.c.session_id).scalar_subquery()
)
_DELETE_TICKS = Query(
    delete(ticks).where(
        ticks.c.scheduled_for < _cutoff,
        ~tick_is_open,
        _tick_session_id.is_(None),
        ~exists().where(batches.c.id == ticks.c.batch_id),
    )
)


class PruneCounts(NamedTuple):
    sessions: int
    batches: int


async def prune_finished_work(db: Database, before: float) -> PruneCounts:
    batch_count, session_count = len(await db.run(_DELETE_BATCHES, before=before)), 0
    last_id = ""  # A cursor, so that retained sessions are scanned only once.
    while deleted_rows := await db.run(
        _DELETE_SESSIONS, before=before, after=last_id, id=get_min_id_at(before)
    ):
        session_count += len(deleted_rows)
        last_id = max(row["id"] for row in deleted_rows)
    await db.run(_DELETE_TICKS, before=before)
    await task_type_queries.prune_learned_types(db, before)
    return PruneCounts(session_count, batch_count)
