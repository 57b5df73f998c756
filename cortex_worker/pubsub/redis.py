"""Redis pub/sub: one connection for all of a process's listeners, and pipelined publishing."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json, to_json
from redis.asyncio import Redis
from redis.asyncio.client import PubSub as RedisSubscriber
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.config.settings import parse_sentinel_url
from cortex_worker.models.events import EVENT, Event, SessionEndEvent
from cortex_worker.pubsub.base import PubSub
from cortex_worker.ratelimit.counters import MAX_COUNTER_TTL_SECONDS, CounterKey, Counters

_PLAINTEXT_FIELDS = {"id", "type", "session_id", "timestamp"}


class EventCipher(NamedTuple):
    encrypt: Callable[[bytes], str]
    decrypt: Callable[[str], str | bytes]


def serialize_event(event: Event, cipher: EventCipher | None) -> bytes:
    event_json = EVENT.dump_json(event)
    if cipher is None:
        return event_json
    return to_json(
        {"sealed": cipher.encrypt(event_json), **event.model_dump(include=_PLAINTEXT_FIELDS)}
    )


def deserialize_event(data: bytes, cipher: EventCipher | None) -> Event | None:
    """Parse an event. Return None if it is from a newer release or its key is unavailable."""
    with suppress(ValidationError, ConfigError):
        if not data.startswith(b'{"sealed":'):
            return EVENT.validate_json(data)
        if cipher:
            return EVENT.validate_json(cipher.decrypt(from_json(data)["sealed"]))
    return None


log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 2
OUTBOX_SIZE = 10_000
# Above 100 connections in total, redis-py raises instead of waiting.
MAX_COUNTER_CONNECTIONS = 64
BATCH_SECONDS = 0.015  # Progress events are buffered this long. Awaited events are not.


def _create_client(url: str) -> Redis:
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "socket_keepalive": True,
        # One retry, for a connection left stale by a restart.
        "retry": Retry(NoBackoff(), 1),
    }
    if not (sentinel_config := parse_sentinel_url(url)):
        return Redis.from_url(url, **options)
    if sentinel_config.tls:
        options |= {"ssl": True, **sentinel_config.tls}
    sentinels = Sentinel(
        sentinel_config.hosts,
        sentinel_kwargs=options | {"password": sentinel_config.sentinel_password},
    )
    options |= {
        "username": sentinel_config.username,
        "password": sentinel_config.password,
        "db": sentinel_config.db,
    }
    master: Redis = sentinels.master_for(sentinel_config.master, **options)
    return master


class RedisPubSub(PubSub):
    def __init__(self, url: str, prefix: str, cipher: EventCipher | None = None) -> None:
        super().__init__(prefix)
        self._redis, self._cipher = _create_client(url), cipher
        self._counter_slots = asyncio.Semaphore(MAX_COUNTER_CONNECTIONS)
        self._outbox: deque[tuple[str, bytes, asyncio.Future[int] | None]]
        self._outbox = deque(maxlen=OUTBOX_SIZE)
        self._should_flush = asyncio.Event()
        self._flush_task: asyncio.Task[None] | None = None
        self._receive_task: asyncio.Task[None] | None = None
        self._changed_channels: set[str] = set()
        self._has_changed = asyncio.Event()

    def _send_event(
        self, channel: str, event: Event, listener_count: asyncio.Future[int] | None = None
    ) -> None:
        self._outbox.append((channel, serialize_event(event, self._cipher), listener_count))
        if listener_count or isinstance(event, SessionEndEvent):
            self._should_flush.set()
        if self._flush_task is None or self._flush_task.done():
            self._flush_task = asyncio.create_task(self._flush_outbox())

    async def _flush_outbox(self) -> None:
        while self._outbox:
            if not self._should_flush.is_set():
                timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self._should_flush.set)
                await self._should_flush.wait()
                timer.cancel()
            self._should_flush.clear()
            batch = list(self._outbox)
            self._outbox.clear()
            pipeline = self._redis.pipeline(transaction=False)
            for channel, body, _ in batch:
                pipeline.publish(channel, body)
            try:
                counts = await pipeline.execute()
            except (RedisError, OSError) as error:
                log.debug("%d events were not published: %s", len(batch), error)
                counts = [0] * len(batch)
            for (_, _, future), count in zip(batch, counts, strict=True):
                if future and not future.done():
                    future.set_result(count)

    async def publish_and_check_listeners(self, event: Event) -> bool:
        listener_count: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._send_event(self.get_channel("events", event.session_id), event, listener_count)
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await listener_count > 0
        return False

    def _update_subscription(self, channel: str) -> None:
        self._changed_channels.add(channel)
        self._has_changed.set()
        self._receive_task = self._receive_task or asyncio.create_task(
            self._maintain_subscriptions()
        )

    async def _maintain_subscriptions(self) -> None:
        while True:
            self._changed_channels = set(self._inboxes)
            self._has_changed.set()
            try:
                async with self._redis.pubsub() as pubsub, asyncio.TaskGroup() as task_group:
                    await pubsub.connect()  # type: ignore[no-untyped-call]
                    task_group.create_task(self._sync_subscriptions(pubsub))
                    task_group.create_task(self._receive_messages(pubsub))
            except* (RedisError, OSError) as errors:
                log.debug("Redis disconnected; listeners poll the database: %r", errors.exceptions)
            await asyncio.sleep(0.5)

    async def _sync_subscriptions(self, pubsub: RedisSubscriber) -> None:
        while await self._has_changed.wait():
            self._has_changed.clear()
            changed_channels, self._changed_channels = self._changed_channels, set()
            active_channels = {channel for channel in changed_channels if channel in self._inboxes}
            if active_channels:
                await pubsub.subscribe(*active_channels)
            if changed_channels - active_channels:
                await pubsub.unsubscribe(*changed_channels - active_channels)

    async def _receive_messages(self, pubsub: RedisSubscriber) -> None:
        while True:
            message = await pubsub.get_message(timeout=60)
            if message and message["type"] in ("subscribe", "message"):
                # Events published before Redis confirmed the subscription may have been missed.
                is_event = message["type"] == "message"
                event = deserialize_event(message["data"], self._cipher) if is_event else None
                self._deliver_event(message["channel"].decode(), event)

    async def update_counters(self, name: str, changes: Counters) -> Counters:
        key, pipeline = f"{self._prefix}:tally:{name}", self._redis.pipeline()
        for (counter_name, expires_at), amount in changes.items():
            pipeline.hincrby(key, f"{counter_name} {expires_at}", amount)
        pipeline.expire(key, MAX_COUNTER_TTL_SECONDS + 5)
        pipeline.hgetall(key)
        try:
            async with asyncio.timeout(2 * TIMEOUT_SECONDS), self._counter_slots:
                *_, raw_counts = await pipeline.execute()
            fields = ((field.decode().split(), int(count)) for field, count in raw_counts.items())
            counts = {
                CounterKey(counter_name, int(expires_at)): count
                for (counter_name, expires_at), count in fields
            }
            now = time.time()
            if expired_fields := [
                f"{counter_name} {expires_at}"
                for counter_name, expires_at in counts
                if expires_at <= now
            ]:
                async with self._counter_slots:
                    await self._redis.hdel(key, *expired_fields)
        except (RedisError, OSError) as error:
            raise Unavailable(f"Redis is unavailable: {error}") from error
        return {
            counter_key: count
            for counter_key, count in counts.items()
            if counter_key.expires_at > now
        }

    async def fetch_eviction_policy(self) -> str | None:
        try:  # Uses INFO, because hosted services disable CONFIG.
            policy: str | None = (await self._redis.info("memory")).get("maxmemory_policy")
        except (RedisError, OSError) as error:
            raise Unavailable(f"Redis is unavailable: {error}") from error
        return policy

    async def close(self) -> None:
        if self._flush_task:
            await self._flush_task
        if self._receive_task:
            self._receive_task.cancel()
            await asyncio.wait([self._receive_task])
        await self._redis.aclose()
