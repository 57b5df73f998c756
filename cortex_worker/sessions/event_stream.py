"""Streams a session's events from pub/sub, and reads the database for any that were missed.

One `SessionPoller` queries for all the listeners of a process, so many listeners cost the database
about as much as one.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from cortex_worker.base.errors import Unavailable
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.models.events import Event, SessionEndEvent
from cortex_worker.pubsub.base import Inbox
from cortex_worker.sessions.queries import events, sessions

log = logging.getLogger(__name__)
POLL_INTERVAL_SECONDS = 2  # Polling detects the loss of the last published event.
IsBehind = Callable[[int], bool]  # Takes the session's stored event count.
EventPage = tuple[sessions.SessionSnapshot, list[Event]]


class SessionPoller:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._listeners: dict[Inbox, tuple[str, IsBehind]] = {}
        self._poll_task: asyncio.Task[None] | None = None
        self._pending_reads: dict[tuple[str, int], asyncio.Task[EventPage]] = {}

    @contextmanager
    def watch_session(
        self, session_id: str, inbox: Inbox, is_behind: IsBehind = lambda _: False
    ) -> Iterator[None]:
        """Put None in `inbox` whenever `is_behind` is true or the session has ended or is gone."""
        self._listeners[inbox] = session_id, is_behind
        self._poll_task = self._poll_task or asyncio.create_task(self._poll_forever())
        try:
            yield
        finally:
            del self._listeners[inbox]
            if not self._listeners:
                self._poll_task.cancel()
                self._poll_task = None

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            listeners = list(self._listeners.items())
            try:
                event_counts = await events.fetch_unfinished_event_counts(
                    self._db, {session_id for _, (session_id, _) in listeners}
                )
            except Unavailable:
                continue
            except Exception:
                log.exception("Polling for events failed; each listener will query the database")
                event_counts = {}
            for inbox, (session_id, is_behind) in listeners:
                if session_id not in event_counts or is_behind(event_counts[session_id]):
                    inbox.put(None)

    async def read_events(self, session_id: str, last_event_id: int) -> EventPage:
        """Return the session's snapshot and a page of its events after `last_event_id`.

        Concurrent callers share one query, but never a query that started before their call.
        """
        key = session_id, last_event_id
        if key not in self._pending_reads:
            self._pending_reads[key] = read_task = asyncio.create_task(self._fetch_events(*key))
            # Retrieve the exception, because the task may fail after every caller was cancelled.
            read_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._pending_reads[key])

    async def _fetch_events(self, session_id: str, last_event_id: int) -> EventPage:
        del self._pending_reads[session_id, last_event_id]
        snapshot = await sessions.fetch_snapshot(self._db, session_id)
        if last_event_id >= snapshot.event_count:
            return snapshot, []
        return snapshot, await events.fetch_page_after(self._db, session_id, last_event_id)


async def stream_events(
    engine: Engine, session_id: str, last_event_id: int
) -> AsyncGenerator[list[Event]]:
    """Yield each stored event after `last_event_id` once and in order, until the session ends.

    Streamed text, which is not stored, is interleaved. Events that arrive together are yielded in
    one list.
    """
    received: deque[Event | None] = deque()
    async with engine.pubsub.subscribe("events", session_id) as inbox:
        with engine.session_poller.watch_session(
            session_id, inbox, lambda event_count: event_count > last_event_id
        ):
            while True:
                snapshot, page = await retry_while_unavailable(
                    partial(engine.session_poller.read_events, session_id, last_event_id)
                )
                if page:
                    last_event_id += len(page)
                    yield page
                if last_event_id < snapshot.event_count:
                    continue
                if snapshot.status.finished:
                    return
                is_in_sync = True
                while is_in_sync:
                    received = received or deque(await inbox.take_all())
                    event_batch, last_event_id, is_in_sync = _pop_consecutive_events(
                        received, last_event_id
                    )
                    if event_batch:
                        yield event_batch


def _pop_consecutive_events(
    received: deque[Event | None], last_event_id: int
) -> tuple[list[Event], int, bool]:
    """Pop the events of `received` that follow `last_event_id` without a gap.

    Return those events, the new last id, and False if the database must be read next.
    """
    event_batch: list[Event] = []
    while received:
        if (event := received.popleft()) is None or (event.id or 0) > last_event_id + 1:
            return event_batch, last_event_id, False
        if event.id in (None, last_event_id + 1):
            event_batch.append(event)
            last_event_id = event.id or last_event_id
        if isinstance(event, SessionEndEvent):
            return event_batch, last_event_id, False
    return event_batch, last_event_id, True


async def wait_until_finished(engine: Engine, session_id: str, timeout_seconds: float) -> None:
    """Return when the session has finished or `timeout_seconds` have passed."""
    async with engine.pubsub.subscribe("ends", session_id) as inbox:
        with engine.session_poller.watch_session(session_id, inbox), suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while True:
                    with suppress(Unavailable):
                        if (await sessions.fetch_snapshot(engine.db, session_id)).status.finished:
                            return
                    if any(await inbox.take_all()):
                        return
