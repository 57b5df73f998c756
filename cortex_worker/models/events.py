"""The events that a session publishes."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.budgets import TokenUsage
from cortex_worker.models.files import FileInfo
from cortex_worker.models.identity import Principal
from cortex_worker.models.plan import ValidatedTask
from cortex_worker.models.questions import Question
from cortex_worker.models.states import SessionStatus, StepState


class EventType(StrEnum):
    SESSION_START = "session_start"
    INTENT_CLASSIFIED = "intent_classified"
    TASK_BLUEPRINT = "task_blueprint"
    TASK_START = "task_start"
    TASK_TOOL_CALL = "task_tool_call"
    TASK_COMPLETE = "task_complete"
    STATUS = "status"
    WORKSPACE_EVENT = "workspace_event"
    FILE_OUTPUT = "file_output"
    CLARIFICATION = "clarification"
    RESULT = "result"
    SESSION_TOKEN_USAGE = "session_token_usage"
    LEARNING = "learning"
    ERROR = "error"
    SESSION_END = "session_end"


class _Event(BaseModel, frozen=True):
    # Assigned when the event is stored. Streamed text chunks have no id.
    id: int | None = Field(default=None, exclude_if=lambda event_id: event_id is None)
    session_id: str
    timestamp: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def event_type(self) -> EventType:
        return EventType(vars(self)["type"])


class StatusEvent(_Event, frozen=True):
    """An event that can be displayed as its `message`."""

    if TYPE_CHECKING:

        @property
        def message(self) -> str: ...


class SessionStartEvent(StatusEvent, frozen=True):
    type: Literal[EventType.SESSION_START] = EventType.SESSION_START
    user_id: str
    principal: Principal

    @property
    def message(self) -> str:
        return "Accepted."


class IntentClassifiedEvent(_Event, frozen=True):
    type: Literal[EventType.INTENT_CLASSIFIED] = EventType.INTENT_CLASSIFIED
    intent: Literal["chat", "task"]


class TaskBlueprintEvent(_Event, frozen=True):
    type: Literal[EventType.TASK_BLUEPRINT] = EventType.TASK_BLUEPRINT
    tasks: tuple[ValidatedTask, ...]
    waves: list[list[str]]
    criteria: tuple[str, ...] = ()


class TaskStartEvent(StatusEvent, frozen=True):
    type: Literal[EventType.TASK_START] = EventType.TASK_START
    task_id: str
    worker_id: str

    @property
    def message(self) -> str:
        return f"{self.task_id}: started"


class TaskToolCallEvent(StatusEvent, frozen=True):
    type: Literal[EventType.TASK_TOOL_CALL] = EventType.TASK_TOOL_CALL
    task_id: str
    server: str
    tool: str
    is_error: bool
    duration_seconds: float
    call_key: str | None = None  # The call's key in the task's journal.

    @property
    def message(self) -> str:
        return f"{self.task_id}: {self.tool} {'failed' if self.is_error else 'answered'}"


class TaskCompleteEvent(StatusEvent, frozen=True):
    type: Literal[EventType.TASK_COMPLETE] = EventType.TASK_COMPLETE
    task_id: str
    status: StepState
    error: ErrorInfo | None = None

    @property
    def message(self) -> str:
        return f"{self.task_id}: {self.status}" + (f". {self.error.message}" if self.error else "")


class WorkspaceEvent(StatusEvent, frozen=True):
    type: Literal[EventType.WORKSPACE_EVENT] = EventType.WORKSPACE_EVENT
    task_id: str
    action: str
    target: str  # A path, or the start of a command.
    is_error: bool

    @property
    def message(self) -> str:
        return f"{self.task_id}: {self.action} {self.target}"


class FileOutputEvent(StatusEvent, FileInfo, frozen=True):
    type: Literal[EventType.FILE_OUTPUT] = EventType.FILE_OUTPUT

    @property
    def message(self) -> str:
        return f"Made {self.path}"


class NoticeEvent(StatusEvent, frozen=True):
    type: Literal[EventType.STATUS] = EventType.STATUS
    code: str
    message: str
    task_id: str | None = None


class ClarificationEvent(_Event, Question, frozen=True):
    type: Literal[EventType.CLARIFICATION] = EventType.CLARIFICATION


class ResultEvent(_Event, frozen=True):
    type: Literal[EventType.RESULT] = EventType.RESULT
    content: str
    partial: bool = False
    # The chunk's position in the text. An offset of 0 restarts the text.
    offset: int = 0
    validation_score: float | None = None
    # Set with the full text: `completed` or `partial`.
    status: SessionStatus | None = None


class SessionTokenUsageEvent(_Event, TokenUsage, frozen=True):
    type: Literal[EventType.SESSION_TOKEN_USAGE] = EventType.SESSION_TOKEN_USAGE


class LearningEvent(StatusEvent, frozen=True):
    type: Literal[EventType.LEARNING] = EventType.LEARNING
    action: str  # `applied`, `staged`, `blueprint_updated`, or `skipped_` and a reason.
    complexity_score: float | None = None
    validation_score: float | None = None
    staged_tasks: list[str] = []
    applied_tasks: list[str] = []
    updated_blueprints: list[str] = []

    @property
    def message(self) -> str:
        names = ", ".join([*self.applied_tasks, *self.staged_tasks, *self.updated_blueprints])
        return f"Learning: {self.action.replace('_', ' ')}" + f" ({names})" * bool(names)


class ErrorEvent(ErrorInfo, StatusEvent, frozen=True):
    type: Literal[EventType.ERROR] = EventType.ERROR


class SessionEndEvent(StatusEvent, frozen=True):
    type: Literal[EventType.SESSION_END] = EventType.SESSION_END
    status: SessionStatus
    error: ErrorInfo | None = None

    @property
    def message(self) -> str:
        return f"Ended: {self.status}" + (f". {self.error.message}" if self.error else "")


Event = Annotated[
    SessionStartEvent
    | IntentClassifiedEvent
    | TaskBlueprintEvent
    | TaskStartEvent
    | TaskToolCallEvent
    | TaskCompleteEvent
    | NoticeEvent
    | WorkspaceEvent
    | FileOutputEvent
    | ClarificationEvent
    | ResultEvent
    | SessionTokenUsageEvent
    | LearningEvent
    | ErrorEvent
    | SessionEndEvent,
    Field(discriminator="type"),
]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def copy_with_id(event: Event, event_id: int) -> Event:
    return event.model_copy(update={"id": event_id})
