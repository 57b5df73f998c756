"""The states of sessions, steps and batches, and the transitions allowed between them."""

from collections.abc import Mapping, Set
from enum import StrEnum
from typing import Any


class SessionStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    PARTIAL = "partial"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"

    @property
    def finished(self) -> bool:
        return self not in (self.QUEUED, self.RUNNING, self.WAITING)


class StepState(StrEnum):
    PENDING = "pending"
    SENT = "sent"  # Its message has been sent to the broker. Callers see `pending`.
    RUNNING = "running"
    AWAITING = "awaiting"  # It has delegated to another agent. Callers see `running`.
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"

    @property
    def is_active(self) -> bool:
        return self in (self.SENT, self.RUNNING)

    @property
    def occupies_slot(self) -> bool:
        """Whether the step counts against its session's `max_parallel_tasks`."""
        return self in (self.SENT, self.RUNNING, self.AWAITING)

    @property
    def finished(self) -> bool:
        return self not in (self.PENDING, self.SENT, self.RUNNING, self.WAITING, self.AWAITING)


class BatchStatus(StrEnum):
    PLANNING = "planning"
    RUNNING = "running"
    PAUSED = "paused"
    REPORTING = "reporting"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    PARTIAL = "partial"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in (self.COMPLETED, self.PARTIAL, self.FAILED, self.CANCELLED)


class StepKind(StrEnum):
    PLAN = "plan"
    TASK = "task"
    SYNTHESIS = "synthesis"
    VALIDATION = "validation"
    RECALL = "recall"
    CAPTURE = "capture"

    @property
    def is_memory(self) -> bool:
        return self in (self.RECALL, self.CAPTURE)

    @property
    def step_name(self) -> str:
        """The name of a session's one step of this kind. No task id starts with `@`."""
        return f"@{self}"


class Purpose(StrEnum):
    ANSWER = "answer"
    PLAN = "plan"  # Plans a batch's template once for all items.
    REPORT = "report"  # Writes the report over a batch's results.


class InteractionMode(StrEnum):
    INTERACTIVE = "interactive"
    RPC = "rpc"


_Session, _Step, _Batch = SessionStatus, StepState, BatchStatus

SESSION_TRANSITIONS: dict[SessionStatus, set[SessionStatus]] = {
    # A cancelled session is `partial` if it has an answer from before a resume.
    _Session.QUEUED: {_Session.RUNNING, _Session.CANCELLED, _Session.PARTIAL},
    _Session.RUNNING: set(_Session) - {_Session.RUNNING},
    _Session.WAITING: {_Session.QUEUED, _Session.CANCELLED, _Session.PARTIAL},
    _Session.COMPLETED: set(),
    _Session.PARTIAL: {_Session.QUEUED},
    _Session.FAILED: {_Session.QUEUED},
    _Session.CANCELLED: {_Session.QUEUED},
    _Session.TIMED_OUT: {_Session.QUEUED},
}

STEP_TRANSITIONS: dict[StepState, set[StepState]] = {
    _Step.PENDING: {_Step.SENT, _Step.SKIPPED, _Step.CANCELLED},
    _Step.SENT: {_Step.RUNNING, _Step.PENDING, _Step.CANCELLED},
    _Step.RUNNING: set(_Step) - {_Step.RUNNING, _Step.SENT, _Step.SKIPPED},
    _Step.AWAITING: {_Step.SENT, _Step.PENDING, _Step.CANCELLED},
    _Step.WAITING: {_Step.PENDING, _Step.FAILED, _Step.TIMED_OUT, _Step.CANCELLED},
    _Step.COMPLETED: {_Step.PENDING},  # After a resume, or for an extra wave.
    _Step.FAILED: {_Step.PENDING},
    _Step.TIMED_OUT: {_Step.PENDING},
    _Step.SKIPPED: {_Step.PENDING},
    _Step.CANCELLED: {_Step.PENDING},
}

_ACTIVE_BATCH = {_Batch.PLANNING, _Batch.RUNNING, _Batch.PAUSED, _Batch.REPORTING}
_FROM_ACTIVE_BATCH = _ACTIVE_BATCH | {
    _Batch.CANCELLING,
    _Batch.COMPLETED,
    _Batch.PARTIAL,
    _Batch.FAILED,
}
# `cancelling` is for an item that a retry reopens after the batch was cancelled.
_FROM_INCOMPLETE_BATCH = {_Batch.PLANNING, _Batch.RUNNING, _Batch.CANCELLING}

BATCH_TRANSITIONS: dict[BatchStatus, set[BatchStatus]] = {
    **{status: _FROM_ACTIVE_BATCH - {status} for status in _ACTIVE_BATCH},
    _Batch.CANCELLING: {_Batch.CANCELLED, _Batch.PLANNING, _Batch.RUNNING},
    _Batch.COMPLETED: set(),
    _Batch.PARTIAL: _FROM_INCOMPLETE_BATCH,
    _Batch.FAILED: _FROM_INCOMPLETE_BATCH,
    _Batch.CANCELLED: _FROM_INCOMPLETE_BATCH,
}

_TRANSITIONS: dict[type, Mapping[Any, Set[Any]]] = {
    SessionStatus: SESSION_TRANSITIONS,
    StepState: STEP_TRANSITIONS,
    BatchStatus: BATCH_TRANSITIONS,
}


def check_transition[State: (SessionStatus, StepState, BatchStatus)](
    source: State, target: State
) -> State:
    """Return `target`, or raise AssertionError if its table does not allow it after `source`.

    A query that makes a transition in SQL calls this when it is built, at import time.
    """
    if target not in _TRANSITIONS[type(source)][source]:
        raise AssertionError(f"{type(source).__name__} cannot change from {source} to {target}")
    return target
