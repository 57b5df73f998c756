from contextlib import AsyncExitStack

import pytest

from tests.unit.fakes import FakeClock, FakeRedisServer


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.fixture
def fake_redis():
    return FakeRedisServer()


@pytest.fixture
async def open_pubsub(fake_redis, clock):
    """A factory of `RedisPubSub` instances on `fake_redis`.

    It depends on `clock` so that the instances are closed before the clock is restored.
    """
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(fake_redis.open_pubsub(**options))
