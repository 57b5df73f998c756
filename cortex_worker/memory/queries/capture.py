"""The writes of a capture step. Each happens once, and only while the step's claim is valid."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from sqlalchemy import insert, select, update

from cortex_worker.base.ids import get_min_id_at
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.query import NOW, Query, Row, bind_columns, match_columns
from cortex_worker.db.tables import facts
from cortex_worker.memory.queries import keywords as keyword_queries
from cortex_worker.memory.queries import vectors as vector_queries
from cortex_worker.memory.queries.facts import build_lock_call
from cortex_worker.models.calls import JournalNote, Reply
from cortex_worker.models.memory import FactScope, MemoryStepOutput, Statement
from cortex_worker.models.records import ClaimedStep
from cortex_worker.sessions.queries import claims, journal

_fact_columns = facts.c
_last_fact_id = (
    select(_fact_columns.id)
    .where(*match_columns(_fact_columns.user_id))
    .order_by(_fact_columns.id.desc())
    .limit(1)
)
_TIME_AND_LAST_ID = Query(select(NOW.label("now"), _last_fact_id.scalar_subquery().label("last")))
_INSERT_FACT = Query(insert(facts).values(bind_columns(facts, _fact_columns.keys())))
_update_fact = update(facts).where(*match_columns(_fact_columns.user_id, _fact_columns.id))
_SUPERSEDE_FACT = Query(_update_fact.values(bind_columns(facts, ["until"])))
_RESTATE_FACT = Query(
    _update_fact.values(bind_columns(facts, ["session_id", "thread_id", "kept_by"]))
)


class FactSource(NamedTuple):
    """The session that statements were extracted from."""

    user_id: str
    agent: str
    thread_id: str | None
    session_id: str
    outlives_session: bool  # The facts are kept when the session is pruned.


async def write_once(
    db: Database,
    claimed_step: ClaimedStep,
    journal_key: str,
    write_facts: Callable[[Connection], Awaitable[list[str]]],
) -> MemoryStepOutput:
    """Call `write_facts` and journal its result, unless `journal_key` already has an entry.

    Also blank the model replies in the journal, so that it keeps no copy of a fact.
    """
    step = claimed_step.step
    async with db.transaction() as tx:
        await tx.run_all([build_lock_call(claimed_step.user_id, step.session_id)])
        entries = await journal.fetch_entries(tx, step)
        if isinstance(
            existing_entry := entries.get(step.journal_prefix + journal_key), JournalNote
        ):
            return MemoryStepOutput.model_validate_json(existing_entry.text)
        handled_facts = MemoryStepOutput(facts=await write_facts(tx))
        note = JournalNote(kind="decision", text=handled_facts.model_dump_json())
        await claims.record_entry_in_transaction(tx, step, step.journal_prefix + journal_key, note)
        await journal.erase_reply_contents(
            tx,
            step,
            {entry_key: entry for entry_key, entry in entries.items() if isinstance(entry, Reply)},
        )
    return handled_facts


async def insert_facts(tx: Connection, rows: Iterable[Row]) -> None:
    remaining = iter(rows)
    while chunk := list(islice(remaining, 1000)):
        await tx.run_each(_INSERT_FACT, chunk)
        await keyword_queries.index_facts(tx, chunk)


async def store_statements(
    tx: Connection, source: FactSource, statements: Sequence[Statement]
) -> list[str]:
    """Store `statements`, and return the ids of their facts. Their slots must be distinct."""
    [clock] = await tx.run(_TIME_AND_LAST_ID, user_id=source.user_id)
    now, fact_ids, new_rows = clock["now"], [], []
    id_number = max(
        int(get_min_id_at(now) + secrets.token_hex(8), 16), int(clock["last"] or "0", 16)
    )
    for statement in statements:
        scope_key = statement.scope.build_partition(source.agent, source.thread_id)
        should_outlive_session = source.outlives_session and statement.scope is not FactScope.THREAD
        row = source._asdict() | {"kept_by": None if should_outlive_session else source.session_id}
        old_fact = await keyword_queries.find_fact_in_slot(tx, source.user_id, statement, scope_key)
        if old_fact and old_fact.session_id > source.session_id:
            continue  # The value from a session that started later takes precedence.
        if old_fact and old_fact.text.casefold() == statement.text.casefold():
            await tx.run_each(_RESTATE_FACT, [row | {"id": old_fact.id}])
            fact_ids.append(old_fact.id)
            continue
        if old_fact:
            await tx.run_each(_SUPERSEDE_FACT, [row | {"id": old_fact.id, "until": now}])
            await keyword_queries.unindex_fact(tx, old_fact)
            await vector_queries.delete_vectors(tx, source.user_id, old_fact.id)
        fact_ids.append(fact_id := f"{(id_number := id_number + 1):032x}")
        row |= {
            "id": fact_id,
            "first_id": old_fact.first_id if old_fact else fact_id,
            "since": now,
            "until": None,
        }
        new_rows.append(
            row | {"scope": statement.scope, "place": scope_key, "statement": statement}
        )
    await insert_facts(tx, new_rows)
    return fact_ids
