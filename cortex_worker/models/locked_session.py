"""A locked session with its steps, and the changes made to them since the lock was taken."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.answer import Answer
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.calls import JournalNote
from cortex_worker.models.events import Event
from cortex_worker.models.records import Claim, SessionRecord, Step
from cortex_worker.models.states import (
    BatchStatus,
    SessionStatus,
    StepKind,
    StepState,
    check_transition,
)


@dataclass
class LockedSession:
    session: SessionRecord
    steps: dict[str, Step]
    now: float
    changed_steps: dict[str, Step] = field(default_factory=dict)
    added_step_names: set[str] = field(default_factory=set)  # A subset of `changed_steps`.
    events: list[Event] = field(default_factory=list)
    answers: list[tuple[Step, str, JournalNote]] = field(default_factory=list)
    audit_entries: list[AuditEntry] = field(default_factory=list)
    # The new status of the session's batch, if that batch has finished.
    reopened_batch_status: BatchStatus | None = None
    # The best scored answer in the journal of a validation step that did not complete.
    validation_checkpoint: Answer | None = None

    def __post_init__(self) -> None:
        self.original_session = copy(self.session)
        if self.session.steps_running:
            self.session.busy_seconds += self.now - self.session.changed_at
        self.session.changed_at = self.now

    @property
    def tasks(self) -> list[Step]:
        return [step for step in self.steps.values() if step.kind is StepKind.TASK]

    @property
    def unfinished_steps(self) -> list[Step]:
        return [step for step in self.steps.values() if not step.state.finished]

    @property
    def has_just_finished(self) -> bool:
        return self.session.status.finished and not self.original_session.status.finished

    def get_step_output(self, kind: StepKind) -> str | None:
        step = self.steps.get(kind.step_name)
        return step.output if step and step.state is StepState.COMPLETED else None

    def add_step(self, step: Step) -> None:
        self.added_step_names.add(step.name)
        self.steps[step.name] = self.changed_steps[step.name] = step

    def set_step_state(self, step: Step, state: StepState, error: ErrorInfo | None = None) -> None:
        check_transition(step.state, state)
        if step.state is StepState.RUNNING:
            self.session.steps_running -= 1
        step.state, step.error, step.due_at, step.question = state, error, None, None
        step.finished_at = self.now if state.finished else None
        self.changed_steps[step.name] = step
        if state.finished and (event := step.build_end_event(state, error)):
            self.events.append(event)

    def set_status(self, status: SessionStatus, error: ErrorInfo | None = None) -> None:
        session = self.session
        if status is not session.status:
            session.status, session.error = check_transition(session.status, status), error
            session.finished_at = self.now if status.finished else None


def get_claimed_steps(locked: LockedSession, claims: Collection[Claim]) -> list[Step]:
    return [
        step
        for step in locked.unfinished_steps
        if step.state is StepState.RUNNING and (step.session_id, step.name, step.fence) in claims
    ]
