"""SQL for reports across sessions.

Labels and questions may be encrypted, so callers filter rows.
"""

from collections.abc import AsyncIterator, Callable
from functools import cache

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Double, Text, cast, func, select, union

from cortex_worker.base.ids import get_min_id_at
from cortex_worker.db.connection import Database
from cortex_worker.db.pagination import Paginator, RowSelect
from cortex_worker.db.query import Query, Row, bind_arg, bind_column, match_columns
from cortex_worker.db.tables import (
    batch_is_open,
    batches,
    is_active,
    is_root,
    is_unsuccessful,
    is_waiting,
    schedules,
    sessions,
    steps,
    tick_did_not_run,
    ticks,
)
from cortex_worker.models.reports import SummaryFilter, WorkItem
from cortex_worker.models.states import BatchStatus, SessionStatus

_session_columns, _step_columns, _batch_columns, _tick_columns = (
    sessions.c,
    steps.c,
    batches.c,
    ticks.c,
)
_start_argument = bind_arg("start", Double)
_SESSION_PAGE_SIZE = 2000


@cache
def _build_count_query(has_labels: bool, filter_columns: tuple[str, ...]) -> Query:
    """Build the query that counts sessions by status.

    With `has_labels` it also groups by `metadata` and reads one page, because every session's
    metadata may differ.
    """
    statement = select(_session_columns.id, _session_columns.status).where(
        is_root,
        _session_columns.id > bind_column(_session_columns.id),
        *match_columns(*(_session_columns[name] for name in filter_columns)),
    )
    if has_labels:
        statement = (
            statement.add_columns(_session_columns.metadata)
            .order_by(_session_columns.id)
            .limit(_SESSION_PAGE_SIZE)
        )
    id_column, *group_columns = statement.subquery().c
    return Query(
        select(
            *group_columns, func.count().label("count"), func.max(id_column).label("last")
        ).group_by(*group_columns)
    )


async def stream_session_counts(
    db: Database, filters: SummaryFilter
) -> AsyncIterator[tuple[SessionStatus, dict[str, JsonValue], int]]:
    """Yield (status, metadata, session count).

    The same status and metadata may be yielded again.
    """
    has_labels, last_id = bool(filters.by or filters.label), get_min_id_at(filters.start_timestamp)
    query = _build_count_query(has_labels, ("user_id",) * bool(filters.user_id))
    while rows := await db.run(query, id=last_id, user_id=filters.user_id):
        for row in rows:
            yield row["status"], row.get("metadata", {}), row["count"]
        if not has_labels:
            return
        last_id = max(row["last"] for row in rows)


class WorkSource:
    """A query for one category of work that may need a person's attention."""

    def __init__(
        self, rows: RowSelect, key: ColumnElement[str], build_work_item: Callable[[Row], WorkItem]
    ) -> None:
        key = key.label("key")
        self._listing, self._build_work_item = (
            Paginator(rows.add_columns(key), key),
            build_work_item,
        )

    async def stream_work_items(
        self, db: Database, user_id: str | None, since: float, cursor: str | None
    ) -> AsyncIterator[tuple[str, WorkItem]]:
        filters = {"user_id": user_id, "start": since, "cursor": cursor}
        async for row in self._listing.iterate_rows(db, broad=["user_id"], **filters):
            yield row["key"], self._build_work_item(row)


def _build_waiting_item(row: Row) -> WorkItem:
    question = row["question"]
    status = "waiting" if question.kind == "external" and not question.blocked else "blocked"
    question_fields = question.model_dump(include=set(WorkItem.model_fields))
    return WorkItem(
        **row, **question_fields, status=status, what=question.question, inputs=question.arguments
    )


# A tool's question can be open while its step runs. Each half of the union has an index.
_sessions_with_open_steps = union(
    *(
        select(_step_columns.session_id).where(condition).correlate(None)
        for condition in (is_waiting, is_active)
    )
)
WAITING_TASKS = WorkSource(
    select(
        _step_columns.session_id, _step_columns.question, _step_columns.started_at.label("since")
    )
    .add_columns(
        _session_columns.user_id,
        _session_columns.batch_id,
        _session_columns.schedule,
        _session_columns.metadata,
    )
    .join_from(steps, sessions)
    .where(
        _step_columns.session_id.in_(_sessions_with_open_steps),
        _step_columns.question.is_not(None),
        _step_columns.started_at >= _start_argument,
    )
    .where(is_root),  # A child's question is also asked by its parent.
    _step_columns.session_id + _step_columns.name,
    _build_waiting_item,
)
PAUSED_BATCHES = WorkSource(
    select(
        _batch_columns.id.label("batch_id"),
        _batch_columns.created_at.label("since"),
        _batch_columns.order,
        _batch_columns.total,
    )
    .add_columns(
        _batch_columns.user_id, _batch_columns.schedule, _batch_columns.status, _batch_columns.error
    )
    .where(
        batch_is_open,
        _batch_columns.status == BatchStatus.PAUSED,
        _batch_columns.created_at >= _start_argument,
    ),
    _batch_columns.id,
    lambda row: WorkItem(**row, what=f"{row['total']:,} items", metadata=row["order"].metadata),
)
FAILED_SESSIONS = WorkSource(
    select(
        _session_columns.id.label("session_id"),
        _session_columns.finished_at.label("since"),
        _session_columns.request.label("what"),
    )
    .add_columns(
        _session_columns.user_id,
        _session_columns.batch_id,
        _session_columns.schedule,
        _session_columns.status,
        _session_columns.error,
        _session_columns.metadata,
    )
    .where(is_unsuccessful, is_root, _session_columns.finished_at >= _start_argument),
    _session_columns.id,
    lambda row: WorkItem(**row),
)
UNRUN_TICKS = WorkSource(
    select(
        _tick_columns.schedule,
        _tick_columns.scheduled_for.label("since"),
        _tick_columns.state.label("status"),
        _tick_columns.error,
    )
    .add_columns(("system:" + _tick_columns.schedule).label("user_id"), schedules.c.timing)
    .join_from(ticks, schedules, schedules.c.name == _tick_columns.schedule)
    .where(tick_did_not_run, _tick_columns.scheduled_for >= _start_argument),
    cast(_tick_columns.scheduled_for, Text) + ":" + _tick_columns.schedule,
    lambda row: WorkItem(**row, what=row["timing"].request or "", metadata=row["timing"].metadata),
)
