"""Advances a session: locks it, applies transitions, commits, then publishes messages and events.

No other code advances a session. Advancing is idempotent, so any process may do it at any time.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import NamedTuple

from cortex_worker.agents.answer.checkpoints import find_latest_checkpoint
from cortex_worker.base.errors import Unavailable
from cortex_worker.db.connection import Connection
from cortex_worker.db.optional_work import OptionalWork, run_transaction
from cortex_worker.engine import Engine
from cortex_worker.models.common import build_view
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import Dispatch
from cortex_worker.models.states import SessionStatus, StepKind, StepState
from cortex_worker.models.webhooks import WebhookPayload
from cortex_worker.sessions.completion import add_final_events
from cortex_worker.sessions.metrics import record_session_metrics
from cortex_worker.sessions.mutations import SessionMutation
from cortex_worker.sessions.queries import journal, locking
from cortex_worker.sessions.reruns import reopen_stale_tasks
from cortex_worker.sessions.transitions import apply_transitions
from cortex_worker.telemetry import traces
from cortex_worker.webhooks import queries as webhook_queries

log = logging.getLogger(__name__)


class _AdvanceRequest(NamedTuple):
    engine: Engine
    session_id: str
    mutation: SessionMutation | None
    unpublished_kind: StepKind | None


async def advance_session(
    engine: Engine,
    session_id: str,
    mutation: SessionMutation | None = None,
    unpublished_kind: StepKind | None = None,
) -> None:
    """Apply `mutation` and mark the ready steps as sent, in one transaction, then publish them.

    No message is published for a step of `unpublished_kind`, because the caller is about to claim
    that step.
    """
    request = _AdvanceRequest(engine, session_id, mutation, unpublished_kind)
    # A mutation or a learning hook may lock rows that sessions share, in any order. Either one
    # therefore gets its own transaction instead of a group commit.
    if mutation or engine.config.is_learning_enabled:
        await _advance_group([request])
    else:
        await engine.db.group_committer.submit(_advance_group, request)


async def _advance_group(requests: list[_AdvanceRequest]) -> list[None]:
    engine, requests_by_id = (
        requests[0].engine,
        {request.session_id: request for request in requests},
    )

    async def lock_and_update_sessions(
        tx: Connection, optional_work: OptionalWork
    ) -> list[tuple[LockedSession, Dispatch | None]]:
        return [
            (
                locked,
                await _update_session(tx, optional_work, locked, requests_by_id[locked.session.id]),
            )
            for locked in await locking.lock_sessions(tx, list(requests_by_id))
        ]

    for locked, dispatch in await run_transaction(engine.db, lock_and_update_sessions):
        engine.pubsub.publish(locked.events)
        record_session_metrics(engine, locked)
        if dispatch:
            engine.broker.send_dispatch(dispatch)
        if locked.session.status is not SessionStatus.RUNNING:
            engine.admission_due.set()
            if locked.session.parent_id:
                engine.child_sync_due.set()
    return [None] * len(requests)


async def _update_session(
    tx: Connection, optional_work: OptionalWork, locked: LockedSession, request: _AdvanceRequest
) -> Dispatch | None:
    session, config, hooks = locked.session, request.engine.config, request.engine.hooks
    await _load_validation_checkpoint(tx, locked, has_mutation=request.mutation is not None)
    if request.mutation:
        request.mutation(locked)
    dispatch = None
    # Only the owner sends steps: an embedded engine's messages reach no other process.
    if session.owner == request.engine.owner:
        if session.state.resumes and not session.status.finished:
            await reopen_stale_tasks(tx, config.get_agent_config(session.agent), locked)
        dispatch = apply_transitions(locked)
    if dispatch and not session.state.trace and traces.is_tracing_enabled():
        # A session with no trace yet, such as a batch item, starts its own instead of joining the
        # trace of the request that submitted it.
        trace = traces.create_session_span("cortex.admit", session.id, traceparent="")
        session.state.trace = trace
    if locked.has_just_finished:
        for hook in hooks.on_session_finished:
            await hook(tx, optional_work, config, locked)
        add_final_events(locked, (await journal.fetch_usage(tx, [session.id]))[session.id])
        if webhook := session.webhook:
            payload = build_view(WebhookPayload, session, session_id=session.id)
            await webhook_queries.insert_delivery(tx, payload.build_delivery("session", webhook))
    if locked.reopened_batch_status:
        await hooks.on_session_reopened(tx, str(session.batch_id), locked.reopened_batch_status)
    await locking.save_session(tx, locked)
    return dispatch if dispatch and dispatch.kind is not request.unpublished_kind else None


async def _load_validation_checkpoint(
    tx: Connection, locked: LockedSession, has_mutation: bool
) -> None:
    """Read the checkpoint if validation has failed, or if a mutation may be about to stop it."""
    step = locked.steps.get(StepKind.VALIDATION.step_name)
    if not step or not step.fence or step.state is StepState.COMPLETED:
        return
    if not locked.session.status.finished and (step.error or has_mutation):
        locked.validation_checkpoint = find_latest_checkpoint(
            step, await journal.fetch_entries(tx, step)
        )


async def advance_sessions(
    engine: Engine, session_ids: Iterable[str], mutation: SessionMutation | None = None
) -> None:
    """Advance the sessions concurrently, and log errors instead of raising them.

    An error in one session blocks no other, and maintenance retries that session.
    """
    unique_ids = sorted(set(session_ids))
    advances = (advance_session(engine, session_id, mutation) for session_id in unique_ids)
    for session_id, error in zip(
        unique_ids, await asyncio.gather(*advances, return_exceptions=True), strict=True
    ):
        if error:
            exc_info = None if isinstance(error, Unavailable) else error
            log.warning("Could not advance session %s: %r", session_id, error, exc_info=exc_info)
