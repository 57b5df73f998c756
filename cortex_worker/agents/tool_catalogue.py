"""A worker's cache of tool listings, so that planning does not block on tool servers."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from cortex_worker.base.bm25 import Bm25Index
from cortex_worker.base.errors import CortexError
from cortex_worker.tools.mcp.pool import ToolPool
from cortex_worker.tools.spec import Tool

LISTING_TTL_SECONDS = 60
_MAX_SUMMARY_CHARS = 120


@dataclass
class _CachedListing:
    wait_deadline: float
    stale_at: float = 0
    tools: Sequence[Tool] = ()
    refresh_task: asyncio.Task[None] | None = None

    async def refresh_tools(self, pool: ToolPool, server: str) -> None:
        # A task that needs the server retries, and reports the error.
        with suppress(CortexError):
            self.tools = [
                tool for tool in await pool.list_tools([server]) if tool.permission != "deny"
            ]
        self.wait_deadline, self.stale_at = 0, time.monotonic() + LISTING_TTL_SECONDS


class ToolCatalogue:
    def __init__(self) -> None:
        self._listings: dict[str, _CachedListing] = {}

    async def list_tools(
        self, pool: ToolPool, servers: Collection[str], timeout_seconds: float
    ) -> list[Tool]:
        """Return the cached tools.

        Wait only for a server's first listing, for up to `timeout_seconds`.
        """
        now = time.monotonic()
        listings = [
            self._listings.setdefault(name, _CachedListing(now + timeout_seconds))
            for name in servers
        ]
        for server, listing in zip(servers, listings, strict=True):
            if now > listing.stale_at and (not listing.refresh_task or listing.refresh_task.done()):
                listing.refresh_task = asyncio.create_task(listing.refresh_tools(pool, server))
        for listing in listings:
            if (
                listing.refresh_task
                and (remaining_seconds := listing.wait_deadline - time.monotonic()) > 0
            ):
                await asyncio.wait([listing.refresh_task], timeout=remaining_seconds)
        return [tool for listing in listings for tool in listing.tools]


def rank_tools(tools: Sequence[Tool], query: str) -> list[int]:
    """Return the indexes of the `tools` that match `query`, best match first."""
    index = _build_index(tuple((tool.server, tool.name, tool.description) for tool in tools))
    return index.search(query)


@lru_cache(maxsize=32)
def _build_index(tools: tuple[tuple[str, str, str], ...]) -> Bm25Index:
    # The name is repeated to double the weight of its terms.
    return Bm25Index(
        [f"{server} {name} {name} {description}" for server, name, description in tools]
    )


def summarize_description(description: str) -> str:
    """Return the first sentence of `description`, on one line and truncated."""
    line = " ".join(description[: 4 * _MAX_SUMMARY_CHARS].split()).partition(". ")[0]
    return line if len(line) <= _MAX_SUMMARY_CHARS else f"{line[:_MAX_SUMMARY_CHARS]}…"
