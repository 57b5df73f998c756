"""Keyset pagination, in which every page costs the same as the first."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import nullcontext
from typing import Any

from sqlalchemy import ColumnElement, Integer, Select, func, select, true

from cortex_worker.db.connection import Database, QueryCall, QueryRunner
from cortex_worker.db.query import POSTGRESQL, Query, Row, bind_arg, bind_column, disable_index

RowSelect = Select[*tuple[Any, ...]]
_PAGE_SIZE = 200
# Row counts per user are highly skewed, but after five executions PostgreSQL may use one generic
# plan for all users. The setting lasts until the end of the round trip or the transaction.
_FORCE_CUSTOM_PLAN = Query(select(func.set_config("plan_cache_mode", "force_custom_plan", true())))


async def run_with_custom_plan(db: QueryRunner, calls: Sequence[QueryCall]) -> list[list[Row]]:
    async with db.connect() if isinstance(db, Database) else nullcontext(db) as connection:
        if connection.dialect is POSTGRESQL:
            await connection.run_each(_FORCE_CUSTOM_PLAN, [{}])
        return await connection.run_all(calls)


class Paginator:
    def __init__(
        self, statement: RowSelect, key: ColumnElement[Any], is_ascending: bool = False
    ) -> None:
        self._statement, self._key, self._is_ascending = statement, key, is_ascending
        self._queries: dict[tuple[frozenset[str], frozenset[str]], Query] = {}

    def _build_query(self, filter_names: frozenset[str], broad: frozenset[str]) -> Query:
        statement, key = self._statement, self._key
        for name in sorted(filter_names & set(statement.selected_columns.keys())):
            column = statement.selected_columns[name]
            statement = statement.where(
                (disable_index(column) if name in broad else column) == bind_column(column)
            )
        if "cursor" in filter_names:
            cursor = bind_column(key, "cursor")
            statement = statement.where(key > cursor if self._is_ascending else key < cursor)
        return Query(
            statement.order_by(key if self._is_ascending else key.desc()).limit(
                bind_arg("limit", Integer)
            )
        )

    async def fetch_page(
        self, db: QueryRunner, limit: int, broad: Collection[str] = (), **filters: Any
    ) -> tuple[list[Row], Any]:
        """Return up to `limit` rows and the next `cursor`, which is None after the last page.

        A filter that is named after a column must equal that column, unless its value is None.
        `broad` names the filters whose index is less selective than another filter's.
        """
        filter_names = frozenset(name for name, value in filters.items() if value is not None)
        if (cache_key := (filter_names, filter_names.intersection(broad))) not in self._queries:
            self._queries[cache_key] = self._build_query(*cache_key)
        [rows] = await run_with_custom_plan(
            db, [(self._queries[cache_key], filters | {"limit": limit + 1})]
        )
        return rows[:limit], rows[limit - 1][self._key.name] if len(rows) > limit else None

    async def iterate_pages(
        self, db: QueryRunner, cursor: Any = None, **filters: Any
    ) -> AsyncIterator[list[Row]]:
        while True:
            rows, cursor = await self.fetch_page(db, _PAGE_SIZE, cursor=cursor, **filters)
            yield rows
            if cursor is None:
                return

    async def iterate_rows(self, db: QueryRunner, **filters: Any) -> AsyncIterator[Row]:
        async for rows in self.iterate_pages(db, **filters):
            for row in rows:
                yield row
