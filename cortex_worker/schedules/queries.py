"""SQL for schedules and their ticks.

A caller that changes a tick's state locks its schedule's row.
"""

from collections.abc import Iterable

from sqlalchemy import (
    Text,
    and_,
    case,
    delete,
    exists,
    func,
    or_,
    select,
    type_coerce,
    union,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import NOW, Query, bind_columns, get_field_values, match_columns
from cortex_worker.db.tables import batches, schedules, sessions, tick_is_open, ticks
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.schedules import (
    MAX_DUE_TIMES,
    ScheduledBatch,
    ScheduleRecord,
    Tick,
    TickRecord,
    TickState,
)

# Advisory lock for adding and removing a schedule, when there may be no row to lock.
SCHEDULES_LOCK = 0x636F7274_0003
_schedule_columns, _tick_columns = schedules.c, ticks.c
_select_schedules = select(
    *(column for column in _schedule_columns if column is not _schedule_columns.batch)
)
_ALL_SCHEDULES = Query(_select_schedules.order_by(_schedule_columns.name))
_SCHEDULE_BY_NAME = Query(_select_schedules.where(*match_columns(_schedule_columns.name)))
_LOCK_SCHEDULE = Query(
    _select_schedules.where(*match_columns(_schedule_columns.name)).with_for_update()
)
_SCHEDULED_BATCH = Query(
    select(_schedule_columns.batch).where(*match_columns(_schedule_columns.name))
)
_SCHEDULE_COUNT = Query(select(func.count().label("count")).select_from(schedules))
_CURRENT_TIME = Query(select(NOW.label("now")))
_insert_schedule = insert(schedules).values(bind_columns(schedules, _schedule_columns.keys()))
_UPSERT_SCHEDULE = Query(
    _insert_schedule.on_conflict_do_update(
        index_elements=[_schedule_columns.name], set_=dict(_insert_schedule.excluded)
    )
)
_UPDATE_SCHEDULE = Query(
    update(schedules)
    .where(*match_columns(_schedule_columns.name))
    .values(bind_columns(schedules, ("paused", "next_at", "pin")))
)
_DELETE_SCHEDULE = Query(delete(schedules).where(*match_columns(_schedule_columns.name)))
_CLOSE_TICKS = Query(
    update(ticks)
    .where(*match_columns(_tick_columns.schedule), tick_is_open)
    .values(
        state=case(
            (
                func.coalesce(_tick_columns.session_id, _tick_columns.batch_id).is_(None),
                str(TickState.SKIPPED),
            ),
            else_=str(TickState.RAN),
        )
    )
)

_has_finished_run = and_(
    tick_is_open,
    or_(_tick_columns.session_id.is_not(None), _tick_columns.batch_id.is_not(None)),
    ~exists().where(sessions.c.id == _tick_columns.session_id, sessions.c.finished_at.is_(None)),
    ~exists().where(batches.c.id == _tick_columns.batch_id, batches.c.finished_at.is_(None)),
)
_is_unstarted = and_(
    tick_is_open, _tick_columns.session_id.is_(None), _tick_columns.batch_id.is_(None)
)
_SCHEDULES_TO_PROCESS = Query(
    union(
        select(_schedule_columns.name).where(_schedule_columns.next_at <= NOW),
        select(_tick_columns.schedule).where(_is_unstarted),
        select(_tick_columns.schedule).where(_has_finished_run),
    )
)
_CLOSE_FINISHED_TICKS = Query(
    update(ticks)
    .where(*match_columns(_tick_columns.schedule), _has_finished_run)
    .values(state=TickState.RAN)
)
_OPEN_TICKS = Query(
    select(ticks)
    .where(*match_columns(_tick_columns.schedule, _tick_columns.state), tick_is_open)
    .order_by(_tick_columns.extra, _tick_columns.scheduled_for)
    .limit(MAX_DUE_TIMES)
)
_insert_tick = insert(ticks).values(bind_columns(ticks, _tick_columns.keys()))
_INSERT_TICK = Query(_insert_tick.on_conflict_do_nothing())
_INSERT_TICK_UNLESS_RUN = Query(
    _insert_tick.on_conflict_do_update(
        index_elements=ticks.primary_key,
        set_=dict(_insert_tick.excluded),
        where=and_(~tick_is_open, _tick_columns.state != TickState.RAN),
    ).returning(_tick_columns.scheduled_for)
)
_UPDATE_TICK = Query(
    update(ticks)
    .where(*match_columns(*ticks.primary_key), _is_unstarted)
    .values(bind_columns(ticks, ("state", "error", "session_id", "batch_id")))
    .returning(_tick_columns.state)
)
_status = func.coalesce(sessions.c.status, batches.c.status, _tick_columns.state)
_select_tick_views = (
    select(
        *(
            _tick_columns.schedule,
            _tick_columns.scheduled_for,
            _tick_columns.session_id,
            _tick_columns.batch_id,
        ),
        type_coerce(_status, Text).label("status"),
        func.coalesce(sessions.c.error, batches.c.error, _tick_columns.error).label("error"),
    )
    .outerjoin_from(ticks, sessions, sessions.c.id == _tick_columns.session_id)
    .outerjoin(batches, batches.c.id == _tick_columns.batch_id)
)
_TICKS = Paginator(_select_tick_views, _tick_columns.scheduled_for)
_schedule_tick_columns = ticks.alias("its").c
_latest_due_time = (
    select(func.max(_schedule_tick_columns.scheduled_for))
    .where(_schedule_tick_columns.schedule == _schedule_columns.name)
    .correlate(schedules)
)
_latest_by_schedule = (
    select(_schedule_columns.name, _latest_due_time.scalar_subquery().label("at"))
    .cte("each")
    .prefix_with("MATERIALIZED")
)
_LAST_TICKS = Query(
    _select_tick_views.where(
        _tick_columns.schedule == _latest_by_schedule.c.name,
        _tick_columns.scheduled_for == _latest_by_schedule.c.at,
    )
)


def require_schedule(schedule: ScheduleRecord | None, name: str) -> ScheduleRecord:
    if schedule is None:
        raise build_not_found_error(f"schedule {name}")
    return schedule


async def fetch_current_time(db: QueryRunner) -> float:
    return float((await db.run(_CURRENT_TIME))[0]["now"])


async def fetch_schedules(db: QueryRunner) -> list[ScheduleRecord]:
    return [ScheduleRecord(**row) for row in await db.run(_ALL_SCHEDULES)]


async def count_schedules(db: QueryRunner) -> int:
    return int((await db.run(_SCHEDULE_COUNT))[0]["count"])


async def find_schedule(db: QueryRunner, name: str) -> ScheduleRecord | None:
    return next((ScheduleRecord(**row) for row in await db.run(_SCHEDULE_BY_NAME, name=name)), None)


async def lock_schedule(tx: Connection, name: str) -> ScheduleRecord | None:
    return next((ScheduleRecord(**row) for row in await tx.run(_LOCK_SCHEDULE, name=name)), None)


async def fetch_scheduled_batch(db: QueryRunner, name: str) -> ScheduledBatch | None:
    return next((row["batch"] for row in await db.run(_SCHEDULED_BATCH, name=name)), None)


async def upsert_schedule(
    tx: Connection, schedule: ScheduleRecord, batch: ScheduledBatch | None
) -> None:
    await tx.run_each(_UPSERT_SCHEDULE, [get_field_values(schedule) | {"batch": batch}])


async def save_schedule(tx: Connection, schedule: ScheduleRecord) -> None:
    await tx.run_each(_UPDATE_SCHEDULE, [get_field_values(schedule)])


async def delete_schedule(tx: Connection, name: str) -> None:
    await tx.run_each(_DELETE_SCHEDULE, [{"name": name}])
    await tx.run_each(_CLOSE_TICKS, [{"schedule": name}])


async def find_schedules_to_process(db: Database) -> list[str]:
    return [row["name"] for row in await db.run(_SCHEDULES_TO_PROCESS)]


async def close_finished_ticks(tx: Connection, name: str) -> None:
    """Close the ticks whose session or batch has finished."""
    await tx.run_each(_CLOSE_FINISHED_TICKS, [{"schedule": name}])


async def fetch_open_ticks(tx: Connection, name: str, state: TickState) -> list[TickRecord]:
    rows = await tx.run(_OPEN_TICKS, schedule=name, state=state)
    return sorted((TickRecord(**row) for row in rows), key=lambda tick: tick.scheduled_for)


async def add_ticks(tx: Connection, new_ticks: Iterable[TickRecord]) -> None:
    await tx.run_each(_INSERT_TICK, map(get_field_values, new_ticks))


async def add_tick_unless_run(tx: Connection, tick: TickRecord) -> bool:
    return bool(await tx.run(_INSERT_TICK_UNLESS_RUN, **get_field_values(tick)))


async def save_tick(db: QueryRunner, tick: TickRecord) -> bool:
    """Update `tick`. Return False if another process has already started or closed it."""
    return bool(await db.run(_UPDATE_TICK, **get_field_values(tick)))


async def find_ticks(
    db: QueryRunner,
    name: str,
    limit: int,
    cursor: float | None = None,
    due_time: float | None = None,
) -> tuple[list[Tick], float | None]:
    rows, cursor = await _TICKS.fetch_page(
        db, limit, schedule=name, cursor=cursor, scheduled_for=due_time
    )
    return [Tick(**row) for row in rows], cursor


async def fetch_last_ticks(db: Database) -> dict[str, Tick]:
    return {row["schedule"]: Tick(**row) for row in await db.run(_LAST_TICKS)}
