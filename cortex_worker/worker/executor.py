"""Handles a worker's messages: claims the step, runs it, and then advances the session."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from cortex_worker.agents.context import AgentResources
from cortex_worker.base.errors import SESSION_TIMEOUT, NotFound
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.models.events import Event
from cortex_worker.models.identity import Actor
from cortex_worker.models.records import CeleryTaskResult, Claim, ClaimedStep, Outcome, OutcomeKind
from cortex_worker.models.states import StepKind, StepState
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_session, advance_sessions
from cortex_worker.sessions.mutations import SessionMutation
from cortex_worker.sessions.queries import claims
from cortex_worker.sessions.queries.claims import ClaimLost
from cortex_worker.worker.lease import Lease
from cortex_worker.worker.step_kinds import STEP_KINDS
from cortex_worker.worker.step_runner import StepRunner

_DROPPED = CeleryTaskResult(OutcomeKind.DROPPED)


def _get_commit_interval(step_count: int) -> float:
    """Return the group commit delay: up to 40 ms on a busy worker, which saves CPU and commits."""
    return min(max(step_count - 8, 0) * 0.002, 0.04)


class Executor:
    def __init__(self, engine: Engine, resources: AgentResources, worker_id: str) -> None:
        self._engine, self._resources, self._worker_id = engine, resources, worker_id
        self.runners: dict[Claim, StepRunner] = {}
        self.is_draining = False
        self._claims_in_flight: list[tuple[str, str]] = []
        self._quarantine_lock = asyncio.Lock()
        self._wake_tasks: set[asyncio.Task[None]] = set()
        engine.db.group_committer.get_interval_seconds = lambda: _get_commit_interval(
            len(self.runners) + len(self._claims_in_flight)
        )

    async def advance_with_retry(
        self,
        session_id: str,
        mutation: SessionMutation | None = None,
        unpublished_kind: StepKind | None = None,
    ) -> None:
        await retry_while_unavailable(
            partial(advance_session, self._engine, session_id, mutation, unpublished_kind)
        )

    async def execute_step(
        self,
        kind: StepKind,
        session_id: str,
        task_id: str | None = None,
        *,
        wide: bool = False,
        loose: bool = False,
        suspect: bool = False,
    ) -> CeleryTaskResult:
        """Handle a step's message. The parameters after `kind` are the message's arguments.

        - `wide`: more tasks of the wave are waiting for a slot.
        - `loose`: the task is in no chord, so no callback follows it.
        - `suspect`: workers have repeatedly died on the step, so it is quarantined. A worker
          runs one such step at a time.
        """
        if kind is StepKind.SYNTHESIS:  # Its message is also the callback of the last wave.
            await self.advance_with_retry(session_id, unpublished_kind=kind)
        step_name = task_id or kind.step_name
        start_event = STEP_KINDS[kind].build_start_event(session_id, step_name, self._worker_id)
        if not (result := await self._run_if_allowed(step_name, start_event, suspect)):
            return _DROPPED
        runner, outcome = result
        if task_id:
            return await self._continue_wave(runner.claimed_step, outcome, wide, loose)
        # Only a wave of tasks has a chord callback to advance the session.
        await self.advance_with_retry(session_id)
        return CeleryTaskResult(outcome.kind, outcome.cause)

    async def _continue_wave(
        self,
        claimed_step: ClaimedStep,
        outcome: Outcome,
        has_pending_tasks: bool,
        is_outside_chord: bool,
    ) -> CeleryTaskResult:
        """Start the wave's next task, or advance the session, after a task's claim has ended."""
        session_id, successor = claimed_step.step.session_id, None
        if outcome.kind is OutcomeKind.SESSION_MUTATED:
            return CeleryTaskResult(outcome.kind)
        # The task keeps its slot, so no other task can start.
        if outcome.state is StepState.AWAITING:
            self._engine.child_sync_due.set()
        elif not outcome.state.finished or (
            outcome.error and outcome.error.code == SESSION_TIMEOUT
        ):
            # The chord callback would wait for the rest of the wave.
            await self.advance_with_retry(session_id)
        elif has_pending_tasks or is_outside_chord:
            successor = await retry_while_unavailable(
                partial(claims.mark_next_task_sent, self._engine.db, claimed_step)
            )
            if is_outside_chord and successor:
                self._engine.broker.send_outside_chord(session_id, successor)
            elif is_outside_chord:
                await self.advance_with_retry(session_id)
        return CeleryTaskResult(
            outcome.kind, outcome.cause, None if is_outside_chord else successor
        )

    async def handle_chord_callback(self, session_id: str) -> CeleryTaskResult:
        await self.advance_with_retry(session_id)
        return CeleryTaskResult(OutcomeKind.ADVANCED)

    async def terminate_step(self, session_id: str, step_name: str) -> None:
        """Cancel a step whose Celery task was revoked, for example from Flower."""
        mutation = mutations.wrap_with_audit(
            Actor("celery"),
            "terminate",
            partial(mutations.terminate_step, step_name=step_name),
            step=step_name,
        )
        with suppress(NotFound):
            await self.advance_with_retry(session_id, mutation)
        for claim, runner in self.runners.items():
            if claim[:2] == (session_id, step_name):
                runner.interrupt(ClaimLost())

    async def _run_if_allowed(
        self, step_name: str, start_event: Event, is_quarantined: bool
    ) -> tuple[StepRunner, Outcome] | None:
        if self.is_draining:
            mutation = partial(
                mutations.requeue_lost_steps, is_lost=lambda step: step.name == step_name
            )
            await self.advance_with_retry(start_event.session_id, mutation)
            return None
        if not is_quarantined:
            return await self._claim_and_run(step_name, start_event, has_quarantine_slot=False)
        if self._quarantine_lock.locked():
            return None  # Recovery treats the message as lost, and resends it.
        async with self._quarantine_lock:
            return await self._claim_and_run(step_name, start_event, has_quarantine_slot=True)

    async def _claim_and_run(
        self, step_name: str, start_event: Event, has_quarantine_slot: bool
    ) -> tuple[StepRunner, Outcome] | None:
        engine, step_key, lease = self._engine, (start_event.session_id, step_name), Lease()
        self._claims_in_flight.append(step_key)
        try:
            claim_result = await retry_while_unavailable(
                partial(
                    claims.claim_step,
                    engine.db,
                    step_name,
                    self._worker_id,
                    has_quarantine_slot,
                    start_event,
                )
            )
        finally:
            self._claims_in_flight.remove(step_key)
        if claim_result is None:
            return None
        claimed_step, event = claim_result
        engine.pubsub.publish([event])
        runner = self.runners[claimed_step.claim] = StepRunner(
            engine, self._resources, claimed_step, lease, lambda: self.is_draining
        )
        try:
            outcome = await runner.run_step()
        except ClaimLost:
            return None
        finally:
            del self.runners[claimed_step.claim]
        if outcome.state is not StepState.WAITING and outcome.due_in_seconds:
            self._schedule_advance(outcome.due_in_seconds, start_event.session_id)
        return runner, outcome

    def _schedule_advance(self, delay_seconds: float, session_id: str) -> None:
        """Advance the session after a short delay. Maintenance would do so up to a second later."""

        async def advance_after_delay() -> None:
            await asyncio.sleep(delay_seconds + 0.005)
            await advance_sessions(self._engine, [session_id])

        if delay_seconds < 5:
            task = asyncio.create_task(advance_after_delay())
            self._wake_tasks.add(task)
            task.add_done_callback(self._wake_tasks.discard)

    async def reconcile_claims(
        self,
        local_claims: Collection[Claim],
        stored_claims: Collection[Claim],
        heartbeat_sent_at: float,
    ) -> None:
        """Compare the claims held before a heartbeat with the `stored_claims` that it returned.

        Interrupt the steps whose claims are gone, renew the leases of the others, and release any
        stored claim that this worker does not know about.
        """
        for claim in local_claims:
            if claim not in stored_claims and (runner := self.runners.get(claim)):
                runner.interrupt(ClaimLost())
        for claim in stored_claims:
            if runner := self.runners.get(claim):
                runner.lease.renew(heartbeat_sent_at)
        unknown_claims = {
            claim
            for claim in stored_claims
            if claim not in self.runners and claim[:2] not in self._claims_in_flight
        }
        unknown_claims -= set(local_claims)
        mutation = partial(mutations.release_unknown_claims, claims=unknown_claims)
        await advance_sessions(
            self._engine, (claim.session_id for claim in unknown_claims), mutation
        )

    def close(self) -> None:
        for task in self._wake_tasks:
            task.cancel()
