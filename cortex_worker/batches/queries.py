"""SQL for batches and their items, which are sessions."""

from collections import Counter
from collections.abc import AsyncIterator

from sqlalchemy import Boolean, Integer, and_, case, exists, func, null, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.base.errors import TOOL_OUTCOME_UNKNOWN
from cortex_worker.batches.transitions import (
    FAILURE_WINDOW_SIZE,
    SHARED_CAUSES,
    SessionOutcome,
    UnknownOutcomes,
)
from cortex_worker.budgets import queries as budget_queries
from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import (
    NOW,
    Query,
    Row,
    bind_arg,
    bind_column,
    bind_columns,
    get_field_values,
    match_any,
    match_columns,
)
from cortex_worker.db.tables import (
    batch_has_idempotency_key,
    batch_is_open,
    batches,
    is_item,
    is_queued,
    sessions,
    steps,
)
from cortex_worker.models.batches import (
    Batch,
    BatchFilter,
    BatchRecord,
    ItemFilter,
    Result,
    StatusCounts,
)
from cortex_worker.models.common import Page, build_view
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.reports import StatsFilter
from cortex_worker.models.states import BatchStatus, SessionStatus, StepState
from cortex_worker.sessions.queries import journal

_batch_columns = batches.c
_MUTABLE_COLUMNS = (
    *("budget", "status", "error", "plan_session_id", "report_session_id", "looked_at"),
    *("judged_since", "recovered_at", "probe_at", "retry_before", "retry_all", "finished_at"),
)
_INSERT_BATCH = Query(
    insert(batches)
    .values(bind_columns(batches, _batch_columns.keys()) | {"created_at": NOW})
    .on_conflict_do_nothing(
        index_elements=[_batch_columns.user_id, _batch_columns.idempotency_key],
        index_where=batch_has_idempotency_key,
    )
    .returning(_batch_columns.created_at)
)
_BATCH_BY_IDEMPOTENCY_KEY = Query(
    select(batches).where(*match_columns(_batch_columns.user_id, _batch_columns.idempotency_key))
)
_BATCH_BY_ID = Query(select(batches).where(*match_columns(_batch_columns.id)))
_LOCK_BATCH = Query(
    select(batches, NOW.label("now")).where(*match_columns(_batch_columns.id)).with_for_update()
)
_UPDATE_BATCH = Query(
    update(batches)
    .where(*match_columns(_batch_columns.id))
    .values(bind_columns(batches, _MUTABLE_COLUMNS))
)
_is_finished_or_reporting = or_(~batch_is_open, _batch_columns.status == BatchStatus.REPORTING)
# Locks the row even if nothing changes, so the reconciler cannot finish the batch without seeing
# the reopened item.
_REOPEN_BATCH = Query(
    update(batches)
    .where(*match_columns(_batch_columns.id))
    .values(
        status=case(
            (_is_finished_or_reporting, bind_column(_batch_columns.status)),
            else_=_batch_columns.status,
        ),
        error=case((~_is_finished_or_reporting, _batch_columns.error)),
        # An open batch's report session may still be running. Maintenance cancels it by this id.
        report_session_id=case((batch_is_open, _batch_columns.report_session_id)),
        finished_at=null(),
    )
)
_item_exists = exists().where(is_item, sessions.c.batch_id == _batch_columns.id)
_BATCHES_TO_RECONCILE = Query(
    select(_batch_columns.id).where(
        batch_is_open,
        *match_columns(_batch_columns.owner),
        or_(
            _batch_columns.status == BatchStatus.PLANNING,
            _batch_columns.status == BatchStatus.CANCELLING,
            _batch_columns.retry_before.is_not(None),
            _batch_columns.report_session_id.is_not(None),
            _batch_columns.probe_at <= NOW,
            # An item's `finished_at` is slightly earlier than its commit.
            _item_exists.where(sessions.c.finished_at > _batch_columns.looked_at - 1),
            ~_item_exists.where(sessions.c.finished_at.is_(None)),
        ),
    )
)
_ALL_BATCHES = Paginator(select(batches), _batch_columns.id)
_OPEN_BATCHES = Paginator(select(batches).where(batch_is_open), _batch_columns.id)


def _require_batch_row(rows: list[Row], batch_id: str) -> Row:
    if not rows:
        raise build_not_found_error(f"batch {batch_id}")
    return rows[0]


async def create_batch(tx: Connection, batch: BatchRecord) -> BatchRecord:
    """Insert and return `batch`, or return the stored batch that has the same idempotency key."""
    for row in await tx.run(_INSERT_BATCH, **get_field_values(batch)):
        batch.created_at = row["created_at"]
        return batch
    return BatchRecord(**(await tx.run(_BATCH_BY_IDEMPOTENCY_KEY, **get_field_values(batch)))[0])


async def fetch_batch(db: QueryRunner, batch_id: str) -> BatchRecord:
    return BatchRecord(**_require_batch_row(await db.run(_BATCH_BY_ID, id=batch_id), batch_id))


async def lock_batch(tx: Connection, batch_id: str) -> tuple[BatchRecord, float]:
    """Lock the batch's row, and return the batch and the database's current time."""
    row = _require_batch_row(await tx.run(_LOCK_BATCH, id=batch_id), batch_id)
    now = row.pop("now")
    return BatchRecord(**row), now


async def save_batch(tx: Connection, batch: BatchRecord) -> None:
    await tx.run_each(_UPDATE_BATCH, [get_field_values(batch)])


async def reopen_batch(tx: Connection, batch_id: str, status: BatchStatus) -> None:
    await tx.run_each(_REOPEN_BATCH, [{"id": batch_id, "status": status}])


async def find_batches_to_reconcile(db: Database, owner: str) -> list[str]:
    return [row["id"] for row in await db.run(_BATCHES_TO_RECONCILE, owner=owner)]


async def fetch_batch_view(db: Database, batch: BatchRecord) -> Batch:
    [spending_totals] = (await budget_queries.fetch_totals(db, StatsFilter(by=[]), batch.id)).data
    report_session_id = batch.report_session_id
    return build_view(
        Batch,
        batch,
        batch_id=batch.id,
        counts=await count_items_by_status(db, batch.id),
        total_tokens=spending_totals.total_tokens,
        cost_usd=spending_totals.cost_usd,
        report=await fetch_result(db, report_session_id) if report_session_id else None,
        template=batch.order.template,
        metadata=batch.order.metadata,
    )


async def find_batches(db: Database, filters: BatchFilter) -> Page[Batch]:
    rows, cursor = await (_OPEN_BATCHES if filters.unfinished else _ALL_BATCHES).fetch_page(
        db, **dict(filters)
    )
    return Page(
        data=[await fetch_batch_view(db, BatchRecord(**row)) for row in rows], next_cursor=cursor
    )


_session_columns = sessions.c
_item_conditions = (is_item, *match_columns(_session_columns.batch_id))
_finished_at_argument, _limit_argument = (
    bind_column(_session_columns.finished_at),
    bind_arg("limit", Integer),
)
_ITEM_COUNTS = Query(
    select(_session_columns.status, func.count().label("count"))
    .where(*_item_conditions)
    .group_by(_session_columns.status)
)
_UNFINISHED_ITEMS = Query(
    select(_session_columns.id)
    .where(*_item_conditions, _session_columns.finished_at.is_(None))
    # Index order; `queued` sorts last.
    .order_by(_session_columns.finished_at.desc(), _session_columns.status.desc())
    .limit(_limit_argument)
)
_incomplete_conditions = (
    *_item_conditions,
    _session_columns.finished_at <= _finished_at_argument,
    _session_columns.status != SessionStatus.COMPLETED,
)
_descendant_columns = sessions.alias("descendant").c
_is_unknown_descendant = and_(
    _descendant_columns.root_id == _session_columns.id,
    _descendant_columns.cause == TOOL_OUTCOME_UNKNOWN,
)
# A count instead of EXISTS, for which PostgreSQL may scan the whole `sessions` table.
_has_unknown_outcome = or_(
    func.coalesce(_session_columns.cause, "") == TOOL_OUTCOME_UNKNOWN,
    select(func.count()).where(_is_unknown_descendant).scalar_subquery() > 0,
)
_UNKNOWN_OUTCOMES = Query(
    select(_session_columns.id).where(*_incomplete_conditions, _has_unknown_outcome)
)
_UNKNOWN_HANDOFFS = Query(
    select(_session_columns.id, _descendant_columns.parent_step).where(
        match_any(_session_columns.id, "ids"),
        _is_unknown_descendant,
        _descendant_columns.parent_id == _session_columns.id,
    )
)
_ERRORS_BEFORE_CANCEL = Query(
    select(_session_columns.id, steps.c.error)
    .join_from(sessions, steps)
    .where(
        *_incomplete_conditions, _session_columns.cause.is_(None), steps.c.state == StepState.FAILED
    )
)
_ITEMS_CHANGED_SINCE = [
    Query(select(_session_columns.id).where(*_item_conditions, condition).limit(1))
    for condition in (
        _session_columns.finished_at.is_(None),
        _session_columns.finished_at > _finished_at_argument,
    )
]
_ITEMS_TO_RETRY = Query(
    select(_session_columns.id)
    .where(*_incomplete_conditions, ~_has_unknown_outcome)
    .where(
        or_(bind_arg("all", Boolean), *(_session_columns.cause == cause for cause in SHARED_CAUSES))
    )
    .limit(_limit_argument)
)
_FIRST_QUEUED_ITEM = Query(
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
    .limit(1)
)
_LATEST_OUTCOMES = Query(
    select(*(_session_columns[name] for name in SessionOutcome._fields))
    .where(
        *_item_conditions,
        _session_columns.finished_at > _finished_at_argument,
        _session_columns.status != SessionStatus.CANCELLED,
    )
    .order_by(_session_columns.finished_at.desc())
    .limit(FAILURE_WINDOW_SIZE)
)
_select_results = select(
    *(
        _session_columns.id,
        _session_columns.custom_id,
        _session_columns.status,
        _session_columns.request,
        _session_columns.response,
        _session_columns.error,
        _session_columns.report,
        _session_columns.metadata,
    ),
    (_session_columns.finished_at - _session_columns.started_at).label("seconds"),
)
_ITEM_RESULTS = Paginator(
    _select_results.where(*_item_conditions), _session_columns.id, is_ascending=True
)
_SESSION_RESULT = Query(_select_results.where(*match_columns(_session_columns.id)))


async def count_items_by_status(db: QueryRunner, batch_id: str) -> StatusCounts:
    return Counter(
        {row["status"]: row["count"] for row in await db.run(_ITEM_COUNTS, batch_id=batch_id)}
    )


async def find_unfinished_items(db: QueryRunner, batch_id: str, limit: int) -> list[str]:
    """Return the ids of up to `limit` unfinished items, with started items before queued ones."""
    return [row["id"] for row in await db.run(_UNFINISHED_ITEMS, batch_id=batch_id, limit=limit)]


async def find_items_to_retry(db: QueryRunner, batch: BatchRecord, limit: int) -> list[str]:
    retry_arguments = {"finished_at": batch.retry_before, "all": batch.retry_all}
    return [
        row["id"]
        for row in await db.run(_ITEMS_TO_RETRY, batch_id=batch.id, limit=limit, **retry_arguments)
    ]


async def find_unknown_outcomes(db: QueryRunner, batch: BatchRecord) -> UnknownOutcomes:
    """Return the incomplete items with `tool_outcome_unknown` on a task or a descendant.

    The result is in input order, and includes only items that finished by `batch.retry_before`. A
    cancelled session has no `cause`, and a step's `error` may be encrypted, so the errors of
    cancelled items are compared here and not in SQL.
    """
    arguments = {"batch_id": batch.id, "finished_at": batch.retry_before}
    session_ids = {row["id"] for row in await db.run(_UNKNOWN_OUTCOMES, **arguments)}
    for row in await db.run(_ERRORS_BEFORE_CANCEL, **arguments):
        if row["error"] and row["error"].code == TOOL_OUTCOME_UNKNOWN:
            session_ids.add(row["id"])
    step_names: dict[str, set[str]] = {session_id: set() for session_id in sorted(session_ids)}
    for row in await db.run(_UNKNOWN_HANDOFFS, ids=list(session_ids)):
        step_names[row["id"]].add(row["parent_step"])
    return step_names


async def has_changed_since(db: QueryRunner, batch_id: str, timestamp: float) -> bool:
    """Return whether any item is unfinished, or finished after `timestamp`."""
    arguments = {"batch_id": batch_id, "finished_at": timestamp}
    return any(await db.run_all([(query, arguments) for query in _ITEMS_CHANGED_SINCE]))


async def find_first_queued_item(db: QueryRunner, batch: BatchRecord) -> list[str]:
    queue_key = {"owner": batch.owner, "user_id": batch.user_id, "priority": batch.order.priority}
    return [row["id"] for row in await db.run(_FIRST_QUEUED_ITEM, **queue_key, lane=batch.id)]


async def fetch_latest_outcomes(db: QueryRunner, batch: BatchRecord) -> list[SessionOutcome]:
    rows = await db.run(_LATEST_OUTCOMES, batch_id=batch.id, finished_at=batch.judged_since)
    return [SessionOutcome(**row) for row in rows]


async def stream_results(db: QueryRunner, batch_id: str) -> AsyncIterator[list[Result]]:
    """Yield pages of item results in input order."""
    async for rows in _ITEM_RESULTS.iterate_pages(db, batch_id=batch_id):
        yield await _build_results(db, rows)


async def find_items(db: QueryRunner, batch_id: str, filters: ItemFilter) -> Page[Result]:
    rows, cursor = await _ITEM_RESULTS.fetch_page(
        db, broad=["status"], batch_id=batch_id, **dict(filters)
    )
    return Page(data=await _build_results(db, rows), next_cursor=cursor)


async def fetch_result(db: QueryRunner, session_id: str) -> Result | None:
    return next(iter(await _build_results(db, await db.run(_SESSION_RESULT, id=session_id))), None)


async def _build_results(db: QueryRunner, rows: list[Row]) -> list[Result]:
    usage = await journal.fetch_usage(db, [row["id"] for row in rows])
    return [
        Result(
            **row,
            session_id=row["id"],
            validation_score=row["report"] and row["report"].composite_score,
            duration_seconds=row["seconds"] and round(row["seconds"], 3),
            total_tokens=usage[row["id"]].total_tokens,
            cost_usd=usage[row["id"]].cost_usd,
        )
        for row in rows
    ]
