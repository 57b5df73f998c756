"""Expiring counters that the whole fleet shares, and limit enforcement based on them."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol

MAX_COUNTER_TTL_SECONDS = 120


class CounterKey(NamedTuple):
    """Identifies a counter, which expires at `expires_at`, in seconds since the epoch."""

    limit_name: str
    expires_at: int

    @classmethod
    def from_ttl(cls, limit_name: str, ttl_seconds: float) -> CounterKey:
        return cls(limit_name, math.ceil(time.time() + ttl_seconds))


Counters = Mapping[CounterKey, int]


class CounterStore(Protocol):
    async def update_counters(self, name: str, changes: Counters) -> Counters:
        """Atomically add `changes` and return the unexpired counters. May raise Unavailable."""


async def acquire_capacity(
    counter_store: CounterStore, name: str, amounts: Counters, limits: Mapping[str, int]
) -> dict[str, float]:
    """Acquire all of `amounts` or none. Return the seconds to wait for each exceeded limit.

    The counters are incremented before they are checked, so two processes never both acquire the
    last slot.
    """
    counts = await counter_store.update_counters(name, amounts)
    wait_seconds = {}
    for (limit_name, _), amount in amounts.items():
        counts_by_expiry = sorted(
            (key.expires_at, count)
            for key, count in counts.items()
            if key.limit_name == limit_name and count > 0
        )
        # An amount above the whole limit is admitted when nothing else is counted.
        excess = sum(count for _, count in counts_by_expiry) - max(limits[limit_name], amount)
        for expires_at, count in counts_by_expiry:
            if excess > 0:
                excess -= count
                wait_seconds[limit_name] = max(expires_at - time.time(), 0)
    if wait_seconds:
        await counter_store.update_counters(name, {key: -amount for key, amount in amounts.items()})
    return wait_seconds
