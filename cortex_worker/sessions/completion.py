"""Decides the final status, response and error of a session, and adds its final events.

A session is `completed` only if its required tasks completed and its answer has no defect.
"""

from cortex_worker.agents.planning.extra_wave import get_first_answer
from cortex_worker.agents.tasks.fan_out import is_required
from cortex_worker.base.errors import (
    BUDGET_EXCEEDED,
    SESSION_TIMEOUT,
    TOOL_OUTCOME_UNKNOWN,
    ErrorInfo,
)
from cortex_worker.models.answer import MIN_INTENT_MATCH, Answer, ValidationReport
from cortex_worker.models.budgets import TokenUsage
from cortex_worker.models.events import (
    ErrorEvent,
    ResultEvent,
    SessionEndEvent,
    SessionTokenUsageEvent,
)
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import SessionState, Step
from cortex_worker.models.states import Purpose, SessionStatus, StepKind, StepState
from cortex_worker.sessions.best_answer import AttemptResult, get_retained_result, retain_result

VALIDATION_UNAVAILABLE = "validation_unavailable"


def build_session_timeout_error(state: SessionState) -> ErrorInfo:
    return ErrorInfo(
        code=SESSION_TIMEOUT,
        message=f"The session reached its time limit of {state.max_seconds:g} s "
        "(agent.time.default_max_wait_seconds). Resume it to continue.",
    )


def has_timed_out(locked: LockedSession) -> bool:
    """Return whether a step reported the session's timeout. Running steps enforce that limit."""
    return any(step.error and step.error.code == SESSION_TIMEOUT for step in locked.steps.values())


def stop_session(locked: LockedSession, status: SessionStatus, error: ErrorInfo) -> None:
    """End the session early. Workers cancel their calls when a heartbeat shows the lost claims.

    A session that has an answer from before a resume becomes `partial` instead of `status`.
    """
    _cancel_unfinished_steps(locked, error)
    if get_retained_result(locked):
        locked.set_status(SessionStatus.PARTIAL, _apply_best_result(locked, error) or error)
    else:
        locked.set_status(status, error)


def finish_session(locked: LockedSession) -> None:
    session = locked.session
    if _get_current_answer(locked) or get_retained_result(locked):
        # Only a timeout leaves unfinished steps.
        _cancel_unfinished_steps(locked, build_session_timeout_error(session.state))
        error = _apply_best_result(locked, _find_interruption(locked))
        locked.set_status(SessionStatus.PARTIAL if error else SessionStatus.COMPLETED, error)
    elif reply := session.state.brief.reply:
        session.response = reply
        locked.set_status(SessionStatus.COMPLETED)
    elif session.settings.purpose is Purpose.PLAN and (
        plan := locked.get_step_output(StepKind.PLAN)
    ):
        session.response = plan
        locked.set_status(SessionStatus.COMPLETED)
    elif has_timed_out(locked):
        stop_session(locked, SessionStatus.TIMED_OUT, build_session_timeout_error(session.state))
    else:
        locked.set_status(
            SessionStatus.FAILED, _find_budget_error(locked) or _find_failure_error(locked)
        )
    session.cause = _find_root_cause_code(locked)


def retain_answer(locked: LockedSession) -> None:
    """Store the answer of a `partial` session. Call this before its steps are reopened."""
    session, retained = locked.session, get_retained_result(locked)
    if session.response is None:
        return
    result = _build_result(locked, Answer(text=session.response, report=session.report))
    if (
        not retained
        or retained.answer != result.answer
        or _is_current_answer(locked, result.answer)
    ):
        retain_result(locked, result)


def _cancel_unfinished_steps(locked: LockedSession, error: ErrorInfo) -> None:
    for step in locked.unfinished_steps:
        locked.set_step_state(step, StepState.CANCELLED, error)


def _get_current_answer(locked: LockedSession) -> Answer | None:
    """Return the answer that the latest attempt produced."""
    if validation_output := locked.get_step_output(StepKind.VALIDATION):
        return Answer.model_validate_json(validation_output)
    if locked.validation_checkpoint:
        return locked.validation_checkpoint
    draft = locked.get_step_output(StepKind.SYNTHESIS)
    return Answer.model_validate_json(draft) if draft else get_first_answer(locked.steps.values())


def _is_current_answer(locked: LockedSession, answer: Answer) -> bool:
    current = _get_current_answer(locked)
    return current is not None and (current.text, current.report) == (answer.text, answer.report)


def _build_result(locked: LockedSession, answer: Answer) -> AttemptResult:
    defect = _join_errors(
        _describe_incomplete_tasks(locked),
        _find_stale_input_error(locked),
        _describe_validation_defect(locked, answer.report),
    )
    return AttemptResult.from_session(locked, answer, defect)


def _apply_best_result(locked: LockedSession, interruption: ErrorInfo | None) -> ErrorInfo | None:
    """Set the session's response and report to the best of all attempts, and return its error.

    The error has the code of `interruption`, if any, and otherwise that of the answer's defect.
    """
    answer, retained = _get_current_answer(locked), get_retained_result(locked)
    current = _build_result(locked, answer) if answer else None
    best = max(filter(None, (current, retained)), key=lambda result: result.sort_key)
    locked.session.response, locked.session.report = best.answer.text, best.answer.report
    if best.defect is None:
        return None
    error = _join_errors(best.defect, interruption) or best.defect
    message = error.message
    if best is not current:
        latest_error = _join_errors(current.defect if current else None, interruption)
        message = (
            f"The answer is from an earlier attempt: {best.defect.message} "
            f"The latest attempt did not improve on it: {latest_error and latest_error.message}"
        )
    return ErrorInfo(code=(interruption or error).code, message=message)


def _find_interruption(locked: LockedSession) -> ErrorInfo | None:
    """Return the error that stopped the latest attempt from writing or validating an answer."""
    if budget_error := _find_budget_error(locked):
        return budget_error
    if has_timed_out(locked):
        return build_session_timeout_error(locked.session.state)
    synthesis = locked.steps[StepKind.SYNTHESIS.step_name]
    if synthesis.state is not StepState.COMPLETED:
        return _find_failure_error(locked)
    validation = locked.steps.get(StepKind.VALIDATION.step_name)
    error = validation.error if validation else None
    # An `output_*` code would suggest an error in the answer, not in the validator's reply.
    if error and error.code.startswith("output_") and not locked.validation_checkpoint:
        return ErrorInfo(code=VALIDATION_UNAVAILABLE, message=error.message)
    return error


def _join_errors(*error_infos: ErrorInfo | None) -> ErrorInfo | None:
    """Return an error with the code of the first of `error_infos`, and each distinct message."""
    errors = [error_info for error_info in error_infos if error_info]
    if not errors:
        return None
    message = errors[0].message
    for error_info in errors[1:]:
        if error_info.message not in message:
            message += f" {error_info.message}"
    return ErrorInfo(code=errors[0].code, message=message)


def _list_step_errors(locked: LockedSession) -> list[ErrorInfo]:
    excluded_states = (StepState.SKIPPED, StepState.COMPLETED)
    failed_steps = (step for step in locked.steps.values() if step.state not in excluded_states)
    return [step.error for step in failed_steps if step.error and not step.kind.is_memory]


def _find_budget_error(locked: LockedSession) -> ErrorInfo | None:
    return next(
        (error for error in _list_step_errors(locked) if error.code == BUDGET_EXCEEDED), None
    )


def _find_root_cause_code(locked: LockedSession) -> str | None:
    """Return the code of the first error, or None if the session has no error.

    `tool_outcome_unknown` takes precedence, because it forbids an automatic retry.
    """
    if locked.session.error is None:
        return None
    codes = [error.code for error in (*_list_step_errors(locked), locked.session.error)]
    return TOOL_OUTCOME_UNKNOWN if TOOL_OUTCOME_UNKNOWN in codes else codes[0]


def add_final_events(locked: LockedSession, usage: TokenUsage) -> None:
    session = locked.session
    session_id, events = session.id, locked.events
    if session.response is not None:
        score = session.report.composite_score if session.report else None
        events.append(
            ResultEvent(
                session_id=session_id,
                content=session.response,
                validation_score=score,
                status=session.status,
            )
        )
    events.append(SessionTokenUsageEvent(session_id=session_id, **dict(usage)))
    if session.error:
        events.append(ErrorEvent(session_id=session_id, **dict(session.error)))
    events.append(
        SessionEndEvent(session_id=session_id, status=session.status, error=session.error)
    )


def _describe_incomplete_tasks(locked: LockedSession) -> ErrorInfo | None:
    required_names = {task.name for task in locked.tasks if is_required(locked, task)}
    incomplete = [
        task
        for task in locked.tasks
        if task.state is not StepState.COMPLETED and required_names & {task.name, task.parent}
    ]
    return _build_tasks_error(incomplete, code="tasks_incomplete") if incomplete else None


def _find_stale_input_error(locked: LockedSession) -> ErrorInfo | None:
    """`stale_input` is the only error that a completed task can have."""
    completed_tasks = (task for task in locked.tasks if task.state is StepState.COMPLETED)
    return next((task.error for task in completed_tasks if task.error), None)


def _describe_validation_defect(
    locked: LockedSession, report: ValidationReport | None
) -> ErrorInfo | None:
    if report is None:
        validation = locked.steps.get(StepKind.VALIDATION.step_name)
        if validation and validation.error:
            message = "The answer could not be validated."
            return ErrorInfo(code=VALIDATION_UNAVAILABLE, message=message)
        return None
    if report.passed:
        return None
    if report.unmet_criteria:
        message = f"The answer does not meet these criteria: {'; '.join(report.unmet_criteria)}."
        return ErrorInfo(code="criteria_unmet", message=message)
    if report.intent_match_score < MIN_INTENT_MATCH:
        message = (
            f"The answer scored {report.composite_score:g}, and its intent_match of "
            f"{report.intent_match_score:g} is below the minimum of {MIN_INTENT_MATCH:g}."
        )
    else:
        message = f"The answer scored {report.composite_score:g}, below `validation.threshold`."
    return ErrorInfo(code="validation_failed", message=f"{message} {report.feedback}".strip())


def _find_failure_error(locked: LockedSession) -> ErrorInfo:
    for kind in (StepKind.PLAN, StepKind.SYNTHESIS):
        step = locked.steps.get(kind.step_name)
        if step and step.error and step.state is not StepState.SKIPPED:
            return step.error
    return _build_tasks_error(locked.tasks, code="tasks_failed")


def _build_tasks_error(tasks: list[Step], *, code: str) -> ErrorInfo:
    first_task = min(tasks, key=lambda task: task.state is StepState.SKIPPED)
    names = ", ".join(task.name for task in tasks[:10]) + (", …" if len(tasks) > 10 else "")
    cause = f" {first_task.name}: {first_task.error.message}" if first_task.error else ""
    count_text = "1 task" if len(tasks) == 1 else f"{len(tasks)} tasks"
    return ErrorInfo(code=code, message=f"{count_text} did not complete ({names}).{cause}")
