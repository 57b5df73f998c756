"""Model rate limits shared by two limiters, on fakeredis. Each limiter represents one worker."""

import asyncio
from contextlib import contextmanager, nullcontext

import pytest

from cortex_worker.config.models import ModelConfig
from cortex_worker.models.suspensions import StepDeferred
from cortex_worker.ratelimit.counters import MAX_COUNTER_TTL_SECONDS, CounterKey
from cortex_worker.ratelimit.limiter import (
    CALLS,
    LEASE_SECONDS,
    MAX_COOLDOWN_SECONDS,
    TOKENS,
    ModelCooldown,
    RateLimiter,
)
from harness.waiting import wait_until_async

WINDOW_SECONDS = 61  # The limiter's window, rounded up to a whole second.


@pytest.fixture
async def create_limiters(open_pubsub):
    async def create_limiters(name="model", **limits):
        config = ModelConfig(provider="openai", model="test", **limits)
        return [RateLimiter(name, config, await open_pubsub()) for _ in range(2)]

    return create_limiters


@pytest.fixture
async def store(open_pubsub):
    return await open_pubsub()


def acquire_slot(limiter, *, is_batch=False, tokens=0, pause_deadline=nullcontext):
    return limiter.reserve_call(is_batch, lambda: tokens, pause_deadline)


async def make_call(limiter, used_tokens=None, **options):
    async with acquire_slot(limiter, **options) as reservation:
        reservation.used_tokens = used_tokens


async def assert_deferred(limiter, match, **options):
    """Return the exception that deferred the call."""
    with pytest.raises(StepDeferred, match=match) as raised:
        await make_call(limiter, **options)
    return raised.value


async def get_counts(store, counter_type):
    counts = await store.update_counters("model:model", {})
    return {key: count for key, count in counts.items() if key.limit_name == counter_type and count}


async def wait_for_total(store, counter_type, expected):
    """Poll for the `expected` total, because slots and tokens are released in the background."""

    async def has_expected_total():
        return sum((await get_counts(store, counter_type)).values()) == expected

    await wait_until_async(has_expected_total, 10)


def watch_decrements(limiter):
    """Return an event that is set whenever `limiter` has decremented a counter in Redis."""
    store, decremented = limiter._counter_store, asyncio.Event()
    update_counters = store.update_counters

    async def update_and_notify(name, changes):
        counts = await update_counters(name, changes)
        if any(amount < 0 for amount in changes.values()):
            decremented.set()
        return counts

    store.update_counters = update_and_notify
    return decremented


async def start_blocked_call(limiter):
    """Return the task of a call, after `limiter` has rolled back its first attempt."""
    rolled_back = watch_decrements(limiter)
    call = asyncio.create_task(make_call(limiter))
    await asyncio.wait_for(rolled_back.wait(), 10)
    assert not call.done()
    return call


async def test_request_limit_is_shared_over_a_sliding_window(create_limiters, clock):
    first, second = await create_limiters(requests_per_minute=2)
    await make_call(first)
    clock.advance(20)
    await make_call(second)

    for limiter in (first, second):
        assert (await assert_deferred(limiter, "requests_per_minute")).seconds == 41

    clock.advance(41)
    await make_call(second)
    assert (await assert_deferred(first, "requests_per_minute")).seconds == 20


async def test_each_model_has_its_own_limit(create_limiters):
    for name in ("a", "b"):
        first, second = await create_limiters(name, requests_per_minute=1)
        await make_call(first)
        await assert_deferred(second, f"`{name}`")


async def test_call_waits_in_process_when_the_window_is_about_to_end(create_limiters, clock):
    first, second = await create_limiters(requests_per_minute=1)
    await make_call(first)
    clock.advance(WINDOW_SECONDS - 1)
    call = await start_blocked_call(second)

    clock.advance(1)
    await asyncio.wait_for(call, 10)

    assert (await assert_deferred(first, "requests_per_minute")).seconds == WINDOW_SECONDS


async def test_token_limit_is_shared(create_limiters, store):
    first, second = await create_limiters(tokens_per_minute=100)
    await make_call(first, tokens=60)

    # The delay is short, because a call in flight may refund tokens.
    assert (await assert_deferred(second, "tokens_per_minute", tokens=41)).seconds == 1
    await make_call(second, tokens=40)
    await wait_for_total(store, TOKENS, 100)


async def test_call_deferred_by_the_token_limit_uses_no_request(create_limiters):
    first, second = await create_limiters(requests_per_minute=2, tokens_per_minute=100)
    await make_call(first, tokens=60)
    await assert_deferred(second, "tokens_per_minute", tokens=60)

    await make_call(second, tokens=1)
    await assert_deferred(second, "requests_per_minute", tokens=1)


@pytest.mark.parametrize(
    ("used_tokens", "expected_total"),
    [
        pytest.param(10, 10, id="unused tokens are refunded"),
        pytest.param(0, 0, id="all tokens are refunded"),
        pytest.param(90, 90, id="excess tokens are charged"),
        pytest.param(None, 60, id="unknown usage keeps the reservation"),
    ],
)
async def test_reservation_is_adjusted_to_the_usage(
    create_limiters, store, used_tokens, expected_total
):
    first, second = await create_limiters(tokens_per_minute=100, max_concurrent_calls=5)
    await make_call(first, used_tokens, tokens=60)
    await wait_for_total(store, CALLS, 0)  # The slot is released with the adjustment.

    assert sum((await get_counts(store, TOKENS)).values()) == expected_total
    await make_call(second, tokens=100 - expected_total)
    await assert_deferred(second, "tokens_per_minute", tokens=1)


async def test_refund_after_the_window_adds_no_capacity(create_limiters, store, clock):
    first, _ = await create_limiters(tokens_per_minute=100)
    refunded = watch_decrements(first)
    async with acquire_slot(first, tokens=60) as reservation:
        clock.advance(WINDOW_SECONDS)
        reservation.used_tokens = 0
    await asyncio.wait_for(refunded.wait(), 10)

    assert await get_counts(store, TOKENS) == {}


async def test_concurrency_limit_blocks_a_call_until_a_slot_is_released(create_limiters, store):
    first, second = await create_limiters(max_concurrent_calls=2)
    async with acquire_slot(first):
        async with acquire_slot(first):
            call = await start_blocked_call(second)
        await asyncio.wait_for(call, 10)

    await wait_for_total(store, CALLS, 0)


async def test_slot_is_released_when_the_call_raises(create_limiters, store):
    limiter, _ = await create_limiters(max_concurrent_calls=1)
    with pytest.raises(ConnectionError):
        async with acquire_slot(limiter):
            await wait_for_total(store, CALLS, 1)
            raise ConnectionError

    await wait_for_total(store, CALLS, 0)


async def test_lease_is_renewed_during_a_long_call(create_limiters, store, clock):
    limiter, _ = await create_limiters(max_concurrent_calls=1)
    renewed = watch_decrements(limiter)
    async with acquire_slot(limiter):
        await wait_for_total(store, CALLS, 1)
        for _ in range(4):
            clock.advance(LEASE_SECONDS / 3)
            await asyncio.wait_for(renewed.wait(), 10)
            renewed.clear()
            assert await get_counts(store, CALLS) == {CounterKey.from_ttl(CALLS, LEASE_SECONDS): 1}

    await wait_for_total(store, CALLS, 0)


async def test_slot_of_a_crashed_worker_is_freed_when_its_lease_expires(
    create_limiters, store, clock
):
    limiter, _ = await create_limiters(max_concurrent_calls=1)
    await store.update_counters("model:model", {CounterKey.from_ttl(CALLS, 1): 1})
    call = await start_blocked_call(limiter)

    clock.advance(1)

    await asyncio.wait_for(call, 10)
    await wait_for_total(store, CALLS, 0)


async def test_call_is_deferred_when_the_local_queue_is_full(create_limiters):
    first, second = await create_limiters(max_concurrent_calls=1)
    queued_count = 0

    @contextmanager
    def count_queued_call():
        nonlocal queued_count
        queued_count += 1
        yield

    async with asyncio.timeout(10), asyncio.TaskGroup() as calls, acquire_slot(first):
        for _ in range(5):
            calls.create_task(make_call(second, pause_deadline=count_queued_call))
        await wait_until_async(lambda: queued_count == 5)

        assert (await assert_deferred(second, "max_concurrent_calls")).seconds == 0


async def test_batches_use_the_whole_limit_without_single_requests(create_limiters):
    first, second = await create_limiters(requests_per_minute=8)
    for _ in range(8):
        await make_call(first, is_batch=True)

    await assert_deferred(second, "requests_per_minute", is_batch=True)


async def test_batches_leave_a_quarter_of_the_limit_for_single_requests(create_limiters, clock):
    single_limiter, batch_limiter = await create_limiters(requests_per_minute=8)
    await make_call(single_limiter)
    clock.advance(WINDOW_SECONDS)

    for _ in range(6):
        await make_call(batch_limiter, is_batch=True)
    await assert_deferred(batch_limiter, "requests_per_minute", is_batch=True)
    for _ in range(2):
        await make_call(single_limiter)
    await assert_deferred(single_limiter, "requests_per_minute")

    clock.advance(MAX_COUNTER_TTL_SECONDS)
    for _ in range(8):
        await make_call(batch_limiter, is_batch=True)


@pytest.mark.parametrize(
    ("retry_after_seconds", "expected_seconds"),
    [(0, 1), (20, 20), (3600, MAX_COOLDOWN_SECONDS)],
)
async def test_cooldown_after_429_defers_calls_in_every_limiter(
    create_limiters, clock, retry_after_seconds, expected_seconds
):
    limiters = await create_limiters()
    await limiters[0].start_cooldown(retry_after_seconds)

    for limiter in limiters:
        error = await assert_deferred(limiter, "429")
        assert isinstance(error, ModelCooldown) and error.seconds == expected_seconds

    clock.advance(expected_seconds)
    for limiter in limiters:
        await make_call(limiter)


async def test_shorter_cooldown_does_not_replace_a_longer_cooldown(create_limiters, clock):
    first, second = await create_limiters()
    await first.start_cooldown(30)
    await second.start_cooldown(5)

    clock.advance(1)

    assert (await assert_deferred(second, "429")).seconds == 29


async def test_outage_defers_only_calls_to_a_model_with_limits(create_limiters, fake_redis):
    limited, _ = await create_limiters("limited", requests_per_minute=1)
    unlimited, _ = await create_limiters("unlimited")
    fake_redis.connected = False

    await unlimited.start_cooldown(30)
    await make_call(unlimited)
    assert (await assert_deferred(limited, "Redis")).seconds == 1

    fake_redis.connected = True
    await make_call(limited)
