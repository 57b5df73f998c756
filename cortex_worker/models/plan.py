"""A plan is a DAG of tasks. Pure functions validate it and sort it into waves."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from pydantic import BaseModel, Field

from cortex_worker.base.errors import InvalidPlan
from cortex_worker.base.templates import fill_placeholders
from cortex_worker.base.text import MAX_REQUEST_CHARS, Name

DEFAULT_QUEUE = "default"


class PlanTask(BaseModel, frozen=True, coerce_numbers_to_str=True, extra="forbid"):
    id: Name
    type: Name
    instruction: str = Field(default="", max_length=MAX_REQUEST_CHARS)
    depends_on: tuple[Name, ...] = Field(default=(), fail_fast=True)


class Plan(BaseModel, frozen=True, extra="forbid"):
    # Collecting a million validation errors would take gigabytes.
    tasks: tuple[PlanTask, ...] = Field(fail_fast=True)


class ValidatedTask(PlanTask, frozen=True):
    """A validated task, with its wave and its type's settings at the time of planning."""

    wave: int
    mandatory: bool
    queue: str
    # The allowed subset of its type's tools, if it was planned as a learned type.
    only_tools: tuple[str, ...] | None = Field(default=None, exclude_if=lambda tools: not tools)


class PlanMetadata(BaseModel, frozen=True):
    """The results of planning other than the tasks."""

    is_gated: bool = False  # The request passed through the intent gate.
    reply: str | None = None  # The direct reply to a chat message, which needs no task.
    # The planner's questions and their answers, appended to the request.
    clarified: str = ""
    criteria: tuple[str, ...] = ()

    def is_empty(self) -> bool:
        return not (self.is_gated or self.reply or self.clarified or self.criteria)


class ExecutionPlan(BaseModel, frozen=True):
    tasks: tuple[ValidatedTask, ...]
    brief: PlanMetadata = Field(default=PlanMetadata(), exclude_if=PlanMetadata.is_empty)

    @property
    def waves(self) -> list[list[str]]:
        task_ids_by_wave: list[list[str]] = [
            [] for _ in range(1 + max(task.wave for task in self.tasks))
        ]
        for task in self.tasks:
            task_ids_by_wave[task.wave].append(task.id)
        return task_ids_by_wave

    def fill_template(self, values: Mapping[str, str]) -> ExecutionPlan:
        """Return a copy of a template's plan with `values` substituted for its placeholders."""
        tasks = (
            task.model_copy(update={"instruction": fill_placeholders(task.instruction, values)})
            for task in self.tasks
        )
        criteria = tuple(fill_placeholders(criterion, values) for criterion in self.brief.criteria)
        return ExecutionPlan(tasks=tuple(tasks), brief=PlanMetadata(criteria=criteria))


class TypeRules(Protocol):
    """The settings of a configured task type that constrain a plan."""

    @property
    def depends_on(self) -> Sequence[str]: ...
    @property
    def mandatory(self) -> bool: ...
    @property
    def queue(self) -> str: ...


def compute_waves(graph: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Map each node to the earliest wave after its dependencies, in topological order."""
    waves: dict[str, int] = {}
    try:
        for node in TopologicalSorter(graph).static_order():
            waves[node] = 1 + max((waves[dependency] for dependency in graph[node]), default=-1)
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InvalidPlan(f"The dependencies form a cycle: {cycle}.") from None
    return waves


def check_plan(plan: Plan, types: Mapping[str, TypeRules], max_tasks: int) -> ExecutionPlan:
    """Validate `plan` without truncating or repairing it. Raise InvalidPlan with the errors."""
    if not plan.tasks:
        raise InvalidPlan("The plan has no task.")
    if len(plan.tasks) > max_tasks:
        raise InvalidPlan(f"The plan has {len(plan.tasks)} tasks; the limit is {max_tasks}.")
    _raise_if_errors(_find_name_errors(plan, types))
    waves = compute_waves({task.id: task.depends_on for task in plan.tasks})
    _raise_if_errors(_find_ordering_errors(plan, types, waves))
    return ExecutionPlan(
        tasks=tuple(
            ValidatedTask(
                id=task.id,
                type=task.type,
                instruction=task.instruction,
                depends_on=tuple(dict.fromkeys(task.depends_on)),
                wave=waves[task.id],
                mandatory=types[task.type].mandatory,
                queue=types[task.type].queue,
            )
            for task in plan.tasks
        )
    )


def _raise_if_errors(errors: Iterator[str]) -> None:
    if messages := list(errors):
        suffix = f" And {len(messages) - 20} more." if len(messages) > 20 else ""
        raise InvalidPlan(" ".join(messages[:20]) + suffix)


def _find_name_errors(plan: Plan, types: Mapping[str, TypeRules]) -> Iterator[str]:
    id_counts = Counter(task.id for task in plan.tasks)
    yield from (
        f"The id '{task_id}' is used {count} times."
        for task_id, count in id_counts.items()
        if count > 1
    )
    for task in plan.tasks:
        if task.type not in types:
            names = ", ".join(types)
            yield f"Task '{task.id}' has the unknown type '{task.type}'; the types are {names}."
        for dependency in task.depends_on:
            if dependency == task.id:
                yield f"Task '{task.id}' depends on itself."
            elif dependency not in id_counts:
                yield f"Task '{task.id}' depends on '{dependency}', which is not a task's id."


def _find_ordering_errors(
    plan: Plan, types: Mapping[str, TypeRules], waves: Mapping[str, int]
) -> Iterator[str]:
    tasks = {task.id: task for task in plan.tasks}
    ancestor_types: dict[str, set[str]] = {}
    for task in (tasks[task_id] for task_id in waves):
        ancestor_types[task.id] = {
            type_name
            for task_id in task.depends_on
            for type_name in (tasks[task_id].type, *ancestor_types[task_id])
        }
        for required_type in types[task.type].depends_on:
            if required_type not in ancestor_types[task.id]:
                yield f"Task '{task.id}' must depend on a task of type '{required_type}'."
