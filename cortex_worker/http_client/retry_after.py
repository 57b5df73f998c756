"""Parses the `Retry-After` header."""

from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds, or 0 if none is set. `headers` must accept lowercase names."""
    with suppress(KeyError, ValueError):  # OpenAI and Azure send this header.
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(OverflowError, ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time())
    return 0
