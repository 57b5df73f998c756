"""SQL for maintenance rounds and recovery. No query here scans queued or finished sessions."""

from typing import NamedTuple

from sqlalchemy import Double, case, delete, exists, func, or_, select, union
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.budgets import queries as budget_queries
from cortex_worker.db.connection import Database
from cortex_worker.db.query import NOW, Query, bind_arg, bind_column, match_columns
from cortex_worker.db.tables import (
    holds,
    is_active,
    is_admitted,
    is_awaiting,
    rounds,
    sessions,
    steps,
    workers,
)
from cortex_worker.models.records import Claim
from cortex_worker.models.states import StepState
from cortex_worker.sessions.queries.workers import CLAIM_COLUMNS, is_alive, is_running

# A gap this long between rounds means that the database, or every process, was unavailable.
_OUTAGE_GAP_SECONDS = 3
# After such a gap all heartbeats are old, so workers get this long to send one before any rescue.
_HEARTBEAT_GRACE_SECONDS = 5
_STALL_SECONDS = 1.5
_session_columns, _step_columns, _round_columns = sessions.c, steps.c, rounds.c
_owner_conditions = (
    _step_columns.session_id == _session_columns.id,
    *match_columns(_session_columns.owner),
)
_is_batch = _session_columns.batch_id.is_not(None).label("is_batch")

_ACQUIRE_ROUND = Query(
    insert(rounds)
    .values(owner=bind_column(_round_columns.owner), last_at=NOW, steady_since=NOW)
    .on_conflict_do_update(
        index_elements=[_round_columns.owner],
        set_={
            "last_at": NOW,
            "steady_since": case(
                (_round_columns.last_at < NOW - _OUTAGE_GAP_SECONDS, NOW),
                else_=_round_columns.steady_since,
            ),
        },
        where=or_(
            _round_columns.last_at <= NOW - bind_arg("interval", Double),
            _round_columns.last_at > NOW + _OUTAGE_GAP_SECONDS,
        ),
    )
    .returning(_round_columns.last_at, _round_columns.steady_since)
)
_ORPHANED_CLAIMS = Query(
    select(*CLAIM_COLUMNS).where(
        *_owner_conditions,
        is_running,
        ~exists().where(workers.c.id == _step_columns.worker_id, is_alive),
    )
)
_UNCLAIMED_GROUPS = Query(
    select(
        _step_columns.session_id,
        _step_columns.queue,
        _is_batch,
        func.min(_step_columns.sent_at).label("sent_at"),
    )
    .where(
        *_owner_conditions,
        is_active,
        _step_columns.state == StepState.SENT,
        _step_columns.sent_at < bind_column(_step_columns.sent_at),
    )
    .group_by(_step_columns.session_id, _step_columns.queue, _session_columns.batch_id)
)
_LATEST_CLAIMED_SENT_AT = Query(
    select(_step_columns.queue, _is_batch, func.max(_step_columns.sent_at).label("sent_at"))
    .where(*_owner_conditions, is_running)
    .group_by(_step_columns.queue, _is_batch)
)
_STALLED_SESSIONS = Query(
    union(
        select(_session_columns.id).where(*_owner_conditions, _step_columns.due_at <= NOW),
        select(_session_columns.id).where(
            *match_columns(_session_columns.owner),
            is_admitted,
            _session_columns.changed_at < NOW - _STALL_SECONDS,
            ~exists().where(_step_columns.session_id == _session_columns.id, is_active),
            ~exists().where(_step_columns.session_id == _session_columns.id, is_awaiting),
            ~exists().where(
                _step_columns.session_id == _session_columns.id,
                _step_columns.due_at > NOW,
                _step_columns.state == StepState.PENDING,
            ),
        ),
    )
)
_DELETE_EXPIRED_ROWS = [
    Query(delete(holds).where(~budget_queries.is_reservation_active)),
    Query(delete(workers).where(workers.c.last_seen_at < NOW - 3600)),
    Query(delete(rounds).where(_round_columns.last_at < NOW - 3600)),
]


class MaintenanceRound(NamedTuple):
    now: float
    # Whether workers have had time to send a heartbeat since the last outage.
    is_past_heartbeat_grace: bool


class UnclaimedGroup(NamedTuple):
    """A session's `SENT` steps in one queue. `sent_at` is that of the oldest."""

    session_id: str
    queue: str
    is_batch: bool
    sent_at: float


async def acquire_round(
    db: Database, owner: str, interval_seconds: float
) -> MaintenanceRound | None:
    """Acquire the next maintenance round, or return None if one began within `interval_seconds`.

    Only one process gets each round, so the cost does not grow with the number of processes.
    """
    for row in await db.run(_ACQUIRE_ROUND, owner=owner, interval=interval_seconds):
        return MaintenanceRound(
            row["last_at"], row["last_at"] - row["steady_since"] >= _HEARTBEAT_GRACE_SECONDS
        )
    return None


async def fetch_orphaned_claims(db: Database, owner: str) -> set[Claim]:
    """Return the claims of running steps whose worker has no recent heartbeat."""
    return {Claim(**row) for row in await db.run(_ORPHANED_CLAIMS, owner=owner)}


async def fetch_unclaimed_groups(
    db: Database, owner: str, sent_before: float
) -> list[UnclaimedGroup]:
    return [
        UnclaimedGroup(**row)
        for row in await db.run(_UNCLAIMED_GROUPS, owner=owner, sent_at=sent_before)
    ]


async def fetch_latest_claimed_sent_at(db: Database, owner: str) -> dict[tuple[str, bool], float]:
    """Return the latest `sent_at` of the running steps, by (queue, is_batch)."""
    rows = await db.run(_LATEST_CLAIMED_SENT_AT, owner=owner)
    return {(row["queue"], row["is_batch"]): row["sent_at"] for row in rows}


async def fetch_stalled_session_ids(db: Database, owner: str) -> list[str]:
    """Return the sessions with a step that is due, or with no step active or scheduled."""
    return [row["id"] for row in await db.run(_STALLED_SESSIONS, owner=owner)]


async def delete_expired_rows(db: Database) -> None:
    for query in _DELETE_EXPIRED_ROWS:
        await db.run(query)
