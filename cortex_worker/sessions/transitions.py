"""Decides what a session does next, from its rows alone. It does no I/O, and is idempotent."""

from dataclasses import replace

from cortex_worker.agents.planning.extra_wave import (
    EXTRA_PLAN_STEP_NAME,
    build_plan_task,
    get_planned_tasks,
)
from cortex_worker.agents.tasks.fan_out import is_required
from cortex_worker.base.errors import WRAPPED_UP, ErrorInfo, TaskIncomplete
from cortex_worker.models.answer import Answer
from cortex_worker.models.events import IntentClassifiedEvent, NoticeEvent, TaskBlueprintEvent
from cortex_worker.models.identity import DEFAULT_USER
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.memory import FactScope
from cortex_worker.models.plan import ExecutionPlan, PlanMetadata
from cortex_worker.models.records import (
    CRASHES_TO_QUARANTINE,
    Dispatch,
    SessionRecord,
    Step,
    StepMessage,
)
from cortex_worker.models.states import Purpose, SessionStatus, StepKind, StepState
from cortex_worker.sessions.completion import finish_session, has_timed_out

_MEMORY_STEP_WAVES = {StepKind.RECALL: -2, StepKind.CAPTURE: 1_000_000}


def _get_memory_step_kinds(session: SessionRecord) -> list[StepKind]:
    memory = session.state.memory
    if not memory or session.settings.purpose is not Purpose.ANSWER:
        return []
    if not memory.should_recall(session.batch_id, session.schedule):
        return []
    if not any(scope.is_available_to(session.user_id, session.thread_id) for scope in FactScope):
        return []
    # Batch items must share no state, and a child's request was written by a model, not the user.
    should_capture = memory.capture and not (session.batch_id or session.parent_id)
    return [StepKind.RECALL] + [StepKind.CAPTURE] * should_capture


def add_memory_steps(locked: LockedSession) -> None:
    session_id, is_new = locked.session.id, len(locked.added_step_names) == len(locked.steps)
    if is_new and locked.session.state.memory and locked.session.user_id == DEFAULT_USER:
        message = "The request has no `user_id`, so nothing is remembered beyond its thread."
        locked.events.append(NoticeEvent(session_id=session_id, code="anonymous", message=message))
    for kind in _get_memory_step_kinds(locked.session):
        if (name := kind.step_name) not in locked.steps:
            position, wave = len(locked.steps), _MEMORY_STEP_WAVES[kind]
            locked.add_step(
                Step(session_id=session_id, name=name, kind=kind, position=position, wave=wave)
            )


def has_answer(locked: LockedSession) -> bool:
    return bool(locked.get_step_output(StepKind.SYNTHESIS) or locked.session.state.brief.reply)


def apply_transitions(locked: LockedSession) -> Dispatch | None:
    """Apply every transition that is due, and return the steps to publish, if any."""
    _expire_waits(locked)
    if locked.session.status is SessionStatus.WAITING and not _is_wave_waiting(
        _resolve_current_wave(locked)
    ):
        # A waiting session released its slot, so it must be admitted again.
        locked.set_status(SessionStatus.QUEUED)
    if locked.session.parent_id and locked.session.status is SessionStatus.QUEUED:
        locked.set_status(SessionStatus.RUNNING)  # A child uses its parent's slot.
    if locked.session.status is not SessionStatus.RUNNING:
        return None
    _add_plan_steps(locked)
    _add_extra_wave(locked)
    add_memory_steps(locked)
    if has_timed_out(locked) or not (wave := _resolve_current_wave(locked)):
        finish_session(locked)
    elif _is_wave_waiting(wave):
        locked.set_status(SessionStatus.WAITING)
        message = "Nothing can run until a person answers."
        locked.events.append(
            NoticeEvent(session_id=locked.session.id, code="waiting", message=message)
        )
    else:
        return _mark_steps_sent(locked, wave)
    return None


def _expire_waits(locked: LockedSession) -> None:
    for step in (
        step for step in locked.unfinished_steps if step.due_at and step.due_at <= locked.now
    ):
        if step.state is StepState.AWAITING:
            locked.set_step_state(step, StepState.PENDING)
        elif step.state is StepState.WAITING:
            error_info = ErrorInfo(
                code="no_answer", message="Nobody answered the question in time."
            )
            locked.set_step_state(step, StepState.TIMED_OUT, error_info)


def _add_plan_steps(locked: LockedSession) -> None:
    """Add the planning step or, once a plan exists, the plan's steps."""
    if StepKind.SYNTHESIS.step_name in locked.steps or locked.session.state.brief.reply:
        return
    session = locked.session

    def add_step(kind: StepKind, wave: int) -> None:
        name, position = kind.step_name, len(locked.steps)
        locked.add_step(
            Step(session_id=session.id, name=name, kind=kind, position=position, wave=wave)
        )

    planner_output = locked.get_step_output(StepKind.PLAN)
    plan = (
        ExecutionPlan.model_validate_json(planner_output) if planner_output else session.blueprint
    )
    if plan and session.settings.template:
        plan = plan.fill_template(session.fields or {})
    if session.settings.purpose is Purpose.REPORT:
        waves = []
    elif plan and session.settings.purpose is Purpose.ANSWER:
        _store_plan_metadata(locked, plan.brief)
        if not plan.tasks:  # The intent gate replied directly.
            return
        waves = _add_tasks(locked, plan)
    else:
        if not locked.steps:
            add_step(StepKind.PLAN, -1)
        return
    add_step(StepKind.SYNTHESIS, len(waves))
    if session.state.validated:
        add_step(StepKind.VALIDATION, len(waves) + 1)


def _store_plan_metadata(locked: LockedSession, plan_metadata: PlanMetadata) -> None:
    """Store `plan_metadata` in the session's state, which later steps receive with their claims."""
    session = locked.session
    if not plan_metadata.is_empty():
        session.state.brief = plan_metadata
    if plan_metadata.is_gated:
        locked.events.append(
            IntentClassifiedEvent(
                session_id=session.id, intent="chat" if plan_metadata.reply else "task"
            )
        )


def _add_tasks(locked: LockedSession, plan: ExecutionPlan) -> list[list[str]]:
    """Add a step for each new task of `plan`, announce the whole plan, and return its waves."""
    session = locked.session
    for task in (task for task in plan.tasks if task.id not in locked.steps):
        locked.add_step(
            Step(
                session_id=session.id,
                name=task.id,
                kind=StepKind.TASK,
                position=len(locked.steps),
                **task.model_dump(exclude={"id"}),
            )
        )
    waves, criteria = plan.waves, session.state.brief.criteria
    locked.events.append(
        TaskBlueprintEvent(session_id=session.id, tasks=plan.tasks, waves=waves, criteria=criteria)
    )
    return waves


def _add_extra_wave(locked: LockedSession) -> None:
    """Insert the tasks that validation requested, and reset synthesis and validation after them."""
    validation_output = locked.session.state.brief.criteria and locked.get_step_output(
        StepKind.VALIDATION
    )
    if not (
        validation_output
        and (extra_tasks := Answer.model_validate_json(validation_output).extra_tasks)
    ):
        return
    extra_plan_step = replace(
        locked.steps[StepKind.VALIDATION.step_name],
        name=EXTRA_PLAN_STEP_NAME,
        kind=StepKind.PLAN,  # A resume does not reopen a completed plan step.
        position=len(locked.steps),
    )
    locked.add_step(extra_plan_step)
    locked.events.append(
        extra_plan_step.build_notice(
            "extra_wave", "The answer misses a criterion. Running more tasks."
        )
    )
    _add_tasks(
        locked,
        ExecutionPlan(tasks=(*map(build_plan_task, get_planned_tasks(locked.tasks)), *extra_tasks)),
    )
    for kind in (StepKind.SYNTHESIS, StepKind.VALIDATION):
        step = locked.steps[kind.step_name]
        step.wave, step.round = step.wave + 1, step.round + 1
        locked.set_step_state(step, StepState.PENDING)


def _resolve_current_wave(locked: LockedSession) -> list[Step]:
    """Return the unfinished steps of the earliest unfinished wave.

    A pending step that can no longer run, such as one with a failed dependency, is marked
    `SKIPPED`.
    """
    current_wave: list[Step] = []
    # These steps wait for their `for_each` items.
    fan_out_parents = {step.parent for step in locked.unfinished_steps}
    for step in sorted(locked.unfinished_steps, key=lambda step: step.wave):
        if step.name in fan_out_parents:
            continue
        if current_wave and step.wave > current_wave[0].wave:
            break
        if step.state is StepState.PENDING and (reason := _find_skip_reason(locked, step)):
            locked.set_step_state(
                step, StepState.SKIPPED, ErrorInfo(code="dependency_failed", message=reason)
            )
        else:
            current_wave.append(step)
    return current_wave


def _find_skip_reason(locked: LockedSession, step: Step) -> str | None:
    if step.kind is StepKind.SYNTHESIS:
        if locked.tasks and not any(map(_has_output, locked.tasks)):
            return "No task completed."
    elif step.kind in (StepKind.VALIDATION, StepKind.CAPTURE) and not has_answer(locked):
        return "There is no answer."
    for dependency in (locked.steps[name] for name in step.depends_on):
        if dependency.state is not StepState.COMPLETED and is_required(locked, dependency):
            return f"It depends on '{dependency.name}', which did not complete."
    return None


def _has_output(task: Step) -> bool:
    has_partial_output = task.error is not None and task.error.code in (
        WRAPPED_UP,
        TaskIncomplete.code,
    )
    return task.state is StepState.COMPLETED or has_partial_output


def _is_wave_waiting(wave: list[Step]) -> bool:
    return bool(wave) and all(step.state is StepState.WAITING for step in wave)


def _is_due(step: Step, now: float) -> bool:
    return step.due_at is None or step.due_at <= now


def _mark_steps_sent(locked: LockedSession, wave: list[Step]) -> Dispatch | None:
    free_slots = locked.session.state.max_parallel_tasks - sum(
        step.state.occupies_slot for step in wave
    )
    pending = [step for step in wave if step.state is StepState.PENDING]
    steps_to_send = [step for step in pending if _is_due(step, locked.now)][: max(free_slots, 0)]
    if not steps_to_send:
        return None
    for step in steps_to_send:
        locked.set_step_state(step, StepState.SENT)
        step.sent_at = locked.now
    synthesis = locked.steps.get(StepKind.SYNTHESIS.step_name)
    is_batch = locked.session.batch_id is not None
    return Dispatch(
        locked.session.id,
        wave[0].kind,
        [
            StepMessage(step.name, step.queue, step.strikes >= CRASHES_TO_QUARANTINE, is_batch)
            for step in steps_to_send
        ],
        has_pending_tasks=len(pending) > len(steps_to_send),
        is_last_wave=synthesis is not None
        and synthesis.wave == wave[0].wave + 1
        and not wave[0].parent,
    )
