"""SQL for worker heartbeats and capacity.

A worker with no heartbeat for `HEARTBEAT_TIMEOUT_SECONDS` counts as dead.
"""

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Database, QueryRunner
from cortex_worker.db.query import NOW, Query, bind_column, bind_columns, match_columns
from cortex_worker.db.tables import is_active, steps, workers
from cortex_worker.models.records import Claim, WorkerInfo
from cortex_worker.models.sessions import Worker
from cortex_worker.models.states import StepState

HEARTBEAT_TIMEOUT_SECONDS = 6
_worker_columns = workers.c
is_alive = _worker_columns.last_seen_at > NOW - HEARTBEAT_TIMEOUT_SECONDS
is_running = is_active & (steps.c.state == StepState.RUNNING)
CLAIM_COLUMNS = [steps.c[name] for name in Claim._fields]

_UPSERT_HEARTBEAT = Query(
    insert(workers)
    .values(bind_columns(workers, WorkerInfo._fields) | {"started_at": NOW, "last_seen_at": NOW})
    .on_conflict_do_update(
        index_elements=[_worker_columns.id],
        set_={"last_seen_at": NOW, "draining": bind_column(_worker_columns.draining)},
    )
)
_WORKER_CLAIMS = Query(select(*CLAIM_COLUMNS).where(is_running, *match_columns(steps.c.worker_id)))
_DELETE_WORKER = Query(delete(workers).where(*match_columns(_worker_columns.id)))
_accepting_conditions = (*match_columns(_worker_columns.owner), is_alive, ~_worker_columns.draining)
_WORKER_SLOTS = Query(
    select(_worker_columns.queues, _worker_columns.concurrency).where(*_accepting_conditions)
)
_running_counts = (
    select(steps.c.worker_id, func.count().label("running"))
    .where(is_running)
    .group_by(steps.c.worker_id)
    .subquery()
)
_ACCEPTING_WORKERS = Query(
    select(workers, func.coalesce(_running_counts.c.running, 0).label("running"))
    .outerjoin(_running_counts, _running_counts.c.worker_id == _worker_columns.id)
    .where(*_accepting_conditions)
    .order_by(_worker_columns.id)
)
_LAST_HEARTBEAT = Query(
    select(func.max(_worker_columns.last_seen_at).label("last_seen_at")).where(
        *match_columns(_worker_columns.owner), is_alive
    )
)


async def record_heartbeat(db: Database, worker_info: WorkerInfo) -> set[Claim]:
    """Store a heartbeat, and return the claims that the database records for the worker."""
    async with db.connect() as connection:
        await connection.run(_UPSERT_HEARTBEAT, **worker_info._asdict())
        return {
            Claim(**row) for row in await connection.run(_WORKER_CLAIMS, worker_id=worker_info.id)
        }


async def delete_worker(db: Database, worker_id: str) -> None:
    await db.run(_DELETE_WORKER, id=worker_id)


async def fetch_accepting_workers(db: Database, owner: str) -> list[Worker]:
    return [Worker(**row) for row in await db.run(_ACCEPTING_WORKERS, owner=owner)]


async def count_slots(db: QueryRunner, owner: str, queue: str) -> int:
    rows = await db.run(_WORKER_SLOTS, owner=owner)
    return sum(row["concurrency"] for row in rows if queue in row["queues"])


async def fetch_last_heartbeat_time(db: Database, owner: str) -> float | None:
    """Return the time of the latest heartbeat of a live worker of `owner`, or None."""
    last_seen_at: float | None = (await db.run(_LAST_HEARTBEAT, owner=owner))[0]["last_seen_at"]
    return last_seen_at
