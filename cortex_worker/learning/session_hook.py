"""Learns from a finished session, in the transaction that finishes it, so exactly once."""

from functools import partial

from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Connection
from cortex_worker.db.optional_work import OptionalWork
from cortex_worker.learning import lessons, task_types
from cortex_worker.models.events import LearningEvent, TaskToolCallEvent
from cortex_worker.models.identity import DEFAULT_USER
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.states import SessionStatus, StepState
from cortex_worker.sessions.queries import events


async def learn_from_session(
    tx: Connection, optional_work: OptionalWork, config: CortexConfig, locked: LockedSession
) -> None:
    """Add the session's `learning` event. This is an `on_session_finished` hook."""
    session = locked.session
    if config.is_learning_enabled and not (session.agent or session.ant):
        learn = partial(_apply_learning, tx, config, locked)
        event = await optional_work.run(tx, f"Learning from session {session.id}", learn)
        locked.events.append(event or LearningEvent(session_id=session.id, action="skipped_error"))


async def _apply_learning(
    tx: Connection, config: CortexConfig, locked: LockedSession
) -> LearningEvent:
    session, learning_config = locked.session, config.learning
    score = session.report.composite_score if session.report else None
    build_event = partial(LearningEvent, session_id=session.id, validation_score=score)
    # Batch items must stay independent, and an evaluation must not learn from its own cases.
    if session.batch_id:
        return build_event(action="skipped_batch")
    if session.status is not SessionStatus.COMPLETED:
        return build_event(action="skipped_incomplete")
    if score is not None and score < learning_config.validation_threshold:
        return build_event(action="skipped_validation")
    calls = await _fetch_tool_calls(tx, session.id)
    completed_tasks = [task for task in locked.tasks if task.state is StepState.COMPLETED]
    react_tasks = [
        task
        for task in completed_tasks
        if task.type in config.task_types_by_name and config.task_types_by_name[task.type].is_react
    ]
    complexity = task_types.compute_complexity(completed_tasks, calls)
    is_simple = learning_config.enabled and complexity < learning_config.complexity_threshold
    updated_types: list[str] = []
    # Callers without a user id all share `DEFAULT_USER`, so no lessons are stored under it.
    if config.blueprint.auto_update and session.user_id != DEFAULT_USER:
        tasks_with_tool_errors = {call.task_id for call in calls if call.is_error}
        blueprint_tasks = (task for task in react_tasks if task.type in config.blueprint_type_names)
        tasks_with_errors = [
            task for task in blueprint_tasks if task.failures or task.name in tasks_with_tool_errors
        ]
        updated_types = await lessons.record_lessons(tx, session, tasks_with_errors)
    staged_names: list[str] = []
    applied_names: list[str] = []
    should_stage = learning_config.enabled and score is not None and not is_simple
    if should_stage and (learned_types := task_types.extract_learned_types(react_tasks, calls)):
        staged_names, applied_names = await task_types.stage_learned_types(
            tx, learning_config, learned_types, session.user_id
        )
    actions = {
        "applied": applied_names,
        "staged": staged_names,
        "blueprint_updated": updated_types,
        "skipped_complexity": is_simple,
    }
    return build_event(
        action=next(
            (action for action, has_occurred in actions.items() if has_occurred),
            "skipped_nothing_new",
        ),
        complexity_score=complexity,
        staged_tasks=staged_names,
        applied_tasks=applied_names,
        updated_blueprints=updated_types,
    )


async def _fetch_tool_calls(tx: Connection, session_id: str) -> list[TaskToolCallEvent]:
    calls: list[TaskToolCallEvent] = []
    last_event_id = 0
    while page := await events.fetch_page_after(tx, session_id, last_event_id):
        calls += (event for event in page if isinstance(event, TaskToolCallEvent))
        last_event_id = page[-1].id or 0
    return calls
