"""A conversation turn: a session's events until it finishes or blocks on a question."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from fastapi import Request

from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.models.events import ClarificationEvent, Event, NoticeEvent, SessionEndEvent
from cortex_worker.models.identity import build_agent_id, build_not_found_error
from cortex_worker.models.questions import Question
from cortex_worker.models.sessions import SessionSummary
from cortex_worker.models.states import SessionStatus, StepState
from cortex_worker.services import Services


def get_addressed_agent(request: Request) -> CortexConfig:
    """Return the config of the agent named in the URL path, or the lead's by default.

    Names are compared ignoring case and punctuation.
    """
    lead: CortexConfig = request.app.state.engine.config
    if (name := request.path_params.get("agent")) is None:
        return lead
    for config in lead.agent_configs:
        if config.agent.principal_id == build_agent_id(name):
            return config
    raise build_not_found_error("such agent")


def get_pending_questions(session: SessionSummary) -> list[Question]:
    """Return the questions to ask the caller now. External tasks are left to their owners.

    Questions are deferred until nothing else can run, so that no event occurs between two turns. A
    question that keeps a tool call open cannot be deferred.
    """
    running_task_ids = {task.id for task in session.tasks if task.status is StepState.RUNNING}
    return [
        question
        for question in session.clarifications
        if question.kind != "external"
        and (session.status is SessionStatus.WAITING or question.task_id in running_task_ids)
    ]


def format_session_error(session: SessionSummary) -> str | None:
    """Format the session's error, if any, for a protocol that has only text errors."""
    error = session.error
    return f"{session.status} ({error.code}): {error.message}" if error else None


class Turn:
    def __init__(self, services: Services, session: SessionSummary, after_event_id: int) -> None:
        """Start after `after_event_id`. Once the events end, `session` has the final state."""
        self.session, self._services, self._after_event_id = session, services, after_event_id

    @property
    def _is_finished(self) -> bool:
        is_finished_or_blocked = self.session.status.finished or bool(
            get_pending_questions(self.session)
        )
        return is_finished_or_blocked and self._after_event_id >= self.session.last_event_id

    async def stream_events(self) -> AsyncGenerator[Event]:
        if self._is_finished:
            return
        session_id, sessions = self.session.session_id, self._services.sessions
        async with aclosing(sessions.events(session_id, self._after_event_id)) as events:
            async for event in events:
                yield event
                self._after_event_id = event.id or self._after_event_id
                if _may_end_turn(event) and self._after_event_id > self.session.last_event_id:
                    self.session = await retry_while_unavailable(
                        partial(sessions.summary, session_id)
                    )
                if self._is_finished:
                    return


def _may_end_turn(event: Event) -> bool:
    is_waiting = isinstance(event, NoticeEvent) and event.code == "waiting"
    return is_waiting or isinstance(event, ClarificationEvent | SessionEndEvent)
