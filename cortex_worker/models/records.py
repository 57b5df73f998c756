"""Stored sessions and steps, and the claims, outcomes and messages that refer to them.

Times are seconds on the database's clock. Most field names match column or bind names.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import (
    BaseModel,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.answer import ValidationReport
from cortex_worker.models.budgets import Budget
from cortex_worker.models.events import Event, NoticeEvent, SessionStartEvent, TaskCompleteEvent
from cortex_worker.models.identity import Principal
from cortex_worker.models.memory import MemorySettings
from cortex_worker.models.plan import DEFAULT_QUEUE, ExecutionPlan, PlanMetadata
from cortex_worker.models.questions import Question
from cortex_worker.models.states import InteractionMode, Purpose, SessionStatus, StepKind, StepState
from cortex_worker.models.teams import AntSpec
from cortex_worker.models.webhooks import Webhook

# A step that was running in two worker crashes, with no progress in between, may be their cause. A
# worker runs one such quarantined step at a time, so further crashes count only against the cause.
CRASHES_TO_QUARANTINE = 2
CRASHES_TO_FAIL = 4


class SessionSettings(BaseModel, frozen=True):
    """Fixed when the session is submitted."""

    purpose: Purpose = Purpose.ANSWER
    plan_from: str | None = None  # The id of the session that planned its batch's template.
    template: str | None = None  # Its schedule's request, planned instead of the filled-in one.
    try_types: tuple[str, ...] = ()  # Learned types offered to its planner, applied or not.
    has_files: bool = False


class SessionState(BaseModel):
    """Changed by routing, planning and resumes, under the session's lock. A deploy changes none."""

    # Copied from the agent's config at submission, and again when routing selects an agent.
    interaction_mode: InteractionMode
    max_parallel_tasks: int
    max_seconds: float
    validated: bool  # Whether the answer is validated.
    memory: MemorySettings | None = None
    ant: AntSpec | None = None
    routes: bool = False  # True until its first step has selected an agent.

    budget: Budget = Budget()
    trace: str | None = None  # The `traceparent` of its steps.
    # Set when the plan is stored.
    brief: PlanMetadata = Field(default=PlanMetadata(), exclude_if=PlanMetadata.is_empty)
    resumes: int = 0
    # For a child session: its parent's `resumes` and its parent step's `round` at its last start.
    opened_in: tuple[int, int] = (0, 0)


class SessionSettingsAndState(BaseModel, frozen=True):
    """The column `sessions.terms`: one flat JSON object with the fields of both parts."""

    settings: SessionSettings = SessionSettings()
    state: SessionState

    @model_validator(mode="before")
    @classmethod
    def _split_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields if "state" in fields else {"settings": fields, "state": fields}

    @model_serializer(mode="wrap")
    def _merge_fields(self, serialize: SerializerFunctionWrapHandler) -> Any:
        parts = serialize(self)
        return parts["settings"] | parts["state"]

    def replace_settings(self, **changes: Any) -> SessionSettingsAndState:
        """Return a copy with `changes` to its settings. The copy shares `state`."""
        return SessionSettingsAndState(
            settings=self.settings.model_copy(update=changes), state=self.state
        )


@dataclass(slots=True, kw_only=True)
class SessionRecord:
    id: str
    owner: str  # The fleet, or the embedded process that runs it.
    user_id: str
    principal: Principal
    request: str
    terms: SessionSettingsAndState  # Read it through `settings` and `state`.
    # The plan from the request, or the static graph.
    blueprint: ExecutionPlan | None = None
    agent: str | None = None  # A team member's name, or None for the lead agent.
    ant: str | None = None
    # For a child session: the delegating step, that step's session, and the root session.
    parent_step: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    thread_id: str | None = None
    priority: int = 0
    metadata: dict[str, JsonValue]
    idempotency_key: str | None = None
    fingerprint: str | None = None
    webhook: Webhook | None = None
    schedule: str | None = None
    scheduled_for: float | None = None
    batch_id: str | None = None
    custom_id: str | None = None  # Only a batch's items have one.
    fields: dict[str, str] | None = None  # Placeholder values for a shared plan.
    # The admission queue key: the id of the batch that can block it, or "".
    lane: str = ""
    status: SessionStatus = SessionStatus.QUEUED
    response: str | None = None
    report: ValidationReport | None = None
    error: ErrorInfo | None = None
    cause: str | None = None  # The code of the first error.
    event_count: int = 1
    # Only time during which a step runs counts against the session's timeout.
    steps_running: int = 0
    busy_seconds: float = 0
    changed_at: float = 0
    created_at: float = 0
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def settings(self) -> SessionSettings:
        return self.terms.settings

    @property
    def state(self) -> SessionState:
        return self.terms.state

    def build_start_event(self) -> Event:
        return SessionStartEvent(session_id=self.id, user_id=self.user_id, principal=self.principal)


@dataclass(slots=True, kw_only=True)
class Step:
    """A unit of work that a worker can claim: planning, a task, synthesis or validation."""

    session_id: str
    name: str
    kind: StepKind
    position: int
    wave: int
    type: str = ""
    instruction: str = ""
    depends_on: tuple[str, ...] = ()
    mandatory: bool = True
    queue: str = DEFAULT_QUEUE
    # The allowed subset of its type's tools, if it was planned as a learned type.
    only_tools: tuple[str, ...] | None = None
    width: int | None = None  # For a `for_each` task: the item count, set on fan-out.
    item: str | None = None  # For a `for_each` item's step: the item as JSON.
    state: StepState = StepState.PENDING
    # The fencing token: incremented by each claim, and checked by each of its writes.
    fence: int = 0
    worker_id: str | None = None
    round: int = 0  # Incremented by a resume that invalidates part of the journal.
    failures: int = 0
    rescues: int = 0  # How many times it was recovered from a lost worker.
    # The consecutive crash count: rescues since the last journaled call.
    strikes: int = 0
    outage_since: float | None = None
    # If pending, the earliest start time. If waiting, when the question expires.
    due_at: float | None = None
    sent_at: float | None = None
    question: Question | None = None
    output: str | None = None
    error: ErrorInfo | None = None
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def parent(self) -> str | None:
        return self.name.partition("[")[0] if self.name.endswith("]") else None

    @property
    def index(self) -> int | None:
        return int(self.name.partition("[")[2][:-1]) if self.parent else None

    @property
    def item_names(self) -> list[str]:
        """The step names of its `for_each` items, after fan-out."""
        return [f"{self.name}[{index}]" for index in range(self.width or 0)]

    @property
    def journal_prefix(self) -> str:
        """A task's journal survives a resume. Any other step has new journal keys in each round."""
        return "" if self.kind is StepKind.TASK else f"{self.round}/"

    def build_notice(self, code: str, message: str) -> NoticeEvent:
        task_id = self.name if self.kind is StepKind.TASK else None
        return NoticeEvent(session_id=self.session_id, code=code, message=message, task_id=task_id)

    def build_memory_error(self, error: ErrorInfo) -> ErrorInfo:
        action = "recalled" if self.kind is StepKind.RECALL else "captured"
        return ErrorInfo(
            code=f"memory_not_{action}", message=f"Memory was not {action}. {error.message}"
        )

    def build_end_event(self, state: StepState, error: ErrorInfo | None) -> Event | None:
        """Return the event for this step finishing in `state`, or None.

        Only tasks and failed memory steps have one. The session's events cover the other steps.
        """
        if self.kind.is_memory and error and state in (StepState.FAILED, StepState.TIMED_OUT):
            return self.build_notice(**dict(self.build_memory_error(error)))
        if self.kind is not StepKind.TASK:
            return None
        return TaskCompleteEvent(
            session_id=self.session_id, task_id=self.name, status=state, error=error
        )


class Claim(NamedTuple):
    session_id: str
    name: str
    fence: int


class ClaimedStep(NamedTuple):
    """A claimed step, with the session fields that are needed to run it."""

    step: Step
    request: str
    user_id: str
    principal: Principal
    thread_id: str | None
    terms: SessionSettingsAndState
    busy_seconds: float
    schedule: str | None
    batch_id: str | None
    batch_budget: Budget | None
    claimed_at: float
    agent: str | None
    root_id: str | None

    @property
    def settings(self) -> SessionSettings:
        return self.terms.settings

    @property
    def state(self) -> SessionState:
        return self.terms.state

    @property
    def root_session_id(self) -> str:
        """The id of the root session, which owns the budget and the input files."""
        return self.root_id or self.step.session_id

    @property
    def full_request(self) -> str:
        return self.request + self.state.brief.clarified

    @property
    def claim(self) -> Claim:
        return Claim(self.step.session_id, self.step.name, self.step.fence)


class OutcomeKind(StrEnum):
    """How a claim or a message ended. The values are Celery results and metric labels."""

    # These five have the value of the step's new `StepState`.
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    WAITING = "waiting"
    AWAITING = "awaiting"
    # After these five, the step is pending again.
    SESSION_MUTATED = "detoured"
    RETRIED = "retried"
    OUTAGE = "outage"
    DEFERRED = "postponed"
    HANDED_OVER = "handed_over"
    # These two are results of a message only.
    DROPPED = "dropped"  # The step was cancelled, or another worker has claimed it.
    ADVANCED = "advanced"  # The message was the callback of a wave.


class Outcome(NamedTuple):
    """How a claim ends."""

    state: StepState
    event: Event | None
    output: str | None = None
    error: ErrorInfo | None = None
    question: Question | None = None
    due_in_seconds: float | None = None
    failed: bool = False  # Counts as a failed attempt.
    outage: bool = False
    postponed: bool = False  # Deferred by a rate limit or a budget.
    cause: str | None = None  # The error code, set even if the step will be retried.

    @property
    def kind(self) -> OutcomeKind:
        if self.state is not StepState.PENDING:
            return OutcomeKind(self.state)
        if self.event is None:
            return OutcomeKind.SESSION_MUTATED
        if self.failed:
            return OutcomeKind.RETRIED
        if self.outage:
            return OutcomeKind.OUTAGE
        return OutcomeKind.DEFERRED if self.postponed else OutcomeKind.HANDED_OVER


class CeleryTaskResult(NamedTuple):
    """The result of handling a message, as reported to Celery."""

    kind: OutcomeKind
    cause: str | None = None
    successor: StepMessage | None = None  # The task that replaces this one in the chord.


class StepMessage(NamedTuple):
    """The step fields that a broker message contains."""

    name: str
    queue: str
    is_quarantined: bool  # Workers have repeatedly died on the step.
    is_batch: bool  # Batch messages have a lower priority.


class Dispatch(NamedTuple):
    """Steps of one wave that are marked as sent and must now be published."""

    session_id: str
    kind: StepKind
    messages: list[StepMessage]
    has_pending_tasks: bool  # Other tasks of the wave are waiting for a slot.
    is_last_wave: bool  # Synthesis comes next.


class WorkerInfo(NamedTuple):
    """The data in a worker's heartbeat."""

    id: str
    owner: str
    queues: list[str]
    concurrency: int
    draining: bool = False
