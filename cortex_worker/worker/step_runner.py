"""Runs one claim of one step: loads its journal, runs its handler and stores the outcome.

A step whose `fence` is above 1 was claimed before, for example by a worker that died. Its handler
runs again from the start, and the calls in its journal are replayed instead of repeated.
"""

import asyncio
import inspect
import logging
import random
import time
from collections.abc import Callable

from cortex_worker.agents.context import AgentResources, StepContext
from cortex_worker.agents.journal import Journal
from cortex_worker.agents.tasks.tool_calls import build_outcome_unknown_error
from cortex_worker.base.deadline import Deadline
from cortex_worker.base.errors import AttemptFailed, CortexError, ErrorInfo, Outage, TaskIncomplete
from cortex_worker.base.text import replace_lone_surrogates
from cortex_worker.config.task_types import Retry
from cortex_worker.engine import Engine
from cortex_worker.models.records import ClaimedStep, Outcome, Step
from cortex_worker.models.states import StepKind, StepState
from cortex_worker.models.suspensions import SessionMutationRequired, StepSuspended, WorkerDraining
from cortex_worker.sessions.completion import build_session_timeout_error
from cortex_worker.sessions.metrics import record_step_metrics
from cortex_worker.sessions.queries.claims import ClaimLost
from cortex_worker.telemetry import logs, traces
from cortex_worker.telemetry.traces import SpanKind
from cortex_worker.worker.lease import Lease
from cortex_worker.worker.step_handlers import StepHandlers
from cortex_worker.worker.step_kinds import STEP_KINDS
from cortex_worker.worker.step_store import StepStore

log = logging.getLogger(__name__)
MAX_BACKOFF_SECONDS = 30
MAX_MESSAGE_CHARS = 4000


class TimedOut(CortexError):
    code = "timeout"


class AttemptTimedOut(TimedOut, AttemptFailed):
    pass


def build_completed_outcome(step: Step, output: str) -> Outcome:
    return Outcome(
        StepState.COMPLETED, step.build_end_event(StepState.COMPLETED, None), output=output
    )


def build_error_outcome(
    resources: AgentResources, step: Step, error: Exception, now: float
) -> Outcome:
    if isinstance(error, StepSuspended):
        return error.build_outcome(step)
    error_info = _build_error_info(resources, error)
    if isinstance(error, Outage):
        outage_seconds = now - (step.outage_since or now)
        if outage_seconds + error.retry_after < error.retry_timeout_seconds:
            delay_seconds = error.retry_after + _cap_and_add_jitter(max(0.5, outage_seconds / 2))
            return _build_retry_outcome(step, error_info, delay_seconds)._replace(outage=True)
    task_type = resources.config.task_types_by_name.get(step.type)
    retry = task_type.retry if task_type else Retry()
    if isinstance(error, AttemptFailed) and step.failures + 1 < retry.max_attempts:
        delay_seconds = _cap_and_add_jitter(
            retry.backoff_initial_ms / 1000 * 2 ** min(step.failures, 20), retry
        )
        return _build_retry_outcome(step, error_info, delay_seconds)._replace(failed=True)
    state = StepState.TIMED_OUT if isinstance(error, TimedOut) else StepState.FAILED
    output = error.output if isinstance(error, TaskIncomplete) else None
    return Outcome(
        state,
        step.build_end_event(state, error_info),
        output,
        error_info,
        failed=True,
        cause=error_info.code,
    )


def _cap_and_add_jitter(seconds: float, retry: Retry | None = None) -> float:
    max_seconds = max(MAX_BACKOFF_SECONDS, retry.backoff_initial_ms / 1000 if retry else 0)
    return min(seconds, max_seconds) * random.uniform(1, 1.25)


def _build_retry_outcome(step: Step, error_info: ErrorInfo, delay_seconds: float) -> Outcome:
    notice = step.build_notice(
        "retrying", f"{error_info.message} Trying again in {delay_seconds:.1f} s."
    )
    return Outcome(StepState.PENDING, notice, due_in_seconds=delay_seconds, cause=error_info.code)


def _build_error_info(resources: AgentResources, error: Exception) -> ErrorInfo:
    if not isinstance(error, CortexError):
        log.error("A step failed unexpectedly", exc_info=error)
        error = CortexError(f"{type(error).__name__}: {error}")
    message = replace_lone_surrogates(resources.redact(str(error)))
    if len(message) > MAX_MESSAGE_CHARS:
        message = f"{message[:MAX_MESSAGE_CHARS]} [cut]"
    return ErrorInfo(code=error.code, message=message)


class StepRunner:
    def __init__(
        self,
        engine: Engine,
        resources: AgentResources,
        claimed_step: ClaimedStep,
        lease: Lease,
        is_worker_draining: Callable[[], bool],
    ) -> None:
        self._engine, self._resources = engine, resources.select_for_step(claimed_step)
        self._store = StepStore(engine, claimed_step, lease, is_worker_draining)
        self.claimed_step, self.lease, self._step = claimed_step, lease, claimed_step.step
        self._started_at = time.monotonic()
        self._deadline = Deadline()
        self._interruption: Exception | None = None

    def interrupt(self, reason: Exception) -> None:
        """Cancel the calls in flight, and end the step with `reason`."""
        self._interruption = reason
        self._deadline.expire_now()

    async def run_step(self) -> Outcome:
        """Run the step and store its outcome.

        Raise `ClaimLost` if the claim has ended meanwhile.
        """
        step, claimed_step = self._step, self.claimed_step
        log_fields = {
            "session_id": step.session_id,
            "task": step.name,
            "principal": claimed_step.principal.principal_id,
        }
        attributes = {
            f"cortex.{key}": value for key, value in (*log_fields.items(), ("wave", step.wave))
        }
        span_name = f"{STEP_KINDS[step.kind].celery_task_name} {step.type}".strip()
        with (
            logs.bind_log_context(**log_fields),
            traces.start_span(
                span_name, attributes, SpanKind.CONSUMER, claimed_step.state.trace or ""
            ) as span,
        ):
            outcome = await self._run_and_release()
            traces.mark_span_failed(span, outcome.cause)
            limit_wait_seconds = self._deadline.paused_seconds - self._store.answer_wait_seconds
            record_step_metrics(
                self._engine,
                claimed_step,
                outcome,
                time.monotonic() - self._started_at,
                max(limit_wait_seconds, 0),
            )
        return outcome

    async def _run_and_release(self) -> Outcome:
        try:
            outcome = build_completed_outcome(self._step, await self._run_handler())
        except ClaimLost:
            raise
        except SessionMutationRequired as suspension:
            await self._store.release_claim_with_mutation(suspension)
            return suspension.build_outcome(self._step)
        except Exception as error:  # noqa: BLE001 - Every failure is stored as an outcome.
            now = self.claimed_step.claimed_at + time.monotonic() - self._started_at
            outcome = build_error_outcome(self._resources, self._step, error, now)
        finally:
            await self._store.wait_for_pending_writes()
        await self._store.release_claim(outcome, self._deadline.paused_seconds)
        # A handler's calls are cancelled without being awaited, so their charges may start late.
        await self._store.wait_for_pending_writes()
        return outcome

    async def _run_handler(self) -> str:
        step, store = self._step, self._store
        entries = await store.read_journal() if step.fence > 1 else {}
        journal = Journal(entries, store, step.journal_prefix)
        ctx = StepContext(self._resources, self.claimed_step, journal, store, self._deadline)
        timeout_seconds, timeout_error = self._get_timeout()
        try:
            async with self._deadline.enforce_timeout(timeout_seconds):
                return await StepHandlers(self._engine, store, ctx).run_step()
        except asyncio.CancelledError as error:
            if (current_task := asyncio.current_task()) and current_task.cancelling():
                raise
            raise AttemptFailed("An operation that the step awaited was cancelled.") from error
        except TimeoutError:
            if not self._deadline.has_expired:
                raise
        if self._interruption:
            raise self._interruption
        if timeout_error.code == TimedOut.code:
            for tool in ctx.effects_in_flight.values():
                raise build_outcome_unknown_error(f"The task timed out during a call to {tool}.")
        raise timeout_error

    def _get_timeout(self) -> tuple[float, TimedOut]:
        """Return the step's timeout, capped by the session's remaining time, and its error."""
        config, state = self._resources.config, self.claimed_step.state
        if self._step.kind.is_memory:
            seconds = config.memory.timeout_seconds
            return seconds, TimedOut(f"The step did not finish in {seconds:g} s.")
        remaining_seconds = state.max_seconds - self.claimed_step.busy_seconds
        if self._step.kind is StepKind.TASK and (
            task_type := config.task_types_by_name.get(self._step.type)
        ):
            seconds = task_type.timeout_seconds or config.agent.time.default_task_timeout_seconds
            if seconds < remaining_seconds:
                handler = self._resources.handlers.get(task_type.name)
                # A thread cannot be stopped, so a retry would run concurrently with it.
                is_thread_handler = handler and not inspect.iscoroutinefunction(handler)
                error_class = TimedOut if is_thread_handler else AttemptTimedOut
                return seconds, error_class(f"The task did not finish in {seconds:g} s.")
        error_info = build_session_timeout_error(state)
        return remaining_seconds, TimedOut(error_info.message, code=error_info.code)

    def interrupt_for_drain(self) -> None:
        self.interrupt(WorkerDraining())
