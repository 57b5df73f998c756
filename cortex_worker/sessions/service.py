"""The session service: submit, read, stream, answer, cancel and resume, as one actor."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import Conflict
from cortex_worker.engine import BaseService
from cortex_worker.models.budgets import Budget, TokenUsage
from cortex_worker.models.calls import Reply, ToolResult
from cortex_worker.models.common import MAX_PAGE_SIZE, Page
from cortex_worker.models.events import Event
from cortex_worker.models.files import File
from cortex_worker.models.identity import build_not_found_error, resolve_caller
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.reports import TaskDetail, Thread, ThreadFilter
from cortex_worker.models.resources import SessionsResource
from cortex_worker.models.schedules import SubmissionOrigin
from cortex_worker.models.sessions import (
    ClarificationAnswer,
    Resumption,
    Session,
    SessionFilter,
    SessionSummary,
    Submission,
    Task,
    TaskReport,
)
from cortex_worker.models.states import SessionStatus
from cortex_worker.sessions import event_stream as session_events
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_session
from cortex_worker.sessions.children import cancel_orphaned_sessions
from cortex_worker.sessions.queries import browsing, files, journal, outputs, sessions
from cortex_worker.sessions.recovery import is_owner_dead
from cortex_worker.sessions.submit import submit_session, validate_budgets


class SessionService(BaseService, SessionsResource):
    async def submit(self, submission: Submission, idempotency_key: str | None = None) -> Session:
        origin = SubmissionOrigin(idempotency_key, idempotency_key and submission.fingerprint)
        return await submit_session(self._engine, self._actor, submission, origin)

    async def submit_delegated_request(
        self, submission: Submission, chain: object, callee: str, idempotency_key: str | None
    ) -> Session:
        """Submit another agent's request to `callee`. `chain` identifies the originating user."""
        user_id, principal = resolve_caller(chain, self._actor.user_id, callee)
        # A user token may not set `principal`, but this principal was just checked against the
        # token's user.
        unrestricted_service = SessionService(self._engine, self._actor._replace(user_id=None))
        attributed_submission = submission.model_copy(
            update={"user_id": user_id, "principal": principal}
        )
        return await unrestricted_service.submit(attributed_submission, idempotency_key)

    async def require_session(self, session_id: str) -> sessions.SessionSnapshot:
        snapshot = await sessions.fetch_snapshot(self._db, session_id)
        self._actor.require_owner(snapshot.user_id, f"session {session_id}")
        return snapshot

    async def _require_ownership(self, session_id: str) -> None:
        """Check ownership only, which saves a query when the actor is not bound to a user.

        The caller's own read must raise `NotFound` if the session does not exist.
        """
        if self._actor.user_id:
            await self.require_session(session_id)

    async def get(self, session_id: str, wait: float = 0) -> Session:
        await self._require_ownership(session_id)
        if wait:
            await session_events.wait_until_finished(self._engine, session_id, wait)
        return await sessions.fetch_session(self._db, session_id)

    async def find(self, filters: SessionFilter) -> Page[SessionSummary]:
        return await sessions.find_sessions(self._db, self._scope_filters(filters))

    async def summary(self, session_id: str) -> SessionSummary:
        await self.require_session(session_id)
        return await sessions.fetch_view(self._db, SessionSummary, session_id)

    async def task(self, session_id: str, task_id: str) -> TaskDetail:
        await self.require_session(session_id)
        for step in await outputs.fetch_named_steps(self._db, session_id, [task_id]):
            calls = await journal.fetch_step_calls(self._db, session_id, task_id)
            usage = TokenUsage.from_spends(
                [moment.call.spend for moment in calls if isinstance(moment.call, Reply)]
            )
            return TaskDetail(
                **dict(Task.from_step(step)), output=step.output, calls=calls, token_usage=usage
            )
        raise build_not_found_error(f"task {task_id}")

    async def get_tool_result(self, session_id: str, task_id: str, call_key: str) -> ToolResult:
        await self.require_session(session_id)
        result = await journal.fetch_entry(self._db, session_id, task_id, call_key)
        if not isinstance(result, ToolResult):
            raise build_not_found_error(f"call {call_key}")
        return result

    async def threads(self, filters: ThreadFilter) -> Page[Thread]:
        return await browsing.find_threads(self._db, self._scope_filters(filters))

    async def events(self, session_id: str, after: int = 0) -> AsyncGenerator[Event]:
        await self._require_ownership(session_id)
        async with aclosing(
            session_events.stream_events(self._engine, session_id, after)
        ) as event_batches:
            async for event_batch in event_batches:
                for event in event_batch:
                    yield event

    async def open_event_stream(self, session_id: str, after: int) -> AsyncGenerator[list[Event]]:
        """Check access, then return a generator of event batches.

        An HTTP stream must be refused before its response starts, and writes one batch at a time.
        """
        await self.require_session(session_id)
        return session_events.stream_events(self._engine, session_id, after)

    async def cancel(self, session_id: str) -> Session:
        await self.require_session(session_id)
        session = await self._apply_mutation(session_id, "cancel", mutations.cancel_session)
        await cancel_orphaned_sessions(self._engine)
        return session

    async def answer(self, session_id: str, answer: ClarificationAnswer, **detail: str) -> Session:
        await self.require_session(session_id)
        clarification_id = answer.clarification_id
        mutation = partial(
            mutations.answer_question, clarification_id=clarification_id, text=answer.answer
        )
        return await self._apply_mutation(
            session_id, "answer", mutation, clarification_id=clarification_id, **detail
        )

    async def answer_question_once(
        self, session_id: str, answer: ClarificationAnswer, idempotency_key: str
    ) -> Session:
        """Answer a question. A repeat with the same `idempotency_key` answers no later question."""
        await self.require_session(session_id)
        if any(
            audit_entry.detail.get("key") == idempotency_key
            for audit_entry in await audit_queries.fetch_subject_entries(self._db, session_id)
        ):
            return await self.get(session_id)
        return await self.answer(session_id, answer, key=idempotency_key)

    async def resume(self, session_id: str, resumption: Resumption = Resumption()) -> Session:
        status, _, owner, *_, root_id = await self.require_session(session_id)
        if root_id:
            raise Conflict(
                f"Session {session_id} is a child session. Resume its root session {root_id}.",
                code="not_resumable",
            )
        validate_budgets(self._engine, self._actor, resumption.budget, Budget())
        is_abandoned = not status.finished and await is_owner_dead(self._engine, owner)
        mutation = partial(
            mutations.resume_session,
            owner=self._engine.owner,
            dead_owner=owner if is_abandoned else None,
            budget=resumption.budget,
        )
        return await self._apply_mutation(session_id, "resume", mutation)

    async def resume_user_session(
        self, user_id: str, session_id: str, resumption: Resumption
    ) -> Session:
        """Resume a session of `user_id`, or return it unchanged if it is completed."""
        user_service = SessionService(self._engine, self._actor._replace(user_id=user_id))
        if (await user_service.require_session(session_id)).status is SessionStatus.COMPLETED:
            return await self.get(session_id)
        return await self.resume(session_id, resumption)

    async def list_resumable(self, user_id: str) -> list[SessionSummary]:
        summaries: list[SessionSummary] = []
        for status in set(SessionStatus) - {SessionStatus.COMPLETED}:
            filters = SessionFilter(user_id=user_id, status=status, limit=MAX_PAGE_SIZE)
            while True:
                page = await self.find(filters)
                summaries += page.data
                if not page.next_cursor:
                    break
                filters = filters.model_copy(update={"cursor": page.next_cursor})
        owners = {
            summary.session_id: (await self.require_session(summary.session_id)).owner
            for summary in summaries
            if not summary.status.finished
        }
        live_owners = {
            owner for owner in set(owners.values()) if not await is_owner_dead(self._engine, owner)
        }
        summaries.sort(key=lambda summary: summary.session_id, reverse=True)
        return [
            summary for summary in summaries if owners.get(summary.session_id) not in live_owners
        ]

    async def file(self, session_id: str, path: str) -> File:
        await self.require_session(session_id)
        return await files.fetch_file(self._db, session_id, path)

    async def report(self, session_id: str, task_id: str, report: TaskReport) -> Task:
        """Apply `report` to an external task.

        The task's owner may do so, but sees only that task.
        """
        user_id = self._actor.user_id

        def apply_report(locked: LockedSession) -> None:
            question = step.question if (step := locked.steps.get(task_id)) else None
            if user_id not in (None, locked.session.user_id, question and question.owner):
                raise build_not_found_error(f"session {session_id}")
            mutations.apply_task_report(locked, task_id, report)

        audited_mutation = mutations.wrap_with_audit(
            self._actor, "report", apply_report, task_id=task_id, status=report.status
        )
        await advance_session(self._engine, session_id, audited_mutation)
        return Task.from_step(*await outputs.fetch_named_steps(self._db, session_id, [task_id]))

    async def _apply_mutation(
        self, session_id: str, verb: str, mutation: mutations.SessionMutation, **detail: str
    ) -> Session:
        await advance_session(
            self._engine,
            session_id,
            mutations.wrap_with_audit(self._actor, verb, mutation, **detail),
        )
        return await sessions.fetch_session(self._db, session_id)
