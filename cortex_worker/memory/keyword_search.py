"""Keyword search. It reads a bounded part of the index, regardless of the number of facts."""

import math
from collections import Counter
from collections.abc import Sequence

from cortex_worker.base.bm25 import extract_keywords
from cortex_worker.db.connection import Database
from cortex_worker.memory.queries import facts
from cortex_worker.memory.queries import keywords as keyword_queries
from cortex_worker.models.memory import Fact

MAX_WORDS = 64
# For a word that occurs in more facts than this, only the newest facts are read.
_MAX_FACTS_PER_WORD = 2000
# The budget goes to the rarest words first. Once it is spent, each word still gets the minimum.
_INDEX_ENTRY_BUDGET, _MIN_ENTRIES_PER_WORD = 6000, 50


async def search_facts(
    db: Database, user_id: str, scope_keys: Sequence[str] | None, query: str, limit: int
) -> list[Fact]:
    """Return the best matches first.

    Each keyword shared with `query` scores, and rare ones more.
    """
    words = extract_keywords(query)
    # The question is usually at the start or the end of the text.
    if len(words) > MAX_WORDS:
        words = words[: MAX_WORDS // 2] + words[-MAX_WORDS // 2 :]
    async with db.connect() as tx:
        fact_counts = await keyword_queries.count_facts_by_word(
            tx, user_id, scope_keys, words, _MAX_FACTS_PER_WORD
        )
        ids_by_word = await keyword_queries.fetch_newest_ids_by_word(
            tx, user_id, scope_keys, _allocate_read_limits(fact_counts)
        )
        weights = {
            word: math.log(1 + _MAX_FACTS_PER_WORD / fact_counts[word]) for word in ids_by_word
        }
        approximate_scores: Counter[str] = Counter()
        for word, fact_ids in ids_by_word.items():
            approximate_scores.update(dict.fromkeys(fact_ids, weights[word]))
        candidates = await facts.fetch_facts(
            tx, user_id, [fact_id for fact_id, _ in approximate_scores.most_common(2 * limit)]
        )

    def score_fact(fact: Fact) -> tuple[float, int, str]:
        fact_words = extract_keywords(fact.search_text)
        return math.fsum(weights.get(word, 0) for word in fact_words), -len(fact_words), fact.id

    return sorted(candidates, key=score_fact, reverse=True)[:limit]


def _allocate_read_limits(fact_counts: dict[str, int]) -> dict[str, int]:
    limits, remaining_budget = {}, _INDEX_ENTRY_BUDGET
    for word in sorted(filter(fact_counts.get, fact_counts), key=fact_counts.__getitem__):
        limits[word] = min(fact_counts[word], max(remaining_budget, _MIN_ENTRIES_PER_WORD))
        remaining_budget -= limits[word]
    return limits
