"""SQL for fact embeddings.

One model's embeddings cover a contiguous range of a user's current facts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Integer, delete, func, select
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.base.vectors import build_sketch
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.pagination import run_with_custom_plan
from cortex_worker.db.query import Query, Row, bind_arg, bind_column, match_any, match_columns
from cortex_worker.db.tables import fact_is_current, fact_vectors, facts

_vector_columns, _fact_columns = fact_vectors.c, facts.c
_user_and_model_conditions = match_columns(_vector_columns.user_id, _vector_columns.model)
_MAX_ID = "g"  # Sorts after every hexadecimal id.


def _build_outside_range_queries(statement: Any, id_column: Any) -> tuple[Query, Query]:
    """Return queries for the rows after `last` and before `first`, each ordered nearest first."""
    statement = statement.limit(bind_arg("limit", Integer))
    return (
        Query(statement.where(id_column > bind_column(id_column, "last")).order_by(id_column)),
        Query(
            statement.where(id_column < bind_column(id_column, "first")).order_by(id_column.desc())
        ),
    )


def _select_boundary_id(order: Any) -> Any:
    boundary_id = (
        select(_vector_columns.fact_id)
        .where(*_user_and_model_conditions)
        .order_by(order)
        .limit(1)
        .scalar_subquery()
    )
    return func.coalesce(boundary_id, _MAX_ID)


_EMBEDDED_RANGE = Query(
    select(
        _select_boundary_id(_vector_columns.fact_id).label("first"),
        _select_boundary_id(_vector_columns.fact_id.desc()).label("last"),
    )
)
_UNEMBEDDED_FACTS = _build_outside_range_queries(
    select(_fact_columns.id).where(*match_columns(_fact_columns.user_id), fact_is_current),
    _fact_columns.id,
)
_SKETCHES = _build_outside_range_queries(
    select(_vector_columns.fact_id, _vector_columns.place, _vector_columns.sketch).where(
        *_user_and_model_conditions
    ),
    _vector_columns.fact_id,
)
_VECTORS = Query(
    select(_vector_columns.fact_id, _vector_columns.vector).where(
        *_user_and_model_conditions, match_any(_vector_columns.fact_id, "ids")
    )
)
_select_vector_row = select(
    _fact_columns.user_id,
    bind_column(_vector_columns.model),
    _fact_columns.id,
    _fact_columns.place,
    bind_column(_vector_columns.sketch),
    bind_column(_vector_columns.vector),
).where(*match_columns(_fact_columns.user_id, _fact_columns.id), _fact_columns.until.is_(None))
_INSERT_VECTOR = Query(
    insert(fact_vectors)
    .from_select(_vector_columns.keys(), _select_vector_row)
    .on_conflict_do_nothing()
)
_DELETE_VECTORS = Query(
    delete(fact_vectors).where(*match_columns(_vector_columns.user_id, _vector_columns.fact_id))
)


async def find_unembedded_facts(db: Database, user_id: str, model: str, limit: int) -> list[str]:
    """Return the ids of the facts to embed next: new facts, then those that predate `model`."""
    [embedded_range] = await db.run(_EMBEDDED_RANGE, user_id=user_id, model=model)
    arguments = embedded_range | {"user_id": user_id, "limit": limit}
    newer, older = await db.run_all([(query, arguments) for query in _UNEMBEDDED_FACTS])
    return [row["id"] for row in (newer + older)[:limit]]


async def insert_vectors(
    tx: Connection, user_id: str, model: str, vectors: Mapping[str, str]
) -> None:
    """Store `vectors`, keyed by fact id. Facts erased or superseded in the meantime are skipped."""
    rows = (
        {"id": fact_id, "vector": vector, "sketch": build_sketch(vector)}
        for fact_id, vector in vectors.items()
    )
    await tx.run_each(_INSERT_VECTOR, (row | {"user_id": user_id, "model": model} for row in rows))


async def delete_vectors(tx: Connection, user_id: str, fact_id: str) -> None:
    await tx.run_each(_DELETE_VECTORS, [{"user_id": user_id, "fact_id": fact_id}])


async def fetch_sketches_outside_range(
    db: Database, user_id: str, model: str, first_id: str, last_id: str, limit: int
) -> list[Row]:
    arguments = {
        "user_id": user_id,
        "model": model,
        "first": first_id,
        "last": last_id,
        "limit": limit,
    }
    newer, older = await db.run_all([(query, arguments) for query in _SKETCHES])
    return newer + older


async def fetch_vectors(
    db: Database, user_id: str, model: str, fact_ids: Sequence[str]
) -> dict[str, str]:
    arguments = {"user_id": user_id, "model": model, "ids": list(fact_ids)}
    [rows] = await run_with_custom_plan(db, [(_VECTORS, arguments)])
    return {row["fact_id"]: row["vector"] for row in rows}
