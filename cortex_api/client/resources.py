"""The Protocols of `cortex_worker.models.resources`, implemented over HTTP."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime

import httpx2

from cortex_api.client.transport import (
    ReconnectTimeout,
    ResourceClient,
    build_path,
    raise_for_error,
)
from cortex_worker.base.errors import TooManyRequests, Unavailable
from cortex_worker.models.audit import AuditEntry, AuditFilter, ReplayEntry
from cortex_worker.models.batches import (
    Batch,
    BatchFilter,
    BatchRetry,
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
from cortex_worker.models.resources import (
    AgentsResource,
    AntsResource,
    BatchesResource,
    BlueprintsResource,
    DeltaResource,
    FleetResource,
    MemoryResource,
    ReportsResource,
    SchedulesResource,
    SessionsResource,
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


class Sessions(ResourceClient, SessionsResource):
    async def submit(self, submission: Submission, idempotency_key: str | None = None) -> Session:
        return await self._send(Session, "/sessions", submission, idempotency_key)

    async def get(self, session_id: str, wait: float = 0) -> Session:
        return await self._get(Session, build_path("sessions", session_id), wait=wait)

    async def find(self, filters: SessionFilter = SessionFilter()) -> Page[SessionSummary]:
        return await self._get(Page[SessionSummary], "/sessions", filters)

    async def summary(self, session_id: str) -> SessionSummary:
        return await self._get(SessionSummary, build_path("sessions", session_id, "summary"))

    async def task(self, session_id: str, task_id: str) -> TaskDetail:
        return await self._get(TaskDetail, build_path("sessions", session_id, "tasks", task_id))

    async def threads(self, filters: ThreadFilter = ThreadFilter()) -> Page[Thread]:
        return await self._get(Page[Thread], "/threads", filters)

    async def cancel(self, session_id: str) -> Session:
        return await self._send(Session, build_path("sessions", session_id, "cancel"))

    async def resume(self, session_id: str, resumption: Resumption = Resumption()) -> Session:
        return await self._send(Session, build_path("sessions", session_id, "resume"), resumption)

    async def answer(self, session_id: str, answer: ClarificationAnswer) -> Session:
        return await self._send(Session, build_path("sessions", session_id, "answers"), answer)

    async def report(self, session_id: str, task_id: str, report: TaskReport) -> Task:
        return await self._send(
            Task, build_path("sessions", session_id, "tasks", task_id, "reports"), report
        )

    async def file(self, session_id: str, name: str) -> File:
        content = await self._transport.fetch_bytes(
            build_path("sessions", session_id, "files", *name.split("/"))
        )
        return File(name=name.rpartition("/")[2], content=content)

    async def events(self, session_id: str, after: int = 0) -> AsyncGenerator[Event]:
        """Yield the events after ID `after`. Reconnects across API restarts without losing any."""
        url, reconnect_timeout = (
            build_path("sessions", session_id, "events"),
            ReconnectTimeout(self._transport, session_id),
        )
        while True:
            try:
                headers = {"Last-Event-ID": str(after)}
                async with self._transport.http.sse(
                    url, headers=headers, max_event_size=None
                ) as stream:
                    await raise_for_error(stream.response)
                    reconnect_timeout.reset_timer()
                    async for frame in stream:
                        after = int(frame.id) if frame.id.isdecimal() else after
                        if frame.data and (event := self._transport.parse_event(frame.data)):
                            yield event
                session = await self.get(session_id)
                if session.status.finished and after >= session.last_event_id:
                    return
                await asyncio.sleep(0.5)
            except (httpx2.TransportError, Unavailable, TooManyRequests) as error:
                await reconnect_timeout.wait_or_raise(error)


class Batches(ResourceClient, BatchesResource):
    async def submit(
        self, submission: BatchSubmission, idempotency_key: str | None = None
    ) -> Batch:
        return await self._send(Batch, "/batches", submission, idempotency_key)

    async def upload(
        self, content: bytes, upload: Upload, idempotency_key: str | None = None
    ) -> Batch:
        return await self._send(Batch, "/batches/upload", content, idempotency_key, params=upload)

    async def preview(self, content: bytes, upload: Upload) -> Preview:
        return await self._send(Preview, "/batches/preview", content, params=upload)

    async def get(self, batch_id: str) -> Batch:
        return await self._get(Batch, build_path("batches", batch_id))

    async def find(self, filters: BatchFilter = BatchFilter()) -> Page[Batch]:
        return await self._get(Page[Batch], "/batches", filters)

    async def results(self, batch_id: str) -> AsyncIterator[list[Result]]:
        async with self._transport.open(
            "GET", build_path("batches", batch_id, "results")
        ) as response:
            async for line in response.aiter_lines():
                yield [Result.model_validate_json(line)]

    async def items(self, batch_id: str, filters: ItemFilter = ItemFilter()) -> Page[Result]:
        return await self._get(Page[Result], build_path("batches", batch_id, "items"), filters)

    async def pause(self, batch_id: str) -> Batch:
        return await self._send(Batch, build_path("batches", batch_id, "pause"))

    async def resume(self, batch_id: str, resumption: Resumption = Resumption()) -> ResumedBatch:
        return await self._send(ResumedBatch, build_path("batches", batch_id, "resume"), resumption)

    async def retry(
        self,
        batch_id: str,
        resumption: Resumption = Resumption(),
        *,
        include_unknown_outcomes: bool = False,
    ) -> ResumedBatch:
        body = BatchRetry(
            budget=resumption.budget, include_unknown_outcomes=include_unknown_outcomes
        )
        return await self._send(ResumedBatch, build_path("batches", batch_id, "retry"), body)

    async def cancel(self, batch_id: str) -> Batch:
        return await self._send(Batch, build_path("batches", batch_id, "cancel"))


class Schedules(ResourceClient, SchedulesResource):
    async def put(self, name: str, spec: ScheduleSpec) -> Schedule:
        return await self._send(Schedule, build_path("schedules", name), spec, method="PUT")

    async def change(self, name: str, change: ScheduleChange) -> Schedule:
        return await self._send(Schedule, build_path("schedules", name), change, method="PATCH")

    async def get(self, name: str) -> Schedule:
        return await self._get(Schedule, build_path("schedules", name))

    async def find(self) -> Page[Schedule]:
        return await self._get(Page[Schedule], "/schedules")

    async def remove(self, name: str) -> None:
        async with self._transport.open("DELETE", build_path("schedules", name)):
            pass

    async def next(self, name: str, filters: DueTimeFilter = DueTimeFilter()) -> Page[datetime]:
        return await self._get(Page[datetime], build_path("schedules", name, "next"), filters)

    async def read_cron(self, trial: CronPreviewRequest) -> CronPreview:
        return await self._get(CronPreview, "/cron", trial)

    async def ticks(self, name: str, filters: TickFilter = TickFilter()) -> Page[Tick]:
        return await self._get(Page[Tick], build_path("schedules", name, "ticks"), filters)

    async def pause(self, name: str) -> Schedule:
        return await self._send(Schedule, build_path("schedules", name, "pause"))

    async def resume(self, name: str) -> Schedule:
        return await self._send(Schedule, build_path("schedules", name, "resume"))

    async def unpin(self, name: str) -> Schedule:
        return await self._send(Schedule, build_path("schedules", name, "unpin"))

    async def trigger(self, name: str) -> Tick:
        return await self._send(Tick, build_path("schedules", name, "trigger"))

    async def backfill(self, name: str, period: Backfill) -> Page[datetime]:
        return await self._send(Page[datetime], build_path("schedules", name, "backfill"), period)


class Agents(ResourceClient, AgentsResource):
    async def find(self) -> Page[AgentCard]:
        return await self._get(Page[AgentCard], "/agents")


class Ants(ResourceClient, AntsResource):
    async def hatch(self, hatching: Hatching) -> Ant:
        return await self._send(Ant, "/ants", hatching)

    async def find(self, filters: AntFilter = AntFilter()) -> Page[Ant]:
        return await self._get(Page[Ant], "/ants", filters)

    async def status(self, name: str, scope: UserScope = UserScope()) -> AntStatus:
        return await self._get(AntStatus, build_path("ants", name), scope)

    async def stop(self, name: str, scope: UserScope = UserScope()) -> AntStatus:
        return await self._send(AntStatus, build_path("ants", name, "stop"), scope)


class Deltas(ResourceClient, DeltaResource):
    async def review(self, filters: Paging = Paging()) -> Page[Delta]:
        return await self._get(Page[Delta], "/delta", filters)

    async def get(self, name: str) -> Delta:
        return await self._get(Delta, build_path("delta", name))

    async def apply(self, choice: DeltaApplication = DeltaApplication()) -> Page[Delta]:
        return await self._send(Page[Delta], "/delta/apply", choice)

    async def rollback(self, choice: DeltaSelection = DeltaSelection()) -> Page[Delta]:
        return await self._send(Page[Delta], "/delta/rollback", choice)


class Blueprints(ResourceClient, BlueprintsResource):
    async def find(self, scope: UserScope = UserScope()) -> Page[BlueprintVersion]:
        return await self._get(Page[BlueprintVersion], "/blueprints", scope)

    async def history(self, type: str, scope: UserScope = UserScope()) -> Page[BlueprintVersion]:
        return await self._get(
            Page[BlueprintVersion], build_path("blueprints", type, "versions"), scope
        )

    async def get(
        self, type: str, filters: VersionSelection = VersionSelection()
    ) -> BlueprintVersion:
        return await self._get(BlueprintVersion, build_path("blueprints", type), filters)

    async def put(self, type: str, text: BlueprintText) -> BlueprintVersion:
        return await self._send(
            BlueprintVersion, build_path("blueprints", type), text, method="PUT"
        )

    async def rollback(
        self, type: str, filters: VersionSelection = VersionSelection()
    ) -> BlueprintVersion:
        return await self._send(
            BlueprintVersion, build_path("blueprints", type, "rollback"), filters
        )


class Memory(ResourceClient, MemoryResource):
    async def find(self, filters: FactFilter = FactFilter()) -> Page[Fact]:
        return await self._get(Page[Fact], "/memory", filters)

    async def search(self, filters: FactSearch) -> Page[Fact]:
        return await self._get(Page[Fact], "/memory/search", filters)

    async def timeline(self, filters: TimelineFilter) -> Page[Fact]:
        return await self._get(Page[Fact], "/memory/timeline", filters)

    async def changes(self, filters: ChangeFilter) -> Page[Change]:
        return await self._get(Page[Change], "/memory/changes", filters)

    async def erase(self, fact_id: str, scope: UserScope = UserScope()) -> EraseResult:
        url = build_path("memory", "facts", fact_id)
        return await self._send(EraseResult, url, method="DELETE", params=scope)

    async def erase_all(self, scope: UserScope = UserScope()) -> EraseResult:
        return await self._send(EraseResult, "/memory", method="DELETE", params=scope)


class Reports(ResourceClient, ReportsResource):
    async def ledger(self, filters: AuditFilter = AuditFilter()) -> Page[AuditEntry]:
        return await self._get(Page[AuditEntry], "/ledger", filters)

    async def replay(self, session_id: str) -> Page[ReplayEntry]:
        return await self._get(Page[ReplayEntry], build_path("sessions", session_id, "replay"))

    async def stats(self, filters: StatsFilter = StatsFilter()) -> Page[Spending]:
        return await self._get(Page[Spending], "/stats", filters)

    async def activity(self, filters: ActivityFilter = ActivityFilter()) -> Page[Activity]:
        return await self._get(Page[Activity], "/activity", filters)

    async def summary(self, filters: SummaryFilter = SummaryFilter()) -> Page[Summary]:
        return await self._get(Page[Summary], "/reports/summary", filters)

    async def work(self, report: ReportName, filters: WorkFilter = WorkFilter()) -> Page[WorkItem]:
        return await self._get(Page[WorkItem], build_path("reports", report), filters)


class Fleet(ResourceClient, FleetResource):
    async def caller(self) -> Caller:
        return await self._get(Caller, "/me")

    async def workers(self) -> Page[Worker]:
        return await self._get(Page[Worker], "/workers")

    async def scaling(self, queue: str | None = None) -> Scaling:
        return await (
            self._get(Scaling, "/scaling", queue=queue) if queue else self._get(Scaling, "/scaling")
        )

    async def metrics(self) -> bytes:
        return await self._transport.fetch_bytes(f"{self._transport.root_url}/metrics")

    async def webhook_secret(self) -> str:
        return str(json.loads(await self._transport.fetch_bytes("/webhook-secret"))["secret"])

    async def require_alive(self) -> None:
        await self._transport.fetch_bytes("/health")

    async def require_ready(self) -> None:
        await self._transport.fetch_bytes("/ready")
