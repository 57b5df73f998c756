"""/v1/schedules"""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query

from cortex_api.http.routes import ServicesDependency
from cortex_worker.models.common import Page
from cortex_worker.models.schedules import (
    Backfill,
    CronPreview,
    CronPreviewRequest,
    DueTimeFilter,
    Schedule,
    ScheduleChange,
    ScheduleName,
    ScheduleSpec,
    Tick,
    TickFilter,
)

router = APIRouter(prefix="/schedules", tags=["schedules"])
cron_router = APIRouter(tags=["schedules"])


@cron_router.get("/cron")
async def read_cron(
    services: ServicesDependency, trial: Annotated[CronPreviewRequest, Query()]
) -> CronPreview:
    """Describe a cron expression and list its next due times, without creating a schedule."""
    return await services.schedules.read_cron(trial)


@router.get("")
async def list_schedules(services: ServicesDependency) -> Page[Schedule]:
    return await services.schedules.find()


@router.put("/{name}")
async def put_schedule(
    services: ServicesDependency, name: ScheduleName, spec: ScheduleSpec
) -> Schedule:
    """Create or replace the schedule. Its runs use the user id `system:NAME`."""
    return await services.schedules.put(name, spec)


@router.patch("/{name}")
async def change_schedule(
    services: ServicesDependency, name: ScheduleName, change: ScheduleChange
) -> Schedule:
    """Update the given fields. Other fields, such as the batch, budget and webhook, are kept."""
    return await services.schedules.change(name, change)


@router.get("/{name}")
async def get_schedule(services: ServicesDependency, name: ScheduleName) -> Schedule:
    return await services.schedules.get(name)


@router.delete("/{name}", status_code=204)
async def remove_schedule(services: ServicesDependency, name: ScheduleName) -> None:
    """Delete the schedule. A run in progress continues."""
    await services.schedules.remove(name)


@router.get("/{name}/next")
async def next_due_times(
    services: ServicesDependency, name: ScheduleName, look_ahead: Annotated[DueTimeFilter, Query()]
) -> Page[datetime]:
    return await services.schedules.next(name, look_ahead)


@router.get("/{name}/ticks")
async def list_ticks(
    services: ServicesDependency, name: ScheduleName, filters: Annotated[TickFilter, Query()]
) -> Page[Tick]:
    """List the outcome of each due time, newest first."""
    return await services.schedules.ticks(name, filters)


@router.post("/{name}/pause")
async def pause_schedule(services: ServicesDependency, name: ScheduleName) -> Schedule:
    return await services.schedules.pause(name)


@router.post("/{name}/resume")
async def resume_schedule(services: ServicesDependency, name: ScheduleName) -> Schedule:
    return await services.schedules.resume(name)


@router.post("/{name}/unpin")
async def unpin_schedule(services: ServicesDependency, name: ScheduleName) -> Schedule:
    """Delete the pinned plan, so that the next run plans again."""
    return await services.schedules.unpin(name)


@router.post("/{name}/trigger")
async def trigger_schedule(services: ServicesDependency, name: ScheduleName) -> Tick:
    """Start a run now, even if the schedule is paused or a previous run is unfinished."""
    return await services.schedules.trigger(name)


@router.post("/{name}/backfill")
async def backfill_schedule(
    services: ServicesDependency, name: ScheduleName, period: Backfill
) -> Page[datetime]:
    """Queue the past due times from `start` to `end` that have had no run, and return them."""
    return await services.schedules.backfill(name, period)
