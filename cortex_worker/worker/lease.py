"""Tracks how recently the database confirmed that this worker holds a claim."""

import asyncio
import time

from cortex_worker.sessions.queries.workers import HEARTBEAT_TIMEOUT_SECONDS

LEASE_SECONDS = HEARTBEAT_TIMEOUT_SECONDS / 2


class Lease:
    """Blocks the model and tool calls of a worker that may have lost its claim.

    When a frozen worker resumes, the fence rejects its writes but not its calls, which would be
    paid for twice.
    """

    def __init__(self) -> None:
        """Start the lease before the claim query, as the worker may freeze before its response."""
        self._confirmed_at = time.monotonic()
        self._renewed = asyncio.Event()

    def renew(self, heartbeat_sent_at: float) -> None:
        """Record that a heartbeat sent at `heartbeat_sent_at` found the claim in the database."""
        self._confirmed_at = max(self._confirmed_at, heartbeat_sent_at)
        self._renewed.set()

    async def wait_until_valid(self) -> None:
        """If the lease has expired, wait for a heartbeat to renew it or interrupt the step."""
        while time.monotonic() - self._confirmed_at > LEASE_SECONDS:
            self._renewed.clear()
            await self._renewed.wait()
