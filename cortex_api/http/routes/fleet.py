"""Routes for the caller's identity, workers, demand, metrics and health probes."""

import asyncio
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from cortex_api.http.routes import ServicesDependency
from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.base.text import Label
from cortex_worker.models.common import Page
from cortex_worker.models.reports import Caller
from cortex_worker.models.sessions import Scaling, Worker

router = APIRouter(tags=["fleet"])
unversioned_router = APIRouter(tags=["fleet"])


class Ok(BaseModel):
    status: Literal["ok"] = "ok"


class Secret(BaseModel):
    secret: str


@router.get("/me", name="caller")
async def get_caller(services: ServicesDependency) -> Caller:
    """Return the caller's user id and scopes, and the agent's name and description."""
    return await services.fleet.caller()


@router.get("/workers")
async def list_workers(services: ServicesDependency) -> Page[Worker]:
    """List the live workers that accept steps."""
    return await services.fleet.workers()


@router.get("/scaling", name="scaling")
async def get_scaling(services: ServicesDependency, queue: Label | None = None) -> Scaling:
    """Return the demand: ready or running steps, plus queued sessions that could be admitted."""
    return await services.fleet.scaling(queue)


@unversioned_router.get("/metrics", response_class=PlainTextResponse, name="metrics")
async def get_metrics(services: ServicesDependency) -> PlainTextResponse:
    """Return the metrics in Prometheus's text format."""
    return PlainTextResponse(await services.fleet.metrics(), media_type="text/plain; version=0.0.4")


@router.get("/webhook-secret")
async def webhook_secret(services: ServicesDependency) -> Secret:
    """Return the secret that signs the webhooks requested with this user's tokens."""
    return Secret(secret=await services.fleet.webhook_secret())


@router.get("/health", name="health")
async def check_health() -> Ok:
    """Liveness probe: succeeds if the process responds."""
    return Ok()


@router.get("/ready", name="ready")
async def check_readiness(services: ServicesDependency) -> Ok:
    """Readiness probe: succeeds if the database responds and is migrated."""
    try:
        await asyncio.wait_for(services.fleet.require_ready(), 3)
    except (ConfigError, TimeoutError) as error:
        raise Unavailable(str(error) or "The database did not respond within 3 s.") from None
    return Ok()
