"""The Celery task name, start notice and handler of each kind of step.

An API process imports this module for the task names, so it must not import the handlers' code.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from cortex_worker.models.events import Event, NoticeEvent, TaskStartEvent
from cortex_worker.models.states import StepKind

if TYPE_CHECKING:
    from cortex_worker.worker.step_handlers import StepHandlers

type StepHandler = Callable[[StepHandlers], Awaitable[str]]


class StartNotice(NamedTuple):
    code: str
    message: str


class StepKindSpec(NamedTuple):
    celery_task_name: str  # Workers of two releases share these names during a rolling upgrade.
    start_notice: StartNotice | None  # If None, the step starts with a `TaskStartEvent`.
    handler: StepHandler
    reads_recalled_memory: bool = True  # Whether `StepContext.memory` is set before `handler` runs.

    def build_start_event(self, session_id: str, step_name: str, worker_id: str) -> Event:
        if notice := self.start_notice:
            return NoticeEvent(session_id=session_id, code=notice.code, message=notice.message)
        return TaskStartEvent(session_id=session_id, task_id=step_name, worker_id=worker_id)


STEP_KINDS: Mapping[StepKind, StepKindSpec] = {
    StepKind.RECALL: StepKindSpec(
        celery_task_name="cortex.recall",
        start_notice=StartNotice("recalling", "Recalling."),
        handler=lambda handlers: handlers.run_recall(),
        reads_recalled_memory=False,
    ),
    StepKind.PLAN: StepKindSpec(
        celery_task_name="cortex.plan",
        start_notice=StartNotice("planning", "Planning."),
        handler=lambda handlers: handlers.run_planning(),
    ),
    StepKind.TASK: StepKindSpec(
        celery_task_name="cortex.execute",
        start_notice=None,
        handler=lambda handlers: handlers.run_task(),
    ),
    StepKind.SYNTHESIS: StepKindSpec(
        celery_task_name="cortex.synthesise",
        start_notice=StartNotice("synthesising", "Writing the answer."),
        handler=lambda handlers: handlers.run_synthesis(),
    ),
    StepKind.VALIDATION: StepKindSpec(
        celery_task_name="cortex.validate",
        start_notice=StartNotice("validating", "Checking the answer."),
        handler=lambda handlers: handlers.run_validation(),
    ),
    StepKind.CAPTURE: StepKindSpec(
        celery_task_name="cortex.capture",
        start_notice=StartNotice("capturing", "Noting what to remember."),
        handler=lambda handlers: handlers.run_capture(),
    ),
}
