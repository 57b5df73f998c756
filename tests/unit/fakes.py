"""An in-memory Redis server and a controllable clock."""

import asyncio
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from fakeredis import FakeAsyncRedis, FakeRedis, FakeServer
from fakeredis.aioredis import FakeAsyncRedisConnection

from cortex_worker.pubsub.redis import RedisPubSub


class YieldingConnection(FakeAsyncRedisConnection):
    """Yields to the event loop on each read, as a socket does, so concurrent tasks interleave."""

    async def read_response(self, **options):
        await asyncio.sleep(0)
        return await super().read_response(**options)


class FakeRedisServer(FakeServer):
    """Set `connected` to False to simulate an outage."""

    def __init__(self):
        super().__init__()
        self.client = FakeRedis(server=self, decode_responses=True)

    @asynccontextmanager
    async def open_pubsub(self, prefix="test", keys=None):
        """Yield a `RedisPubSub` with its own connection pool, to simulate a separate process."""
        from_url = partial(
            FakeAsyncRedis.from_url, server=self, connection_class=YieldingConnection
        )
        with patch("cortex_worker.pubsub.redis.Redis", SimpleNamespace(from_url=from_url)):
            pubsub = RedisPubSub("redis://127.0.0.1:1", prefix, keys)
        try:
            yield pubsub
        finally:
            await pubsub.close()


class FakeClock:
    """Freezes `time.time`. `advance` also moves `time.monotonic`, so asyncio timers become due."""

    def __init__(self, monkeypatch):
        self.now, self._offset_seconds = 1_800_000_000, 0
        real_monotonic = time.monotonic
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + self._offset_seconds)

    def advance(self, seconds):
        self.now += seconds
        self._offset_seconds += seconds
