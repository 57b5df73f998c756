"""Pure state transitions of a batch: caller actions, automatic pausing and the final status."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cortex_worker.base.errors import BUDGET_EXCEEDED, TOOL_OUTCOME_UNKNOWN, Conflict, ErrorInfo
from cortex_worker.models.batches import BatchRecord, StatusCounts
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.states import BatchStatus, SessionStatus
from cortex_worker.sessions import mutations

FAILURE_WINDOW_SIZE, FAILURES_TO_PAUSE = 20, 19
FIRST_PROBE_SECONDS, MAX_PROBE_SECONDS, REPLAN_SECONDS = 5, 600, 60
TRANSIENT_CAUSES = ("provider_unavailable", "tool_server_unavailable")
# Failure causes that are not specific to one item.
SHARED_CAUSES = (
    *TRANSIENT_CAUSES,
    "provider_auth_failed",
    "provider_quota_exhausted",
    BUDGET_EXCEEDED,
)


class SessionOutcome(NamedTuple):
    cause: str | None
    error: ErrorInfo | None
    started_at: float | None

    @property
    def is_failure(self) -> bool:
        """Whether the session failed.

        A low validation score does not count: its services worked.
        """
        return self.cause not in (None, "validation_failed")


def pause_batch(batch: BatchRecord, now: float) -> None:
    _require_open(batch)
    pause_with_error(batch, ErrorInfo(code="paused", message="The batch was paused manually."))


def pause_with_error(batch: BatchRecord, error_info: ErrorInfo | None) -> None:
    batch.set_status(BatchStatus.PAUSED)
    batch.error, batch.probe_at = error_info, None


def resume_batch(batch: BatchRecord, now: float) -> None:
    """Resume the batch, and retry the items that failed with one of `SHARED_CAUSES`."""
    _require_open(batch)
    _restart_batch(batch, now)
    batch.recovered_at = 0


def retry_batch(batch: BatchRecord, now: float) -> None:
    if batch.status is BatchStatus.COMPLETED:
        raise Conflict("The batch is completed, so it has no items to retry.", code="not_resumable")
    _restart_batch(batch, now)
    batch.recovered_at, batch.retry_all = 0, True
    batch.finished_at = None


def cancel_batch(batch: BatchRecord, now: float) -> None:
    if not batch.status.finished:
        batch.set_status(BatchStatus.CANCELLING)
        batch.error = None
        batch.probe_at = batch.retry_before = None


def _require_open(batch: BatchRecord) -> None:
    if batch.status.finished or batch.status is BatchStatus.CANCELLING:
        message = f"The batch is {batch.status}. Use `retry` to run its incomplete items."
        raise Conflict(message, code="not_resumable")


def _restart_batch(batch: BatchRecord, now: float) -> None:
    batch.set_status(BatchStatus.PLANNING if batch.plan_session_id else BatchStatus.RUNNING)
    batch.retry_all = batch.retry_all and batch.retry_before is not None
    batch.error, batch.probe_at, batch.judged_since, batch.retry_before = None, None, now, now


def apply_circuit_breaker(
    batch: BatchRecord, latest_outcomes: Sequence[SessionOutcome], now: float
) -> None:
    """Pause the batch after `FAILURES_TO_PAUSE` failures, or resume it after a successful probe.

    `latest_outcomes` are those of the last items to finish since `batch.judged_since`, newest
    first.
    """
    if batch.probe_at is not None:
        if not all(outcome.is_failure for outcome in latest_outcomes):
            _restart_batch(batch, now)
            batch.recovered_at = now
        return
    recent_outcomes = [
        outcome for outcome in latest_outcomes if (outcome.started_at or 0) >= batch.recovered_at
    ]
    failures = [outcome for outcome in recent_outcomes if outcome.is_failure]
    if batch.status is BatchStatus.RUNNING and len(failures) >= FAILURES_TO_PAUSE:
        [(cause, _)] = Counter(outcome.cause for outcome in failures).most_common(1)
        example_message = next(
            outcome.error.message
            for outcome in failures
            if outcome.cause == cause and outcome.error
        )
        message = (
            f"{len(failures)} of the last {len(recent_outcomes)} items failed. {example_message}"
        )
        pause_with_error(batch, ErrorInfo(code=str(cause), message=message))
        batch.judged_since = now
        schedule_next_probe(batch, now)


def apply_plan_outcome(batch: BatchRecord, plan_outcome: SessionOutcome, now: float) -> None:
    if plan_outcome.error is None:
        batch.set_status(BatchStatus.RUNNING)
        batch.plan_session_id = None
        return
    message = f"The template could not be planned. {plan_outcome.error.message}"
    pause_with_error(
        batch, ErrorInfo(code=plan_outcome.cause or plan_outcome.error.code, message=message)
    )
    if plan_outcome.cause in SHARED_CAUSES:
        batch.judged_since, batch.probe_at = now, now + REPLAN_SECONDS


def schedule_next_probe(batch: BatchRecord, now: float) -> None:
    delay_seconds = min(max(now - batch.judged_since, FIRST_PROBE_SECONDS), MAX_PROBE_SECONDS)
    batch.probe_at = now + delay_seconds


def finish_batch(
    batch: BatchRecord, counts: StatusCounts, report_error: ErrorInfo | None, now: float
) -> None:
    """Set the final status, which is `completed` only if every item and the report completed."""
    incomplete_count = batch.total - counts[SessionStatus.COMPLETED]
    if batch.status is BatchStatus.CANCELLING:
        batch.set_status(BatchStatus.CANCELLED)
        batch.error = ErrorInfo(code="cancelled", message="The batch was cancelled.")
    elif incomplete_count:
        batch.set_status(BatchStatus.PARTIAL if has_answers(counts) else BatchStatus.FAILED)
        message = f"{incomplete_count:,} of {batch.total:,} items did not complete."
        batch.error = ErrorInfo(code="items_incomplete", message=message)
    elif report_error:
        message = f"The report did not complete. {report_error.message}"
        batch.set_status(BatchStatus.PARTIAL)
        batch.error = ErrorInfo(code="report_incomplete", message=message)
    else:
        batch.set_status(BatchStatus.COMPLETED)
        batch.error = None
    batch.finished_at, batch.probe_at = now, None


def has_answers(counts: StatusCounts) -> bool:
    return bool(counts[SessionStatus.COMPLETED] + counts[SessionStatus.PARTIAL])


# By item session id: the names of its steps whose child session has an unknown outcome.
type UnknownOutcomes = Mapping[str, Collection[str]]


def retry_unless_outcome_unknown(locked: LockedSession, owner: str, ended_before: float) -> None:
    """Retry the session, unless it is an item that has a step with an unknown tool outcome.

    A cancelled item has no `cause`, so this stores one, which excludes it from later queries.
    """
    unknown_steps = {
        name: step
        for name, step in locked.steps.items()
        if step.error and step.error.code == TOOL_OUTCOME_UNKNOWN
    }
    # Only the session that plans the template has no `custom_id`.
    if not unknown_steps or locked.session.custom_id is None:
        mutations.retry_session(locked, owner, ended_before)
    elif locked.session.status.finished and locked.session.error:
        locked.session.cause = TOOL_OUTCOME_UNKNOWN
        # A locked session with no changed step or event is not saved.
        locked.changed_steps |= unknown_steps


def retry_unknown_outcome(
    locked: LockedSession, owner: str, ended_before: float, unknown_outcomes: UnknownOutcomes
) -> None:
    """Reopen the item so that its tool calls with an unknown outcome are sent again."""
    mutations.retry_session(locked, owner, ended_before)
    if locked.reopened_batch_status:
        # Maintenance may have finished the batch in the meantime.
        locked.reopened_batch_status = BatchStatus.RUNNING
        for name in unknown_outcomes[locked.session.id]:
            locked.steps[name].round += 1  # Required by `resume_with_parent`.
