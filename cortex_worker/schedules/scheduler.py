"""Turns due times into ticks, and each tick into exactly one session or batch.

A tick is marked as running under its schedule's lock. Any process that finds a running tick with no
session or batch then submits it under an idempotency key.
"""

import asyncio
import logging
import random
from collections.abc import Iterable, Iterator
from functools import partial

from pydantic import ValidationError

from cortex_worker.base.errors import (
    CortexError,
    InvalidRequest,
    Unavailable,
    format_validation_error,
)
from cortex_worker.batches import transitions as batch_transitions
from cortex_worker.batches.reconciler import change_batch
from cortex_worker.batches.submit import submit_batch
from cortex_worker.config.schedules import BatchFile
from cortex_worker.engine import Engine
from cortex_worker.models.identity import Actor
from cortex_worker.models.schedules import (
    ScheduledBatch,
    ScheduleRecord,
    SubmissionOrigin,
    TickRecord,
    TickState,
)
from cortex_worker.models.sessions import Submission
from cortex_worker.models.webhooks import Webhook, WebhookPayload
from cortex_worker.schedules import pinned_plans
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.config_sync import should_fire
from cortex_worker.schedules.definitions import build_scheduled_run
from cortex_worker.schedules.ticks import apply_overlap_policy, create_due_ticks
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.sessions.submit import submit_session
from cortex_worker.telemetry import meter
from cortex_worker.webhooks import queries as webhook_queries

log = logging.getLogger(__name__)
_CONCURRENCY, _SCHEDULE_CHUNK_SIZE = 4, 200


def record_tick_error_metrics(engine: Engine, ticks: Iterable[TickRecord]) -> None:
    for tick in ticks:
        if tick.error:
            engine.meter.add(meter.TICKS, tick.schedule, str(tick.state))


async def process_schedules(engine: Engine) -> None:
    """Process the schedules with pending work, in random chunks so processes share the load."""
    processed_names: set[str] = set()
    while names := [
        name
        for name in await schedule_queries.find_schedules_to_process(engine.db)
        if name not in processed_names
    ]:
        processed_names.update(
            sampled_names := random.sample(names, min(len(names), _SCHEDULE_CHUNK_SIZE))
        )
        name_iterator = iter(sampled_names)
        consumers = (_process_named_schedules(engine, name_iterator) for _ in range(_CONCURRENCY))
        for error in filter(None, await asyncio.gather(*consumers, return_exceptions=True)):
            raise error
        if len(sampled_names) == len(names):
            return


async def _process_named_schedules(engine: Engine, names: Iterator[str]) -> None:
    for name in names:
        try:
            await _process_schedule(engine, name)
        except Unavailable:
            raise
        except CortexError as error:
            log.warning("The schedule %s could not be processed: %s", name, error)


async def _process_schedule(engine: Engine, name: str) -> None:
    async with engine.db.transaction() as tx:
        schedule = await schedule_queries.lock_schedule(tx, name)
        if schedule is None or not should_fire(engine, schedule):
            return
        if due_ticks := create_due_ticks(schedule, await schedule_queries.fetch_current_time(tx)):
            await schedule_queries.add_ticks(tx, due_ticks)
            await schedule_queries.save_schedule(tx, schedule)
        await schedule_queries.close_finished_ticks(tx, name)
        running_ticks = await schedule_queries.fetch_open_ticks(tx, name, TickState.RUNNING)
        waiting_ticks = (
            []
            if schedule.paused
            else await schedule_queries.fetch_open_ticks(tx, name, TickState.WAITING)
        )
        actions = apply_overlap_policy(schedule.timing.overlap, running_ticks, waiting_ticks)
        for tick in actions.start:
            tick.state = TickState.RUNNING
        for tick in (*actions.start, *actions.skip):
            await schedule_queries.save_tick(tx, tick)
    record_tick_error_metrics(engine, (*due_ticks, *actions.skip))
    for tick in actions.cancel:
        await _cancel_tick(engine, tick)
    for tick in (*running_ticks, *actions.start):
        if not (tick.session_id or tick.batch_id):
            await start_tick(engine, schedule, tick)


async def _cancel_tick(engine: Engine, tick: TickRecord) -> None:
    actor = Actor(f"schedule:{tick.schedule}")
    if tick.session_id:
        await advance_sessions(
            engine,
            [tick.session_id],
            mutations.wrap_with_audit(actor, "cancel", mutations.cancel_session),
        )
    elif tick.batch_id:
        await change_batch(engine, actor, tick.batch_id, "cancel", batch_transitions.cancel_batch)


async def start_tick(engine: Engine, schedule: ScheduleRecord, tick: TickRecord) -> None:
    actor, origin = Actor(f"schedule:{schedule.name}"), SubmissionOrigin.from_tick(tick)
    try:
        batch = await _fetch_batch_definition(engine, schedule)
        run = await build_scheduled_run(schedule.name, schedule.timing, batch, tick.scheduled_for)
        if isinstance(run, Submission):
            apply_pin = partial(pinned_plans.apply_pinned_plan, engine.config, schedule)
            prepare_session = apply_pin if schedule.timing.pin_plan else None
            tick.session_id = (
                await submit_session(engine, actor, run, origin, prepare_session)
            ).session_id
        else:
            plan = pinned_plans.get_pinned_plan(
                engine.config.get_agent_config(schedule.timing.agent), schedule
            )
            tick.batch_id = (await submit_batch(engine, actor, *run, origin, plan)).id
    except Unavailable:
        raise
    except (CortexError, ValidationError) as error:
        cause = (
            InvalidRequest(format_validation_error(error))
            if isinstance(error, ValidationError)
            else error
        )
        tick.state, tick.error = TickState.FAILED, cause.problem
        record_tick_error_metrics(engine, [tick])
        log.error("The schedule %s could not start its run: %s", schedule.name, cause)
    async with engine.db.transaction() as tx:
        url = schedule.timing.webhook_url
        if await schedule_queries.save_tick(tx, tick) and tick.error and url:
            payload = WebhookPayload(
                schedule=schedule.name,
                scheduled_for=tick.scheduled_for,
                user_id=f"system:{schedule.name}",
                status=tick.state,
                error=tick.error,
                metadata=schedule.timing.metadata,
            )
            await webhook_queries.insert_delivery(
                tx, payload.build_delivery("schedule", Webhook(url=url))
            )


async def _fetch_batch_definition(
    engine: Engine, schedule: ScheduleRecord
) -> ScheduledBatch | BatchFile | None:
    if not schedule.starts_a_batch:
        return None
    schedule_config = engine.config.schedules.get(schedule.name) if schedule.in_config else None
    batch = (
        schedule_config.batch
        if schedule_config
        else await schedule_queries.fetch_scheduled_batch(engine.db, schedule.name)
    )
    if batch is None:
        raise Unavailable(
            f"The batch of the schedule {schedule.name} is not in this process's config. "
            "Another process must start it."
        )
    return batch
