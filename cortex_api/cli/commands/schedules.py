"""`cortex schedules`."""

import sys
from collections.abc import Awaitable, Callable
from datetime import date, datetime, time
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click

from cortex_api.cli import options
from cortex_api.cli.backend import Backend, run_with_backend
from cortex_api.cli.batch_input import file_options, read_batch_items
from cortex_api.cli.options import common_options, config_option, parse_options
from cortex_api.cli.output.tables import print_page, print_row
from cortex_api.cli.process import EXIT_INCOMPLETE
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions
from cortex_worker.models.common import Page
from cortex_worker.models.resources import SchedulesResource
from cortex_worker.models.schedules import (
    DUE_TIME_NAMES,
    Backfill,
    DueTimeFilter,
    Schedule,
    ScheduledBatch,
    ScheduleNameInput,
    ScheduleSpec,
    Tick,
    TickFilter,
)
lazy from cortex_worker.engine import DEV
lazy from cortex_worker.schedules.config_sync import find_differences, store_config_schedules

_name_argument = click.argument(
    "name", callback=lambda _, __, name: parse_options(ScheduleNameInput, {"name": name}).name
)


def _run_with_schedules[T](
    path: Path | None,
    action: Callable[[SchedulesResource], Awaitable[T]],
    refresh_name: str | None = None,
) -> T:
    """Run `action` on the schedules resource.

    First update the schedule `refresh_name` from the config, unless a server owns it.
    """

    async def run_action(backend: Backend) -> T:
        if not backend.embedded:
            return await action(backend.services.schedules)
        engine = backend.embedded.engine
        if await backend.is_unattended():
            click.echo("`cortex dev` is not running, so no schedule will run.", err=True)
            if refresh_name in engine.config.schedules:
                await store_config_schedules(engine, [refresh_name])
        result = await action(backend.services.schedules)
        for difference in await find_differences(engine.db, engine.config):
            click.echo(difference.message, err=True)
        return result

    return run_with_backend(path, run_action, owner=DEV)


def _build_schedule_row(schedule: Schedule) -> dict[str, object]:
    return {
        "name": schedule.name,
        "cron": schedule.cron,
        "next": "paused"
        if schedule.paused
        else schedule.next_at.astimezone(ZoneInfo(schedule.timezone)),
        "last": schedule.last_tick and schedule.last_tick.status,
        "plan": "pinned" if schedule.pin else "not yet pinned" if schedule.pin_plan else None,
        "request": schedule.request,
    }


def _build_tick_row(tick: Tick) -> dict[str, object]:
    run_ids = {"session": tick.session_id, "batch": tick.batch_id}
    return {"due": tick.scheduled_for, "status": tick.status, **run_ids, "error": tick.error}


def _parse_time(text: str, timezone: str, time_of_day: time) -> datetime:
    """Parse an ISO 8601 date or time.

    A value without an offset is in `timezone`, and a date without a time uses `time_of_day`.
    """
    try:
        is_date = len(text) <= len("2027-03-14")
        parsed_time = (
            datetime.combine(date.fromisoformat(text), time_of_day)
            if is_date
            else datetime.fromisoformat(text)
        )
    except ValueError:
        raise InvalidRequest(
            f"'{text}' is not a time such as 2027-03-14 or 2027-03-14T07:00."
        ) from None
    return parsed_time if parsed_time.tzinfo else parsed_time.replace(tzinfo=ZoneInfo(timezone))


def _print_times(page: Page[datetime], timezone: str, as_json: bool) -> None:
    print_page(page, as_json, lambda due_time: {"due": due_time.astimezone(ZoneInfo(timezone))})


@click.group()
def schedules() -> None:
    """Run a request or a batch on a cron schedule."""


@schedules.command()
@_name_argument
@click.option("--cron", required=True, help="Five fields, or six with seconds first.")
@click.option(
    "--request", help="May contain {date}, {yesterday}, {scheduled_for} and a batch's columns."
)
@click.option("--timezone", help="Such as Europe/Berlin.  [default: UTC]")
@click.option("--overlap", type=click.Choice(["skip", "queue", "allow", "replace"]))
@click.option("--catch-up", type=click.Choice(["latest", "all", "none"]))
@click.option("--pin-plan", is_flag=True, help="Reuse a successful run's plan for later runs.")
@options.run_options
@click.option(
    "--batch",
    "file",
    type=click.Path(path_type=Path),
    help="Batch input file, read and stored now.",
)
@file_options
@common_options
def add(name: str, file: Path | None, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Add or replace the schedule NAME. It runs as system:NAME."""
    batch = None
    if file:
        batch_options = parse_options(BatchSubmitOptions, arguments, template=arguments["request"])
        items = read_batch_items(
            file, batch_options, arguments, dict.fromkeys(DUE_TIME_NAMES, "")
        ).rows
        batch = parse_options(ScheduledBatch, arguments, items=items)
    elif batch_only_options := [
        key
        for key in (*FileOptions.model_fields, *ScheduledBatch.model_fields)
        if arguments.get(key)
    ]:
        raise InvalidRequest(f"--{batch_only_options[0].replace('_', '-')} requires --batch.")
    spec = parse_options(ScheduleSpec, arguments, batch=batch)
    print_row(
        _run_with_schedules(path, lambda resource: resource.put(name, spec)),
        as_json,
        _build_schedule_row,
    )


@schedules.command("list")
@common_options
def list_schedules(path: Path | None, as_json: bool) -> None:
    """List schedules, with each one's next due time and last outcome."""
    print_page(
        _run_with_schedules(path, lambda resource: resource.find()), as_json, _build_schedule_row
    )


@schedules.command("next")
@_name_argument
@click.option("--after", metavar="TIME")
@click.option("--count", type=int)
@common_options
def next_times(
    name: str, after: str | None, count: int | None, path: Path | None, as_json: bool
) -> None:
    """Show the next due times."""

    async def print_next_times(resource: SchedulesResource) -> None:
        timezone = (await resource.get(name)).timezone
        start = after and _parse_time(after, timezone, time.min)
        look_ahead = parse_options(DueTimeFilter, {"count": count, "after": start})
        _print_times(await resource.next(name, look_ahead), timezone, as_json)

    _run_with_schedules(path, print_next_times)


@schedules.command()
@_name_argument
@options.paging_options
@common_options
def ticks(name: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Show the outcome of each due time, newest first."""
    filters = parse_options(TickFilter, arguments)
    print_page(
        _run_with_schedules(path, lambda resource: resource.ticks(name, filters)),
        as_json,
        _build_tick_row,
    )


@schedules.command()
@_name_argument
@common_options
def pause(name: str, path: Path | None, as_json: bool) -> None:
    """Skip a schedule's due times until it is resumed."""
    print_row(
        _run_with_schedules(path, lambda resource: resource.pause(name)),
        as_json,
        _build_schedule_row,
    )


@schedules.command()
@_name_argument
@common_options
def resume(name: str, path: Path | None, as_json: bool) -> None:
    """Resume a schedule from its next due time."""
    print_row(
        _run_with_schedules(path, lambda resource: resource.resume(name)),
        as_json,
        _build_schedule_row,
    )


@schedules.command()
@_name_argument
@common_options
def unpin(name: str, path: Path | None, as_json: bool) -> None:
    """Discard a schedule's pinned plan, so that its next run is planned again."""
    print_row(
        _run_with_schedules(path, lambda resource: resource.unpin(name)),
        as_json,
        _build_schedule_row,
    )


@schedules.command()
@_name_argument
@common_options
def trigger(name: str, path: Path | None, as_json: bool) -> None:
    """Run a schedule now, even if it is paused or still running."""
    tick = _run_with_schedules(path, lambda resource: resource.trigger(name), refresh_name=name)
    print_row(tick, as_json, _build_tick_row)
    sys.exit(EXIT_INCOMPLETE if tick.error else 0)


@schedules.command()
@_name_argument
@click.option("--start", "--from", required=True, metavar="TIME")
@click.option("--end", "--to", required=True, metavar="TIME", help="A date includes its whole day.")
@common_options
def backfill(name: str, start: str, end: str, path: Path | None, as_json: bool) -> None:
    """Queue the past due times that have had no run."""

    async def run_backfill(resource: SchedulesResource) -> None:
        timezone = (await resource.get(name)).timezone
        period = {
            "start": _parse_time(start, timezone, time.min),
            "end": _parse_time(end, timezone, time.max),
        }
        _print_times(
            await resource.backfill(name, parse_options(Backfill, period)), timezone, as_json
        )

    _run_with_schedules(path, run_backfill)


@schedules.command()
@_name_argument
@config_option
def remove(name: str, path: Path | None) -> None:
    """Remove a schedule. A run in progress continues."""
    _run_with_schedules(path, lambda resource: resource.remove(name))
    click.echo(f"Removed {name}.", err=True)
