"""The pub/sub interface, which delivers events to local listeners, and its in-process version."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Literal

from cortex_worker.models.events import Event, SessionEndEvent
from cortex_worker.ratelimit.counters import CounterKey, Counters

# The `ends` topic carries only `session_end`, for listeners that need no progress events.
Topic = Literal["events", "ends"]
INBOX_SIZE = 256


class Inbox:
    """A listener's bounded event queue. Overflow drops the oldest event; the database has it."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Event | None] = asyncio.Queue(INBOX_SIZE)

    def put(self, event: Event | None) -> None:
        """Add `event`. None signals that events may have been missed."""
        if self._queue.full():
            self._queue.get_nowait()
        self._queue.put_nowait(event)

    async def take_all(self) -> list[Event | None]:
        """Wait for at least one event, then remove and return all queued events."""
        first = await self._queue.get()
        return [first, *(self._queue.get_nowait() for _ in range(self._queue.qsize()))]


class PubSub(ABC):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._inboxes: dict[str, set[Inbox]] = {}

    def get_channel(self, topic: Topic, session_id: str) -> str:
        return f"{self._prefix}:{topic}:{session_id}"

    def publish(self, events: Iterable[Event | None]) -> None:
        """Publish `events`. Never blocks and never raises."""
        for event in filter(None, events):
            self._send_event(self.get_channel("events", event.session_id), event)
            if isinstance(event, SessionEndEvent):
                self._send_event(self.get_channel("ends", event.session_id), event)

    @asynccontextmanager
    async def subscribe(self, topic: Topic, session_id: str) -> AsyncIterator[Inbox]:
        channel, inbox = self.get_channel(topic, session_id), Inbox()
        if channel not in self._inboxes:
            self._inboxes[channel] = set()
            self._update_subscription(channel)
        self._inboxes[channel].add(inbox)
        try:
            yield inbox
        finally:
            self._inboxes[channel].remove(inbox)
            if not self._inboxes[channel]:
                del self._inboxes[channel]
                self._update_subscription(channel)

    async def fetch_eviction_policy(self) -> str | None:
        return None

    def _deliver_event(self, channel: str, event: Event | None) -> None:
        for inbox in self._inboxes.get(channel, ()):
            inbox.put(event)

    @abstractmethod
    def _send_event(self, channel: str, event: Event) -> None: ...

    @abstractmethod
    def _update_subscription(self, channel: str) -> None:
        """Handle `channel` gaining its first listener or losing its last."""

    @abstractmethod
    async def publish_and_check_listeners(self, event: Event) -> bool:
        """Publish `event`, and return whether it had any listener."""

    @abstractmethod
    async def update_counters(self, name: str, changes: Counters) -> Counters: ...

    @abstractmethod
    async def close(self) -> None: ...


class LocalPubSub(PubSub):
    """Pub/sub for an embedded engine, whose listeners are all in the same process."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._counters: dict[str, Counter[CounterKey]] = {}

    async def update_counters(self, name: str, changes: Counters) -> Counters:
        counts, now = self._counters.get(name, Counter()), time.time()
        counts.update(changes)
        self._counters[name] = Counter(
            {key: count for key, count in counts.items() if key.expires_at > now}
        )
        return dict(self._counters[name])

    def _send_event(self, channel: str, event: Event) -> None:
        self._deliver_event(channel, event)

    def _update_subscription(self, channel: str) -> None:
        pass

    async def publish_and_check_listeners(self, event: Event) -> bool:
        self.publish([event])
        return self.get_channel("events", event.session_id) in self._inboxes

    async def close(self) -> None:
        pass
