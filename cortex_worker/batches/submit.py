"""Stores a batch and all of its items in one transaction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.base.ids import build_item_id
from cortex_worker.batches import queries as batch_queries
from cortex_worker.engine import Engine, EngineContext
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.batches import BatchRecord, BatchSubmitOptions, Item
from cortex_worker.models.identity import Actor
from cortex_worker.models.plan import ExecutionPlan
from cortex_worker.models.records import SessionRecord
from cortex_worker.models.schedules import SubmissionOrigin
from cortex_worker.models.states import BatchStatus, InteractionMode, Purpose
from cortex_worker.sessions.queries import sessions
from cortex_worker.sessions.submit import (
    REUSED_KEY_MESSAGE,
    build_session_record,
    require_fixed_agent,
)


def build_session_prototype(
    engine: EngineContext, actor: Actor, options: BatchSubmitOptions
) -> SessionRecord:
    """Validate `options`, and return the session record that every item is copied from."""
    if options.report and not engine.config.llm_access.default:
        raise InvalidRequest("A report over the results needs a model: set `llm_access.default`.")
    prototype = build_session_record(
        engine, actor, options, options.session_budget, InteractionMode.RPC
    )
    if options.plan_once:
        require_fixed_agent(prototype, "`plan_once`")
    return prototype


async def submit_batch(
    engine: Engine,
    actor: Actor,
    options: BatchSubmitOptions,
    items: Sequence[Item],
    origin: SubmissionOrigin,
    pinned_plan: ExecutionPlan | None = None,
) -> BatchRecord:
    """Store the batch and its sessions atomically. `items` must already be rendered."""
    prototype = build_session_prototype(engine, actor, options)
    should_plan_once = options.plan_once and not (prototype.blueprint or pinned_plan)
    batch = BatchRecord(
        id=prototype.id,
        owner=prototype.owner,
        user_id=prototype.user_id,
        principal=prototype.principal,
        order=options,
        budget=options.budget,
        webhook=prototype.webhook,
        total=len(items),
        status=BatchStatus.PLANNING if should_plan_once else BatchStatus.RUNNING,
        plan_session_id=build_item_id(prototype.id, 0) if should_plan_once else None,
        **origin._asdict(),
    )
    async with engine.db.transaction() as tx:
        if (stored_batch := await batch_queries.create_batch(tx, batch)) is batch:
            identity = (batch.user_id, batch.principal)
            await audit_queries.insert_entries(
                tx,
                AuditEntry.from_actor(actor, "batch.submit", batch.id, *identity, items=len(items)),
            )
            await sessions.create_sessions(
                tx, _build_sessions(batch, prototype, items, pinned_plan)
            )
    if stored_batch.fingerprint != origin.fingerprint:
        raise Conflict(REUSED_KEY_MESSAGE, code="idempotency_conflict")
    engine.admission_due.set()
    return stored_batch


def _build_sessions(
    batch: BatchRecord,
    prototype: SessionRecord,
    items: Sequence[Item],
    pinned_plan: ExecutionPlan | None,
) -> Iterator[SessionRecord]:
    prototype = attach_to_batch(batch, prototype)
    if plan_session_id := batch.plan_session_id:
        terms = prototype.terms.replace_settings(purpose=Purpose.PLAN)
        yield replace(
            prototype, id=plan_session_id, request=batch.order.template or "", terms=terms
        )
        prototype.terms = prototype.terms.replace_settings(plan_from=plan_session_id)
    for number, item in enumerate(items, start=1):
        yield replace(
            prototype,
            id=build_item_id(batch.id, number),
            lane=batch.id,
            request=item.request or "",
            custom_id=item.custom_id,
            fields=item.fields,
            blueprint=pinned_plan.fill_template(item.fields or {})
            if pinned_plan
            else prototype.blueprint,
            metadata=prototype.metadata | (item.metadata or {}),
        )


def attach_to_batch(batch: BatchRecord, session: SessionRecord) -> SessionRecord:
    return replace(
        session,
        owner=batch.owner,
        batch_id=batch.id,
        schedule=batch.schedule,
        scheduled_for=batch.scheduled_for,
        webhook=None,
    )
