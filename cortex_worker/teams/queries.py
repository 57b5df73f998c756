"""Queries for each user's ants."""

from sqlalchemy import exists, func, select, update
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.base.errors import Conflict
from cortex_worker.db.connection import Connection, QueryRunner
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import NOW, Query, Row, bind_columns, match_columns
from cortex_worker.db.tables import ants, sessions
from cortex_worker.models.common import Page
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.teams import Ant, AntSpec

ANTS_LOCK_ID = 0x636F7274_0010
_ant_columns, _session_columns = ants.c, sessions.c
_matches_ant = match_columns(_ant_columns.user_id, _ant_columns.name)
_is_working = exists().where(
    _session_columns.user_id == _ant_columns.user_id,
    _session_columns.ant == _ant_columns.name,
    _session_columns.finished_at.is_(None),
)
_select_ants = select(ants, _is_working.label("is_working"))
_insert_ant = insert(ants).values(
    bind_columns(ants, ("user_id", "name", "spec", "hatched_by")) | {"created_at": NOW}
)
_UPSERT_ANT = Query(
    _insert_ant.on_conflict_do_update(
        index_elements=ants.primary_key,
        set_={
            column.name: _insert_ant.excluded[column.name]
            for column in _ant_columns
            if not column.primary_key
        },
    )
)
_SELECT_ANT, _ANT_PAGINATOR = (
    Query(_select_ants.where(*_matches_ant)),
    Paginator(_select_ants, _ant_columns.name, is_ascending=True),
)
_SELECT_ACTIVE_NAMES = Query(
    select(_ant_columns.name).where(
        *match_columns(_ant_columns.user_id),
        _ant_columns.hatched_by.is_(None),
        _ant_columns.stopped_at.is_(None),
    )
)
_STOP_ANT = Query(
    update(ants)
    .where(*_matches_ant, _ant_columns.stopped_at.is_(None))
    .values(stopped_at=NOW)
    .returning(_ant_columns.name)
)
_matches_ant_sessions = match_columns(_session_columns.user_id, _session_columns.ant)
_COUNT_SESSIONS = Query(
    select(_session_columns.status, func.count().label("count"))
    .where(*_matches_ant_sessions)
    .group_by(_session_columns.status)
)
_SELECT_UNFINISHED_SESSIONS = Query(
    select(_session_columns.id).where(
        *_matches_ant_sessions, _session_columns.finished_at.is_(None)
    )
)


def _build_ant(row: Row) -> Ant:
    spec, is_working = row.pop("spec"), row.pop("is_working")
    status = "stopped" if row["stopped_at"] else "working" if is_working else "idle"
    return Ant.model_validate(dict(spec) | row | {"status": status})


async def upsert_ant(
    tx: Connection, user_id: str, spec: AntSpec, hatched_by: str | None = None
) -> None:
    await tx.run(_UPSERT_ANT, user_id=user_id, name=spec.name, spec=spec, hatched_by=hatched_by)


async def fetch_ant(db: QueryRunner, user_id: str, name: str) -> Ant:
    for row in await db.run(_SELECT_ANT, user_id=user_id, name=name):
        return _build_ant(row)
    raise build_not_found_error(f"ant {name}")


async def require_active_ant(db: QueryRunner, user_id: str, name: str) -> None:
    if any(row["stopped_at"] for row in await db.run(_SELECT_ANT, user_id=user_id, name=name)):
        message = f"The ant '{name}' has been stopped. Hatch it again, and resume."
        raise Conflict(message, code="ant_stopped")


async def list_ants(db: QueryRunner, user_id: str, limit: int, cursor: str | None) -> Page[Ant]:
    rows, cursor = await _ANT_PAGINATOR.fetch_page(db, limit, user_id=user_id, cursor=cursor)
    return Page(data=list(map(_build_ant, rows)), next_cursor=cursor)


async def list_active_names(db: QueryRunner, user_id: str) -> list[str]:
    """Return the names of the unstopped ants that the user, not a session, hatched."""
    return [row["name"] for row in await db.run(_SELECT_ACTIVE_NAMES, user_id=user_id)]


async def stop_ant(tx: Connection, user_id: str, name: str) -> bool:
    return bool(await tx.run(_STOP_ANT, user_id=user_id, name=name))


async def count_sessions_by_status(db: QueryRunner, user_id: str, name: str) -> dict[str, int]:
    return {
        row["status"]: row["count"]
        for row in await db.run(_COUNT_SESSIONS, user_id=user_id, ant=name)
    }


async def list_unfinished_session_ids(db: QueryRunner, user_id: str, name: str) -> list[str]:
    return [
        row["id"] for row in await db.run(_SELECT_UNFINISHED_SESSIONS, user_id=user_id, ant=name)
    ]
