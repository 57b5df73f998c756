"""Session requests and responses, which are the same over HTTP and in process."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.base.text import Label, Name
from cortex_worker.models.answer import ValidationReport
from cortex_worker.models.budgets import Budget, TokenUsage
from cortex_worker.models.common import Metadata, NonBlankText, Paging, build_view
from cortex_worker.models.files import MAX_FILES, File, FileInfo
from cortex_worker.models.identity import Principal
from cortex_worker.models.learning import MAX_APPLIED_TYPES
from cortex_worker.models.memory import MemoryStepOutput, SessionMemory
from cortex_worker.models.plan import Plan
from cortex_worker.models.questions import Question
from cortex_worker.models.records import SessionRecord, Step
from cortex_worker.models.states import InteractionMode, SessionStatus, StepKind, StepState
from cortex_worker.models.webhooks import WebhookUrl


def parse_memory_output(step: Step | None) -> MemoryStepOutput:
    if not (step and step.started_at):
        return MemoryStepOutput()
    if step.state is StepState.COMPLETED:
        return MemoryStepOutput.model_validate_json(step.output or "")
    return MemoryStepOutput(error=step.build_memory_error(step.error) if step.error else None)


def build_session_memory(steps: Iterable[Step]) -> SessionMemory | None:
    if not (steps_by_kind := {step.kind: step for step in steps if step.kind.is_memory}):
        return None
    recall, capture = (
        parse_memory_output(steps_by_kind.get(kind)) for kind in (StepKind.RECALL, StepKind.CAPTURE)
    )
    errors = [output.error for output in (recall, capture) if output.error]
    return SessionMemory(recalled=recall.facts, captured=capture.facts, errors=errors)


MAX_WAIT_SECONDS = 300
_PUBLIC_STATES = {StepState.SENT: StepState.PENDING, StepState.AWAITING: StepState.RUNNING}


class RunOptions(BaseModel, frozen=True, extra="forbid"):
    """Run options that are common to sessions, batches and schedules."""

    agent: Label | None = None
    """The name of the team agent that handles the request."""
    plan: Plan | None = None
    priority: int = Field(default=0, ge=-10, le=10)
    interaction_mode: InteractionMode | None = None
    budget: Budget = Budget()
    webhook_url: WebhookUrl | None = None
    metadata: Metadata = {}


class SubmitOptions(RunOptions, frozen=True):
    user_id: Label | None = None
    principal: Principal | None = None
    # Learned types to treat as applied.
    try_types: tuple[Name, ...] = Field(default=(), max_length=MAX_APPLIED_TYPES)

    @property
    def fingerprint(self) -> str:
        """A hash of the non-default fields, so a field added in a later release has no effect."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Submission(SubmitOptions, frozen=True):
    request: NonBlankText
    thread_id: Label | None = None
    files: list[File] = Field(default=[], max_length=MAX_FILES)


class IdempotencyKeyInput(BaseModel, frozen=True):
    key: Label | None = None


class Resumption(BaseModel, frozen=True, extra="forbid"):
    # Replaces the previous budget. The amount already spent still counts.
    budget: Budget = Budget()


class ClarificationAnswer(BaseModel, frozen=True, extra="forbid"):
    clarification_id: Label
    answer: NonBlankText


class TaskReport(BaseModel, frozen=True, extra="forbid"):
    """A status report from the owner of an external task."""

    status: Literal["progress", "done", "blocked", "failed"]
    message: NonBlankText | None = None
    evidence: NonBlankText | None = None  # The task's output.
    progress: int | None = Field(default=None, ge=0, le=100)

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        if (self.status == "done") != (self.evidence is not None):
            raise ValueError("`done` requires `evidence`, and no other status accepts `evidence`")
        if self.status in ("blocked", "failed") and not self.message:
            raise ValueError(f"`{self.status}` requires a `message` with the reason")
        return self


class SessionFilter(Paging, frozen=True):
    status: SessionStatus | None = None
    user_id: Label | None = None
    thread_id: Label | None = None
    batch_id: Label | None = None
    schedule: Label | None = None
    parent_id: Label | None = None  # Without this or `ant`, no child session is listed.
    ant: Label | None = None
    single: bool = False  # Excludes the sessions of batches.


class Task(BaseModel, frozen=True):
    id: str
    type: str
    instruction: str
    wave: int
    depends_on: tuple[str, ...]
    mandatory: bool
    only_tools: tuple[str, ...] | None
    status: StepState
    attempts: int
    rescues: int
    worker_id: str | None
    error: ErrorInfo | None
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def from_step(cls, step: Step) -> Self:
        status = _PUBLIC_STATES.get(step.state, step.state)
        has_current_attempt = status in (StepState.RUNNING, StepState.WAITING, StepState.COMPLETED)
        return build_view(
            cls,
            step,
            id=step.name,
            status=status,
            attempts=max(step.failures + has_current_attempt, step.started_at is not None),
        )


class TaskCompletion(BaseModel, frozen=True):
    total_tasks: int
    completed_tasks: int
    failed_tasks: int
    timed_out_tasks: int
    skipped_tasks: int
    cancelled_tasks: int

    @classmethod
    def from_steps(cls, tasks: Sequence[Step]) -> Self:
        counts = Counter(task.state for task in tasks)
        finished_counts = {f"{state}_tasks": counts[state] for state in StepState if state.finished}
        return cls(total_tasks=len(tasks), **finished_counts)


class SessionSummary(BaseModel, frozen=True):
    """A session without its task outputs, as returned in lists."""

    session_id: str
    user_id: str
    principal: Principal
    request: str
    status: SessionStatus
    response: str | None
    error: ErrorInfo | None
    tasks: list[Task]
    task_completion: TaskCompletion
    clarifications: list[Question]
    files: list[FileInfo]
    validation_report: ValidationReport | None
    token_usage: TokenUsage
    memory: SessionMemory | None = None
    duration_seconds: float | None
    agent: str | None
    ant: str | None
    parent_id: str | None
    thread_id: str | None
    priority: int
    budget: Budget
    batch_id: str | None
    custom_id: str | None
    schedule: str | None
    scheduled_for: datetime | None
    metadata: dict[str, JsonValue]
    last_event_id: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def made_files(self) -> list[FileInfo]:
        """The tasks' output files, excluding the request's input files."""
        return [info for info in self.files if info.task_id]

    @classmethod
    def from_record(
        cls,
        session: SessionRecord,
        steps: Sequence[Step],
        usage: TokenUsage,
        files: Sequence[FileInfo],
    ) -> Self:
        tasks = [step for step in steps if step.kind is StepKind.TASK]
        start, end = session.started_at, session.finished_at
        return build_view(
            cls,
            session,
            session_id=session.id,
            tasks=[Task.from_step(task) for task in tasks],
            task_completion=TaskCompletion.from_steps(tasks),
            node_outputs={task.name: task.output for task in tasks if task.output is not None},
            clarifications=[step.question for step in steps if step.question],
            validation_report=session.report,
            token_usage=usage,
            memory=build_session_memory(steps) if session.state.memory else None,
            files=files,
            budget=session.state.budget,
            duration_seconds=round(end - start, 3) if start and end else None,
            last_event_id=session.event_count,
        )


class Session(SessionSummary, frozen=True):
    node_outputs: dict[str, str]


class Worker(BaseModel, frozen=True):
    id: str
    queues: list[str]
    concurrency: int
    running: int
    started_at: datetime
    last_seen_at: datetime


class Scaling(BaseModel, frozen=True):
    demand: int
