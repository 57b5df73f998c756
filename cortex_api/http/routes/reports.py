"""/v1/ledger, /v1/stats, /v1/activity, /v1/threads and /v1/reports"""

from typing import Annotated

from fastapi import APIRouter, Query

from cortex_api.http.routes import ServicesDependency
from cortex_worker.models.audit import AuditEntry, AuditFilter
from cortex_worker.models.common import Page
from cortex_worker.models.reports import (
    Activity,
    ActivityFilter,
    ReportName,
    Spending,
    StatsFilter,
    Summary,
    SummaryFilter,
    Thread,
    ThreadFilter,
    WorkFilter,
    WorkItem,
)

router = APIRouter(tags=["reports"])


@router.get("/ledger", name="ledger")
async def list_audit_entries(
    services: ServicesDependency, filters: Annotated[AuditFilter, Query()]
) -> Page[AuditEntry]:
    """List the audit entries, newest first."""
    return await services.reports.ledger(filters)


@router.get("/stats", name="stats")
async def get_stats(
    services: ServicesDependency, filters: Annotated[StatsFilter, Query()]
) -> Page[Spending]:
    """Return the totals of calls, tokens and cost. Days are in UTC."""
    return await services.reports.stats(filters)


@router.get("/activity", name="activity")
async def get_activity(
    services: ServicesDependency, filters: Annotated[ActivityFilter, Query()]
) -> Page[Activity]:
    """Count finished sessions by status, per interval of `step` seconds.

    Empty intervals are omitted.
    """
    return await services.reports.activity(filters)


@router.get("/threads")
async def list_threads(
    services: ServicesDependency, filters: Annotated[ThreadFilter, Query()]
) -> Page[Thread]:
    """List threads, ordered by their latest turn, newest first."""
    return await services.sessions.threads(filters)


@router.get("/reports/summary", name="summary")
async def get_summary(
    services: ServicesDependency, filters: Annotated[SummaryFilter, Query()]
) -> Page[Summary]:
    """Count sessions by status, for each value of the `metadata` key that `by` names."""
    return await services.reports.summary(filters)


@router.get("/reports/{report}", name="work")
async def list_work(
    services: ServicesDependency, report: ReportName, filters: Annotated[WorkFilter, Query()]
) -> Page[WorkItem]:
    """List the work that may need a person's attention: open, overdue, blocked or failed."""
    return await services.reports.work(report, filters)
