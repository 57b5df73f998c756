"""Finds task types in a finished session, and offers the applied ones to the planner."""

from collections import defaultdict
from collections.abc import Sequence

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.config.learning import Learning
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.skills import READ_SKILL
from cortex_worker.db.connection import Connection, Database
from cortex_worker.learning.queries import task_types as task_type_queries
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.events import TaskToolCallEvent
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor
from cortex_worker.models.learning import (
    MAX_APPLIED_TYPES,
    MAX_TOOLS,
    MIN_PRINCIPALS_BY_CONFIDENCE,
    DeltaState,
    LearnedType,
    build_tool_id,
)
from cortex_worker.models.records import SessionSettings, Step


def compute_complexity(tasks: Sequence[Step], calls: Sequence[TaskToolCallEvent]) -> float:
    """Return a score from 0 to 1: a weighted sum of measures, each capped at a fixed amount."""
    successful_calls = [(call.server, call.tool) for call in calls if not call.is_error]
    measures = (
        (0.3, len(tasks), 4),
        (0.2, max((task.wave for task in tasks), default=0), 2),
        (0.3, len(successful_calls), 6),
        (0.2, len(set(successful_calls)), 3),
    )
    return round(
        sum(
            weight * min(amount / saturation_amount, 1)
            for weight, amount, saturation_amount in measures
        ),
        4,
    )


def extract_learned_types(
    tasks: Sequence[Step], calls: Sequence[TaskToolCallEvent]
) -> list[LearnedType]:
    """Return a learned type per task, using only its type and the names of its successful tools."""
    tools_by_task = defaultdict(set)
    for call in calls:
        # Every task has this tool.
        is_skill = (call.server, call.tool) == ("builtin", READ_SKILL)
        if not (call.is_error or is_skill):
            tools_by_task[call.task_id].add(build_tool_id(call.server, call.tool))
    learned_types = {
        LearnedType(base=task.type, tools=tuple(sorted(tools_by_task[task.name])))
        for task in tasks
        if not task.parent and 0 < len(tools_by_task[task.name]) <= MAX_TOOLS
    }
    return sorted(learned_types, key=lambda learned_type: learned_type.name)


async def stage_learned_types(
    tx: Connection, learning_config: Learning, learned_types: Sequence[LearnedType], user_id: str
) -> tuple[list[str], list[str]]:
    """Stage `learned_types`, and return (names that await review, names applied by this call).

    A principal is the user who submitted the work, regardless of how many agents it passed through.
    """
    await task_type_queries.lock_learned_types(tx)
    staged_names, eligible_names = (
        await task_type_queries.record_sightings(tx, learned_types, user_id),
        [],
    )
    if (
        staged_names
        and learning_config.auto_apply_delta
        and (capacity := MAX_APPLIED_TYPES - len(await task_type_queries.fetch_applied_times(tx)))
    ):
        min_principals = MIN_PRINCIPALS_BY_CONFIDENCE[learning_config.auto_apply_min_confidence]
        eligible_names = (
            await task_type_queries.find_eligible_types(tx, min_principals, staged_names)
        )[: max(capacity, 0)]
        await change_delta_state(tx, SYSTEM_ACTOR, eligible_names, DeltaState.APPLIED)
    return [name for name in staged_names if name not in eligible_names], eligible_names


async def change_delta_state(
    tx: Connection, actor: Actor, names: Sequence[str], state: DeltaState
) -> None:
    if names:
        action = "apply" if state is DeltaState.APPLIED else "rollback"
        await task_type_queries.update_state(tx, names, state)
        await audit_queries.insert_entries(
            tx, AuditEntry.from_actor(actor, f"delta.{action}", "delta", names=list(names))
        )


async def fetch_offered_types(
    db: Database, config: CortexConfig, settings: SessionSettings
) -> dict[str, LearnedType]:
    """Return the types to offer the planner: those whose base is a ReAct type in `config`."""
    learned_types = (
        await task_type_queries.fetch_offered_types(db, settings.try_types)
        if config.learning.enabled
        else []
    )
    usable_types = {
        learned_type.name: learned_type
        for learned_type in learned_types
        if learned_type.name not in config.task_types_by_name
        and (base := config.task_types_by_name.get(learned_type.base))
        and base.is_react
    }
    for name in settings.try_types:
        if name not in usable_types:
            raise InvalidRequest(f"There is no learned type {name} that this config can use.")
    return usable_types
