"""Translates a turn into AG-UI events, in an order that AG-UI clients accept."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from ag_ui import core

from cortex_api.protocols.turns import Turn, get_pending_questions
from cortex_worker.base.errors import CortexError
from cortex_worker.base.ids import generate_id
from cortex_worker.base.text import to_json, truncate_with_marker
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.models import events
from cortex_worker.models.calls import ToolResult
from cortex_worker.models.questions import Question
from cortex_worker.models.states import SessionStatus
from cortex_worker.services import Services

MAX_RESULT_BYTES = 16_384  # The client resends every message with each later run.
EventIterator = Iterator[core.BaseEvent]


class Transcript:
    def __init__(self, session_id: str, messages: Sequence[core.Message]) -> None:
        self._session_id, self._messages = session_id, list(messages)
        self._draft_id: str | None = None
        self._draft = ""

    def retract_previous_attempt(self) -> EventIterator:
        """Remove the messages that an earlier attempt of this run sent to the client."""
        other_messages = [
            message for message in self._messages if not message.id.startswith(self._session_id)
        ]
        if len(other_messages) < len(self._messages):
            self._messages = other_messages
            yield core.MessagesSnapshotEvent(messages=other_messages)

    def add_tool_call(self, event_id: int | None, name: str, result: ToolResult) -> EventIterator:
        call_id, arguments = f"{self._session_id}-call-{event_id}", to_json(result.arguments)
        text = truncate_with_marker(result.text, MAX_RESULT_BYTES)
        call = core.ToolCall(id=call_id, function=core.FunctionCall(name=name, arguments=arguments))
        text = f"Error: {text}" if result.is_error else text
        reply = core.ToolMessage(id=f"{call_id}-result", tool_call_id=call_id, content=text)
        self._messages += [core.AssistantMessage(id=call_id, tool_calls=[call]), reply]
        yield core.ToolCallStartEvent(
            tool_call_id=call_id, tool_call_name=name, parent_message_id=call_id
        )
        yield core.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
        yield core.ToolCallEndEvent(tool_call_id=call_id)
        yield core.ToolCallResultEvent(
            message_id=reply.id, tool_call_id=call_id, content=text, role="tool"
        )

    def append_chunk(self, offset: int, text: str) -> EventIterator:
        """Stream `text` at `offset`. After a lost chunk, the rest is sent with the final answer."""
        if offset == 0:
            yield from self._retract_draft()
        if text and offset == len(self._draft):
            if not self._draft_id:
                self._draft_id = f"{self._session_id}-text-{generate_id()}"
                yield core.TextMessageStartEvent(message_id=self._draft_id, role="assistant")
            self._draft += text
            yield core.TextMessageContentEvent(message_id=self._draft_id, delta=text)

    def finalize_answer(self, answer: str) -> EventIterator:
        """Make the client's text equal to `answer`, regardless of what was streamed."""
        if not answer.startswith(self._draft):
            yield from self._retract_draft()
        if remaining_text := answer[len(self._draft) :]:
            yield from self.append_chunk(len(self._draft), remaining_text)
        if self._draft_id:
            yield core.TextMessageEndEvent(message_id=self._draft_id)

    def _retract_draft(self) -> EventIterator:
        if self._draft_id:
            yield core.TextMessageEndEvent(message_id=self._draft_id)
            yield core.MessagesSnapshotEvent(messages=self._messages)
        self._draft_id, self._draft = None, ""


_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
}


class AgUiRun:
    def __init__(self, services: Services, run_input: core.RunAgentInput, turn: Turn) -> None:
        self._services, self._turn = services, turn
        self._ids: dict[str, Any] = {"thread_id": run_input.thread_id, "run_id": run_input.run_id}
        self._transcript = Transcript(turn.session.session_id, run_input.messages)
        self._open_steps: list[str] = []

    async def stream_event_batches(self) -> AsyncGenerator[Iterable[core.BaseEvent]]:
        metadata = {"session_id": self._turn.session.session_id}
        yield [
            core.RunStartedEvent(
                **self._ids, protocol_version=core.PROTOCOL_VERSION, metadata=metadata
            )
        ]
        try:
            async with aclosing(self._turn.stream_events()) as session_events:
                async for event in session_events:
                    if isinstance(event, events.TaskToolCallEvent) and event.call_key:
                        yield await self._translate_tool_call(event, event.call_key)
                    else:
                        yield self._translate_event(event)
        except CortexError as error:
            yield [core.RunErrorEvent(message=str(error), code=error.code)]
        else:
            yield self._build_final_events()

    async def _translate_tool_call(
        self, event: events.TaskToolCallEvent, call_key: str
    ) -> EventIterator:
        fetch_result = partial(
            self._services.sessions.get_tool_result, event.session_id, event.task_id, call_key
        )
        return self._transcript.add_tool_call(
            event.id, event.tool, await retry_while_unavailable(fetch_result)
        )

    def _translate_event(self, event: events.Event) -> EventIterator:
        match event:
            case events.ResultEvent():
                if event.partial:
                    yield from self._transcript.append_chunk(event.offset, event.content)
                return
            case events.SessionStartEvent():
                yield from self._transcript.retract_previous_attempt()
            case events.TaskStartEvent() if event.task_id not in self._open_steps:
                self._open_steps.append(event.task_id)
                yield core.StepStartedEvent(step_name=event.task_id)
            case events.TaskCompleteEvent() if event.task_id in self._open_steps:
                self._open_steps.remove(event.task_id)
                yield core.StepFinishedEvent(step_name=event.task_id)
        yield core.CustomEvent(name=f"cortex.{event.type}", value=event.model_dump(mode="json"))

    def _build_final_events(self) -> EventIterator:
        session = self._turn.session
        yield from (core.StepFinishedEvent(step_name=name) for name in self._open_steps)
        yield from self._transcript.finalize_answer(session.response or "")
        if session.status is SessionStatus.CANCELLED:
            yield core.RunFinishedEvent(**self._ids, outcome=core.RunFinishedCancelledOutcome())
        elif error := session.error:
            yield core.RunErrorEvent(message=f"{session.status}: {error.message}", code=error.code)
        elif session.status is SessionStatus.COMPLETED:
            yield core.RunFinishedEvent(**self._ids, outcome=core.RunFinishedSuccessOutcome())
        else:
            interrupts = [_build_interrupt(question) for question in get_pending_questions(session)]
            outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
            yield core.RunFinishedEvent(**self._ids, outcome=outcome)


def _build_interrupt(question: Question) -> core.Interrupt:
    is_approval = question.kind == "approval"
    text_schema = {"type": "string", "examples": question.options}
    return core.Interrupt(
        id=question.clarification_id,
        reason="confirmation" if is_approval else "input_required",
        message=question.question,
        response_schema=_APPROVAL_SCHEMA if is_approval else question.form or text_schema,
        metadata={"cortex": question.model_dump(mode="json", exclude_none=True)},
    )
