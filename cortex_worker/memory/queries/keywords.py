"""The keyword index. It stores digests of words, which are keyed when facts are encrypted."""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import Integer, delete, func, insert, select

from cortex_worker.base.bm25 import extract_keywords
from cortex_worker.db.connection import Connection
from cortex_worker.db.pagination import run_with_custom_plan
from cortex_worker.db.query import (
    Query,
    Row,
    bind_arg,
    bind_column,
    bind_columns,
    match_any,
    match_columns,
)
from cortex_worker.db.tables import fact_words
from cortex_worker.memory.queries.facts import fetch_facts
from cortex_worker.models.common import Page
from cortex_worker.models.memory import Fact, Statement, TimelineFilter, build_topic

_word_columns, _limit_argument = fact_words.c, bind_arg("limit", Integer)
_INSERT_ENTRY = Query(insert(fact_words).values(bind_columns(fact_words, _word_columns.keys())))
_DELETE_ENTRIES = Query(
    delete(fact_words).where(
        *match_columns(_word_columns.user_id, _word_columns.fact_id),
        ~match_any(_word_columns.digest, "kept"),
    )
)
_select_by_word = (
    select(_word_columns.fact_id)
    .where(*match_columns(_word_columns.digest))
    .order_by(_word_columns.fact_id.desc())
    .limit(_limit_argument)
)
_select_by_word_in_scopes = _select_by_word.where(match_any(_word_columns.place, "places"))
_IDS_BY_WORD = {False: Query(_select_by_word), True: Query(_select_by_word_in_scopes)}
_COUNT_BY_WORD = {
    is_scoped: Query(select(func.count().label("count")).select_from(rows.subquery()))
    for is_scoped, rows in ((False, _select_by_word), (True, _select_by_word_in_scopes))
}
_IDS_BY_DIGESTS = Query(
    select(_word_columns.fact_id)
    .where(
        match_any(_word_columns.digest, "digests"),
        _word_columns.fact_id > bind_column(_word_columns.fact_id, "after"),
    )
    .order_by(_word_columns.fact_id)
    .limit(_limit_argument)
)


def _compute_digests(tx: Connection, user_id: str, word: str) -> list[str]:
    """Return the digests of `word` for `user_id`.

    Digests differ between users, so one user's words neither slow another's queries nor leak to
    them.
    """
    return tx.cipher.compute_digests(f"{user_id}\n{word}")


def _build_slot_key(statement: Statement, scope_key: str) -> str:
    return f"{scope_key}\n{statement.topic}\n{statement.replacement_key[2]}"


async def index_facts(tx: Connection, rows: Iterable[Row]) -> None:
    """Add index entries for the facts in `rows`. A superseded fact is indexed only by its topic."""

    def build_entries(row: Row) -> Iterable[Row]:
        statement, user_id, scope_key = row["statement"], row["user_id"], row["place"]
        words = (
            [_build_slot_key(statement, scope_key), *extract_keywords(statement.search_text)]
            if row["until"] is None
            else []
        )
        for word in (statement.topic, *words):
            digest = _compute_digests(tx, user_id, word)[0]
            yield {"digest": digest, "fact_id": row["id"], "user_id": user_id, "place": scope_key}

    await tx.run_each(_INSERT_ENTRY, (entry for row in rows for entry in build_entries(row)))


async def unindex_fact(tx: Connection, fact: Fact) -> None:
    topic_digests = _compute_digests(tx, fact.user_id, fact.topic)
    await tx.run_each(
        _DELETE_ENTRIES, [{"user_id": fact.user_id, "fact_id": fact.id, "kept": topic_digests}]
    )


async def _fetch_ids_by_word(
    tx: Connection, user_id: str, word: str, after_id: str, limit: int
) -> list[str]:
    rows = await tx.run(
        _IDS_BY_DIGESTS, digests=_compute_digests(tx, user_id, word), after=after_id, limit=limit
    )
    return [row["fact_id"] for row in rows]


async def find_fact_in_slot(
    tx: Connection, user_id: str, statement: Statement, scope_key: str
) -> Fact | None:
    """Return the fact that `statement` repeats or replaces, if any."""
    fact_ids = await _fetch_ids_by_word(tx, user_id, _build_slot_key(statement, scope_key), "", 1)
    return next(iter(await fetch_facts(tx, user_id, fact_ids)), None)


async def fetch_timeline(tx: Connection, filters: TimelineFilter) -> Page[Fact]:
    user_id, topic, limit = (
        str(filters.user_id),
        build_topic(filters.key, filters.entity),
        filters.limit,
    )
    fact_ids = await _fetch_ids_by_word(tx, user_id, topic, filters.cursor or "", limit + 1)
    cursor = fact_ids[limit - 1] if len(fact_ids) > limit else None
    return Page(data=await fetch_facts(tx, user_id, fact_ids[:limit]), next_cursor=cursor)


async def _query_each_word(
    tx: Connection,
    queries: Mapping[bool, Query],
    user_id: str,
    scope_keys: Sequence[str] | None,
    limits: Mapping[str, int],
) -> dict[str, list[Row]]:
    word_digests = [
        (word, digest) for word in limits for digest in _compute_digests(tx, user_id, word)
    ]
    query = queries[scope_keys is not None]
    calls = [
        (query, {"digest": digest, "places": scope_keys, "limit": limits[word]})
        for word, digest in word_digests
    ]
    rows_by_word: dict[str, list[Row]] = {word: [] for word in limits}
    for (word, _), rows in zip(
        word_digests, await run_with_custom_plan(tx, calls) if calls else [], strict=True
    ):
        rows_by_word[word] += rows
    return rows_by_word


async def count_facts_by_word(
    tx: Connection,
    user_id: str,
    scope_keys: Sequence[str] | None,
    words: Iterable[str],
    max_count: int,
) -> dict[str, int]:
    """Return the number of facts that contain each word, capped at `max_count`."""
    rows_by_word = await _query_each_word(
        tx, _COUNT_BY_WORD, user_id, scope_keys, dict.fromkeys(words, max_count)
    )
    return {
        word: min(sum(row["count"] for row in rows), max_count)
        for word, rows in rows_by_word.items()
    }


async def fetch_newest_ids_by_word(
    tx: Connection, user_id: str, scope_keys: Sequence[str] | None, limits: Mapping[str, int]
) -> dict[str, list[str]]:
    """Return the ids of the newest facts that contain each word, up to `limits[word]`."""
    rows_by_word = await _query_each_word(tx, _IDS_BY_WORD, user_id, scope_keys, limits)
    return {word: [row["fact_id"] for row in rows] for word, rows in rows_by_word.items()}
