"""A schedule's pinned plan.

It is planned from the request template, so it contains no run's date.
"""

import logging
from dataclasses import replace
from functools import partial

from cortex_worker.agents.context import StepContext
from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import InvalidPlan
from cortex_worker.base.ids import build_item_id
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Connection
from cortex_worker.db.optional_work import OptionalWork
from cortex_worker.models.batches import BatchRecord
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.plan import ExecutionPlan, Plan
from cortex_worker.models.records import SessionRecord
from cortex_worker.models.schedules import PinnedPlan, ScheduleRecord
from cortex_worker.models.states import BatchStatus, Purpose, SessionStatus, StepKind
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.definitions import build_audit_entry
from cortex_worker.sessions.queries import sessions

log = logging.getLogger(__name__)


def get_pinned_plan(config: CortexConfig, schedule: ScheduleRecord) -> ExecutionPlan | None:
    """Return the pinned plan, revalidated against `config`.

    Return None if there is no pin or `config` no longer allows it. The run then plans again.
    """
    if schedule.pin is None or config.static_plan:
        return None
    try:
        checked_plan = config.check_plan(Plan(tasks=schedule.pin.plan.tasks))
    except InvalidPlan as error:
        log.warning("The schedule %s cannot use its pinned plan: %s", schedule.name, error)
        return None
    return schedule.pin.plan.model_copy(update={"tasks": checked_plan.tasks})


def apply_pinned_plan(
    config: CortexConfig, schedule: ScheduleRecord, session: SessionRecord
) -> None:
    """Set the pinned plan on `session`. With no pin, make `session` plan the template."""
    template_values = schedule.timing.build_placeholder_values(session.scheduled_for or 0)
    if plan := get_pinned_plan(config.get_agent_config(session.agent), schedule):
        session.blueprint = plan.fill_template(template_values)
    elif not session.blueprint:
        session.fields = template_values
        session.terms = session.terms.replace_settings(template=schedule.timing.request)


def build_template_context(ctx: StepContext) -> StepContext:
    """Return the planner's context.

    If the run has a template, it replaces the request and memory.
    """
    claimed_step = ctx.claimed_step
    if not claimed_step.settings.template:
        return ctx
    terms = claimed_step.terms.replace_settings(purpose=Purpose.PLAN)
    return replace(
        ctx,
        claimed_step=claimed_step._replace(request=claimed_step.settings.template, terms=terms),
        memory="",
    )


async def pin_session_plan(
    tx: Connection, optional_work: OptionalWork, _config: CortexConfig, locked: LockedSession
) -> None:
    """The `on_session_finished` hook."""
    if locked.session.settings.template:
        description = f"Pinning the plan of session {locked.session.id}"
        await optional_work.run(tx, description, partial(store_pin_from_session, tx, locked))


async def pin_batch_plan(tx: Connection, optional_work: OptionalWork, batch: BatchRecord) -> None:
    """The `on_batch_status_changed` hook."""
    description = f"Pinning the plan of batch {batch.id}"
    await optional_work.run(tx, description, partial(store_pin_from_batch, tx, batch))


async def store_pin_from_session(tx: Connection, locked: LockedSession) -> None:
    session, plan = locked.session, locked.get_step_output(StepKind.PLAN)
    if session.status is SessionStatus.COMPLETED and session.schedule:
        await _store_pin(tx, session.schedule, session.settings.template, plan, session.id)


async def store_pin_from_batch(tx: Connection, batch: BatchRecord) -> None:
    if not (batch.status is BatchStatus.COMPLETED and batch.schedule and batch.order.plan_once):
        return
    if plan_session_id := (
        await sessions.fetch_record(tx, build_item_id(batch.id, 1))
    ).settings.plan_from:
        plan = (await sessions.fetch_record(tx, plan_session_id)).response
        await _store_pin(tx, batch.schedule, batch.order.template, plan, batch.id)


async def _store_pin(
    tx: Connection, name: str, template: str | None, plan_json: str | None, run_id: str
) -> None:
    """Pin `plan_json`, unless the schedule's `request` or `pin_plan` changed during the run."""
    schedule = await schedule_queries.lock_schedule(tx, name)
    if plan_json and schedule and schedule.timing.pin_plan and schedule.timing.request == template:
        schedule.pin = PinnedPlan(plan=ExecutionPlan.model_validate_json(plan_json), run_id=run_id)
        await schedule_queries.save_schedule(tx, schedule)
        audit_entry = build_audit_entry(name, SYSTEM_ACTOR, "pin", run=run_id)
        await audit_queries.insert_entries(tx, audit_entry)
