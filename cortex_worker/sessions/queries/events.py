"""SQL for reading events. An event is inserted in the transaction of the change it reports."""

from collections.abc import Iterable

from sqlalchemy import select

from cortex_worker.db.connection import QueryRunner
from cortex_worker.db.query import Query, bind_column, match_any, match_columns
from cortex_worker.db.tables import events, sessions
from cortex_worker.models.events import Event, copy_with_id

_EVENTS_AFTER_ID = Query(
    select(events.c.id, events.c.body)
    .where(*match_columns(events.c.session_id), events.c.id > bind_column(events.c.id))
    .order_by(events.c.id)
    .limit(200)
)
_session_columns = sessions.c
_UNFINISHED_EVENT_COUNTS = Query(
    select(_session_columns.id, _session_columns.event_count).where(
        match_any(_session_columns.id, "ids"), _session_columns.finished_at.is_(None)
    )
)


async def fetch_page_after(db: QueryRunner, session_id: str, last_event_id: int) -> list[Event]:
    rows = await db.run(_EVENTS_AFTER_ID, session_id=session_id, id=last_event_id)
    return [copy_with_id(row["body"], row["id"]) for row in rows]


async def fetch_unfinished_event_counts(
    db: QueryRunner, session_ids: Iterable[str]
) -> dict[str, int]:
    return {
        row["id"]: row["event_count"]
        for row in await db.run(_UNFINISHED_EVENT_COUNTS, ids=list(session_ids))
    }
