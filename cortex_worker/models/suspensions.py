"""The exceptions that end a claim without a failure. The step runs again under a later claim."""

import random
from collections.abc import Callable
from typing import override

from cortex_worker.models.events import ClarificationEvent
from cortex_worker.models.locked_session import LockedSession, get_claimed_steps
from cortex_worker.models.questions import Question
from cortex_worker.models.records import Claim, Outcome, Step
from cortex_worker.models.states import StepState


class StepSuspended(Exception):
    """The step is suspended in the database. It uses no worker slot, and no attempt is counted.

    This is not a `CortexError`, so code that handles errors does not catch it.
    """

    def build_outcome(self, step: Step) -> Outcome:
        """Return the outcome that ends the current claim of `step`."""
        raise NotImplementedError


class HumanInputRequired(StepSuspended):
    """The step is replayed once the answer to `question` is in its journal.

    The question expires after `timeout_seconds`, or never if that is None.
    """

    def __init__(self, question: Question, timeout_seconds: float | None) -> None:
        self.question, self.timeout_seconds = question, timeout_seconds

    @override
    def build_outcome(self, step: Step) -> Outcome:
        event = ClarificationEvent(session_id=step.session_id, **dict(self.question))
        return Outcome(
            StepState.WAITING, event, question=self.question, due_in_seconds=self.timeout_seconds
        )


class StepDeferred(StepSuspended):
    """A rate limit or a budget blocks a call. The step is suspended for at least `seconds`."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(reason)
        self.seconds = seconds

    @override
    def build_outcome(self, step: Step) -> Outcome:
        # A step that was claimed many times competes with many others, so it gets more jitter.
        delay_seconds = self.seconds + random.uniform(0, min(step.fence, 60) / 4)
        notice = step.build_notice("postponed", f"{self} Trying again in {delay_seconds:.1f} s.")
        return Outcome(StepState.PENDING, notice, due_in_seconds=delay_seconds, postponed=True)


class ModelCooldown(StepDeferred):
    """The model recently returned status 429. A fallback model may serve the call."""


class DelegationPending(StepSuspended):
    """Another agent is working for the step.

    The step runs again after `seconds`, or, if that is None, when its child sessions have stopped.
    """

    def __init__(self, reason: str, seconds: float | None = None) -> None:
        super().__init__(reason)
        self.seconds = seconds

    @override
    def build_outcome(self, step: Step) -> Outcome:
        return Outcome(
            StepState.AWAITING,
            step.build_notice("awaiting", str(self)),
            due_in_seconds=self.seconds,
        )


class WorkerDraining(StepSuspended):
    """The worker is shutting down, so another worker makes the step's next call."""

    @override
    def build_outcome(self, step: Step) -> Outcome:
        return Outcome(
            StepState.PENDING, step.build_notice("handed_over", "The worker is shutting down.")
        )


class SessionMutationRequired(StepSuspended):
    """The step needs `mutation` applied to its locked session, and is then pending again."""

    def __init__(self, mutation: Callable[[LockedSession, Step], None]) -> None:
        self._mutation = mutation

    def apply_mutation(self, locked: LockedSession, claim: Claim) -> None:
        """Apply the mutation and release `claim` in one transaction, unless `claim` was lost."""
        for step in get_claimed_steps(locked, [claim]):
            self._mutation(locked, step)
            locked.set_step_state(step, StepState.PENDING)

    @override
    def build_outcome(self, step: Step) -> Outcome:
        return Outcome(StepState.PENDING, None)
