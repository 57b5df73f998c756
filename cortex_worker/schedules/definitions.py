"""Validates, adds, updates and removes schedules, and builds what they submit."""

import asyncio
import time

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.cron import iterate_due_times
from cortex_worker.base.errors import (
    ConfigError,
    Conflict,
    InvalidRequest,
    convert_validation_errors,
)
from cortex_worker.base.templates import fill_placeholders
from cortex_worker.batches.submit import build_session_prototype
from cortex_worker.config.schedules import BatchFile
from cortex_worker.db.connection import Connection
from cortex_worker.engine import Engine, EngineContext
from cortex_worker.formats.batch_items import read_items_file
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.batches import BatchOptions, BatchSubmitOptions, Item, render_items
from cortex_worker.models.common import build_view
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor
from cortex_worker.models.schedules import (
    MAX_SCHEDULES,
    ScheduleChange,
    ScheduledBatch,
    ScheduleOptions,
    ScheduleRecord,
)
from cortex_worker.models.sessions import RunOptions, Submission, SubmitOptions
from cortex_worker.models.states import InteractionMode
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.sessions.submit import build_session_record, require_fixed_agent

ScheduledRun = Submission | tuple[BatchSubmitOptions, list[Item]]


def build_audit_entry(name: str, actor: Actor, action: str, **detail: str | int) -> AuditEntry:
    return AuditEntry.from_actor(
        actor, f"schedule.{action}", f"schedule:{name}", f"system:{name}", **detail
    )


async def build_scheduled_run(
    name: str, options: ScheduleOptions, batch: ScheduledBatch | BatchFile | None, due_time: float
) -> ScheduledRun:
    """Return the session submission, or the batch options and items, for `due_time`."""
    template_values = options.build_placeholder_values(due_time)
    if batch is None:
        return Submission(
            **dict(build_view(RunOptions, options), user_id=f"system:{name}"),
            request=fill_placeholders(options.request or "", template_values),
        )
    submit_options = _build_batch_submit_options(name, options, batch, template_values)
    if isinstance(batch, BatchFile):
        return submit_options, (
            await asyncio.to_thread(
                read_items_file, batch.file, submit_options, batch, template_values
            )
        ).items
    return submit_options, await asyncio.to_thread(
        render_items, batch.items, submit_options, shared_values=template_values
    )


def _build_batch_submit_options(
    name: str, options: ScheduleOptions, batch: BatchOptions, template_values: dict[str, str]
) -> BatchSubmitOptions:
    run_options = dict(build_view(RunOptions, options), user_id=f"system:{name}")
    batch_options = dict(
        build_view(BatchOptions, batch),
        report=batch.report and fill_placeholders(batch.report, template_values),
    )
    return BatchSubmitOptions(**run_options, **batch_options, template=options.request)


async def put_schedule(
    engine: Engine, actor: Actor, name: str, options: ScheduleOptions, batch: ScheduledBatch | None
) -> ScheduleRecord:
    new_schedule = await _build_validated_record(engine, name, options, batch)
    async with engine.db.transaction(lock=schedule_queries.SCHEDULES_LOCK) as tx:
        old_schedule = await schedule_queries.lock_schedule(tx, name)
        _require_editable(engine, name, old_schedule)
        if old_schedule is None and await schedule_queries.count_schedules(tx) >= MAX_SCHEDULES:
            raise InvalidRequest(
                f"Adding the schedule {name} would exceed the limit of {MAX_SCHEDULES:,} schedules."
            )
        await store_schedule(tx, actor, new_schedule, old_schedule, batch)
    return new_schedule


async def update_schedule(
    engine: Engine, actor: Actor, name: str, change: ScheduleChange
) -> ScheduleRecord:
    """Apply `change` by compare-and-swap, since validating a large batch is too slow for a lock."""
    while True:
        async with engine.db.open_snapshot() as tx:
            expected = await schedule_queries.find_schedule(tx, name)
            batch = await schedule_queries.fetch_scheduled_batch(tx, name)
        _require_editable(engine, name, expected)
        with convert_validation_errors():
            spec = change.build_updated_spec(
                schedule_queries.require_schedule(expected, name).timing, batch
            )
        new_schedule = await _build_validated_record(
            engine, name, build_view(ScheduleOptions, spec), batch
        )
        async with engine.db.transaction() as tx:
            stored = await schedule_queries.lock_schedule(tx, name)
            if (
                stored == expected
                and await schedule_queries.fetch_scheduled_batch(tx, name) == batch
            ):
                await store_schedule(tx, actor, new_schedule, stored, batch)
                return new_schedule


async def remove_schedule(engine: Engine, actor: Actor, name: str) -> None:
    async with engine.db.transaction(lock=schedule_queries.SCHEDULES_LOCK) as tx:
        stored = await schedule_queries.lock_schedule(tx, name)
        _require_editable(engine, name, stored)
        await delete_schedule(tx, actor, schedule_queries.require_schedule(stored, name).name)


async def _build_validated_record(
    engine: Engine, name: str, options: ScheduleOptions, batch: ScheduledBatch | None
) -> ScheduleRecord:
    """Build the schedule's record. Raise now if its run could not be submitted at a due time."""
    await build_scheduled_run(name, options, batch, time.time())
    _validate_schedule(engine, name, options, batch)
    return ScheduleRecord(name=name, timing=options, starts_a_batch=bool(batch), in_config=False)


def _validate_schedule(
    engine: EngineContext, name: str, options: ScheduleOptions, batch: BatchOptions | None
) -> None:
    if batch:
        submit_options = _build_batch_submit_options(
            name, options, batch, options.build_placeholder_values(time.time())
        )
        build_session_prototype(engine, SYSTEM_ACTOR, submit_options)
    else:
        _validate_run_options(engine, options)


def _validate_run_options(engine: EngineContext, options: RunOptions) -> None:
    session = build_session_record(
        engine,
        SYSTEM_ACTOR,
        build_view(SubmitOptions, options),
        options.budget,
        InteractionMode.RPC,
    )
    if isinstance(options, ScheduleOptions) and options.pin_plan:
        require_fixed_agent(session, "`pin_plan`")


def validate_budget_and_schedules(engine: EngineContext) -> None:
    """Raise `ConfigError` at startup if the default budget or a schedule would fail at run time.

    A batch's input file is not checked, because it may be created later.
    """
    config_key = "budget"
    try:
        _validate_run_options(engine, RunOptions())
        for name, schedule in engine.config.schedules.items():
            config_key = f"schedules.{name}"
            with convert_validation_errors():
                _validate_schedule(engine, name, schedule, schedule.batch)
    except InvalidRequest as error:
        raise ConfigError(f"{config_key}: {error}") from None


def _require_editable(engine: Engine, name: str, stored: ScheduleRecord | None) -> None:
    if stored.in_config if stored else engine.has_embedded_schedule(name):
        raise Conflict(
            f"The schedule {name} is in the config; change it there, and run `cortex migrate`."
        )


async def store_schedule(
    tx: Connection,
    actor: Actor,
    new_schedule: ScheduleRecord,
    old_schedule: ScheduleRecord | None,
    batch: ScheduledBatch | None,
) -> None:
    """Store `new_schedule` in place of `old_schedule`, and write an audit entry.

    An overdue `next_at` is kept even if the cron expression changes, so that its run still happens.
    """
    now = await schedule_queries.fetch_current_time(tx)
    if old_schedule:
        new_schedule.paused = old_schedule.paused
    if (
        old_schedule
        and new_schedule.timing.pin_plan
        and _get_pin_key(old_schedule) == _get_pin_key(new_schedule)
    ):
        new_schedule.pin = old_schedule.pin
    new_schedule.next_at = next(
        iterate_due_times(new_schedule.timing.cron, new_schedule.timing.timezone, now)
    )
    if old_schedule and old_schedule.next_at <= now:
        new_schedule.next_at = old_schedule.next_at
    await schedule_queries.upsert_schedule(tx, new_schedule, batch)
    await audit_queries.insert_entries(
        tx, build_audit_entry(new_schedule.name, actor, "put", cron=new_schedule.timing.cron)
    )


def _get_pin_key(schedule: ScheduleRecord) -> tuple[str | None, bool]:
    """Return the values that must be unchanged for a pinned plan to stay valid."""
    return schedule.timing.request, schedule.starts_a_batch


async def delete_schedule(tx: Connection, actor: Actor, name: str, **detail: bool) -> None:
    await schedule_queries.delete_schedule(tx, name)
    await audit_queries.insert_entries(tx, build_audit_entry(name, actor, "remove", **detail))
