"""A timeout that can be paused, for human input or a rate limit, or made to expire early."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class Deadline:
    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._should_expire_now = False
        self._pause_count = 0
        self._paused_at = self._started_at = self._due_at = 0.0
        self.paused_seconds = 0.0
        self.has_expired = False

    @asynccontextmanager
    async def enforce_timeout(self, seconds: float) -> AsyncIterator[None]:
        """Cancel the block after `seconds` of unpaused time, and raise TimeoutError."""
        self._started_at = asyncio.get_running_loop().time()
        self._due_at = self._started_at + seconds
        timeout = asyncio.timeout(None)
        try:
            async with timeout as self._timeout:
                self._reschedule_timeout()
                yield
        finally:
            self._timeout, self.has_expired = None, timeout.expired()

    @property
    def elapsed_seconds(self) -> float:
        now = self._paused_at if self._pause_count else asyncio.get_running_loop().time()
        return now - self._started_at - self.paused_seconds

    def expire_now(self) -> None:
        self._should_expire_now = True
        self._reschedule_timeout()

    @contextmanager
    def pause_timeout(self) -> Iterator[None]:
        get_time = asyncio.get_running_loop().time
        if not self._pause_count:
            self._paused_at = get_time()
        self._pause_count += 1
        self._reschedule_timeout()
        try:
            yield
        finally:
            self._pause_count -= 1
            if not self._pause_count:
                self.paused_seconds += get_time() - self._paused_at
            self._reschedule_timeout()

    def _reschedule_timeout(self) -> None:
        if self._timeout and not self._timeout.expired():
            due_at = None if self._pause_count else self._due_at + self.paused_seconds
            self._timeout.reschedule(0 if self._should_expire_now else due_at)
