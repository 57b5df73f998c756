"""/v1/memory"""

from typing import Annotated

from fastapi import APIRouter, Query

from cortex_api.http.routes import ServicesDependency
from cortex_worker.base.text import Label
from cortex_worker.models.common import Page, UserScope
from cortex_worker.models.memory import (
    Change,
    ChangeFilter,
    EraseResult,
    Fact,
    FactFilter,
    FactSearch,
    TimelineFilter,
)

router = APIRouter(prefix="/memory", tags=["memory"])


@router.get("")
async def list_facts(
    services: ServicesDependency, filters: Annotated[FactFilter, Query()]
) -> Page[Fact]:
    """List facts, newest first."""
    return await services.memory.find(filters)


@router.get("/search")
async def search_facts(
    services: ServicesDependency, search: Annotated[FactSearch, Query()]
) -> Page[Fact]:
    """Search facts by keyword, best match first."""
    return await services.memory.search(search)


@router.get("/timeline")
async def get_timeline(
    services: ServicesDependency, filters: Annotated[TimelineFilter, Query()]
) -> Page[Fact]:
    """List every value of `key`, oldest first."""
    return await services.memory.timeline(filters)


@router.get("/changes")
async def list_changes(
    services: ServicesDependency, filters: Annotated[ChangeFilter, Query()]
) -> Page[Change]:
    """List each new fact with the fact that it replaced, oldest first."""
    return await services.memory.changes(filters)


@router.delete("/facts/{fact_id}")
async def erase_fact(
    services: ServicesDependency, fact_id: Label, user_scope: Annotated[UserScope, Query()]
) -> EraseResult:
    """Erase the fact and its earlier values."""
    return await services.memory.erase(fact_id, user_scope)


@router.delete("")
async def erase_memory(
    services: ServicesDependency, user_scope: Annotated[UserScope, Query()]
) -> EraseResult:
    """Erase all of one user's facts."""
    return await services.memory.erase_all(user_scope)
