"""Runs a batch to completion: cancels or reopens items, pauses, starts the report, finishes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import CortexError, Unavailable
from cortex_worker.base.ids import build_item_id, generate_id
from cortex_worker.batches import queries as batch_queries
from cortex_worker.batches import transitions as batch_transitions
from cortex_worker.batches.submit import attach_to_batch
from cortex_worker.batches.transitions import SessionOutcome
from cortex_worker.db.connection import Connection, QueryRunner
from cortex_worker.db.optional_work import OptionalWork, run_transaction
from cortex_worker.engine import Engine
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.batches import BatchRecord
from cortex_worker.models.common import build_view
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor
from cortex_worker.models.records import SessionRecord, SessionSettingsAndState
from cortex_worker.models.states import BatchStatus, Purpose
from cortex_worker.models.webhooks import WebhookPayload
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.sessions.children import cancel_orphaned_sessions
from cortex_worker.sessions.queries import sessions
from cortex_worker.webhooks import queries as webhook_queries

log = logging.getLogger(__name__)
ITEM_CHUNK_SIZE = 200
BatchTransition = Callable[[BatchRecord, float], None]


async def change_batch(
    engine: Engine, actor: Actor, batch_id: str, action: str, transition: BatchTransition
) -> BatchRecord:
    async with engine.db.transaction() as tx:
        batch, now = await batch_queries.lock_batch(tx, batch_id)
        original = replace(batch)
        transition(batch, now)
        if batch != original:
            await batch_queries.save_batch(tx, batch)
            await audit_queries.insert_entries(
                tx, AuditEntry.from_actor(actor, f"batch.{action}", batch.id, batch.user_id)
            )
    engine.admission_due.set()
    return batch


async def retry_unknown_outcomes(engine: Engine, actor: Actor, batch: BatchRecord) -> None:
    """Reopen the items with an unknown tool outcome, which maintenance skips.

    The caller's consent is not stored, so it applies only to this call.
    """
    unknown_outcomes = await batch_queries.find_unknown_outcomes(engine.db, batch)
    retry = partial(
        batch_transitions.retry_unknown_outcome,
        ended_before=batch.retry_before or 0,
        unknown_outcomes=unknown_outcomes,
    )
    for item_ids in batched(unknown_outcomes, ITEM_CHUNK_SIZE, strict=False):
        current_batch = await batch_queries.fetch_batch(engine.db, batch.id)
        if current_batch.status in (BatchStatus.CANCELLING, BatchStatus.CANCELLED):
            return
        mutation = mutations.wrap_with_audit(
            actor, "resume", partial(retry, owner=current_batch.owner)
        )
        await advance_sessions(engine, item_ids, mutation)


async def reconcile_batches(engine: Engine) -> None:
    """Reconcile each of this engine's batches that needs it.

    Each call cancels or reopens a bounded number of items per batch, so a large batch does not
    block the others.
    """
    for batch_id in await batch_queries.find_batches_to_reconcile(engine.db, engine.owner):
        try:
            for _ in range(5):
                if not await reconcile_batch(engine, batch_id):
                    break
        except Unavailable:
            raise
        except CortexError as error:
            log.warning("Batch %s could not be reconciled: %s", batch_id, error)


async def reconcile_batch(engine: Engine, batch_id: str) -> bool:
    """Advance the batch by one round, and return whether more items need changing immediately.

    Concurrent calls for the same batch are safe.
    """
    batch = await batch_queries.fetch_batch(engine.db, batch_id)
    has_more_work = await _cancel_or_retry_items(engine, batch)
    if report := await _find_stale_report(engine.db, batch):
        await advance_sessions(engine, [report.id], mutations.cancel_session)

    async def update_batch(tx: Connection, optional_work: OptionalWork) -> list[str]:
        batch, now = await batch_queries.lock_batch(tx, batch_id)
        previous_status, probe_ids = batch.status, []
        if not batch.status.finished:
            probe_ids = await _advance_batch(tx, batch, now)
        batch.looked_at = now
        await batch_queries.save_batch(tx, batch)
        if batch.status is not previous_status:
            await _publish_status_change(tx, batch)
            await engine.hooks.on_batch_status_changed(tx, optional_work, batch)
            engine.admission_due.set()
        return probe_ids

    await advance_sessions(
        engine, await run_transaction(engine.db, update_batch), mutations.detach_from_batch_queue
    )
    return has_more_work


async def _cancel_or_retry_items(engine: Engine, batch: BatchRecord) -> bool:
    item_ids: list[str] = []
    if batch.status is BatchStatus.CANCELLING:
        auxiliary_ids = [
            session_id
            for session_id in (batch.plan_session_id, batch.report_session_id)
            if session_id
        ]
        item_ids = await batch_queries.find_unfinished_items(engine.db, batch.id, ITEM_CHUNK_SIZE)
        await advance_sessions(engine, auxiliary_ids + item_ids, mutations.cancel_session)
        await cancel_orphaned_sessions(engine)
    elif batch.retry_before:
        item_ids = await batch_queries.find_items_to_retry(engine.db, batch, ITEM_CHUNK_SIZE)
        retry = partial(
            batch_transitions.retry_unless_outcome_unknown,
            owner=batch.owner,
            ended_before=batch.retry_before,
        )
        await advance_sessions(engine, filter(None, [batch.plan_session_id, *item_ids]), retry)
    return len(item_ids) == ITEM_CHUNK_SIZE


async def _find_stale_report(db: QueryRunner, batch: BatchRecord) -> SessionRecord | None:
    """Return the report session if it is stale.

    It is stale if an item was reopened after it began, or if it failed before a retry.
    """
    if not batch.report_session_id:
        return None
    report = await sessions.fetch_record(db, batch.report_session_id)
    failed_at = report.finished_at if report.error else None
    is_retried = failed_at and batch.retry_before and failed_at <= batch.retry_before
    if is_retried or await batch_queries.has_changed_since(db, batch.id, report.created_at):
        return report
    return None


async def _advance_batch(tx: Connection, batch: BatchRecord, now: float) -> list[str]:
    """Apply the transition that is due to `batch`, and return the ids of the probe items.

    A probe is one item that a paused batch admits to test whether the cause of the pause has
    cleared.
    """
    plan_session = batch.plan_session_id and await sessions.fetch_record(tx, batch.plan_session_id)
    if report := await _find_stale_report(tx, batch):
        if not report.status.finished:
            return []  # The next round cancels it.
        batch.report_session_id = None
    if batch.retry_before:
        failed_at = plan_session.finished_at if plan_session and plan_session.error else None
        if await batch_queries.find_items_to_retry(tx, batch, 1) or (
            failed_at and failed_at <= batch.retry_before
        ):
            return []
        batch.retry_before = None
    if not await batch_queries.find_unfinished_items(tx, batch.id, 1):
        await _finish_or_start_report(tx, batch, now)
    elif plan_session and batch.status is BatchStatus.PLANNING:
        if plan_session.status.finished:
            batch_transitions.apply_plan_outcome(
                batch, SessionOutcome(plan_session.cause, plan_session.error, None), now
            )
    elif not batch.order.keep_going:
        batch_transitions.apply_circuit_breaker(
            batch, await batch_queries.fetch_latest_outcomes(tx, batch), now
        )
    if batch.probe_at is None or batch.probe_at > now:
        return []
    if plan_session:
        batch_transitions.resume_batch(batch, now)
        return []
    batch_transitions.schedule_next_probe(batch, now)
    return await batch_queries.find_first_queued_item(tx, batch)


async def _finish_or_start_report(tx: Connection, batch: BatchRecord, now: float) -> None:
    # The batch paused automatically, and its last item may show that the cause has cleared.
    if batch.probe_at:
        batch_transitions.apply_circuit_breaker(
            batch, await batch_queries.fetch_latest_outcomes(tx, batch), now
        )
        if batch.retry_before:
            return
    if batch.report_session_id:
        if (report := await sessions.fetch_record(tx, batch.report_session_id)).status.finished:
            batch_transitions.finish_batch(
                batch, await batch_queries.count_items_by_status(tx, batch.id), report.error, now
            )
        elif batch.status is BatchStatus.RUNNING:  # A resume or retry reopened no item.
            batch.set_status(BatchStatus.REPORTING)
        return
    counts = await batch_queries.count_items_by_status(tx, batch.id)
    is_cancelled = batch.status is BatchStatus.CANCELLING
    if batch.order.report and batch_transitions.has_answers(counts) and not is_cancelled:
        report = _build_report_session(
            batch, await sessions.fetch_record(tx, build_item_id(batch.id, 1))
        )
        await sessions.create_sessions(tx, [report])
        batch.set_status(BatchStatus.REPORTING)
        batch.report_session_id = report.id
        batch.error = batch.probe_at = None
    else:
        batch_transitions.finish_batch(batch, counts, None, now)


def _build_report_session(batch: BatchRecord, item: SessionRecord) -> SessionRecord:
    """Build the report session with `item`'s settings, and a timeout scaled to the item count."""
    max_seconds = item.state.max_seconds * (1 + batch.total // 100)
    state = item.state.model_copy(update={"max_seconds": max_seconds, "trace": None})
    settings = item.settings.model_copy(update={"purpose": Purpose.REPORT})
    report = SessionRecord(
        id=generate_id(),
        owner=batch.owner,
        user_id=batch.user_id,
        principal=batch.principal,
        request=batch.order.report or "",
        terms=SessionSettingsAndState(settings=settings, state=state),
        priority=item.priority,
        metadata=batch.order.metadata,
    )
    return attach_to_batch(batch, report)


async def _publish_status_change(tx: Connection, batch: BatchRecord) -> None:
    identity, cause = (batch.user_id, batch.principal), batch.error.code if batch.error else None
    await audit_queries.insert_entries(
        tx,
        AuditEntry.from_actor(
            SYSTEM_ACTOR, f"batch.{batch.status}", batch.id, *identity, cause=cause
        ),
    )
    if batch.webhook and (batch.status.finished or batch.status is BatchStatus.PAUSED):
        counts, metadata = (
            await batch_queries.count_items_by_status(tx, batch.id),
            batch.order.metadata,
        )
        payload = build_view(
            WebhookPayload, batch, batch_id=batch.id, counts=counts, metadata=metadata
        )
        await webhook_queries.insert_delivery(tx, payload.build_delivery("batch", batch.webhook))
