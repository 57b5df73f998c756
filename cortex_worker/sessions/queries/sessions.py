"""SQL for creating sessions, and for reading them as records, snapshots and API views."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import FromClause, Integer, case, literal, null, select, true
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.audit import queries as audit_queries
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
from cortex_worker.db.tables import events, has_idempotency_key, is_root, sessions, steps
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.common import Page
from cortex_worker.models.events import Event
from cortex_worker.models.files import File
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.records import SessionRecord, Step
from cortex_worker.models.sessions import Session, SessionFilter, SessionSummary
from cortex_worker.models.states import SessionStatus, StepKind
from cortex_worker.sessions.queries import admission_queue, files, journal

_session_columns = sessions.c


class SessionSnapshot(NamedTuple):
    status: SessionStatus
    event_count: int
    owner: str
    user_id: str
    batch_id: str | None
    root_id: str | None


_session_insert = insert(sessions).values(
    bind_columns(sessions, _session_columns.keys()) | {"created_at": NOW, "changed_at": NOW}
)


def _build_start_event_insert(*sources: FromClause) -> Any:
    event = select(
        bind_column(_session_columns.id), literal(1), bind_column(events.c.body)
    ).select_from(*sources)
    return insert(events).from_select(events.c.keys(), event.where(true()))


_CREATE_SESSION = Query(
    _session_insert.on_conflict_do_nothing(
        index_elements=["user_id", "idempotency_key"], index_where=has_idempotency_key
    ).returning(_session_columns.created_at),
    lambda session_insert: _build_start_event_insert(session_insert).returning(events.c.session_id),
    audit_queries.build_insert,
    lambda ledger_insert: admission_queue.build_resize_upsert(literal(1), ledger_insert),
)
_INSERT_SESSION, _INSERT_START_EVENT = Query(_session_insert), Query(_build_start_event_insert())
_SESSION_BY_IDEMPOTENCY_KEY = Query(
    select(_session_columns.id, _session_columns.fingerprint).where(
        *match_columns(_session_columns.user_id, _session_columns.idempotency_key)
    )
)
_INSERT_SESSION_IF_ABSENT = Query(
    _session_insert.on_conflict_do_nothing().returning(_session_columns.id)
)
_LIST_ALL = Paginator(select(sessions), _session_columns.id)
_LIST_ROOTS = Paginator(select(sessions).where(is_root), _session_columns.id)
_LIST_NON_BATCH_ROOTS = Paginator(
    select(sessions).where(is_root, _session_columns.batch_id.is_(None)), _session_columns.id
)
_SESSION_BY_ID = Query(select(sessions).where(*match_columns(_session_columns.id)))
_SNAPSHOT_BY_ID = Query(
    select(*(_session_columns[name] for name in SessionSnapshot._fields)).where(
        *match_columns(_session_columns.id)
    )
)
_EARLIER_TURNS = Query(
    select(_session_columns.request, _session_columns.response, _session_columns.status)
    .where(
        *match_columns(_session_columns.user_id, _session_columns.thread_id),
        _session_columns.id < bind_column(_session_columns.id),
        _session_columns.response.is_not(None),
    )
    .order_by(_session_columns.id.desc())
    .limit(bind_arg("limit", Integer))
)

# Task outputs can be large, and most readers do not need them.
STEP_COLUMNS_WITHOUT_TASK_OUTPUT = [
    case((steps.c.kind != StepKind.TASK, column), else_=null()).label("output")
    if column is steps.c.output
    else column
    for column in steps.c
]
_STEPS_BY_VIEW = {
    view: Query(
        select(*columns).where(match_any(steps.c.session_id, "ids")).order_by(steps.c.position)
    )
    for view, columns in (
        (Session, list(steps.c)),
        (SessionSummary, STEP_COLUMNS_WITHOUT_TASK_OUTPUT),
    )
}


def require_session_row(rows: list[Row], session_id: str) -> Row:
    if not rows:
        raise build_not_found_error(f"session {session_id}")
    return rows[0]


async def create_session(
    db: Database,
    session: SessionRecord,
    start_event: Event,
    audit_entry: AuditEntry,
    input_files: Sequence[tuple[File, str | None]],
) -> bool:
    """Store `session` with its start event, audit entry and files, and add it to its queue.

    Return False, and store nothing, if its idempotency key is already in use.
    """
    values = (
        get_field_values(session) | audit_queries.build_row(audit_entry) | {"body": start_event}
    )
    if not input_files:
        rows = await db.run(_CREATE_SESSION, **values)
    else:
        async with db.transaction() as tx:
            for file, text in (
                input_files if (rows := await tx.run(_CREATE_SESSION, **values)) else ()
            ):
                await files.insert_input_file(tx, session.id, file, text)
    if rows:
        session.created_at = rows[0]["created_at"]
    return bool(rows)


async def create_sessions(tx: Connection, records: Iterable[SessionRecord]) -> None:
    """Store queued sessions. The queue rows are updated last, to keep their locks short."""
    queue_sizes: Counter[Any] = Counter()
    remaining = iter(records)
    while chunk := list(islice(remaining, 1000)):
        await tx.run_each(_INSERT_SESSION, map(get_field_values, chunk))
        await tx.run_each(
            _INSERT_START_EVENT,
            ({"id": record.id, "body": record.build_start_event()} for record in chunk),
        )
        queue_sizes.update(map(admission_queue.get_session_key, chunk))
    for queue_key, size in queue_sizes.items():
        await admission_queue.resize_queue(tx, queue_key, size)


async def insert_running_session(tx: Connection, session: SessionRecord) -> bool:
    """Store a session that bypasses admission. Return False if it already exists."""
    if is_inserted := bool(await tx.run(_INSERT_SESSION_IF_ABSENT, **get_field_values(session))):
        await tx.run(_INSERT_START_EVENT, id=session.id, body=session.build_start_event())
    return is_inserted


async def fetch_by_idempotency_key(db: Database, user_id: str, key: str | None) -> tuple[str, str]:
    """Return the id and fingerprint of the session with the idempotency key `key`."""
    [row] = await db.run(_SESSION_BY_IDEMPOTENCY_KEY, user_id=user_id, idempotency_key=key)
    return row["id"], row["fingerprint"]


async def fetch_snapshot(db: Database, session_id: str) -> SessionSnapshot:
    return SessionSnapshot(
        **require_session_row(await db.run(_SNAPSHOT_BY_ID, id=session_id), session_id)
    )


async def find_session_record(db: Database, session_id: str) -> SessionRecord | None:
    return next((SessionRecord(**row) for row in await db.run(_SESSION_BY_ID, id=session_id)), None)


async def fetch_record(db: QueryRunner, session_id: str) -> SessionRecord:
    return SessionRecord(
        **require_session_row(await db.run(_SESSION_BY_ID, id=session_id), session_id)
    )


async def fetch_earlier_turns(
    db: Database, user_id: str, thread_id: str, before_session_id: str, limit: int
) -> list[tuple[str, str]]:
    rows = await db.run(
        _EARLIER_TURNS, user_id=user_id, thread_id=thread_id, id=before_session_id, limit=limit
    )
    prefixes = {SessionStatus.PARTIAL: "[This answer was only partial.]\n"}
    return [
        (row["request"], prefixes.get(row["status"], "") + row["response"])
        for row in reversed(rows)
    ]


async def fetch_session(db: Database, session_id: str) -> Session:
    return await fetch_view(db, Session, session_id)


async def fetch_view[View: SessionSummary](db: Database, view: type[View], session_id: str) -> View:
    async with db.connect() as connection:
        row = require_session_row(await connection.run(_SESSION_BY_ID, id=session_id), session_id)
        [session] = await _build_views(connection, view, [row])
    return session


def _get_unselective_columns(filters: SessionFilter) -> tuple[str, ...]:
    """Return the columns in `filters` whose indexes the query planner should not use.

    Nearly all sessions are completed, and one user may own nearly all of them.
    """
    if filters.ant:
        return ("status",)
    if filters.batch_id or filters.schedule or filters.parent_id:
        return "status", "user_id"
    if filters.thread_id or (filters.user_id and filters.status is SessionStatus.COMPLETED):
        return ("status",)
    return ("user_id",) if filters.status else ()


async def find_sessions(db: Database, filters: SessionFilter) -> Page[SessionSummary]:
    async with db.connect() as connection:
        listing = (
            _LIST_ALL
            if filters.parent_id or filters.ant
            else _LIST_NON_BATCH_ROOTS
            if filters.single
            else _LIST_ROOTS
        )
        rows, cursor = await listing.fetch_page(
            connection, broad=_get_unselective_columns(filters), **dict(filters)
        )
        return Page(data=await _build_views(connection, SessionSummary, rows), next_cursor=cursor)


async def _build_views[View: SessionSummary](
    db: QueryRunner, view: type[View], rows: Sequence[Row]
) -> list[View]:
    session_ids = [row["id"] for row in rows]
    reads = [(query, {"ids": session_ids}) for query in (_STEPS_BY_VIEW[view], files.FILE_INFOS)]
    step_rows, file_rows, spend_rows = await db.run_all(
        [*reads, await journal.build_spends_call(db, session_ids)]
    )
    steps_by_session = defaultdict(list)
    for row in step_rows:
        steps_by_session[row["session_id"]].append(Step(**row))
    usage, infos = (
        journal.sum_usage_by_session(spend_rows, session_ids),
        files.group_infos_by_session(file_rows),
    )
    return [
        view.from_record(
            SessionRecord(**row), steps_by_session[row["id"]], usage[row["id"]], infos[row["id"]]
        )
        for row in rows
    ]
