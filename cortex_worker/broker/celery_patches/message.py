"""A single-use signature that is published directly to its queue, at half of Celery's CPU cost."""

from functools import cached_property
from typing import Any, Self

from celery import Celery, Signature
from kombu.utils.uuid import uuid

_HEADERS = ("group_id", "group_index", "chord", "root_id", "ignore_result")


class CeleryApp(Celery):
    @cached_property
    def shared_producer(self) -> Any:
        """One producer for all messages, so that a chord's messages share a round trip."""
        connection = self.connection_for_write(transport_options={"max_retries": 0})
        return self.amqp.Producer(connection, auto_declare=False)

    def close(self) -> None:
        if "shared_producer" in vars(self):
            self.shared_producer.connection.release()
        super().close()


class DirectSignature(Signature):
    def clone(self, *_: Any, **__: Any) -> Self:
        """Return `self`. The canvas would deep-copy each signature twice to allow its reuse."""
        return self

    def apply_async(self, *_: Any, **__: Any) -> None:
        """Publish the message without routing, a queue declaration or an `AsyncResult`."""
        app, options, args = self.app, self.options, tuple(self.args)
        headers, properties, body, _ = app.amqp.as_task_v2(
            options.get("task_id") or uuid(),
            self.task,
            args,
            self.kwargs,
            argsrepr=repr(args),
            kwargsrepr=repr(self.kwargs),
            **{name: options.get(name) for name in _HEADERS},
        )
        headers = {name: value for name, value in headers.items() if value is not None}
        routing = {"routing_key": options["queue"], "priority": options["priority"]}
        app.shared_producer.publish(body, headers=headers, **routing, **properties)
