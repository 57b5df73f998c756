"""The catch-up and overlap policies, which decide whether each due time runs."""

from collections.abc import Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from cortex_worker.base.cron import iterate_due_times
from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.schedules import (
    MAX_DUE_TIMES,
    ScheduleRecord,
    TickRecord,
    TickState,
)

CATCH_UP_THRESHOLD_SECONDS = 5  # A tick with a longer delay is subject to `catch_up`.
MISFIRE_GRACE_SECONDS = 60  # The newest due time may start this late, even with no catch-up.

_PAUSED_ERROR = ErrorInfo(code="paused", message="The schedule was paused.")
_MISSED_ERROR = ErrorInfo(code="missed", message="No process was running at the due time.")
_OVERLAP_ERROR = ErrorInfo(code="overlap", message="The previous run had not finished.")


def create_due_ticks(schedule: ScheduleRecord, now: float) -> list[TickRecord]:
    """Return a tick for each due time up to `now`, and advance `schedule.next_at` past them."""
    options, ticks = schedule.timing, []
    times = chain(
        [schedule.next_at], iterate_due_times(options.cron, options.timezone, schedule.next_at)
    )
    for due_time, next_due_time in islice(pairwise(times), MAX_DUE_TIMES):
        if due_time > now:
            break
        tick, delay_seconds = (
            TickRecord(schedule=schedule.name, scheduled_for=due_time),
            now - due_time,
        )
        should_catch_up = next_due_time > now and (
            options.catch_up == "latest" or delay_seconds <= MISFIRE_GRACE_SECONDS
        )
        if schedule.paused:
            tick.state, tick.error = TickState.SKIPPED, _PAUSED_ERROR
        elif delay_seconds > CATCH_UP_THRESHOLD_SECONDS and options.catch_up == "all":
            tick.extra = True
        elif delay_seconds > CATCH_UP_THRESHOLD_SECONDS and not should_catch_up:
            tick.state, tick.error = TickState.MISSED, _MISSED_ERROR
        ticks.append(tick)
        schedule.next_at = next_due_time
    return ticks


class TickActions(NamedTuple):
    start: list[TickRecord]
    skip: list[TickRecord]
    cancel: list[TickRecord]


def apply_overlap_policy(
    overlap: str, running_ticks: Sequence[TickRecord], waiting_ticks: Sequence[TickRecord]
) -> TickActions:
    """Return the ticks to start, skip and cancel under the `overlap` policy.

    `waiting_ticks` must be oldest first. A tick that is in none of the lists keeps waiting.
    """
    if overlap == "allow":
        return TickActions(list(waiting_ticks), [], [])
    regular_waiting = [tick for tick in waiting_ticks if not tick.extra]
    regular_running = [tick for tick in running_ticks if not tick.extra]
    ticks_to_skip, ticks_to_cancel = [], []
    if overlap == "skip":
        ticks_to_skip = regular_waiting if regular_running else regular_waiting[1:]
    elif overlap == "replace" and regular_waiting:
        ticks_to_skip, ticks_to_cancel = regular_waiting[:-1], regular_running
    for tick in ticks_to_skip:
        tick.state, tick.error = TickState.SKIPPED, _OVERLAP_ERROR
    candidates = [tick for tick in waiting_ticks if tick.state is TickState.WAITING]
    if overlap != "queue":
        candidates.sort(key=lambda tick: tick.extra)
    return TickActions([] if running_ticks else candidates[:1], ticks_to_skip, ticks_to_cancel)
