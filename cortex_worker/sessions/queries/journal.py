"""SQL for the journal: the model calls, tool calls and answers of each step.

A step that is claimed again replays its journal instead of repeating those calls.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    FromClause,
    Text,
    case,
    cast,
    func,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.base.ids import list_lineage_ids
from cortex_worker.db.connection import Connection, Database, QueryCall, QueryRunner
from cortex_worker.db.query import (
    NOW,
    Query,
    Row,
    bind_arg,
    bind_column,
    bind_columns,
    match_any,
    match_columns,
)
from cortex_worker.db.tables import journal, sessions, steps
from cortex_worker.models.audit import ReplayEntry
from cortex_worker.models.budgets import Spend, TokenUsage
from cortex_worker.models.calls import JournalEntry, Reply
from cortex_worker.models.records import Step

_journal_columns = journal.c


def build_insert(*sources: FromClause) -> Any:
    """Return an idempotent insert, so that a write can be retried after a lost acknowledgement."""
    values = [
        NOW if column is _journal_columns.created_at else bind_column(column)
        for column in _journal_columns
    ]
    return (
        insert(journal)
        .from_select(_journal_columns.keys(), select(*values).select_from(*sources).where(true()))
        .on_conflict_do_nothing()
        .returning(_journal_columns.key)
    )


_INSERT_ENTRY = Query(build_insert())
_UPDATE_ENTRY = Query(
    update(journal)
    .where(*match_columns(*journal.primary_key))
    .values(entry=bind_column(_journal_columns.entry))
)
_STEP_ENTRIES = Query(
    select(_journal_columns.key, _journal_columns.entry).where(
        *match_columns(_journal_columns.session_id, _journal_columns.step)
    )
)
_ENTRY_BY_KEY = Query(
    select(_journal_columns.entry).where(
        *match_columns(_journal_columns.session_id, _journal_columns.step, _journal_columns.key)
    )
)
_NON_REPLY_ENTRIES = Query(
    select(_journal_columns.entry)
    .where(
        *match_columns(_journal_columns.session_id, _journal_columns.step),
        _journal_columns.role.is_(None),
    )
    .order_by(_journal_columns.created_at, _journal_columns.key)
)
_select_session_calls = select(
    _journal_columns.step, _journal_columns.entry, _journal_columns.created_at
).where(*match_columns(_journal_columns.session_id))
_SESSION_CALLS = Query(_select_session_calls)
_STEP_CALLS = Query(
    _select_session_calls.where(*match_columns(_journal_columns.step)).order_by(
        _journal_columns.created_at, _journal_columns.key
    )
)
_session_columns = sessions.c


def _build_spend_select(id_column: Any, *where: Any) -> Any:
    return (
        select(
            id_column.label("id"),
            _journal_columns.role,
            _journal_columns.model,
            cast(func.sum(_journal_columns.prompt_tokens), BigInteger).label("prompt_tokens"),
            cast(func.sum(_journal_columns.completion_tokens), BigInteger).label(
                "completion_tokens"
            ),
            case(
                (
                    func.count(_journal_columns.cost_usd) == func.count(),
                    func.sum(_journal_columns.cost_usd),
                )
            ).label("cost_usd"),
        )
        .where(match_any(id_column, "ids"), _journal_columns.role.is_not(None), *where)
        .group_by(id_column, _journal_columns.role, _journal_columns.model)
    )


_SESSION_SPENDS = Query(
    union_all(
        _build_spend_select(_journal_columns.session_id),
        _build_spend_select(
            _session_columns.root_id, _journal_columns.session_id == _session_columns.id
        ),
    ).order_by("role", "model")
)
_CHILD_IDS = Query(select(_session_columns.id).where(match_any(_session_columns.parent_id, "ids")))


def build_row(step: Step, key: str, entry: JournalEntry) -> dict[str, Any]:
    spend = entry.spend._asdict() if isinstance(entry, Reply) else dict.fromkeys(Spend._fields)
    return {"session_id": step.session_id, "step": step.name, "key": key, "entry": entry, **spend}


async def insert_entry(tx: Connection, step: Step, key: str, entry: JournalEntry) -> None:
    await tx.run(_INSERT_ENTRY, **build_row(step, key, entry))


async def erase_reply_contents(tx: Connection, step: Step, replies: Mapping[str, Reply]) -> None:
    """Erase the text and tool calls of `replies`, and keep their cost."""
    empty_fields = {"text": "", "tool_calls": [], "echo": {}}
    rows = (
        build_row(step, key, reply.model_copy(update=empty_fields))
        for key, reply in replies.items()
    )
    await tx.run_each(_UPDATE_ENTRY, rows)


async def fetch_entries(db: QueryRunner, step: Step) -> dict[str, JournalEntry]:
    rows = await db.run(_STEP_ENTRIES, session_id=step.session_id, step=step.name)
    return {row["key"]: row["entry"] for row in rows}


async def fetch_entry(
    db: Database, session_id: str, step_name: str, key: str
) -> JournalEntry | None:
    rows = await db.run(_ENTRY_BY_KEY, session_id=session_id, step=step_name, key=key)
    return next((row["entry"] for row in rows), None)


async def fetch_non_reply_entries(tx: Connection, step: Step) -> list[JournalEntry]:
    """Return the step's entries in time order, except for model replies."""
    rows = await tx.run(_NON_REPLY_ENTRIES, session_id=step.session_id, step=step.name)
    return [row["entry"] for row in rows]


async def fetch_session_calls(db: Database, session_id: str) -> list[ReplayEntry]:
    return _build_replay_entries(await db.run(_SESSION_CALLS, session_id=session_id))


async def fetch_step_calls(db: Database, session_id: str, step_name: str) -> list[ReplayEntry]:
    return _build_replay_entries(await db.run(_STEP_CALLS, session_id=session_id, step=step_name))


def _build_replay_entries(rows: Sequence[Row]) -> list[ReplayEntry]:
    return [
        ReplayEntry(at=row["created_at"], kind="call", step=row["step"], call=row["entry"])
        for row in rows
    ]


async def fetch_usage(db: QueryRunner, session_ids: Sequence[str]) -> dict[str, TokenUsage]:
    """Return the usage of each session, including that of its descendants."""
    query, arguments = await build_spends_call(db, session_ids)
    return sum_usage_by_session(await db.run(query, **arguments), session_ids)


async def build_spends_call(db: QueryRunner, session_ids: Sequence[str]) -> QueryCall:
    """Return the query and arguments that read the spending of `session_ids`.

    A root session's descendants are found by the index on `root_id`. A child's descendants are
    fetched level by level, to exclude its siblings.
    """
    all_ids, level_ids = (
        list(session_ids),
        [session_id for session_id in session_ids if list_lineage_ids(session_id)[1:]],
    )
    while level_ids:
        level_ids = [row["id"] for row in await db.run(_CHILD_IDS, ids=level_ids)]
        all_ids += level_ids
    return _SESSION_SPENDS, {"ids": all_ids}


def sum_usage_by_session(rows: list[Row], session_ids: Sequence[str]) -> dict[str, TokenUsage]:
    spends: dict[str, list[Spend]] = {session_id: [] for session_id in session_ids}
    for row in rows:
        root_id, *descendant_ids = list_lineage_ids(row.pop("id"))
        # The root's rows already include all its descendants.
        for session_id in spends.keys() & (descendant_ids or [root_id]):
            spends[session_id].append(Spend(**row))
    return {
        session_id: TokenUsage.from_spends(session_spends)
        for session_id, session_spends in spends.items()
    }


_PREFIX_JOURNAL_KEYS = Query(
    update(journal)
    .where(*match_columns(journal.c.session_id, journal.c.step))
    .values(key=bind_arg("prefix", Text) + journal.c.key)
)
_SAVE_ITEM = Query(
    update(steps).where(*match_columns(*steps.primary_key)).values(bind_columns(steps, ("item",)))
)


async def supersede_journal(tx: Connection, step: Step) -> None:
    """Rename the step's journal keys, so its calls are not replayed but still count as usage."""
    prefix = f"superseded/{step.fence}/"
    await tx.run(_PREFIX_JOURNAL_KEYS, session_id=step.session_id, step=step.name, prefix=prefix)


async def save_item(tx: Connection, step: Step) -> None:
    await tx.run(_SAVE_ITEM, session_id=step.session_id, name=step.name, item=step.item)
