"""Enforces one model's rate limits across the fleet, and throttles the fleet after a 429."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass

from cortex_worker.base.errors import Unavailable
from cortex_worker.config.models import ModelConfig
from cortex_worker.models.suspensions import ModelCooldown, StepDeferred
from cortex_worker.ratelimit.counters import (
    MAX_COUNTER_TTL_SECONDS,
    CounterKey,
    Counters,
    CounterStore,
    acquire_capacity,
)

REQUESTS, TOKENS, CALLS = "requests_per_minute", "tokens_per_minute", "max_concurrent_calls"
WINDOW_SECONDS = 60.5  # A provider counts a request slightly later than this process.
# The lease on a concurrency slot is renewed, so it expires only if its worker dies.
LEASE_SECONDS = 9
# The fraction of each limit for batches while non-batch requests use the model.
BATCH_SHARE = 0.75
MAX_COOLDOWN_SECONDS = 60
_MAX_IN_PROCESS_WAIT_SECONDS = 1.5  # For a longer wait, the step is suspended in the database.
_SIGNAL_CACHE_SECONDS = 0.25


@dataclass
class Reservation:
    counter_keys: dict[str, CounterKey]
    reserved_tokens: int = 0
    used_tokens: int | None = None  # Set when the call returns.


class RateLimiter:
    def __init__(self, name: str, config: ModelConfig, counter_store: CounterStore) -> None:
        self._name, self._counter_store = name, counter_store
        limit_names = (REQUESTS, TOKENS, CALLS)
        self._limits = {
            limit_name: limit
            for limit_name in limit_names
            if (limit := getattr(config, limit_name))
        }
        self._queue_locks: defaultdict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queue_lengths: Counter[bool] = Counter()
        self._signals: Counters = {}
        self._signals_synced_at = 0.0
        self._lease_tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def reserve_call(
        self,
        is_batch: bool,
        estimate_tokens: Callable[[], int],
        pause_deadline: Callable[[], AbstractContextManager[None]],
    ) -> AsyncIterator[Reservation]:
        """Reserve capacity for one call, or raise StepDeferred if none is available very soon.

        `pause_deadline` is entered while the call waits, so the wait counts against no timeout.
        """
        should_reserve_share = self._limits and not is_batch
        await self._sync_signals(
            {CounterKey.from_ttl("singles", MAX_COUNTER_TTL_SECONDS): 1}
            if should_reserve_share
            else {}
        )
        if (cooldown_ends_at := self._get_signal_expiry("cooling")) > (now := time.time()):
            raise ModelCooldown(
                f"The model `{self._name}` returned status 429.", cooldown_ends_at - now
            )
        if not self._limits:
            yield Reservation({})
            return
        with pause_deadline():
            reservation = await self._wait_for_reservation(
                is_batch, estimate_tokens() if TOKENS in self._limits else 0
            )
        call_ended = asyncio.Event()
        # Runs in the background, so that returning the reply never waits for Redis.
        lease_task = asyncio.create_task(self._maintain_lease(reservation, call_ended))
        self._lease_tasks.add(lease_task)
        lease_task.add_done_callback(self._lease_tasks.discard)
        try:
            yield reservation
        finally:
            call_ended.set()

    async def start_cooldown(self, seconds: float) -> None:
        await self._sync_signals(
            {CounterKey.from_ttl("cooling", min(seconds, MAX_COOLDOWN_SECONDS) or 0.5): 1}
        )

    async def _sync_signals(self, changes: Counters) -> None:
        """Write `changes` and refresh the signals, which are advisory: Redis errors are ignored."""
        if changes or time.monotonic() - self._signals_synced_at > _SIGNAL_CACHE_SECONDS:
            self._signals_synced_at = time.monotonic()
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(0.5):
                    self._signals = await self._counter_store.update_counters(
                        f"signals:{self._name}", changes
                    )

    def _get_signal_expiry(self, signal_name: str) -> float:
        return max(
            (key.expires_at for key in self._signals if key.limit_name == signal_name), default=0
        )

    async def _wait_for_reservation(self, is_batch: bool, token_count: int) -> Reservation:
        """Wait in a local queue, of which only the head polls Redis.

        The maximum queue length is enough to fill every free slot.
        """
        if self._queue_lengths[is_batch] > max(self._limits.get(CALLS, 1000), 4):
            raise self._build_deferral(CALLS, 0)
        self._queue_lengths[is_batch] += 1
        try:
            async with self._queue_locks[is_batch]:
                while not (reservation := await self._try_reserve(is_batch, token_count)):
                    await asyncio.sleep(0.03)
                return reservation
        except Unavailable as error:
            raise StepDeferred(
                "The model's limits cannot be enforced while Redis is unavailable.", 1
            ) from error
        finally:
            self._queue_lengths[is_batch] -= 1

    async def _try_reserve(self, is_batch: bool, token_count: int) -> Reservation | None:
        share = BATCH_SHARE if is_batch and self._get_signal_expiry("singles") > time.time() else 1
        limits = {limit_name: int(limit * share) for limit_name, limit in self._limits.items()}
        counter_keys = {
            limit_name: CounterKey.from_ttl(
                limit_name, LEASE_SECONDS if limit_name == CALLS else WINDOW_SECONDS
            )
            for limit_name in limits
        }
        amounts = {
            key: token_count if limit_name == TOKENS else 1
            for limit_name, key in counter_keys.items()
        }
        wait_seconds = await acquire_capacity(
            self._counter_store, f"model:{self._name}", amounts, limits
        )
        for limit_name, seconds in wait_seconds.items():
            if limit_name != CALLS and seconds > _MAX_IN_PROCESS_WAIT_SECONDS:
                # Calls in flight release their unused tokens, so retry early.
                raise self._build_deferral(
                    limit_name, min(seconds, 1) if limit_name == TOKENS else seconds
                )
        return None if wait_seconds else Reservation(counter_keys, token_count)

    def _build_deferral(self, limit_name: str, seconds: float) -> StepDeferred:
        return StepDeferred(
            f"The model `{self._name}` has reached its `{limit_name}` limit.", seconds
        )

    async def _maintain_lease(self, reservation: Reservation, call_ended: asyncio.Event) -> None:
        """Renew the slot's lease until `call_ended`, then release the slot and unused tokens."""
        name, lease_key = f"model:{self._name}", reservation.counter_keys.get(CALLS)
        while not call_ended.is_set():
            try:
                await asyncio.wait_for(call_ended.wait(), LEASE_SECONDS / 3)
            except TimeoutError:
                if (
                    lease_key
                    and (renewed_key := CounterKey.from_ttl(CALLS, LEASE_SECONDS)) != lease_key
                ):
                    with suppress(Unavailable):
                        await self._counter_store.update_counters(
                            name, {lease_key: -1, renewed_key: 1}
                        )
                        lease_key = renewed_key
        changes = {lease_key: -1} if lease_key else {}
        if TOKENS in reservation.counter_keys and reservation.used_tokens is not None:
            changes[reservation.counter_keys[TOKENS]] = (
                reservation.used_tokens - reservation.reserved_tokens
            )
        if changes:
            with suppress(Unavailable):
                await self._counter_store.update_counters(name, changes)
