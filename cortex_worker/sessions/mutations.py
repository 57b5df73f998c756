"""The changes that callers and recovery make to a locked session.

`advance_session` applies a mutation and then the usual transitions, in one transaction. A mutation
therefore only has to make a step `PENDING` for the step to be sent again.
"""

from collections.abc import Callable, Collection

from cortex_worker.base.errors import TOOL_OUTCOME_UNKNOWN, Conflict, ErrorInfo
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.budgets import Budget
from cortex_worker.models.calls import JournalNote
from cortex_worker.models.events import NoticeEvent
from cortex_worker.models.identity import Actor
from cortex_worker.models.locked_session import LockedSession, get_claimed_steps
from cortex_worker.models.records import CRASHES_TO_FAIL, Claim, ClaimedStep, Step
from cortex_worker.models.sessions import TaskReport
from cortex_worker.models.states import BatchStatus, SessionStatus, StepKind, StepState
from cortex_worker.sessions.completion import retain_answer, stop_session

SessionMutation = Callable[[LockedSession], None]
_ANSWER_STEP_KINDS = (StepKind.SYNTHESIS, StepKind.VALIDATION)


def wrap_with_audit(
    actor: Actor, verb: str, mutation: SessionMutation, **detail: str
) -> SessionMutation:
    """Return a mutation that applies `mutation` and, if anything changed, adds an audit entry."""

    def apply_and_audit(locked: LockedSession) -> None:
        mutation(locked)
        session = locked.session
        if (
            locked.events
            or locked.changed_steps
            or session.status is not locked.original_session.status
        ):
            locked.audit_entries.append(
                AuditEntry.from_actor(
                    actor, f"session.{verb}", session.id, session.user_id, **detail
                )
            )

    return apply_and_audit


def cancel_session(locked: LockedSession) -> None:
    if not locked.session.status.finished:
        cancellation_error = ErrorInfo(code="cancelled", message="The session was cancelled.")
        errors = (step.error for step in locked.steps.values() if locked.session.parent_id)
        # Callers do not see a child session's tasks, so the error is propagated for the parent to
        # report before a resume repeats the call.
        unknown_outcome_error = next(
            (error for error in errors if error and error.code == TOOL_OUTCOME_UNKNOWN), None
        )
        stop_session(locked, SessionStatus.CANCELLED, cancellation_error)
        if unknown_outcome_error:
            locked.session.error, locked.session.cause = (
                unknown_outcome_error,
                unknown_outcome_error.code,
            )


def resume_session(
    locked: LockedSession, owner: str, dead_owner: str | None, budget: Budget
) -> None:
    """Reopen a finished session, or transfer an unfinished one from `dead_owner` to `owner`."""
    session = locked.session
    if session.status is SessionStatus.COMPLETED:
        raise Conflict("The session is completed, so it cannot be resumed.", code="not_resumable")
    if session.status.finished:
        _reopen_steps(locked)
        detach_from_batch_queue(locked)
        locked.reopened_batch_status = BatchStatus.RUNNING if session.custom_id else None
    elif session.owner == dead_owner:
        for step in locked.unfinished_steps:
            if step.state.occupies_slot:
                locked.set_step_state(step, StepState.PENDING)
    else:
        raise Conflict(f"The session is still {session.status}.", code="not_resumable")
    session.state.budget = budget.with_defaults(session.state.budget)
    _enqueue_session(locked, owner)


def retry_session(locked: LockedSession, owner: str, finished_before: float) -> None:
    """Reopen a batch's session, unless another process has reopened it since `finished_before`."""
    finished_at = locked.session.finished_at
    if (
        finished_at
        and finished_at <= finished_before
        and locked.session.status is not SessionStatus.COMPLETED
    ):
        _reopen_steps(locked)
        _enqueue_session(locked, owner)
        if locked.session.custom_id:
            locked.session.lane = str(locked.session.batch_id)
            # If the batch has finished since the retry began, it was cancelled, and stays so.
            locked.reopened_batch_status = BatchStatus.CANCELLING


def detach_from_batch_queue(locked: LockedSession) -> None:
    """Move a batch item to the queue of single requests, so it runs even if its batch is paused."""
    locked.session.lane = ""


def _enqueue_session(locked: LockedSession, owner: str) -> None:
    session = locked.session
    session.owner = owner
    if session.status is not SessionStatus.WAITING:
        locked.set_status(SessionStatus.QUEUED)
    locked.events.append(NoticeEvent(session_id=session.id, code="resumed", message="Resumed."))


def _reopen_steps(locked: LockedSession) -> None:
    session = locked.session
    retain_answer(locked)
    session.response, session.report, session.cause, session.busy_seconds = None, None, None, 0
    session.state.resumes += 1
    for step in locked.steps.values():
        if step.state is StepState.COMPLETED and step.kind not in _ANSWER_STEP_KINDS:
            continue
        # A call with an unknown outcome is repeated only after it was reported to the operator.
        is_unknown_outcome_reported = (
            step.error is not None and step.error.code == TOOL_OUTCOME_UNKNOWN
        )
        if is_unknown_outcome_reported or step.kind is not StepKind.TASK:
            step.round += 1
        step.failures, step.strikes, step.outage_since = 0, 0, None
        locked.set_step_state(step, StepState.PENDING)


def answer_question(locked: LockedSession, clarification_id: str, text: str) -> None:
    for step in locked.unfinished_steps:
        if step.question and step.question.clarification_id == clarification_id:
            note = JournalNote(kind="answer", text=step.question.normalize_answer(text))
            locked.answers.append((step, step.journal_prefix + clarification_id, note))
            locked.events.append(step.build_notice("answered", "The question was answered."))
            if step.state is StepState.WAITING:
                locked.set_step_state(step, StepState.PENDING)
            else:  # The step is running inside a tool call, and polls its journal.
                step.question = None
                locked.changed_steps[step.name] = step
            return
    raise Conflict(
        "No such question is open: it was answered, has expired or was never asked.",
        code="question_closed",
    )


def apply_task_report(locked: LockedSession, task_id: str, report: TaskReport) -> None:
    """Apply the `report` that the owner of the external task `task_id` submitted."""
    step = locked.steps.get(task_id)
    if not (step and step.question and step.question.kind == "external"):
        raise Conflict(f"No external task '{task_id}' is open.", code="question_closed")
    question, message = step.question, report.message or f"Reported: {report.status}."
    locked.events.append(step.build_notice(report.status, message))
    if report.evidence is not None:
        answer_question(locked, question.clarification_id, report.evidence)
    elif report.status == "failed":
        locked.set_step_state(
            step, StepState.FAILED, ErrorInfo(code="external_failed", message=message)
        )
    else:
        progress = question.progress if report.progress is None else report.progress
        updates = {
            "blocked": report.status == "blocked",
            "note": report.message,
            "progress": progress,
        }
        step.question = question.model_copy(update=updates)
        locked.changed_steps[step.name] = step


def terminate_step(locked: LockedSession, step_name: str) -> None:
    """Cancel one sent or running step. The rest of the session continues."""
    if (step := locked.steps.get(step_name)) and step.state.is_active:
        error_info = ErrorInfo(
            code="terminated", message="An operator terminated the step through Celery."
        )
        locked.set_step_state(step, StepState.CANCELLED, error_info)


def rescue_steps(locked: LockedSession, claims: Collection[Claim]) -> None:
    """Make the steps of `claims`, whose workers are dead, `PENDING` again.

    A claim whose fence is outdated is ignored, so a repeated rescue has no effect. `strikes` counts
    consecutive worker deaths with no progress; at the limit, the step fails.
    """
    for step in get_claimed_steps(locked, claims):
        step.rescues += 1
        step.strikes += 1
        if step.strikes < CRASHES_TO_FAIL:
            locked.set_step_state(step, StepState.PENDING)
            locked.events.append(step.build_notice("rescued", f"Worker {step.worker_id} was lost."))
        else:
            message = f"{step.strikes} consecutive workers died while running the step."
            locked.set_step_state(
                step, StepState.FAILED, ErrorInfo(code="worker_lost", message=message)
            )


def release_unknown_claims(locked: LockedSession, claims: Collection[Claim]) -> None:
    """Release `claims` that were committed but whose acknowledgement the worker never received."""
    for step in get_claimed_steps(locked, claims):
        locked.set_step_state(step, StepState.PENDING)


def requeue_lost_steps(locked: LockedSession, is_lost: Callable[[Step], bool]) -> None:
    for step in locked.unfinished_steps:
        if step.state is StepState.SENT and is_lost(step):
            locked.set_step_state(step, StepState.PENDING)


def withdraw_child_question(locked: LockedSession, claim: Claim) -> None:
    """Withdraw the child's question that the step asked under `claim`, and rerun the step."""
    step = locked.steps[claim.name]
    if step.fence == claim.fence and step.state is StepState.WAITING:
        locked.set_step_state(step, StepState.PENDING)


def resume_with_parent(locked: LockedSession, parent: ClaimedStep, owner: str) -> None:
    """Resume a child session if its parent was resumed or taken over from a dead process."""
    child = locked.session
    previous_resume_count, previous_round = child.state.opened_in
    if not child.status.finished:
        should_resume = child.owner != owner
    elif child.cause == TOOL_OUTCOME_UNKNOWN:
        # Only after the parent task has reported the unknown outcome to the operator.
        should_resume = parent.step.round > previous_round
    else:
        should_resume = (
            parent.state.resumes > previous_resume_count
            and child.status is not SessionStatus.COMPLETED
        )
    if should_resume:
        resume_session(locked, owner, child.owner, parent.state.budget)
        child.state.opened_in = (parent.state.resumes, parent.step.round)
