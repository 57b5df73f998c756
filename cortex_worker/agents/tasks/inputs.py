"""The inputs of a task."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from cortex_worker.models.records import ClaimedStep, Step
from cortex_worker.models.states import StepState


class TaskInputs(NamedTuple):
    steps: Sequence[Step]  # The task's dependencies.
    # The request's input files, with their extracted text.
    files: dict[str, str | None]
    lessons: str = ""  # From the blueprints of the task's type.
    # The thread's history, if the task's output is the session's answer.
    history: str = ""

    @property
    def outputs(self) -> dict[str, str]:
        """The outputs of completed steps.

        A wrapped-up task's partial output would look complete.
        """
        completed_steps = (step for step in self.steps if step.state is StepState.COMPLETED)
        return {step.name: step.output or "" for step in completed_steps}

    @property
    def missing(self) -> list[Step]:
        return [step for step in self.steps if step.state is not StepState.COMPLETED]

    def build_context_fields(self, claimed_step: ClaimedStep) -> dict[str, Any]:
        """Return the fields of `TaskContext`, which a tool's `arguments` can also reference."""
        step = claimed_step.step
        return {
            "request": claimed_step.full_request,
            "instruction": step.instruction,
            "deps": self.outputs,
            "files": self.files,
            "item": json.loads(step.item) if step.item else None,
            "index": step.index,
            "task_name": step.name,
            "session_id": step.session_id,
            "user_id": claimed_step.user_id,
            "attempt": step.failures + 1,
        }
