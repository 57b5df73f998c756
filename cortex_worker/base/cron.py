"""Validates cron expressions and computes their due times."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_REFERENCE_TIME = datetime(2000, 1, 1, tzinfo=UTC)


def _parse_cron(cron: str) -> CronSim:
    try:
        return CronSim(cron, _REFERENCE_TIME)
    except CronSimError as error:
        raise ValueError(f"{error}: expected five fields, or six with seconds first") from None


def validate_cron(cron: str) -> str:
    if next(_parse_cron(cron), None) is None:
        raise ValueError("the cron expression never matches a date")
    return " ".join(cron.split())


def describe_cron(cron: str) -> str:
    return _parse_cron(cron).explain()


def validate_timezone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError, OSError, ValueError:
        raise ValueError("unknown time zone; use an IANA name such as Europe/Berlin") from None


def iterate_due_times(cron: str, timezone: str, after: float) -> Iterator[float]:
    """Yield each due time of `cron` later than `after`, in seconds since the epoch.

    A local time that a daylight saving transition skips is due at the end of the gap, and a
    repeated local time is due once. cronsim does this only for five-field expressions, so it
    computes the minutes and this function adds the seconds.
    """
    parsed = _parse_cron(cron)
    minute, hour, *date_fields = parsed.parts[1:]
    five_field_cron = " ".join([minute, "*" if len(parsed.hours) == 24 else hour, *date_fields])
    for minute_start in CronSim(
        five_field_cron, datetime.fromtimestamp(after - 60, ZoneInfo(timezone))
    ):
        for second in sorted(parsed.seconds):
            if (due_at := minute_start.timestamp() + second) > after:
                yield (after := due_at)
