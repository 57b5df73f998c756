"""Read-only SQL for threads, throughput and a step's calls.

These queries have no indexes of their own, so they add no write cost to a running session.
"""

from collections import defaultdict

from sqlalchemy import BigInteger, Text, cast, func, or_, select, union_all

from cortex_worker.base.ids import get_min_id_at
from cortex_worker.db.connection import Database
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import Query, bind_arg, bind_column, match_any
from cortex_worker.db.tables import (
    batch_is_open,
    batches,
    is_item,
    is_root,
    ledger,
    sessions,
)
from cortex_worker.models.common import Page
from cortex_worker.models.reports import TITLE_CHARS, Activity, ActivityFilter, Thread, ThreadFilter
from cortex_worker.models.states import SessionStatus

_session_columns = sessions.c
_LEDGER_LOOKBACK_SECONDS = 86_400

_threads = (
    select(_session_columns.thread_id, _session_columns.user_id, func.count().label("turns"))
    .add_columns(
        func.min(_session_columns.id).label("first"), func.max(_session_columns.id).label("last")
    )
    .where(_session_columns.thread_id.is_not(None))
    .group_by(_session_columns.thread_id, _session_columns.user_id)
    .subquery()
)
_LIST_THREADS = Paginator(select(_threads), _threads.c.last)
_TURNS_BY_ID = Query(
    select(
        _session_columns.id,
        _session_columns.request,
        _session_columns.status,
        _session_columns.created_at,
    ).where(match_any(_session_columns.id, "ids"))
)

_start_time = bind_arg("start", BigInteger)
_period = (cast(_session_columns.finished_at, BigInteger) - _start_time) // bind_arg(
    "step", BigInteger
)
_finished_in_range = select(_period.label("period"), _session_columns.status).where(
    _session_columns.finished_at >= bind_column(_session_columns.finished_at),
    _session_columns.user_id == func.coalesce(bind_arg("user_id", Text), _session_columns.user_id),
)
# The ledger lists, in time order, each non-batch session that was submitted, answered or resumed.
_recently_audited_ids = select(ledger.c.subject).where(
    ledger.c.id >= bind_column(ledger.c.id, "first")
)
_recent_batches = select(batches.c.id).where(
    or_(batch_is_open, batches.c.finished_at >= bind_column(_session_columns.finished_at))
)
_finished_sessions = union_all(
    _finished_in_range.where(~is_item, is_root, _session_columns.id.in_(_recently_audited_ids)),
    _finished_in_range.where(is_item, _session_columns.batch_id.in_(_recent_batches)),
).subquery()
_ACTIVITY = Query(
    select(_finished_sessions, func.count().label("count"))
    .group_by(*_finished_sessions.c)
    .order_by(_finished_sessions.c.period)
)


async def find_threads(db: Database, filters: ThreadFilter) -> Page[Thread]:
    rows, cursor = await _LIST_THREADS.fetch_page(db, **dict(filters))
    session_ids = [row[column] for row in rows for column in ("first", "last")]
    turns = {turn["id"]: turn for turn in await db.run(_TURNS_BY_ID, ids=session_ids)}
    data = [
        Thread(
            **row,
            title=first_turn["request"][:TITLE_CHARS],
            status=last_turn["status"],
            last_at=last_turn["created_at"],
        )
        for row in rows
        if (first_turn := turns.get(row["first"]))
        and (last_turn := turns.get(row["last"]))  # Unless pruned.
    ]
    return Page(data=data, next_cursor=cursor)


async def fetch_activity(db: Database, filters: ActivityFilter) -> list[Activity]:
    start = filters.start_timestamp
    first_ledger_id = get_min_id_at(start - _LEDGER_LOOKBACK_SECONDS)
    counts: defaultdict[int, dict[SessionStatus, int]] = defaultdict(dict)
    for row in await db.run(
        _ACTIVITY, **dict(filters), start=start, finished_at=start, first=first_ledger_id
    ):
        counts[start + row["period"] * filters.step][row["status"]] = row["count"]
    return [
        Activity(start=period_start, counts=status_counts)
        for period_start, status_counts in counts.items()
    ]
