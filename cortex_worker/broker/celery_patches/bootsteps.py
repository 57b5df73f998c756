"""Bootsteps that patch Celery's consumer. Each reruns on a reconnect, which opens a new channel."""

from typing import Any

from celery.bootsteps import StartStopStep
from celery.events import EventDispatcher
from celery.worker.consumer import Consumer
from kombu.pidbox import Node
from kombu.transport.virtual import QoS

from cortex_worker.base.internals import require_attributes

EVENT_BATCH_SECONDS = 0.5

require_attributes(QoS, "can_consume", "restore_at_shutdown")
require_attributes(Consumer, "call_soon", "call_soon_ack")
require_attributes(Node, "handlers")
require_attributes(EventDispatcher(enabled=False), "on_send_buffered", "buffer_limit")


class DisablePrefetch(StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Any) -> None:
        qos = consumer.task_consumer.channel.qos
        # `worker_disable_prefetch` does this for Redis alone, and cannot stop intake for a drain.
        qos.can_consume = consumer.pool.has_free_slot
        # A consumer with no free slot sleeps for one second at a time unless it is woken.
        consumer.pool.on_slot_freed = lambda: consumer.call_soon(lambda: None)
        # An acknowledgement changes only in-memory state, so it runs immediately, on any thread. A
        # closing channel then has no message to restore, which would crash Celery 5.7.0.
        consumer.call_soon_ack = lambda acknowledge, *args, **kwargs: acknowledge(*args, **kwargs)
        qos.restore_at_shutdown = False


def _get_empty_config(*_: Any, **__: Any) -> dict[str, Any]:
    return {}


def _get_redacted_stats(state: Any, **_: Any) -> Any:
    stats = state.consumer.controller.stats()
    if isinstance(stats.get("broker"), dict):
        stats["broker"]["transport_options"] = {}  # They include the Sentinel password.
    return stats


class RedactSettings(StartStopStep):
    """Redacts `inspect conf` and `inspect stats`, which Flower shows.

    Celery masks only some of the passwords in them.
    """

    requires = ("celery.worker.consumer.control:Control",)

    def start(self, consumer: Any) -> None:
        for step in consumer.steps:
            if node := getattr(getattr(step, "box", None), "node", None):
                node.handlers = {
                    **node.handlers,
                    "conf": _get_empty_config,
                    "stats": _get_redacted_stats,
                }


class BatchEvents(StartStopStep):
    """Publishes task events for Flower in batches.

    By default Celery wakes its thread and publishes once for each of a task's three events.
    """

    requires = ("celery.worker.consumer.events:Events",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        if dispatcher := consumer.event_dispatcher:
            dispatcher.on_send_buffered, dispatcher.buffer_limit = None, 500
            self._timer = consumer.timer.call_repeatedly(EVENT_BATCH_SECONDS, dispatcher.flush)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer()
            self._timer = None
