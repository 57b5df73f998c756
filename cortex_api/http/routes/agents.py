"""/v1/agents and /v1/ants"""

from typing import Annotated

from fastapi import APIRouter, Query

from cortex_api.http.routes import ServicesDependency
from cortex_worker.base.text import Name
from cortex_worker.models.common import Page, UserScope
from cortex_worker.models.teams import AgentCard, Ant, AntFilter, AntStatus, Hatching

router = APIRouter(tags=["agents"])


@router.get("/agents")
async def list_agents(services: ServicesDependency) -> Page[AgentCard]:
    """List the team's agents, with the lead first."""
    return await services.agents.find()


@router.post("/ants")
async def hatch_ant(services: ServicesDependency, hatching: Hatching) -> Ant:
    """Create an ant. A session can then use the ant's name as its `agent`."""
    return await services.ants.hatch(hatching)


@router.get("/ants")
async def list_ants(
    services: ServicesDependency, filters: Annotated[AntFilter, Query()]
) -> Page[Ant]:
    """List one user's ants, sorted by name."""
    return await services.ants.find(filters)


@router.get("/ants/{name}")
async def ant_status(
    services: ServicesDependency, name: Name, user_scope: Annotated[UserScope, Query()]
) -> AntStatus:
    return await services.ants.status(name, user_scope)


@router.post("/ants/{name}/stop")
async def stop_ant(
    services: ServicesDependency, name: Name, user_scope: UserScope = UserScope()
) -> AntStatus:
    """Stop the ant and cancel its sessions."""
    return await services.ants.stop(name, user_scope)
