"""Plans the single extra wave that is allowed when the answer misses an acceptance criterion."""

from collections.abc import Iterable, Mapping, Sequence

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.planning.planner import build_plan_schema, render_tool_overview
from cortex_worker.agents.prompting import ask_until_valid, parse_json_reply, render_messages
from cortex_worker.base.errors import CortexError, InvalidPlan, Outage
from cortex_worker.llm.request import Prompt, Role
from cortex_worker.models.answer import Answer, ValidationReport
from cortex_worker.models.plan import Plan, PlanTask, TypeRules, ValidatedTask, check_plan
from cortex_worker.models.records import Step
from cortex_worker.models.states import StepKind, StepState

# A completed step that stores the first answer, its validation report and the extra tasks.
EXTRA_PLAN_STEP_NAME = "@extra"


def get_planned_tasks(steps: Iterable[Step]) -> list[Step]:
    """Return the task steps, excluding the items of a `for_each`."""
    return [step for step in steps if step.kind is StepKind.TASK and not step.parent]


def build_plan_task(task: Step) -> ValidatedTask:
    shared_fields = {key: getattr(task, key) for key in ValidatedTask.model_fields.keys() - {"id"}}
    return ValidatedTask(id=task.name, **shared_fields)


def get_first_answer(steps: Iterable[Step]) -> Answer | None:
    """Return the answer that preceded the extra wave, or None if there was no extra wave."""
    output = next((step.output for step in steps if step.name == EXTRA_PLAN_STEP_NAME), None)
    return Answer.model_validate_json(output) if output else None


def can_extend_plan(steps: Sequence[Step]) -> bool:
    """Return whether every task completed and the plan has no extra wave yet.

    An incomplete task may have had side effects, so it must be resumed, not replaced by a new task.
    """
    has_no_extra_wave = all(step.name != EXTRA_PLAN_STEP_NAME for step in steps)
    return has_no_extra_wave and all(
        step.state is StepState.COMPLETED for step in steps if step.kind is StepKind.TASK
    )


def validate_extra_plan(
    extra_plan: Plan,
    completed_tasks: Sequence[Step],
    types: Mapping[str, TypeRules],
    max_tasks: int,
) -> tuple[ValidatedTask, ...]:
    """Return the tasks of `extra_plan`, assigned to a new wave.

    Raises InvalidPlan unless they form one wave, and a valid plan together with `completed_tasks`.
    """
    if len(extra_plan.tasks) > max_tasks:
        raise InvalidPlan(
            f"There are {len(extra_plan.tasks)} more tasks; the limit is {max_tasks}."
        )
    existing_tasks: list[PlanTask] = [build_plan_task(task) for task in completed_tasks]
    combined_plan = check_plan(
        Plan(tasks=(*existing_tasks, *extra_plan.tasks)), types, len(existing_tasks) + max_tasks
    )
    new_task_ids = {task.id for task in extra_plan.tasks}
    for task in extra_plan.tasks:
        if new_task_ids.intersection(task.depends_on):
            raise InvalidPlan(f"Task '{task.id}' may depend only on tasks that are done.")
    wave = 1 + max(task.wave for task in completed_tasks)
    return tuple(
        task.model_copy(update={"wave": wave})
        for task in combined_plan.tasks[len(existing_tasks) :]
    )


class GapPlanningError(CortexError):
    """Planning the extra wave failed. `code` is the code of the underlying error."""


async def plan_extra_tasks(
    ctx: StepContext, report: ValidationReport, steps: Sequence[Step]
) -> tuple[ValidatedTask, ...]:
    """Return the extra wave's tasks, or an empty tuple if only a rewrite is possible.

    Raises GapPlanningError if planning fails.
    """
    config = ctx.resources.config
    if not (report.unmet_criteria and can_extend_plan(steps)):
        return ()
    tasks = get_planned_tasks(steps)
    remaining_task_count = config.agent.concurrency.max_tasks_per_session - len(tasks)
    if (max_tasks := min(config.agent.acceptance.max_extra_tasks, remaining_task_count)) < 1:
        return ()
    messages = render_messages(
        "gap",
        agent=config.agent,
        types=config.task_types,
        tools=await render_tool_overview(
            ctx, ctx.resources.gateway.get_max_prompt_bytes(Role.PLANNER)
        ),
        max_tasks=max_tasks,
        request=ctx.claimed_step.full_request,
        completed_tasks=tasks,
        report=report,
    )

    def parse_plan(text: str) -> tuple[ValidatedTask, ...]:
        return validate_extra_plan(
            parse_json_reply(Plan, text), tasks, config.task_types_by_name, max_tasks
        )

    try:
        prompt = Prompt(messages, schema=build_plan_schema([*config.task_types_by_name]))
        return await ask_until_valid(ctx, "gap", Role.PLANNER, prompt, parse_plan)
    except Outage:
        raise
    except CortexError as error:
        message = ctx.resources.redact(f"Planning the extra wave failed. {error}")
        await ctx.store.publish_event(ctx.step.build_notice("no_extra_wave", message))
        raise GapPlanningError(message, code=error.code) from error
