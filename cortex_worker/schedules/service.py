"""The schedule service. Every method requires an operator."""

from datetime import UTC, datetime
from itertools import islice, takewhile

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.cron import describe_cron, iterate_due_times
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.engine import BaseService
from cortex_worker.models.common import Page, build_view
from cortex_worker.models.resources import SchedulesResource
from cortex_worker.models.schedules import (
    MAX_DUE_TIMES,
    Backfill,
    CronPreview,
    CronPreviewRequest,
    DueTimeFilter,
    Schedule,
    ScheduleChange,
    ScheduleOptions,
    ScheduleRecord,
    ScheduleSpec,
    Tick,
    TickFilter,
    TickRecord,
    TickState,
)
from cortex_worker.models.webhooks import parse_host
from cortex_worker.schedules import definitions, scheduler
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.config_sync import lock_or_add_schedule, preview_schedule
from cortex_worker.schedules.definitions import build_audit_entry
from cortex_worker.schedules.ticks import create_due_ticks


def _build_schedule_view(schedule: ScheduleRecord, last_tick: Tick | None) -> Schedule:
    return build_view(
        Schedule,
        schedule,
        **dict(schedule.timing),
        in_words=describe_cron(schedule.timing.cron),
        webhook_host=parse_host(schedule.timing.webhook_url or "") or None,
        last_tick=last_tick,
    )


class ScheduleService(BaseService, SchedulesResource):
    async def put(self, name: str, spec: ScheduleSpec) -> Schedule:
        self._actor.require_operator()
        options = build_view(ScheduleOptions, spec)
        return await self._fetch_view(
            await definitions.put_schedule(self._engine, self._actor, name, options, spec.batch)
        )

    async def change(self, name: str, change: ScheduleChange) -> Schedule:
        self._actor.require_operator()
        return await self._fetch_view(
            await definitions.update_schedule(self._engine, self._actor, name, change)
        )

    async def get(self, name: str) -> Schedule:
        return await self._fetch_view(await self._require_record(name))

    async def find(self) -> Page[Schedule]:
        self._actor.require_operator()
        last_ticks = await schedule_queries.fetch_last_ticks(self._db)
        records = {
            record.name: record for record in await schedule_queries.fetch_schedules(self._db)
        }
        for name in self._engine.config.schedules.keys() - records.keys():
            if preview := await preview_schedule(self._engine, name):
                records[name] = preview
        return Page(
            data=[
                _build_schedule_view(records[name], last_ticks.get(name))
                for name in sorted(records)
            ]
        )

    async def remove(self, name: str) -> None:
        self._actor.require_operator()
        await definitions.remove_schedule(self._engine, self._actor, name)

    async def next(self, name: str, look_ahead: DueTimeFilter) -> Page[datetime]:
        options = (await self._require_record(name)).timing
        return Page(data=await self._list_due_times(options.cron, options.timezone, look_ahead))

    async def read_cron(self, trial: CronPreviewRequest) -> CronPreview:
        self._actor.require_operator()
        times = await self._list_due_times(trial.cron, trial.timezone, trial)
        return CronPreview(in_words=describe_cron(trial.cron), due_times=times)

    async def ticks(self, name: str, filters: TickFilter) -> Page[Tick]:
        await self._require_record(name)
        ticks, cursor = await schedule_queries.find_ticks(
            self._db, name, filters.limit, filters.cursor
        )
        return Page(data=ticks, next_cursor=repr(cursor) if cursor else None)

    async def pause(self, name: str) -> Schedule:
        return await self._set_paused(name, True)

    async def resume(self, name: str) -> Schedule:
        return await self._set_paused(name, False)

    async def unpin(self, name: str) -> Schedule:
        """Delete the pinned plan, so that the next run plans again."""
        self._actor.require_operator()
        async with self._db.transaction() as tx:
            schedule = await lock_or_add_schedule(self._engine, tx, name)
            schedule.pin = None
            await schedule_queries.save_schedule(tx, schedule)
            await audit_queries.insert_entries(tx, build_audit_entry(name, self._actor, "unpin"))
        return await self._fetch_view(schedule)

    async def trigger(self, name: str) -> Tick:
        """Start a run now, even if the schedule is paused or a previous run is unfinished."""
        self._actor.require_operator()
        async with self._db.transaction() as tx:
            schedule = await lock_or_add_schedule(self._engine, tx, name)
            now = await schedule_queries.fetch_current_time(tx)
            tick = TickRecord(schedule=name, scheduled_for=now, state=TickState.RUNNING, extra=True)
            await schedule_queries.add_ticks(tx, [tick])
            await audit_queries.insert_entries(tx, build_audit_entry(name, self._actor, "trigger"))
        await scheduler.start_tick(self._engine, schedule, tick)
        return (await schedule_queries.find_ticks(self._db, name, 1, due_time=now))[0][0]

    async def backfill(self, name: str, period: Backfill) -> Page[datetime]:
        """Queue the past due times in `period` that have had no run, and return them."""
        self._actor.require_operator()
        start, end = period.start.timestamp(), period.end.timestamp()
        if start > end:
            raise InvalidRequest(
                f"`start` ({period.start.isoformat()}) is after `end` ({period.end.isoformat()})."
            )
        async with self._db.transaction() as tx:
            options = (await lock_or_add_schedule(self._engine, tx, name)).timing
            end = min(end, await schedule_queries.fetch_current_time(tx))
            later_due_times = iterate_due_times(options.cron, options.timezone, start - 0.001)
            times = list(
                islice(
                    takewhile(lambda due_time: due_time <= end, later_due_times), MAX_DUE_TIMES + 1
                )
            )
            if len(times) > MAX_DUE_TIMES:
                raise InvalidRequest(
                    f"The period from `start` to `end` is over the limit of {MAX_DUE_TIMES:,} "
                    "due times."
                )
            ticks = (
                TickRecord(schedule=name, scheduled_for=due_time, extra=True) for due_time in times
            )
            added_times = [
                tick.scheduled_for
                for tick in ticks
                if await schedule_queries.add_tick_unless_run(tx, tick)
            ]
            await audit_queries.insert_entries(
                tx, build_audit_entry(name, self._actor, "backfill", due_times=len(added_times))
            )
        return Page(data=[datetime.fromtimestamp(due_time, UTC) for due_time in added_times])

    async def _list_due_times(
        self, cron: str, timezone: str, look_ahead: DueTimeFilter
    ) -> list[datetime]:
        after = (
            look_ahead.after.timestamp()
            if look_ahead.after
            else await schedule_queries.fetch_current_time(self._db)
        )
        times = islice(iterate_due_times(cron, timezone, after), look_ahead.count)
        return [datetime.fromtimestamp(due_time, UTC) for due_time in times]

    async def _set_paused(self, name: str, is_paused: bool) -> Schedule:
        self._actor.require_operator()
        async with self._db.transaction() as tx:
            schedule = await lock_or_add_schedule(self._engine, tx, name)
            # Earlier due times get their ticks under the previous value of `paused`.
            while due_ticks := create_due_ticks(
                schedule, await schedule_queries.fetch_current_time(tx)
            ):
                await schedule_queries.add_ticks(tx, due_ticks)
            schedule.paused = is_paused
            await schedule_queries.save_schedule(tx, schedule)
            await audit_queries.insert_entries(
                tx, build_audit_entry(name, self._actor, "pause" if is_paused else "resume")
            )
        return await self._fetch_view(schedule)

    async def _require_record(self, name: str) -> ScheduleRecord:
        self._actor.require_operator()
        stored = await schedule_queries.find_schedule(self._db, name)
        return schedule_queries.require_schedule(
            stored or await preview_schedule(self._engine, name), name
        )

    async def _fetch_view(self, schedule: ScheduleRecord) -> Schedule:
        last_ticks, _ = await schedule_queries.find_ticks(self._db, schedule.name, 1)
        return _build_schedule_view(schedule, last_ticks[0] if last_ticks else None)
