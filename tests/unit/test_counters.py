"""Expiring counters, in process and on fakeredis."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex_worker.base.errors import Unavailable
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.ratelimit.counters import MAX_COUNTER_TTL_SECONDS, CounterKey, acquire_capacity
from tests.unit.fakes import FakeClock, FakeRedisServer


@pytest.fixture(params=["in_process", "redis"])
async def store(request, open_pubsub):
    return LocalPubSub("test") if request.param == "in_process" else await open_pubsub()


async def acquire_tokens(store, amount, limit, ttl_seconds=60):
    """Return the seconds until `amount` fits within `limit`, or None if it was acquired."""
    amounts = {CounterKey.from_ttl("tokens", ttl_seconds): amount}
    return (await acquire_capacity(store, "model", amounts, {"tokens": limit})).get("tokens")


def test_expiry_is_rounded_up_to_a_whole_second(clock):
    assert CounterKey.from_ttl("tokens", 0.1) == CounterKey("tokens", clock.now + 1)


async def test_changes_accumulate_per_name_and_counter_key(store):
    requests, tokens = CounterKey.from_ttl("requests", 60), CounterKey.from_ttl("tokens", 60)
    await store.update_counters("model", {requests: 1, tokens: 100})

    assert await store.update_counters("model", {tokens: -30}) == {requests: 1, tokens: 70}
    assert await store.update_counters("other", {}) == {}


async def test_count_expires_at_its_expiry_time(store, clock):
    counter_key = CounterKey.from_ttl("requests", MAX_COUNTER_TTL_SECONDS)
    await store.update_counters("model", {counter_key: 1})

    clock.advance(MAX_COUNTER_TTL_SECONDS - 0.5)
    assert await store.update_counters("model", {}) == {counter_key: 1}
    clock.advance(0.5)
    assert await store.update_counters("model", {}) == {}
    assert await store.update_counters("model", {counter_key: -1}) == {}


async def test_acquire_succeeds_up_to_the_limit(store):
    delays = [await acquire_tokens(store, amount, limit=10) for amount in (6, 5, 4, 1)]

    assert delays == [None, 60, None, 60]


async def test_nothing_is_acquired_if_one_counter_is_at_its_limit(store):
    requests, tokens = CounterKey.from_ttl("requests", 60), CounterKey.from_ttl("tokens", 30)
    amounts, limits = {requests: 1, tokens: 6}, {"requests": 5, "tokens": 10}

    assert await acquire_capacity(store, "model", amounts, limits) == {}
    assert await acquire_capacity(store, "model", amounts, limits) == {"tokens": 30}
    assert await store.update_counters("model", {}) == amounts


@pytest.mark.parametrize(("amount", "expected_seconds"), [(4, 10), (5, 20), (7, 20), (8, 30)])
async def test_acquire_returns_the_time_until_enough_counts_expire(store, amount, expected_seconds):
    await store.update_counters(
        "model",
        {CounterKey.from_ttl("tokens", ttl): count for ttl, count in [(30, 3), (10, 4), (20, 3)]},
    )

    assert await acquire_tokens(store, amount, limit=10) == expected_seconds


async def test_amount_above_the_limit_is_acquired_only_when_nothing_is_counted(store, clock):
    await acquire_tokens(store, 1, limit=10, ttl_seconds=5)
    assert await acquire_tokens(store, 50, limit=10) == 5

    clock.advance(5)
    assert await acquire_tokens(store, 50, limit=10) is None


async def test_concurrent_acquires_from_two_processes_do_not_exceed_the_limit(open_pubsub):
    stores = [await open_pubsub(), await open_pubsub()]

    delays = await asyncio.gather(*(acquire_tokens(store, 1, limit=5) for store in stores * 10))

    assert delays.count(None) == sum((await stores[0].update_counters("model", {})).values()) == 5


async def test_more_concurrent_calls_than_the_redis_pool_allows_are_all_counted(open_pubsub):
    store, counter_key = await open_pubsub(), CounterKey.from_ttl("requests", 60)

    await asyncio.gather(*(store.update_counters("model", {counter_key: 1}) for _ in range(150)))

    assert await store.update_counters("model", {}) == {counter_key: 150}


async def test_expired_fields_and_idle_keys_are_deleted_from_redis(open_pubsub, fake_redis, clock):
    store, unexpired = await open_pubsub(), CounterKey.from_ttl("tokens", 60)
    await store.update_counters("model", {CounterKey.from_ttl("tokens", 1): 1, unexpired: 1})

    clock.advance(1)
    await store.update_counters("model", {})
    assert fake_redis.client.hkeys("test:tally:model") == [f"tokens {unexpired.expires_at}"]

    clock.advance(2 * MAX_COUNTER_TTL_SECONDS)
    assert fake_redis.client.keys() == []


async def test_acquire_raises_unavailable_during_an_outage(open_pubsub, fake_redis):
    store = await open_pubsub()
    fake_redis.connected = False
    with pytest.raises(Unavailable):
        await acquire_tokens(store, 1, limit=1)

    fake_redis.connected = True
    assert await acquire_tokens(store, 1, limit=1) is None


LIMITS = {"requests": 5, "tokens": 20}
# Small values make expiry times collide; large values reach the expiry of the Redis key.
SECONDS = st.sampled_from([0, 0.5, 1, 2, 60, MAX_COUNTER_TTL_SECONDS])
OPERATIONS = st.tuples(
    SECONDS,
    st.sampled_from(["tally", "take"]),
    st.sampled_from(["model:a", "model:b"]),
    st.dictionaries(st.sampled_from(list(LIMITS)), st.tuples(SECONDS, st.integers(-10, 25))),
)


@given(st.lists(OPERATIONS, min_size=3, max_size=12))
def test_redis_and_in_process_counters_agree(operations):
    async def compare_stores(clock):
        local_store = LocalPubSub("test")
        async with FakeRedisServer().open_pubsub() as redis_store:
            for elapsed_seconds, operation, name, ttls_and_amounts in operations:
                clock.advance(elapsed_seconds)
                amounts = {
                    CounterKey.from_ttl(counter_type, ttl_seconds): amount
                    for counter_type, (ttl_seconds, amount) in ttls_and_amounts.items()
                }
                if operation == "take":
                    expected = await acquire_capacity(local_store, name, amounts, LIMITS)
                    assert await acquire_capacity(redis_store, name, amounts, LIMITS) == expected
                    amounts = {}
                assert await redis_store.update_counters(
                    name, amounts
                ) == await local_store.update_counters(name, amounts)

    with pytest.MonkeyPatch.context() as monkeypatch:
        asyncio.run(compare_stores(FakeClock(monkeypatch)))
