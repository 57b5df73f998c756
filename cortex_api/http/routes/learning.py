"""/v1/delta and /v1/blueprints"""

from typing import Annotated

from fastapi import APIRouter, Query

from cortex_api.http.routes import ServicesDependency
from cortex_worker.base.text import Name
from cortex_worker.models.common import Page, Paging, UserScope
from cortex_worker.models.learning import (
    BlueprintText,
    BlueprintVersion,
    Delta,
    DeltaApplication,
    DeltaSelection,
    VersionSelection,
)

router = APIRouter(tags=["learning"])


@router.get("/delta")
async def review_delta(
    services: ServicesDependency, paging: Annotated[Paging, Query()]
) -> Page[Delta]:
    """List the learned task types, sorted by name."""
    return await services.delta.review(paging)


@router.get("/delta/{name}")
async def get_delta(services: ServicesDependency, name: Name) -> Delta:
    return await services.delta.get(name)


@router.post("/delta/apply")
async def apply_delta(services: ServicesDependency, choice: DeltaApplication) -> Page[Delta]:
    """Apply the types in `names`, or else every staged type that has enough confidence."""
    return await services.delta.apply(choice)


@router.post("/delta/rollback")
async def roll_delta_back(services: ServicesDependency, choice: DeltaSelection) -> Page[Delta]:
    """Roll back the types in `names`, or else the types that were applied last."""
    return await services.delta.rollback(choice)


@router.get("/blueprints")
async def list_blueprints(
    services: ServicesDependency, user_scope: Annotated[UserScope, Query()]
) -> Page[BlueprintVersion]:
    return await services.blueprints.find(user_scope)


@router.get("/blueprints/{type}")
async def get_blueprint(
    services: ServicesDependency, type: Name, choice: Annotated[VersionSelection, Query()]
) -> BlueprintVersion:
    return await services.blueprints.get(type, choice)


@router.get("/blueprints/{type}/versions")
async def list_blueprint_versions(
    services: ServicesDependency, type: Name, user_scope: Annotated[UserScope, Query()]
) -> Page[BlueprintVersion]:
    return await services.blueprints.history(type, user_scope)


@router.put("/blueprints/{type}")
async def put_blueprint(
    services: ServicesDependency, type: Name, text: BlueprintText
) -> BlueprintVersion:
    """Add a version that contains only the given `lessons`."""
    return await services.blueprints.put(type, text)


@router.post("/blueprints/{type}/rollback")
async def roll_blueprint_back(
    services: ServicesDependency, type: Name, choice: VersionSelection
) -> BlueprintVersion:
    """Add a version with the lessons of `version`, which defaults to the previous version."""
    return await services.blueprints.rollback(type, choice)
