"""The memory service: reads and erases a user's facts."""

from pydantic import TypeAdapter

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import convert_validation_errors
from cortex_worker.base.text import Label
from cortex_worker.db.connection import Connection
from cortex_worker.engine import BaseService
from cortex_worker.memory import keyword_search
from cortex_worker.memory.queries import facts
from cortex_worker.memory.queries import keywords as keyword_queries
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.common import Page, UserScope
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.memory import (
    Change,
    ChangeFilter,
    EraseResult,
    Fact,
    FactFilter,
    FactSearch,
    TimelineFilter,
)
from cortex_worker.models.resources import MemoryResource


class MemoryService(BaseService, MemoryResource):
    async def find(self, filters: FactFilter) -> Page[Fact]:
        """Return a page of facts, newest first."""
        return await facts.find_facts(self._db, self._restrict_to_user(filters))

    async def search(self, search: FactSearch) -> Page[Fact]:
        """Search facts by keyword, best match first."""
        user_id = self._actor.resolve_user_id(search.user_id)
        return Page(
            data=await keyword_search.search_facts(
                self._db, user_id, None, search.query, search.limit
            )
        )

    async def timeline(self, filters: TimelineFilter) -> Page[Fact]:
        """Return every value of a key, oldest first."""
        async with self._db.connect() as connection:
            return await keyword_queries.fetch_timeline(connection, self._restrict_to_user(filters))

    async def changes(self, filters: ChangeFilter) -> Page[Change]:
        """Return each new fact with the fact that it replaced, oldest first."""
        return await facts.find_changes(self._db, self._restrict_to_user(filters))

    async def erase(self, fact_id: str, user_scope: UserScope) -> EraseResult:
        """Erase the fact and its earlier values."""
        user_id = self._actor.resolve_user_id(user_scope.user_id)
        with convert_validation_errors():
            TypeAdapter(Label).validate_python(fact_id)
        async with self._db.transaction() as tx:
            if not (erased_count := await facts.erase_fact(tx, user_id, fact_id)):
                raise build_not_found_error(f"fact {fact_id}")
            await self._write_audit_entry(tx, user_id, erased_count, fact_id)
        await self._db.truncate_wal()
        return EraseResult(erased=erased_count)

    async def erase_all(self, user_scope: UserScope) -> EraseResult:
        user_id, total_count, erased_count = (
            self._actor.resolve_user_id(user_scope.user_id),
            0,
            facts.ERASE_CHUNK_SIZE,
        )
        while erased_count == facts.ERASE_CHUNK_SIZE:
            async with self._db.transaction() as tx:
                total_count += (erased_count := await facts.erase_oldest_facts(tx, user_id))
                await self._write_audit_entry(tx, user_id, erased_count, "all")
        await self._db.truncate_wal()
        return EraseResult(erased=total_count)

    async def _write_audit_entry(
        self, tx: Connection, user_id: str, erased_count: int, fact_id: str
    ) -> None:
        audit_fields = ("memory.erase", f"memory:{user_id}", user_id)
        await audit_queries.insert_entries(
            tx, AuditEntry.from_actor(self._actor, *audit_fields, fact=fact_id, erased=erased_count)
        )

    def _restrict_to_user[Filters: UserScope](self, filters: Filters) -> Filters:
        return filters.model_copy(update={"user_id": self._actor.resolve_user_id(filters.user_id)})
