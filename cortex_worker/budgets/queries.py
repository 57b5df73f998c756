"""SQL for spending by user, day, model, schedule and batch, and for budget reservations.

A reservation is a row of `holds`: the worst-case cost of a model call in flight.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal
from zlib import crc32

from sqlalchemy import (
    BigInteger,
    FromClause,
    case,
    cast,
    delete,
    exists,
    func,
    literal,
    select,
    true,
    tuple_,
    union_all,
)
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.query import Query, Row, bind_arg, bind_column, bind_columns, match_columns
from cortex_worker.db.tables import holds, journal, sessions, spending, steps
from cortex_worker.models.budgets import Amount
from cortex_worker.models.common import Page
from cortex_worker.models.records import ClaimedStep
from cortex_worker.models.reports import Dimension, Spending, StatsFilter
from cortex_worker.models.states import StepState

BudgetScope = Literal["session_id", "batch_id", "user_id"]
_SHARD_COUNT = 64
_spending_columns, _hold_columns, _journal_columns = spending.c, holds.c, journal.c
_KEY_COLUMN_NAMES = [column.name for column in spending.primary_key]
_COLUMN_BY_DIMENSION = {"user": "user_id", "batch": "batch_id"}


def add_sum_on_conflict(statement: Any) -> Any:
    sums = {
        column.name: column + statement.excluded[column.name]
        for column in _spending_columns
        if not column.primary_key
    }
    return statement.on_conflict_do_update(index_elements=spending.primary_key, set_=sums)


def build_spending_upsert(journal_insert: FromClause) -> Any:
    cost = bind_column(_spending_columns.cost_usd)
    values = bind_columns(spending, _spending_columns.keys()) | {
        "calls": literal(1),
        "cost_usd": func.coalesce(cost, 0.0),
        "unpriced": case((cost.is_(None), 1), else_=0),
    }
    call = select(*values.values()).select_from(journal_insert).where(true())
    return add_sum_on_conflict(
        insert(spending).from_select(_spending_columns.keys(), call)
    ).returning(_spending_columns.calls)


def build_spending_key_fields(claimed_step: ClaimedStep) -> Row:
    return {
        "user_id": claimed_step.user_id,
        "day": str(datetime.now(UTC).date()),
        "schedule": claimed_step.schedule or "",
        "batch_id": claimed_step.batch_id or "",
        "shard": crc32(str(claimed_step.step.worker_id).encode()) % _SHARD_COUNT,
    }


def get_row_key(row: Row) -> tuple[str, ...]:
    return tuple(str(row[name]) for name in _KEY_COLUMN_NAMES)


def _build_integer_sum(column: Any) -> Any:
    return cast(func.coalesce(func.sum(column), 0), BigInteger)


def _build_amount_query(tokens: Any, usd: Any, *where: Any) -> Query:
    sums = select(
        _build_integer_sum(tokens).label("tokens"), func.coalesce(func.sum(usd), 0.0).label("usd")
    )
    return Query(sums.where(*where))


is_reservation_active = exists().where(
    *(steps.c[name] == _hold_columns[name] for name in ("session_id", "name", "fence")),
    steps.c.state == StepState.RUNNING,
)
_total_tokens = _spending_columns.prompt_tokens + _spending_columns.completion_tokens
_root_id = bind_column(sessions.c.root_id)
_session_tree_ids = union_all(
    select(_root_id), select(sessions.c.id).where(sessions.c.root_id == _root_id)
)
_SPENT_BY_SCOPE = {
    "session_id": _build_amount_query(
        _journal_columns.prompt_tokens + _journal_columns.completion_tokens,
        _journal_columns.cost_usd,
        _journal_columns.session_id.in_(_session_tree_ids),
    ),
    "batch_id": _build_amount_query(
        _total_tokens, _spending_columns.cost_usd, *match_columns(_spending_columns.batch_id)
    ),
    "user_id": _build_amount_query(
        _total_tokens,
        _spending_columns.cost_usd,
        *match_columns(_spending_columns.user_id, _spending_columns.day),
    ),
}
_RESERVED_BY_SCOPE = {
    "session_id": _build_amount_query(
        _hold_columns.tokens,
        _hold_columns.usd,
        _hold_columns.session_id.in_(_session_tree_ids),
        is_reservation_active,
    ),
    "batch_id": _build_amount_query(
        _hold_columns.tokens,
        _hold_columns.usd,
        *match_columns(_hold_columns.batch_id),
        is_reservation_active,
    ),
    "user_id": _build_amount_query(
        _hold_columns.tokens,
        _hold_columns.usd,
        *match_columns(_hold_columns.user_id),
        is_reservation_active,
    ),
}
_INSERT_RESERVATION = Query(
    insert(holds).values(bind_columns(holds, _hold_columns.keys())).on_conflict_do_nothing()
)
_DELETE_RESERVATION = Query(delete(holds).where(*match_columns(*holds.primary_key)))


def _build_call_arguments(claimed_step: ClaimedStep, key: str) -> Row:
    return (
        build_spending_key_fields(claimed_step)
        | claimed_step.claim._asdict()
        | {"key": key, "root_id": claimed_step.root_session_id}
    )


async def fetch_reserved_and_spent(
    tx: Connection, scope: BudgetScope, claimed_step: ClaimedStep
) -> tuple[Amount, Amount]:
    """Return the reserved and the spent amount of `scope`.

    Reservations are read first, so a call that finishes between the two reads is still counted.
    """
    [reserved] = await tx.run(_RESERVED_BY_SCOPE[scope], **_build_call_arguments(claimed_step, ""))
    [spent] = await tx.run(_SPENT_BY_SCOPE[scope], **_build_call_arguments(claimed_step, ""))
    return Amount(**reserved), Amount(**spent)


async def insert_reservation(
    tx: Connection, claimed_step: ClaimedStep, key: str, worst_case_amount: Amount
) -> None:
    await tx.run_each(
        _INSERT_RESERVATION,
        [_build_call_arguments(claimed_step, key) | worst_case_amount._asdict()],
    )


async def delete_reservation(db: Database, claimed_step: ClaimedStep, key: str) -> None:
    await db.run(_DELETE_RESERVATION, **_build_call_arguments(claimed_step, key))


@cache
def _build_totals_query(
    dimensions: tuple[Dimension, ...], filter_columns: tuple[str, ...], is_first_page: bool
) -> Query:
    group_columns = {
        name: _spending_columns[_COLUMN_BY_DIMENSION.get(name, name)] for name in dimensions
    }
    groups = [column.label(name) for name, column in group_columns.items()]
    cursor_arguments = (
        bind_column(column, f"after_{name}") for name, column in group_columns.items()
    )
    cost_if_priced = case(
        (
            _build_integer_sum(_spending_columns.unpriced) == 0,
            func.coalesce(func.sum(_spending_columns.cost_usd), 0.0),
        )
    )
    return Query(
        select(
            *groups,
            *(
                _build_integer_sum(column).label(column.name)
                for column in (
                    _spending_columns.calls,
                    _spending_columns.prompt_tokens,
                    _spending_columns.completion_tokens,
                )
            ),
            _build_integer_sum(_total_tokens).label("total_tokens"),
            cost_if_priced.label("cost_usd"),
        )
        .where(*match_columns(*(_spending_columns[name] for name in filter_columns)))
        .where(
            _spending_columns.day.between(
                bind_column(_spending_columns.day, "since"),
                bind_column(_spending_columns.day, "until"),
            )
        )
        .where(
            true() if is_first_page else tuple_(*group_columns.values()) > tuple_(*cursor_arguments)
        )
        .group_by(*groups)
        .order_by(*groups)
        .limit(bind_arg("limit", BigInteger))
    )


def _decode_cursor(cursor: str, dimensions: tuple[Dimension, ...]) -> Row:
    """Return the query arguments in `cursor`, which holds the values of a page's last group."""
    with suppress(ValueError):
        _, *values = urlsafe_b64decode(cursor).decode().split("\0")
        return {f"after_{name}": value for name, value in zip(dimensions, values, strict=True)}
    raise InvalidRequest("Invalid `cursor`: use a `next_cursor` returned for the same `by`.")


async def fetch_totals(
    db: QueryRunner, filters: StatsFilter, batch_id: str | None = None
) -> Page[Spending]:
    dimensions = tuple(dict.fromkeys(filters.by))
    filter_values = {
        column_name: value
        for column_name, value in (("user_id", filters.user_id), ("batch_id", batch_id))
        if value
    }
    day_range = {"since": str(filters.since), "until": str(filters.until)}
    cursor_values = _decode_cursor(filters.cursor, dimensions) if filters.cursor else {}
    query = _build_totals_query(dimensions, tuple(filter_values), not cursor_values)
    rows = await db.run(
        query, **filter_values, **day_range, **cursor_values, limit=filters.limit + 1
    )
    data = [
        Spending(
            **row | {"cost_usd": row["cost_usd"] and round(row["cost_usd"], 10)},
            group={name: row[name] for name in dimensions},
        )
        for row in rows[: filters.limit]
    ]
    if len(rows) == len(data):
        return Page(data=data)
    # The leading separator keeps the cursor non-empty when the group's value is empty.
    last_group = "\0".join(["", *data[-1].group.values()])
    return Page(data=data, next_cursor=urlsafe_b64encode(last_group.encode()).decode())
