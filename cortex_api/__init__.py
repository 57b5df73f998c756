"""The CLI, the HTTP API and its client. The public names are lazy imports."""

lazy from cortex_api.client import AsyncClient
lazy from cortex_api.client.blocking import Client
lazy from cortex_api.mounting import mount
lazy from cortex_worker.models.audit import AuditFilter
lazy from cortex_worker.models.batches import BatchFilter, BatchSubmission, Item, ItemFilter, Upload
lazy from cortex_worker.models.common import Paging, UserScope
lazy from cortex_worker.models.files import File
lazy from cortex_worker.models.learning import (
    BlueprintText,
    DeltaApplication,
    DeltaSelection,
    VersionSelection,
)
lazy from cortex_worker.models.memory import ChangeFilter, FactFilter, FactSearch, TimelineFilter
lazy from cortex_worker.models.reports import (
    ActivityFilter,
    StatsFilter,
    SummaryFilter,
    ThreadFilter,
    WorkFilter,
)
lazy from cortex_worker.models.schedules import (
    Backfill,
    CronPreviewRequest,
    DueTimeFilter,
    ScheduleChange,
    ScheduleSpec,
    TickFilter,
)
lazy from cortex_worker.models.sessions import (
    ClarificationAnswer,
    Resumption,
    SessionFilter,
    Submission,
    TaskReport,
)
lazy from cortex_worker.models.teams import AntFilter, Hatching

__all__ = [
    "ActivityFilter",
    "AntFilter",
    "AsyncClient",
    "AuditFilter",
    "Backfill",
    "BatchFilter",
    "BatchSubmission",
    "BlueprintText",
    "ChangeFilter",
    "ClarificationAnswer",
    "Client",
    "CronPreviewRequest",
    "DeltaApplication",
    "DeltaSelection",
    "DueTimeFilter",
    "FactFilter",
    "FactSearch",
    "File",
    "Hatching",
    "Item",
    "ItemFilter",
    "Paging",
    "Resumption",
    "ScheduleChange",
    "ScheduleSpec",
    "SessionFilter",
    "StatsFilter",
    "Submission",
    "SummaryFilter",
    "TaskReport",
    "ThreadFilter",
    "TickFilter",
    "TimelineFilter",
    "Upload",
    "UserScope",
    "VersionSelection",
    "WorkFilter",
    "mount",
]
