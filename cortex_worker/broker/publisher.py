"""Publishes steps to workers: a wave of tasks as one chord, any other step as one message."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from celery import Celery, Task, chord
from kombu.exceptions import OperationalError

from cortex_worker.broker.celery_patches.message import DirectSignature
from cortex_worker.models.plan import DEFAULT_QUEUE
from cortex_worker.models.records import Dispatch, StepMessage
from cortex_worker.models.states import StepKind

log = logging.getLogger(__name__)


class CeleryThread:
    """Runs blocking Celery calls in order on one thread.

    An executor would create a future for every call, which costs as much as some of the calls.
    """

    def __init__(self, app: Celery) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        threading.Thread(
            target=self._run_calls, args=[app], name="cortex-celery", daemon=True
        ).start()

    def _run_calls(self, app: Celery) -> None:
        app.set_current()
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception:
                log.exception("A call to Celery failed")

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        self._calls.put(partial(function, *arguments))

    def submit_call[T](self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def resolve_future() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:  # noqa: BLE001 - The future's caller receives it.
                    future.set_exception(error)

        self.call_soon(resolve_future)
        return future

    def close(self) -> None:
        self._calls.put(None)


ADVANCE_TASK_NAME = "cortex.advance"


class Broker:
    def __init__(self, app: Celery, task_names: Mapping[StepKind, str]) -> None:
        self.app, self.task_names = app, task_names
        self.thread = CeleryThread(app)
        # True for a fleet, whose tasks appear in Flower. False for an embedded engine.
        self.is_monitored = bool(app.conf.worker_send_task_events)
        self._queue_prefix = app.conf.get("cortex_queue_prefix", "")

    def get_queue_name(self, queue: str) -> str:
        return f"{self._queue_prefix}{queue}"

    def send_dispatch(self, dispatch: Dispatch) -> None:
        """Publish `dispatch` in the background. Maintenance resends a message that is lost."""
        self.thread.call_soon(
            self._publish_or_log, dispatch.session_id, partial(self._publish_dispatch, dispatch)
        )

    def _publish_dispatch(self, dispatch: Dispatch) -> None:
        session_id, first_message = dispatch.session_id, dispatch.messages[0]
        if dispatch.kind is StepKind.TASK:
            members = [
                self.build_task_signature(session_id, message, wide=dispatch.has_pending_tasks)
                for message in dispatch.messages
            ]
            callback_name = (
                self.task_names[StepKind.SYNTHESIS] if dispatch.is_last_wave else ADVANCE_TASK_NAME
            )
            callback = self._build_signature(callback_name, first_message.is_batch, session_id)
            with self.app.shared_producer.batch():
                chord(members, callback, app=self.app).apply_async()
        else:
            task_name = self.task_names[dispatch.kind]
            self._build_signature(
                task_name, first_message.is_batch, session_id, suspect=first_message.is_quarantined
            ).apply_async()

    def _publish_or_log(self, session_id: str, publish: Callable[[], object]) -> None:
        try:
            publish()
        except Exception as error:  # noqa: BLE001 - Kombu and redis-py share no root error.
            log.warning("Could not publish a message for session %s: %s", session_id, error)

    def send_outside_chord(self, session_id: str, message: StepMessage) -> None:
        """Publish a task outside any chord. With no callback, its worker advances the wave."""
        self.thread.call_soon(
            self._publish_or_log,
            session_id,
            self.build_task_signature(session_id, message, loose=True).apply_async,
        )

    def add_chord_successor(self, task: Task, session_id: str, successor: StepMessage) -> None:
        """Add `successor` to the chord of the ending `task`, so that the callback waits for it."""
        member = self.build_task_signature(session_id, successor, wide=True)
        # Only the Redis backend can add to a chord. `replace` is not used there, because Flower
        # would show both as one task.
        if not self.is_monitored:
            task.replace(member)
        self._publish_or_log(session_id, partial(task.add_to_chord, member))

    def build_task_signature(self, session_id: str, message: StepMessage, **flags: bool) -> Any:
        task_name = self.task_names[StepKind.TASK]
        flags["suspect"] = message.is_quarantined
        return self._build_signature(
            task_name, message.is_batch, session_id, message.name, queue=message.queue, **flags
        )

    def _build_signature(
        self, task_name: str, is_batch: bool, *args: str, queue: str = DEFAULT_QUEUE, **flags: bool
    ) -> Any:
        kwargs = {flag: True for flag, is_set in flags.items() if is_set}
        options = {"queue": self.get_queue_name(queue), "priority": int(is_batch)}
        return DirectSignature(task_name, args, kwargs, options, immutable=True, app=self.app)

    async def is_queue_empty(self, queue: str) -> bool:
        """Return whether `queue` is empty, or False if Redis is unavailable.

        The check runs on the Celery thread, after all earlier sends have been published.
        """
        return await asyncio.wrap_future(
            self.thread.submit_call(partial(self._is_queue_empty, queue))
        )

    def _is_queue_empty(self, queue: str) -> bool:
        with self.app.connection_for_write() as connection:
            try:
                connection.ensure_connection(max_retries=0)
                # A passive declaration omits the key prefix, and so would not find the queue.
                declaration = connection.default_channel.queue_declare(self.get_queue_name(queue))
                return not declaration.message_count
            except (*connection.connection_errors, OperationalError):
                return False

    async def close(self) -> None:
        await asyncio.wrap_future(self.thread.submit_call(self.app.close))
        self.thread.close()
