"""The report service: the ledger, session replays, and reports over many sessions."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from cortex_worker.admin.queries import reports
from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.budgets import queries as budget_queries
from cortex_worker.engine import BaseService
from cortex_worker.models.audit import AuditEntry, AuditFilter, ReplayEntry
from cortex_worker.models.common import Page
from cortex_worker.models.reports import (
    MAX_GROUPS,
    Activity,
    ActivityFilter,
    ReportName,
    Spending,
    StatsFilter,
    Summary,
    SummaryFilter,
    WorkFilter,
    WorkItem,
    get_label_value,
)
from cortex_worker.models.resources import ReportsResource
from cortex_worker.models.states import SessionStatus
from cortex_worker.sessions.queries import browsing, claims, events, journal
from cortex_worker.sessions.service import SessionService

_SOURCES = {
    "open": [reports.WAITING_TASKS],
    "overdue": [reports.WAITING_TASKS],
    "blocked": [reports.PAUSED_BATCHES, reports.WAITING_TASKS],
    "failed": [reports.UNRUN_TICKS, reports.FAILED_SESSIONS],
}


class ReportService(BaseService, ReportsResource):
    async def ledger(self, filters: AuditFilter) -> Page[AuditEntry]:
        return await audit_queries.find_entries(self._db, self._scope_filters(filters))

    async def replay(self, session_id: str) -> Page[ReplayEntry]:
        snapshot = await SessionService(self._engine, self._actor).require_session(session_id)
        entries = await journal.fetch_session_calls(self._db, session_id)
        moments = [moment for moment in entries if moment.call != claims.EVENT_MARKER]
        for subject in filter(None, (snapshot.batch_id, session_id)):
            audit_entries = await audit_queries.fetch_subject_entries(self._db, subject)
            moments += (
                ReplayEntry(at=audit_entry.at, kind="act", act=audit_entry)
                for audit_entry in audit_entries
            )
        last_event_id = 0
        while page := await events.fetch_page_after(self._db, session_id, last_event_id):
            moments += (
                ReplayEntry(at=event.timestamp, kind="event", event=event) for event in page
            )
            last_event_id += len(page)
        return Page(data=sorted(moments, key=lambda moment: moment.at))

    async def stats(self, filters: StatsFilter) -> Page[Spending]:
        return await budget_queries.fetch_totals(self._db, self._scope_filters(filters))

    async def activity(self, filters: ActivityFilter) -> Page[Activity]:
        return Page(data=await browsing.fetch_activity(self._db, self._scope_filters(filters)))

    async def summary(self, filters: SummaryFilter) -> Page[Summary]:
        counts: defaultdict[str | None, Counter[SessionStatus]] = defaultdict(Counter)
        async for status, metadata, count in reports.stream_session_counts(
            self._db, self._scope_filters(filters)
        ):
            if filters.matches_labels(metadata):
                counts[get_label_value(metadata, filters.by)][status] += count
            if len(counts) > MAX_GROUPS:
                raise InvalidRequest(
                    f"The `by` key '{filters.by}' is over the limit of {MAX_GROUPS:,} values. "
                    "Narrow the report with `since`, `user_id` or `label`."
                )
        sorted_groups = sorted(counts.items(), key=lambda group: (group[0] is None, group[0]))
        return Page(
            data=[
                Summary(label=label, total=status_counts.total(), counts=status_counts)
                for label, status_counts in sorted_groups
            ]
        )

    async def work(self, report: ReportName, filters: WorkFilter) -> Page[WorkItem]:
        work_items: list[WorkItem] = []
        last_cursor = None
        async for cursor, work_item in self._stream_candidates(
            report, self._scope_filters(filters)
        ):
            if work_item.is_in_report(report) and filters.matches_labels(work_item.metadata):
                if len(work_items) == filters.limit:
                    return Page(data=work_items, next_cursor=last_cursor)
                work_items.append(work_item)
                last_cursor = cursor
        return Page(data=work_items)

    async def _stream_candidates(
        self, report: ReportName, filters: WorkFilter
    ) -> AsyncIterator[tuple[str, WorkItem]]:
        """Yield (cursor, work item) pairs.

        A cursor is a source's index followed by a key in that source.
        """
        user_id, cursor = filters.user_id, filters.cursor or "0"
        for source_index, source in enumerate(_SOURCES[report]):
            if str(source_index) < cursor[0]:
                continue
            source_cursor = cursor[1:] if str(source_index) == cursor[0] else ""
            # A waiting task is also visible to its `owner`, so it is filtered below.
            user_filter = None if source is reports.WAITING_TASKS else user_id
            async for key, work_item in source.stream_work_items(
                self._db, user_filter, filters.start_timestamp, source_cursor or None
            ):
                if self._actor.user_id not in (None, work_item.user_id):
                    work_item = work_item.model_copy(update={"metadata": {}})
                if user_id in (None, work_item.user_id, work_item.owner):
                    yield f"{source_index}{key}", work_item
