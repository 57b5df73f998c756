"""Learned task types (deltas) and blueprints of lessons.

A learned task type is a configured type, restricted to the tools that its tasks used. It consists
only of names from the config and the tool servers, so it cannot contain user text and can only
reduce a task's permissions.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, StringConstraints, computed_field

from cortex_worker.base.text import Name
from cortex_worker.models.common import UserScope
from cortex_worker.models.plan import ExecutionPlan, Plan

MAX_TOOLS, MAX_APPLIED_TYPES = 8, 50
Confidence = Literal["low", "medium", "high"]
MIN_PRINCIPALS_BY_CONFIDENCE: dict[Confidence, int] = {"high": 5, "medium": 3, "low": 0}


def build_tool_id(server: str, name: str) -> str:
    return f"{server}/{name}"


class LearnedType(BaseModel, frozen=True):
    base: Name
    tools: tuple[str, ...]  # Sorted tool ids.

    @property
    def tool_names(self) -> list[str]:
        return [tool_id.partition("/")[2] for tool_id in self.tools]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def name(self) -> str:
        """A deterministic name, so that occurrences in different sessions can be counted."""
        readable_name = re.sub(r"[^A-Za-z0-9_.-]", "_", ".".join([self.base, *self.tool_names]))
        digest = hashlib.sha256(repr((self.base, self.tools)).encode()).hexdigest()
        return f"{readable_name[:55]}-{digest[:8]}"


def resolve_learned_types(
    plan: Plan,
    learned_types: Mapping[str, LearnedType],
    validate_plan: Callable[[Plan], ExecutionPlan],
) -> ExecutionPlan:
    """Validate `plan`, replacing each learned type with its base type and `only_tools`.

    A step therefore never has a learned type.
    """
    learned_type_by_task = {
        task.id: learned_types[task.type] for task in plan.tasks if task.type in learned_types
    }
    if not learned_type_by_task:
        return validate_plan(plan)
    base_tasks = (
        task.model_copy(update={"type": learned_type_by_task[task.id].base})
        if task.id in learned_type_by_task
        else task
        for task in plan.tasks
    )
    restricted_tasks = (
        task.model_copy(update={"only_tools": learned_type_by_task[task.id].tools})
        if task.id in learned_type_by_task
        else task
        for task in validate_plan(Plan(tasks=tuple(base_tasks))).tasks
    )
    return ExecutionPlan(tasks=tuple(restricted_tasks))


class DeltaState(StrEnum):
    STAGED = "staged"
    APPLIED = "applied"
    ROLLED_BACK = "rolled_back"  # Applied again only if it is selected by name.


class Delta(LearnedType, frozen=True):
    """A learned type with its review state, for operators."""

    state: DeltaState
    principals: int
    changed_at: datetime

    @computed_field  # type: ignore[prop-decorator]
    @property
    def confidence(self) -> Confidence:
        return next(
            level
            for level, min_principals in MIN_PRINCIPALS_BY_CONFIDENCE.items()
            if self.principals >= min_principals
        )


class DeltaSelection(BaseModel, frozen=True, extra="forbid"):
    names: tuple[Name, ...] = Field(default=(), max_length=MAX_APPLIED_TYPES)


class DeltaApplication(DeltaSelection, frozen=True):
    # Defaults to `medium`, or to any confidence if `names` is set.
    min_confidence: Confidence | None = None


MAX_LESSONS, MAX_LESSON_CHARS, MAX_STORED_VERSIONS = 20, 1000, 100
SHARED_USER_ID = ""  # The user id of a shared blueprint. A real user id is never empty.
LessonText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_LESSON_CHARS)
]
# Version 0 is the empty blueprint.
VersionNumber = Annotated[int, Field(ge=0, le=2**31 - 1)]


class Lesson(BaseModel, frozen=True):
    text: str
    session_id: str | None = None  # The source session. Pruning it deletes the lesson.

    @property
    def topic(self) -> str:
        return self.text.partition("\n")[0]


class BlueprintKey(NamedTuple):
    """Identifies one blueprint."""

    type: str
    user_id: str


class BlueprintVersion(BaseModel, frozen=True):
    type: str
    user_id: str | None  # None for the shared blueprint.
    version: int
    cause: str
    created_at: datetime
    lessons: list[Lesson]


class VersionSelection(UserScope, frozen=True):
    version: VersionNumber | None = None


class BlueprintText(UserScope, frozen=True):
    lessons: list[LessonText] = Field(max_length=MAX_LESSONS)


def merge_lessons(
    existing_lessons: Sequence[Lesson], new_lessons: Sequence[Lesson]
) -> list[Lesson]:
    """Append the `new_lessons` that have a new topic.

    Above `MAX_LESSONS`, the oldest learned lessons are evicted. Manually written lessons are kept.
    """
    lessons = list(existing_lessons)
    for lesson in new_lessons:
        if all(lesson.topic != other.topic for other in lessons):
            lessons.append(lesson)
    while len(lessons) > MAX_LESSONS:
        lessons.remove(next(other for other in lessons if other.session_id))
    return lessons
