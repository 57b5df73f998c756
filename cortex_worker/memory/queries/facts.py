"""SQL for a user's facts. Writers are serialized, so fact ids increase in commit order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Integer, delete, select

from cortex_worker.base.ids import get_min_id_at
from cortex_worker.db.connection import Connection, Database, QueryCall, QueryRunner
from cortex_worker.db.pagination import Paginator, run_with_custom_plan
from cortex_worker.db.query import Query, Row, bind_arg, bind_column, match_any, match_columns
from cortex_worker.db.tables import fact_is_current, facts
from cortex_worker.models.common import Page
from cortex_worker.models.memory import Change, ChangeFilter, Fact, FactFilter
from cortex_worker.sessions.queries import locking

# Per transaction, so that other writers are not blocked for long.
ERASE_CHUNK_SIZE = 2000
_fact_columns = facts.c
_select_user_facts = select(facts).where(*match_columns(_fact_columns.user_id))


def _build_newest_query(*conditions: Any) -> Query:
    return Query(
        _select_user_facts.where(*conditions)
        .order_by(_fact_columns.id.desc())
        .limit(bind_arg("limit", Integer))
    )


_FACTS_BY_ID = Query(_select_user_facts.where(match_any(_fact_columns.id, "ids")))
_NEWEST_IN_SCOPE = _build_newest_query(*match_columns(_fact_columns.place), fact_is_current)
_NEWEST_IN_THREAD = _build_newest_query(*match_columns(_fact_columns.thread_id), fact_is_current)
_EARLIER_VALUES = _build_newest_query(
    *match_columns(_fact_columns.first_id), _fact_columns.id < bind_column(_fact_columns.id)
)
_ALL_FACTS = Paginator(select(facts), _fact_columns.id)
_CURRENT_FACTS = Paginator(select(facts).where(fact_is_current), _fact_columns.id)
_FACTS_ASCENDING = Paginator(select(facts), _fact_columns.id, is_ascending=True)
_delete_user_facts = (
    delete(facts).where(*match_columns(_fact_columns.user_id)).returning(_fact_columns.id)
)
_ERASE_FACT = Query(
    _delete_user_facts.where(
        *match_columns(_fact_columns.first_id), _fact_columns.id <= bind_column(_fact_columns.id)
    )
)
_OLDEST_IDS = Query(
    select(_fact_columns.id)
    .where(*match_columns(_fact_columns.user_id))
    .order_by(_fact_columns.id)
    .limit(bind_arg("limit", Integer))
)
_ERASE_UP_TO = Query(_delete_user_facts.where(_fact_columns.id <= bind_column(_fact_columns.id)))


def build_fact(row: Row) -> Fact:
    return Fact(**row | dict(row["statement"]))


def build_lock_call(user_id: str, *session_ids: str) -> QueryCall:
    return locking.build_lock_call([f"memory of {user_id}", *session_ids])


async def fetch_facts(db: QueryRunner, user_id: str, fact_ids: Sequence[str]) -> list[Fact]:
    """Return the facts that still exist, in the order of `fact_ids`."""
    if not fact_ids:
        return []
    [rows] = await run_with_custom_plan(
        db, [(_FACTS_BY_ID, {"user_id": user_id, "ids": list(fact_ids)})]
    )
    rows_by_id = {row["id"]: row for row in rows}
    return [build_fact(rows_by_id[fact_id]) for fact_id in fact_ids if fact_id in rows_by_id]


async def fetch_newest_facts(
    db: QueryRunner, user_id: str, thread_id: str | None, scope_keys: Sequence[str], limit: int
) -> list[list[Fact]]:
    """Return a list of the thread's newest facts, then one list for each of `scope_keys`."""
    arguments = {"user_id": user_id, "thread_id": thread_id, "limit": limit}
    calls = [
        (_NEWEST_IN_THREAD, arguments),
        *((_NEWEST_IN_SCOPE, arguments | {"place": scope_key}) for scope_key in scope_keys),
    ]
    return [list(map(build_fact, rows)) for rows in await db.run_all(calls)]


async def fetch_earlier_values(
    db: QueryRunner, later_facts: Sequence[Fact], limit: int
) -> dict[str, list[Fact]]:
    """Return the earlier values, newest first, of each changed fact in `later_facts`, by id."""
    changed_facts = [fact for fact in later_facts if fact.id != fact.first_id]
    calls = [(_EARLIER_VALUES, dict(fact, limit=limit)) for fact in changed_facts]
    row_lists = await db.run_all(calls) if calls else []
    return {
        fact.id: list(map(build_fact, rows))
        for fact, rows in zip(changed_facts, row_lists, strict=True)
    }


async def find_facts(db: Database, filters: FactFilter) -> Page[Fact]:
    rows, cursor = await (_ALL_FACTS if filters.history else _CURRENT_FACTS).fetch_page(
        db, **dict(filters)
    )
    return Page(data=list(map(build_fact, rows)), next_cursor=cursor)


async def find_changes(db: Database, filters: ChangeFilter) -> Page[Change]:
    start_cursor = filters.cursor or get_min_id_at(filters.since.timestamp())
    rows, cursor = await _FACTS_ASCENDING.fetch_page(
        db, filters.limit, user_id=filters.user_id, cursor=start_cursor
    )
    new_facts = list(map(build_fact, rows))
    earlier_values = await fetch_earlier_values(db, new_facts, 1)
    changes = [
        Change(before=next(iter(earlier_values.get(fact.id, ())), None), after=fact)
        for fact in new_facts
    ]
    return Page(data=changes, next_cursor=cursor)


async def erase_fact(tx: Connection, user_id: str, fact_id: str) -> int:
    """Delete the fact and its earlier values, and return the number of deleted rows."""
    await tx.run_all([build_lock_call(user_id)])
    matches = await fetch_facts(tx, user_id, [fact_id])
    return len(await tx.run(_ERASE_FACT, **dict(matches[0]))) if matches else 0


async def erase_oldest_facts(tx: Connection, user_id: str) -> int:
    oldest_ids_call = (_OLDEST_IDS, {"user_id": user_id, "limit": ERASE_CHUNK_SIZE})
    _, rows = await tx.run_all([build_lock_call(user_id), oldest_ids_call])
    return len(await tx.run(_ERASE_UP_TO, user_id=user_id, **rows[-1])) if rows else 0
