from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from cortex_worker.base.cron import iterate_due_times
from cortex_worker.models.schedules import ScheduleSpec, TickRecord, TickState
from cortex_worker.schedules.ticks import apply_overlap_policy

ZONES = st.sampled_from(
    ["America/New_York", "Europe/Berlin", "Australia/Lord_Howe", "America/Havana"]
)
NEW_YEAR = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()


def list_due_times(cron, zone, after, count):
    return list(islice(iterate_due_times(cron, zone, after), count))


@pytest.mark.parametrize("seconds_field", ["", "0 "])
@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 1 * * *", "2027-11-07", ["2027-11-07 05:30", "2027-11-08 06:30"]),
        ("30 1 * * *", "2027-11-07 06:10", ["2027-11-08 06:30"]),
        ("30 2 * * *", "2027-03-14", ["2027-03-14 07:00", "2027-03-15 06:30"]),
        (
            "0,30 2,3 * * *",
            "2027-03-14",
            ["2027-03-14 07:00", "2027-03-14 07:30", "2027-03-15 06:00"],
        ),
    ],
)
def test_time_skipped_or_repeated_by_dst_is_due_once(seconds_field, cron, after, expected):
    start_time, *expected_times = (
        datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in (after, *expected)
    )

    assert (
        list_due_times(seconds_field + cron, "America/New_York", start_time, len(expected_times))
        == expected_times
    )


@given(ZONES, st.integers(0, 3), st.sampled_from([0, 15, 30]), st.sampled_from(["", "20 "]))
def test_a_daily_job_runs_once_on_each_day_of_a_year(zone, hour, minute, seconds_field):
    timestamps = list_due_times(f"{seconds_field}{minute} {hour} * * *", zone, NEW_YEAR, 365)
    days = [datetime.fromtimestamp(timestamp, ZoneInfo(zone)).date() for timestamp in timestamps]

    assert {later - earlier for earlier, later in pairwise(days)} == {timedelta(days=1)}


@pytest.mark.parametrize("cron", ["15 * * * *", "0 15 * * * *", "15 0-23 * * *"])
def test_an_hourly_job_runs_every_hour_of_a_year(cron):
    timestamps = list_due_times(cron, "Europe/Berlin", NEW_YEAR, 24 * 365)

    assert {later - earlier for earlier, later in pairwise(timestamps)} == {3600}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"cron": "* * *"}, "five fields"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"timezone": "../etc/passwd"}, "time zone"),
        ({"request": "For {dat}."}, "did you mean 'date'"),
        ({"request": None}, "required"),
    ],
)
def test_invalid_schedule_is_rejected_with_the_cause(overrides, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        ScheduleSpec(**{"cron": "0 0 * * *", "request": 'As {"json": 1}.'} | overrides)


@given(
    st.sampled_from(["skip", "queue", "replace"]),
    st.lists(st.booleans(), max_size=2),
    st.lists(st.booleans()),
)
def test_overlap_policy_prevents_concurrent_runs_and_keeps_extra_ticks(
    overlap, running_flags, waiting_flags
):
    running, waiting = (
        [
            TickRecord(schedule="s", scheduled_for=index, extra=is_extra)
            for index, is_extra in enumerate(extra_flags)
        ]
        for extra_flags in (running_flags, waiting_flags)
    )
    decision = apply_overlap_policy(overlap, running, waiting)

    assert len(decision.start) == (bool(waiting) and not running)
    assert not [tick for tick in decision.skip + decision.cancel if tick.extra]
    assert all(tick.state is TickState.WAITING for tick in decision.start)
