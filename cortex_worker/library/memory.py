"""The library API for one user's memory."""

from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from typing import Any

from cortex_worker.base.errors import convert_validation_errors
from cortex_worker.library.engine_host import EngineHost
from cortex_worker.memory.service import MemoryService
from cortex_worker.models.common import MAX_PAGE_SIZE, Page, UserScope
from cortex_worker.models.memory import (
    Change,
    ChangeFilter,
    Fact,
    FactFilter,
    FactSearch,
    TimelineFilter,
)

EngineRunner = Callable[[Callable[[EngineHost], Coroutine[Any, Any, Any]]], Awaitable[Any]]


class UserMemory:
    def __init__(self, user_id: str, run_on_engine: EngineRunner) -> None:
        self._user_id, self._run_on_engine = user_id, run_on_engine

    async def facts(self, scope: str | None = None, history: bool = False) -> list[Fact]:
        """Return the user's facts, newest first. With `history`, include replaced values."""
        return await self._fetch_all_pages(
            MemoryService.find, FactFilter, scope=scope, history=history
        )

    async def search(self, query: str, limit: int = 20) -> list[Fact]:
        return (
            await self._call_service(MemoryService.search, FactSearch, query=query, limit=limit)
        ).data

    async def timeline(self, key: str, entity: str | None = None) -> list[Fact]:
        return await self._fetch_all_pages(
            MemoryService.timeline, TimelineFilter, key=key, entity=entity
        )

    async def changes_since(self, since: datetime) -> list[Change]:
        return await self._fetch_all_pages(MemoryService.changes, ChangeFilter, since=since)

    async def erase(self, fact_id: str) -> int:
        """Erase a fact and its earlier values. Return the number of values erased."""
        return (
            await self._call_service(
                lambda memory_service, user_scope: memory_service.erase(fact_id, user_scope),
                UserScope,
            )
        ).erased

    async def erase_all(self) -> int:
        return (await self._call_service(MemoryService.erase_all, UserScope)).erased

    async def _call_service[FiltersT: UserScope, T](
        self,
        method: Callable[[MemoryService, FiltersT], Coroutine[Any, Any, T]],
        filters_class: type[FiltersT],
        **fields: Any,
    ) -> T:
        with convert_validation_errors():
            filters = filters_class(user_id=self._user_id, **fields)
        result: T = await self._run_on_engine(
            lambda engine_host: method(engine_host.services.memory, filters)
        )
        return result

    async def _fetch_all_pages[FiltersT: UserScope, T](
        self,
        method: Callable[[MemoryService, FiltersT], Coroutine[Any, Any, Page[T]]],
        filters_class: type[FiltersT],
        **fields: Any,
    ) -> list[T]:
        items, cursor = [], None
        while True:
            page = await self._call_service(
                method, filters_class, **fields, cursor=cursor, limit=MAX_PAGE_SIZE
            )
            items += page.data
            if not (cursor := page.next_cursor):
                return items
