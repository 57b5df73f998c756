"""One Protocol per resource, implemented by its service and by the async HTTP client.

The CLI is typed against these Protocols, so a command runs in process or over HTTP. This module
imports only models, because a remote command must not import the engine.

A method's parameters are positional-only if an implementation names one of them differently.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime
from typing import Protocol

from cortex_worker.models.audit import AuditEntry, AuditFilter, ReplayEntry
from cortex_worker.models.batches import (
    Batch,
    BatchFilter,
    BatchSubmission,
    ItemFilter,
    Preview,
    Result,
    ResumedBatch,
    Upload,
)
from cortex_worker.models.common import Page, Paging, UserScope
from cortex_worker.models.events import Event
from cortex_worker.models.files import File
from cortex_worker.models.learning import (
    BlueprintText,
    BlueprintVersion,
    Delta,
    DeltaApplication,
    DeltaSelection,
    VersionSelection,
)
from cortex_worker.models.memory import (
    Change,
    ChangeFilter,
    EraseResult,
    Fact,
    FactFilter,
    FactSearch,
    TimelineFilter,
)
from cortex_worker.models.reports import (
    Activity,
    ActivityFilter,
    Caller,
    ReportName,
    Spending,
    StatsFilter,
    Summary,
    SummaryFilter,
    TaskDetail,
    Thread,
    ThreadFilter,
    WorkFilter,
    WorkItem,
)
from cortex_worker.models.schedules import (
    Backfill,
    CronPreview,
    CronPreviewRequest,
    DueTimeFilter,
    Schedule,
    ScheduleChange,
    ScheduleSpec,
    Tick,
    TickFilter,
)
from cortex_worker.models.sessions import (
    ClarificationAnswer,
    Resumption,
    Scaling,
    Session,
    SessionFilter,
    SessionSummary,
    Submission,
    Task,
    TaskReport,
    Worker,
)
from cortex_worker.models.teams import AgentCard, Ant, AntFilter, AntStatus, Hatching


class SessionsResource(Protocol):
    async def submit(
        self, submission: Submission, idempotency_key: str | None = None
    ) -> Session: ...

    async def get(self, session_id: str, wait: float = 0) -> Session: ...

    async def find(self, filters: SessionFilter, /) -> Page[SessionSummary]: ...

    async def summary(self, session_id: str) -> SessionSummary: ...

    async def task(self, session_id: str, task_id: str) -> TaskDetail: ...

    async def threads(self, filters: ThreadFilter, /) -> Page[Thread]: ...

    async def cancel(self, session_id: str) -> Session: ...

    async def resume(self, session_id: str, resumption: Resumption = Resumption()) -> Session: ...

    async def answer(self, session_id: str, answer: ClarificationAnswer) -> Session: ...

    async def report(self, session_id: str, task_id: str, report: TaskReport) -> Task: ...

    async def file(self, session_id: str, path: str, /) -> File: ...

    def events(self, session_id: str, after: int = 0) -> AsyncGenerator[Event]: ...


class BatchesResource(Protocol):
    async def submit(
        self, submission: BatchSubmission, idempotency_key: str | None = None
    ) -> Batch: ...

    async def upload(
        self, content: bytes, upload: Upload, idempotency_key: str | None
    ) -> Batch: ...

    async def preview(self, content: bytes, upload: Upload) -> Preview: ...

    async def get(self, batch_id: str) -> Batch: ...

    async def find(self, filters: BatchFilter, /) -> Page[Batch]: ...

    def results(self, batch_id: str) -> AsyncIterator[list[Result]]: ...

    async def items(self, batch_id: str, filters: ItemFilter, /) -> Page[Result]: ...

    async def pause(self, batch_id: str) -> Batch: ...

    async def resume(
        self, batch_id: str, resumption: Resumption = Resumption()
    ) -> ResumedBatch: ...

    async def retry(
        self,
        batch_id: str,
        resumption: Resumption = Resumption(),
        *,
        include_unknown_outcomes: bool = False,
    ) -> ResumedBatch: ...

    async def cancel(self, batch_id: str) -> Batch: ...


class SchedulesResource(Protocol):
    async def put(self, name: str, spec: ScheduleSpec) -> Schedule: ...

    async def change(self, name: str, change: ScheduleChange) -> Schedule: ...

    async def get(self, name: str) -> Schedule: ...

    async def find(self) -> Page[Schedule]: ...

    async def remove(self, name: str) -> None: ...

    async def next(self, name: str, look_ahead: DueTimeFilter, /) -> Page[datetime]: ...

    async def read_cron(self, trial: CronPreviewRequest) -> CronPreview: ...

    async def ticks(self, name: str, filters: TickFilter, /) -> Page[Tick]: ...

    async def pause(self, name: str) -> Schedule: ...

    async def resume(self, name: str) -> Schedule: ...

    async def unpin(self, name: str) -> Schedule: ...

    async def trigger(self, name: str) -> Tick: ...

    async def backfill(self, name: str, period: Backfill) -> Page[datetime]: ...


class AgentsResource(Protocol):
    async def find(self) -> Page[AgentCard]: ...


class AntsResource(Protocol):
    async def hatch(self, hatching: Hatching) -> Ant: ...

    async def find(self, filters: AntFilter, /) -> Page[Ant]: ...

    async def status(self, name: str, user_scope: UserScope, /) -> AntStatus: ...

    async def stop(self, name: str, user_scope: UserScope, /) -> AntStatus: ...


class DeltaResource(Protocol):
    async def review(self, paging: Paging, /) -> Page[Delta]: ...

    async def get(self, name: str) -> Delta: ...

    async def apply(self, choice: DeltaApplication) -> Page[Delta]: ...

    async def rollback(self, choice: DeltaSelection) -> Page[Delta]: ...


class BlueprintsResource(Protocol):
    async def find(self, user_scope: UserScope, /) -> Page[BlueprintVersion]: ...

    async def history(self, type: str, user_scope: UserScope, /) -> Page[BlueprintVersion]: ...

    async def get(self, type: str, choice: VersionSelection, /) -> BlueprintVersion: ...

    async def put(self, type: str, text: BlueprintText) -> BlueprintVersion: ...

    async def rollback(self, type: str, choice: VersionSelection, /) -> BlueprintVersion: ...


class MemoryResource(Protocol):
    async def find(self, filters: FactFilter, /) -> Page[Fact]: ...

    async def search(self, search: FactSearch, /) -> Page[Fact]: ...

    async def timeline(self, filters: TimelineFilter, /) -> Page[Fact]: ...

    async def changes(self, filters: ChangeFilter, /) -> Page[Change]: ...

    async def erase(self, fact_id: str, user_scope: UserScope, /) -> EraseResult: ...

    async def erase_all(self, user_scope: UserScope, /) -> EraseResult: ...


class ReportsResource(Protocol):
    async def ledger(self, filters: AuditFilter, /) -> Page[AuditEntry]: ...

    async def replay(self, session_id: str) -> Page[ReplayEntry]: ...

    async def stats(self, filters: StatsFilter, /) -> Page[Spending]: ...

    async def activity(self, filters: ActivityFilter, /) -> Page[Activity]: ...

    async def summary(self, filters: SummaryFilter, /) -> Page[Summary]: ...

    async def work(self, report: ReportName, filters: WorkFilter, /) -> Page[WorkItem]: ...


class FleetResource(Protocol):
    async def caller(self) -> Caller: ...

    async def workers(self) -> Page[Worker]: ...

    async def scaling(self, queue: str | None = None) -> Scaling: ...

    async def metrics(self) -> bytes: ...

    async def webhook_secret(self) -> str: ...

    async def require_ready(self) -> None: ...


class Resources(Protocol):
    """Every resource. The attributes are read-only, so an implementation may use subtypes."""

    @property
    def sessions(self) -> SessionsResource: ...

    @property
    def batches(self) -> BatchesResource: ...

    @property
    def schedules(self) -> SchedulesResource: ...

    @property
    def agents(self) -> AgentsResource: ...

    @property
    def ants(self) -> AntsResource: ...

    @property
    def delta(self) -> DeltaResource: ...

    @property
    def blueprints(self) -> BlueprintsResource: ...

    @property
    def memory(self) -> MemoryResource: ...

    @property
    def reports(self) -> ReportsResource: ...

    @property
    def fleet(self) -> FleetResource: ...
