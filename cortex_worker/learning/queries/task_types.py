"""SQL for learned task types, and for the users in whose sessions each type was seen."""

from collections.abc import Sequence

from sqlalchemy import Integer, delete, exists, func, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import (
    NOW,
    Query,
    bind_arg,
    bind_column,
    bind_columns,
    match_any,
    match_columns,
)
from cortex_worker.db.tables import learned_types, sightings
from cortex_worker.models.common import Page, Paging
from cortex_worker.models.learning import MAX_APPLIED_TYPES, Delta, DeltaState, LearnedType
from cortex_worker.sessions.queries import locking

_type_columns, _sighting_columns = learned_types.c, sightings.c
_is_applied = _type_columns.state == DeltaState.APPLIED
_principal_count = (
    select(func.count()).where(_sighting_columns.name == _type_columns.name).scalar_subquery()
)
_select_deltas = select(learned_types, _principal_count.label("principals"))
_ALL_DELTAS = Paginator(_select_deltas, _type_columns.name, is_ascending=True)
_DELTAS_BY_NAME = Query(
    _select_deltas.where(match_any(_type_columns.name, "names")).order_by(_type_columns.name)
)
_OFFERED_TYPES = Query(
    select(_type_columns.base, _type_columns.tools)
    .where(or_(_is_applied, match_any(_type_columns.name, "names")))
    .order_by(_type_columns.name)
)
_select_eligible = select(_type_columns.name).where(
    _type_columns.state == DeltaState.STAGED, _principal_count >= bind_arg("principals", Integer)
)
_ELIGIBLE_TYPES = Query(_select_eligible.order_by(_type_columns.name).limit(MAX_APPLIED_TYPES + 1))
_ELIGIBLE_TYPES_BY_NAME = Query(
    _select_eligible.where(match_any(_type_columns.name, "names")).order_by(_type_columns.name)
)
_APPLIED_TYPES = Query(select(_type_columns.name, _type_columns.changed_at).where(_is_applied))
_INSERT_TYPE = Query(
    insert(learned_types)
    .values(bind_columns(learned_types, ("name", "base", "tools")))
    .values(state=DeltaState.STAGED, changed_at=NOW)
    .on_conflict_do_nothing()
)
_UPSERT_SIGHTING = Query(
    insert(sightings)
    .values(bind_columns(sightings, ("name", "user_id")) | {"seen_at": NOW})
    .on_conflict_do_update(index_elements=sightings.primary_key, set_={"seen_at": NOW})
)
_UPDATE_STATE = Query(
    update(learned_types)
    .where(match_any(_type_columns.name, "names"))
    .values(state=bind_column(_type_columns.state), changed_at=NOW)
)
_STAGED_TYPES = Query(
    select(_type_columns.name).where(
        match_any(_type_columns.name, "names"), *match_columns(_type_columns.state)
    )
)
_DELETE_OLD_SIGHTINGS = Query(
    delete(sightings).where(_sighting_columns.seen_at < bind_column(_sighting_columns.seen_at))
)
_DELETE_UNSEEN_TYPES = Query(
    delete(learned_types).where(
        _type_columns.state == DeltaState.STAGED,
        ~exists().where(_sighting_columns.name == _type_columns.name),
    )
)


async def lock_learned_types(tx: Connection) -> None:
    """Take the lock required to count principals or applied types and then act on the count."""
    await tx.run_all([locking.build_lock_call(["learned types"])])


async def record_sightings(
    tx: Connection, seen_types: Sequence[LearnedType], user_id: str
) -> list[str]:
    """Record that `user_id` used `seen_types`, and return the names of those that are staged."""
    names = [learned_type.name for learned_type in seen_types]
    await tx.run_each(_INSERT_TYPE, (learned_type.model_dump() for learned_type in seen_types))
    await tx.run_each(_UPSERT_SIGHTING, ({"name": name, "user_id": user_id} for name in names))
    return sorted(
        row["name"] for row in await tx.run(_STAGED_TYPES, names=names, state=DeltaState.STAGED)
    )


async def find_eligible_types(
    tx: Connection, min_principals: int, names: Sequence[str] | None = None
) -> list[str]:
    """Return the names of the staged types that at least `min_principals` principals have used."""
    query = _ELIGIBLE_TYPES if names is None else _ELIGIBLE_TYPES_BY_NAME
    return [row["name"] for row in await tx.run(query, principals=min_principals, names=names)]


async def fetch_applied_times(tx: Connection) -> dict[str, float]:
    """Return the time at which each applied type was applied, by name."""
    return {row["name"]: row["changed_at"] for row in await tx.run(_APPLIED_TYPES)}


async def update_state(tx: Connection, names: Sequence[str], state: DeltaState) -> None:
    await tx.run_each(_UPDATE_STATE, [{"names": list(names), "state": state}])


async def fetch_deltas(db: QueryRunner, names: Sequence[str]) -> list[Delta]:
    return [Delta(**row) for row in await db.run(_DELTAS_BY_NAME, names=list(names))]


async def find_deltas(db: Database, paging: Paging) -> Page[Delta]:
    rows, cursor = await _ALL_DELTAS.fetch_page(db, **dict(paging))
    return Page(data=[Delta(**row) for row in rows], next_cursor=cursor)


async def prune_learned_types(db: Database, before: float) -> None:
    """Delete old sightings, and staged types left with none.

    Applied and rolled back types are kept.
    """
    async with db.transaction() as tx:
        await lock_learned_types(tx)
        await tx.run(_DELETE_OLD_SIGHTINGS, seen_at=before)
        await tx.run(_DELETE_UNSEEN_TYPES)


async def fetch_offered_types(db: Database, extra_names: Sequence[str]) -> list[LearnedType]:
    return [LearnedType(**row) for row in await db.run(_OFFERED_TYPES, names=list(extra_names))]
