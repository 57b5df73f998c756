"""Vector search without a database extension.

A worker caches a sign-bit sketch of each embedding, and fetches full vectors only for a shortlist.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cortex_worker.agents.context import StepContext
from cortex_worker.base.errors import CortexError, ErrorInfo
from cortex_worker.base.vectors import SketchIndex, build_sketch, sort_by_similarity
from cortex_worker.db.connection import Database
from cortex_worker.llm.request import Role
from cortex_worker.llm.transports.embeddings import build_embedding_prompt, parse_vectors
from cortex_worker.memory.queries import vectors as vector_queries


async def embed_texts(
    ctx: StepContext, model: str, texts: Sequence[str], timeout_seconds: float
) -> list[str]:
    # Includes `model`, so that a step recovered after a deploy does not replay another model's
    # vectors.
    journal_key = f"embed/{model}"
    try:
        async with asyncio.timeout(timeout_seconds):
            return parse_vectors(
                await ctx.ask_model(journal_key, Role.EMBEDDING, build_embedding_prompt(texts))
            )
    except TimeoutError:
        raise CortexError(f"The embedding request timed out after {timeout_seconds:g} s.") from None


async def report_embedding_error(
    ctx: StepContext, consequence: str, error: CortexError
) -> ErrorInfo:
    error_info = ErrorInfo(
        code="memory_not_embedded", message=ctx.resources.redact(f"{consequence} {error}")
    )
    await ctx.store.publish_event(ctx.step.build_notice(error_info.code, error_info.message))
    return error_info


SHORTLIST_SIZE = 200
# Cache limits per worker. The least recently used entry is evicted first.
MAX_SKETCHES, MAX_USERS = 300_000, 1000
# Expired sketches are reloaded, which makes imported facts visible.
_CACHE_TTL_SECONDS = 3600
_SKETCH_PAGE_SIZE = 2000


@dataclass
class _CacheEntry:
    sketches: SketchIndex
    created_at: float = field(default_factory=time.monotonic)
    refresh_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class VectorIndex:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._cache: OrderedDict[tuple[str, str, int], _CacheEntry] = OrderedDict()

    async def find_nearest(
        self, user_id: str, scope_keys: Sequence[str], model: str, vector: str, limit: int
    ) -> list[str]:
        """Return the ids of the `limit` facts that are nearest to `vector`."""
        sign_bits = int(build_sketch(vector), 16)
        sketches = await self._refresh_sketches(user_id, model, sign_bits.bit_length())
        shortlist = sketches.find_nearest(sign_bits, scope_keys, SHORTLIST_SIZE)
        vectors = await vector_queries.fetch_vectors(self._db, user_id, model, shortlist)
        sketches.remove(missing_ids := set(shortlist) - vectors.keys(), scope_keys)
        # Many facts were erased or pruned, so the cached sketches are stale.
        if len(missing_ids) > SHORTLIST_SIZE // 2:
            self._cache.pop((user_id, model, sketches.bit_width), None)
            return await self.find_nearest(user_id, scope_keys, model, vector, limit)
        return sort_by_similarity(vector, vectors)[:limit]

    async def _refresh_sketches(self, user_id: str, model: str, width: int) -> SketchIndex:
        cache_key, expiry_cutoff = (user_id, model, width), time.monotonic() - _CACHE_TTL_SECONDS
        entry = self._cache.pop(cache_key, None)
        entry = self._cache[cache_key] = (
            entry if entry and entry.created_at > expiry_cutoff else _CacheEntry(SketchIndex(width))
        )
        sketches = entry.sketches
        async with entry.refresh_lock:
            while rows := await vector_queries.fetch_sketches_outside_range(
                self._db, user_id, model, sketches.first_id, sketches.last_id, _SKETCH_PAGE_SIZE
            ):
                for row in rows:
                    sketches.add(row["fact_id"], row["place"], row["sketch"])
        sketch_count = sum(len(cached_entry.sketches) for cached_entry in self._cache.values())
        while len(self._cache) > 1 and (
            sketch_count > MAX_SKETCHES or len(self._cache) > MAX_USERS
        ):
            sketch_count -= len(self._cache.popitem(last=False)[1].sketches)
        return sketches
