"""Compares the config's schedules with the stored ones, and applies the differences.

Processes with different configs share a database, so only `cortex migrate` deletes a schedule,
and the processes of a fleet write none.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.cron import iterate_due_times
from cortex_worker.base.errors import CortexError
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.engine import FLEET, Engine
from cortex_worker.models.common import build_view
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.models.schedules import ScheduleOptions, ScheduleRecord
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.definitions import delete_schedule, store_schedule

log = logging.getLogger(__name__)
_DESCRIPTIONS = {
    "added": ("is in this config but not in the database", "add it"),
    "changed": ("differs between this config and the database", "overwrite it"),
    "removed": ("was stored from a config, and is not in this one", "delete it"),
}


class ScheduleDifference(NamedTuple):
    name: str
    change_type: Literal["added", "changed", "removed"]  # In the config, relative to the database.

    @property
    def message(self) -> str:
        state, action = _DESCRIPTIONS[self.change_type]
        return f"The schedule {self.name} {state}. Run `cortex migrate` to {action}."


def _build_record(config: CortexConfig, name: str) -> ScheduleRecord:
    schedule = config.schedules[name]
    options = build_view(ScheduleOptions, schedule)
    return ScheduleRecord(
        name=name, timing=options, starts_a_batch=bool(schedule.batch), in_config=True
    )


async def find_differences(db: QueryRunner, config: CortexConfig) -> list[ScheduleDifference]:
    stored = {schedule.name: schedule for schedule in await schedule_queries.fetch_schedules(db)}
    differences = [
        ScheduleDifference(name, "changed" if name in stored else "added")
        for name in config.schedules
        if stored.get(name) != _build_record(config, name)
    ]
    return differences + [
        ScheduleDifference(name, "removed")
        for name, schedule in stored.items()
        if schedule.in_config and name not in config.schedules
    ]


async def log_differences(engine: Engine) -> None:
    try:
        for difference in await find_differences(engine.db, engine.config):
            log.warning("%s", difference.message)
    except CortexError as error:
        log.warning("Cannot compare the config's schedules with the database: %s", error)


async def sync_schedules(db: Database, config: CortexConfig) -> list[ScheduleDifference]:
    """Add, update and delete in one transaction, and return the differences that were applied."""
    async with db.transaction(lock=schedule_queries.SCHEDULES_LOCK) as tx:
        differences = await find_differences(tx, config)
        for name, change_type in differences:
            if change_type == "removed":
                stored = schedule_queries.require_schedule(
                    await schedule_queries.lock_schedule(tx, name), name
                )
                await delete_schedule(tx, SYSTEM_ACTOR, name, paused=stored.paused)
            else:
                await _upsert_schedule(tx, config, name)
    return differences


async def store_config_schedules(engine: Engine, names: Iterable[str]) -> None:
    """Add or update the schedules in `names` from the engine's config.

    A schedule of the same name that was created through the API or the CLI is not overwritten.
    """
    async with engine.db.transaction(lock=schedule_queries.SCHEDULES_LOCK) as tx:
        for name in names:
            stored = await schedule_queries.lock_schedule(tx, name)
            if stored is None or stored.in_config:
                await _upsert_schedule(tx, engine.config, name)


async def preview_schedule(engine: Engine, name: str) -> ScheduleRecord | None:
    """Return the record that `lock_or_add_schedule` would add, without storing it."""
    if not engine.has_embedded_schedule(name):
        return None
    record = _build_record(engine.config, name)
    now = await schedule_queries.fetch_current_time(engine.db)
    next_at = next(iterate_due_times(record.timing.cron, record.timing.timezone, now))
    return replace(record, next_at=next_at, paused=await _was_paused(engine.db, name))


async def lock_or_add_schedule(engine: Engine, tx: Connection, name: str) -> ScheduleRecord:
    """Lock the schedule's row. An embedded engine adds it from its config if it is missing."""
    if engine.has_embedded_schedule(name) and not await schedule_queries.lock_schedule(tx, name):
        await _upsert_schedule(tx, engine.config, name)
    return schedule_queries.require_schedule(await schedule_queries.lock_schedule(tx, name), name)


def should_fire(engine: Engine, schedule: ScheduleRecord) -> bool:
    """Return whether `engine` runs `schedule`.

    An embedded engine ignores a schedule that was stored from a config other than its own.
    """
    return (
        engine.owner == FLEET or not schedule.in_config or schedule.name in engine.config.schedules
    )


async def _upsert_schedule(tx: Connection, config: CortexConfig, name: str) -> None:
    record, stored = _build_record(config, name), await schedule_queries.lock_schedule(tx, name)
    if record != stored:
        record.paused = stored is None and await _was_paused(tx, name)
        await store_schedule(tx, SYSTEM_ACTOR, record, stored, None)


async def _was_paused(db: QueryRunner, name: str) -> bool:
    """Return whether `sync_schedules` last deleted the schedule while it was paused.

    Rolling back a deploy can cause such a deletion.
    """
    audit_entries = await audit_queries.fetch_subject_entries(db, f"schedule:{name}")
    removals = (
        audit_entry for audit_entry in audit_entries if audit_entry.action == "schedule.remove"
    )
    return next((bool(audit_entry.detail.get("paused")) for audit_entry in removals), False)
