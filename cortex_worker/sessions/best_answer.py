"""The answer of a `partial` session, stored on resume so that a worse attempt cannot erase it."""

from typing import Self

from pydantic import BaseModel

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.answer import Answer, rank_report
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import Step
from cortex_worker.models.states import StepKind, StepState

_STEP_NAME_PREFIX = "@answer."


class AttemptResult(BaseModel, frozen=True):
    """An answer, with the state of its session at the time that it was written."""

    answer: Answer
    defect: ErrorInfo | None  # Why the answer does not make the session `completed`.
    completed_task_count: int

    @classmethod
    def from_session(cls, locked: LockedSession, answer: Answer, defect: ErrorInfo | None) -> Self:
        count = sum(task.state is StepState.COMPLETED for task in locked.tasks)
        return cls(answer=answer, defect=defect, completed_task_count=count)

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Higher is better. Of two answers that passed, the one based on more tasks wins."""
        report = self.answer.report
        task_count = self.completed_task_count if report and report.passed else 0
        return self.defect is None, task_count, *(rank_report(report) if report else ())


def get_retained_result(locked: LockedSession) -> AttemptResult | None:
    """Return the best result of the session's earlier attempts."""
    for step in reversed(locked.steps.values()):
        if step.name.startswith(_STEP_NAME_PREFIX) and step.output:
            return AttemptResult.model_validate_json(step.output)
    return None


def retain_result(locked: LockedSession, result: AttemptResult) -> None:
    """Store `result` as a completed `plan` step, which a resume does not reopen."""
    locked.add_step(
        Step(
            session_id=locked.session.id,
            name=f"{_STEP_NAME_PREFIX}{locked.session.state.resumes}",
            kind=StepKind.PLAN,
            position=len(locked.steps),
            wave=-1,
            state=StepState.COMPLETED,
            output=result.model_dump_json(),
            finished_at=locked.now,
        )
    )
