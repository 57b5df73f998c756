"""A worker's life cycle: registration, heartbeats, cleanup of remote tasks, and draining.

If a worker is killed, its heartbeats stop, and `sessions/recovery.py` requeues its steps.
"""

import asyncio
import logging
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial

from cortex_worker.agents.context import AgentResources
from cortex_worker.base.errors import CortexError, Outage, Unavailable
from cortex_worker.broker.consumer import Consumer, MessageHandler
from cortex_worker.broker.publisher import ADVANCE_TASK_NAME
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.models.records import WorkerInfo
from cortex_worker.models.remote import OpenRemoteTask
from cortex_worker.sessions.queries import remote_tasks, workers
from cortex_worker.worker.executor import Executor
from cortex_worker.worker.step_kinds import STEP_KINDS
lazy from cortex_worker.a2a_client.client import RemoteAgentClient

log = logging.getLogger(__name__)
HEARTBEAT_INTERVAL_SECONDS = 0.8
# If the event loop is blocked for this long, heartbeats stop, so that recovery requeues the steps.
MAX_LOOP_BLOCKED_SECONDS = 120


class Heartbeat:
    """Sends heartbeats from its own thread, so a briefly blocked event loop does not stop them.

    Each heartbeat returns the worker's stored claims, which reveals those that were cancelled or
    rescued.
    """

    def __init__(self, db: Database, worker_info: WorkerInfo, executor: Executor) -> None:
        self._db, self._worker_info, self._executor = db, worker_info, executor
        self._loop = asyncio.get_running_loop()
        self._loop_responded_at = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._send_heartbeats()),
            name="cortex-heartbeat",
            daemon=True,
        )

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._thread.join, 3)

    def _record_loop_response(self) -> None:
        self._loop_responded_at = time.monotonic()

    async def _send_heartbeats(self) -> None:
        db = self._db.clone()
        reconcile_future: Future[None] | None = None
        while not self._stopping.wait(HEARTBEAT_INTERVAL_SECONDS):
            self._loop.call_soon_threadsafe(self._record_loop_response)
            if time.monotonic() - self._loop_responded_at > MAX_LOOP_BLOCKED_SECONDS:
                continue
            local_claims, sent_at = self._executor.runners.copy(), time.monotonic()
            worker_info = self._worker_info._replace(draining=self._executor.is_draining)
            try:
                stored_claims = await workers.record_heartbeat(db, worker_info)
            except Unavailable:
                continue
            except Exception:
                log.exception("A heartbeat failed")
                continue
            if reconcile_future is None or reconcile_future.done():
                reconciliation = self._executor.reconcile_claims(
                    local_claims, stored_claims, sent_at
                )
                reconcile_future = asyncio.run_coroutine_threadsafe(reconciliation, self._loop)
        with suppress(Unavailable):
            await workers.delete_worker(db, self._worker_info.id)
        await db.close()


ORPHAN_POLL_SECONDS, FINAL_CANCEL_TIMEOUT_SECONDS = 1, 2


@asynccontextmanager
async def run_remote_task_cleanup(
    db: Database, remotes: Mapping[str, RemoteAgentClient]
) -> AsyncIterator[None]:
    """Cancel remote agents' tasks whose steps have finished, until the context exits."""

    async def cancel_task(orphaned_seconds: float, task: OpenRemoteTask) -> None:
        try:
            await remotes[task.agent].cancel_task(task.task_id)
        except CortexError as error:
            if isinstance(error, Outage) and orphaned_seconds < error.retry_timeout_seconds:
                return
            log.warning("Task %r of %s was not cancelled. %s", task.task_id, task.agent, error)
        await remote_tasks.delete_task(db, task)

    async def cancel_orphaned_tasks() -> None:
        with suppress(CortexError):  # The database is unavailable.
            orphans = await remote_tasks.fetch_orphaned_tasks(db, list(remotes))
            await asyncio.gather(*(cancel_task(*orphan) for orphan in orphans))

    async def poll_forever() -> None:
        while True:
            await asyncio.sleep(ORPHAN_POLL_SECONDS)
            await cancel_orphaned_tasks()

    poll_task = asyncio.create_task(poll_forever())
    try:
        yield
    finally:
        poll_task.cancel()
        await asyncio.wait([poll_task])
        with suppress(TimeoutError):  # An embedded worker stops as soon as its session has ended.
            await asyncio.wait_for(cancel_orphaned_tasks(), FINAL_CANCEL_TIMEOUT_SECONDS)


RELEASE_TIMEOUT_SECONDS = 5


class Worker:
    def __init__(
        self, engine: Engine, resources: AgentResources, queues: Sequence[str], concurrency: int
    ) -> None:
        self.id = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._engine = engine
        self._worker_info = WorkerInfo(self.id, engine.owner, list(queues), concurrency)
        executor = self._executor = Executor(engine, resources, self.id)
        handlers: dict[str, MessageHandler] = {
            spec.celery_task_name: partial(executor.execute_step, kind)
            for kind, spec in STEP_KINDS.items()
        }
        self._consumer = Consumer(
            engine.broker,
            self._worker_info,
            handlers | {ADVANCE_TASK_NAME: executor.handle_chord_callback},
            executor.terminate_step,
        )
        self._heartbeat = Heartbeat(engine.db, self._worker_info, executor)
        self.consumer_stopped = self._consumer.stopped

    async def start(self) -> None:
        """Register the worker, then consume. Recovery would rescue an unknown worker's claims."""
        await retry_while_unavailable(
            partial(workers.record_heartbeat, self._engine.db, self._worker_info)
        )
        self._heartbeat.start()
        self._consumer.start()
        self._engine.admission_due.set()
        log.info("Worker %s consumes from %s", self.id, ", ".join(self._worker_info.queues))

    async def drain(self, grace_seconds: float, force_stop: asyncio.Event) -> None:
        """Stop consuming, and give the calls in flight `grace_seconds` to finish.

        Each step releases its claim before its next call, so that another worker continues it.
        Steps that are still running after `grace_seconds`, or once `force_stop` is set, are
        interrupted.
        """
        self._executor.is_draining = True
        self._consumer.stop_intake()
        await _wait_until(lambda: self._consumer.is_idle or force_stop.is_set(), grace_seconds)
        for runner in self._executor.runners.values():
            runner.interrupt_for_drain()
        await _wait_until(lambda: self._consumer.is_idle, RELEASE_TIMEOUT_SECONDS)
        await self._consumer.stop()
        await _wait_until(lambda: self._consumer.is_idle, 1)
        self._executor.close()
        await self._heartbeat.stop()


async def _wait_until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(0.01)
