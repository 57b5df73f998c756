"""A Celery worker on its own thread, whose pool runs message handlers on the asyncio loop.

Signal handling and logging are left to the host process.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Task
from celery.concurrency.base import BasePool
from celery.exceptions import Ignore, WorkerShutdown
from celery.signals import task_revoked
from kombu.asynchronous import set_event_loop

from cortex_worker.broker.celery_patches.bootsteps import (
    BatchEvents,
    DisablePrefetch,
    RedactSettings,
)
from cortex_worker.broker.publisher import Broker, CeleryThread
from cortex_worker.models.records import CeleryTaskResult, WorkerInfo

# Takes a session id and the message's other arguments.
MessageHandler = Callable[..., Coroutine[Any, Any, CeleryTaskResult]]


def get_handler_result(task: Task) -> CeleryTaskResult:
    """Return the result of the handler coroutine of `task`, or raise its exception."""
    handler_task: asyncio.Task[CeleryTaskResult] | None = task.request.handler_task
    if handler_task is None or handler_task.cancelled():
        raise Ignore  # Otherwise the state would change from REVOKED to SUCCESS.
    return handler_task.result()


class AsyncioPool(BasePool):
    task_join_will_block = False  # Celery would otherwise forbid `.get()` in the host's own app.
    body_can_be_buffer = True

    def bind_handlers(self, thread: CeleryThread, handlers: Mapping[str, MessageHandler]) -> None:
        self._loop, self._thread, self._handlers = asyncio.get_running_loop(), thread, handlers
        self._job_ids = itertools.count(1)
        self._jobs: dict[int, asyncio.Task[CeleryTaskResult] | None] = {}
        self._terminated_job_ids: set[int] = set()
        self.is_accepting = True
        self.on_slot_freed: Callable[[], None] = lambda: None

    def has_free_slot(self) -> bool:
        return self.is_accepting and len(self._jobs) < self.limit

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def on_apply(self, tracer: Callable[..., Any], args: Any, kwargs: Any, **hooks: Any) -> None:
        task_name, _, request, *_ = args
        job_id, started_at, callback = next(self._job_ids), time.monotonic(), hooks["callback"]
        self._jobs[job_id] = None
        hooks["accept_callback"](job_id, started_at)

        async def run_handler() -> CeleryTaskResult:
            return await self._handlers[task_name](*request["args"], **request["kwargs"])

        def start_handler() -> None:
            handler_task = self._jobs[job_id] = self._loop.create_task(run_handler())
            handler_task.add_done_callback(partial(self._thread.call_soon, report_result))

        def report_result(handler_task: asyncio.Task[CeleryTaskResult]) -> None:
            request["handler_task"] = None if job_id in self._terminated_job_ids else handler_task
            try:
                has_failed, result, _ = tracer(*args, **kwargs)
                callback((has_failed, result, time.monotonic() - started_at))
            finally:
                was_full = not self.has_free_slot()
                del self._jobs[job_id]
                self._terminated_job_ids.discard(job_id)
                if was_full:
                    self.on_slot_freed()

        with suppress(RuntimeError):  # The process is shutting down.
            self._loop.call_soon_threadsafe(start_handler)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Discard the job's result.

        Its coroutine ends once the step is cancelled in the database.
        """
        if pid in self._jobs:
            self._terminated_job_ids.add(pid)


# Takes a session id and a step name.
TerminateCallback = Callable[[str, str], Coroutine[Any, Any, None]]


class StepFailed(Exception):
    """Reports a failure to Flower with only its error code. The step's row has the details."""


class Consumer:
    def __init__(
        self,
        broker: Broker,
        worker_info: WorkerInfo,
        handlers: Mapping[str, MessageHandler],
        terminate_step: TerminateCallback,
    ) -> None:
        self._terminate_step = terminate_step
        self._broker, self._worker_info = broker, worker_info
        self._step_names = {
            task_name: kind.step_name for kind, task_name in broker.task_names.items()
        }
        self._loop = asyncio.get_running_loop()
        self.stopped, self._is_stopping = asyncio.Event(), False
        for task_name in handlers:
            self._register_task(task_name)
        broker.app.steps["consumer"].update({DisablePrefetch, BatchEvents, RedactSettings})
        self._worker = broker.thread.submit_call(self._build_worker).result()
        self._pool: AsyncioPool = self._worker.pool
        self._pool.bind_handlers(broker.thread, handlers)

    def _register_task(self, task_name: str) -> None:
        def run_task(task: Task, session_id: str, *_: str, **__: bool) -> str:
            result = get_handler_result(task)
            if result.successor:
                self._broker.add_chord_successor(task, session_id, result.successor)
            if result.cause and self._broker.is_monitored:
                raise StepFailed(f"{result.kind}: {result.cause}")
            return result.kind.value  # Flower shows the result's repr, so it is a plain string.

        options = {"shared": False, "lazy": False, "trail": False, "throws": (StepFailed,)}
        task = self._broker.app.task(run_task, name=task_name, bind=True, **options)
        if task_name in self._step_names and self._broker.is_monitored:
            task_revoked.connect(self._handle_revoke, sender=task)

    def _handle_revoke(self, sender: Task, request: Any, **_: Any) -> None:
        session_id, step_name = [*request.args, self._step_names[sender.name]][:2]
        asyncio.run_coroutine_threadsafe(self._terminate_step(session_id, step_name), self._loop)

    def _build_worker(self) -> Any:
        worker = self._broker.app.WorkController(
            hostname=f"cortex@{self._worker_info.id}",
            pool_cls=AsyncioPool,
            concurrency=self._worker_info.concurrency,
            queues=[self._broker.get_queue_name(queue) for queue in self._worker_info.queues],
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=not self._broker.is_monitored,
        )
        # Otherwise the next worker in this process would also run this hub, from another thread.
        if worker.hub:
            set_event_loop(None)
        return worker

    def start(self) -> None:
        def run_consumer() -> None:
            self._broker.app.set_current()
            try:
                self._worker.start()
            finally:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self.stopped.set)

        threading.Thread(target=run_consumer, name="cortex-consumer", daemon=True).start()

    def stop_intake(self) -> None:
        self._pool.is_accepting = False

    @property
    def is_idle(self) -> bool:
        return self._pool.is_idle

    async def stop(self) -> None:
        def raise_shutdown() -> None:
            raise WorkerShutdown(0)

        if self._is_stopping:
            return
        self._is_stopping = True
        self._worker.consumer.call_soon(raise_shutdown)
        # On Redis, wait until the worker has sent its offline event to Flower. An in-memory worker
        # exits at its next poll.
        if self._worker.hub:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopped.wait(), 3)
