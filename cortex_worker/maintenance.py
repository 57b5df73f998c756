"""The background loops that every API and worker process runs: recovery, admission and cleanup.

There is no leader. About once a second, the first process to ask the database acquires the
maintenance round and does that round's work. `run_round` is where the steps of a dead worker are
found; `sessions/recovery.py` describes the whole recovery.
"""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin.queries import metrics as metric_queries
from cortex_worker.base.errors import Unavailable
from cortex_worker.batches import reconciler
from cortex_worker.engine import Engine
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.schedules import scheduler
from cortex_worker.sessions import children, recovery
from cortex_worker.sessions.admission import admit_sessions
from cortex_worker.sessions.queries import recovery as recovery_queries
from cortex_worker.webhooks import dispatcher as webhook_dispatcher


async def flush_metrics(engine: Engine) -> None:
    """Add the in-memory metric counts to the totals in the database.

    If the database is unavailable, the counts are kept for the next call.
    """
    counts = engine.meter.counts
    if snapshot := dict(counts):
        with suppress(Unavailable):
            await metric_queries.increment_totals(engine.db, snapshot)
            for series, value in snapshot.items():
                if counts[series] == value:
                    del counts[series]
                else:
                    counts[series] -= value


log = logging.getLogger(__name__)
ROUND_INTERVAL_SECONDS = 1.0
# The delay after an admission, so that sessions submitted together share the next one.
ADMISSION_INTERVAL_SECONDS = 0.03
METRICS_FLUSH_INTERVAL_SECONDS, PRUNE_INTERVAL_SECONDS = 2, 600
MaintenanceJob = Callable[[float], Awaitable[None]]  # Takes the round's database time.


@asynccontextmanager
async def run_maintenance(engine: Engine, is_serving: bool = False) -> AsyncIterator[None]:
    """Run the maintenance loops until the context exits.

    Each job has its own loop, so a slow job blocks no other. Schedules fire only if `is_serving`,
    because a short-lived process would exit before their runs finish.
    """
    dispatcher = webhook_dispatcher.WebhookDispatcher(engine)
    jobs: list[MaintenanceJob] = [
        partial(recovery.resend_lost_messages, engine),
        lambda _: reconciler.reconcile_batches(engine),
        lambda _: dispatcher.start_due_deliveries(),
    ]
    if is_serving:
        jobs.append(lambda _: scheduler.process_schedules(engine))
    if retention_days := engine.config.history.retention_days:
        jobs.append(partial(_prune_history, engine, retention_days))
    round_queues: dict[MaintenanceJob, asyncio.Queue[float]] = {
        job: asyncio.Queue(1) for job in jobs
    }

    async def run_round() -> None:
        await asyncio.sleep(ROUND_INTERVAL_SECONDS * random.uniform(0.9, 1.1))
        maintenance_round = await recovery_queries.acquire_round(
            engine.db, engine.owner, ROUND_INTERVAL_SECONDS * 0.8
        )
        if maintenance_round is None:
            return
        engine.admission_due.set()
        engine.child_sync_due.set()
        for round_queue in round_queues.values():
            if round_queue.empty():
                round_queue.put_nowait(maintenance_round.now)
        if maintenance_round.is_past_heartbeat_grace:
            await recovery.rescue_orphaned_steps(engine)
        await recovery.advance_stalled_sessions(engine)
        if random.random() < 0.001:
            await recovery_queries.delete_expired_rows(engine.db)

    async def run_job_in_next_round(job: MaintenanceJob) -> None:
        await job(await round_queues[job].get())

    async def flush_metrics_after_interval() -> None:
        await asyncio.sleep(METRICS_FLUSH_INTERVAL_SECONDS)
        await flush_metrics(engine)

    async def admit_when_due() -> None:
        await engine.admission_due.wait()
        engine.admission_due.clear()
        if await admit_sessions(engine):
            await asyncio.sleep(ADMISSION_INTERVAL_SECONDS)

    async def sync_children_when_due() -> None:
        await engine.child_sync_due.wait()
        engine.child_sync_due.clear()
        await children.wake_parent_steps(engine)
        await children.cancel_orphaned_sessions(engine)

    loop_bodies: list[Callable[[], Awaitable[None]]] = [
        run_round,
        admit_when_due,
        sync_children_when_due,
        flush_metrics_after_interval,
    ]
    loop_bodies += (partial(run_job_in_next_round, job) for job in jobs)
    loop_tasks = [asyncio.create_task(_repeat_forever(loop_body)) for loop_body in loop_bodies]
    try:
        yield
    finally:
        for loop_task in loop_tasks:
            loop_task.cancel()
        await asyncio.wait(loop_tasks)
        await dispatcher.close(should_flush=not is_serving)


async def _prune_history(engine: Engine, retention_days: float, _: float) -> None:
    await admin_storage.prune_database(engine.db, SYSTEM_ACTOR, retention_days)
    await asyncio.sleep(PRUNE_INTERVAL_SECONDS)


async def _repeat_forever(loop_body: Callable[[], Awaitable[None]]) -> None:
    is_unavailable = False
    while True:
        try:
            await loop_body()
        except Unavailable as error:
            if not is_unavailable:
                log.warning("%s", error)
            is_unavailable = True
        except Exception:
            log.exception("A maintenance job failed and will be retried")
        else:
            is_unavailable = False
