"""Validates webhook URLs, derives signing secrets, and sends the deliveries in the outbox."""

import asyncio
import base64
import hmac
import logging
import os
import random
from contextlib import suppress

from cortex_worker.base.errors import InvalidRequest, Unavailable
from cortex_worker.config.schema import CortexConfig
from cortex_worker.engine import Engine
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor
from cortex_worker.models.webhooks import Delivery, Webhook, parse_host, require_allowed_host
from cortex_worker.webhooks import queries as webhook_queries
lazy from cortex_worker.http_client.client import post_webhook

log = logging.getLogger(__name__)
# The retry delays that Standard Webhooks recommends: a little over three days in total.
RETRY_SECONDS = (5, 300, 1800, 7200, 18_000, 36_000, 50_400, 72_000, 86_400)
TIMEOUT_SECONDS = 15
MAX_CONCURRENT_DELIVERIES = 200
HTTP_GONE = 410


def get_signing_secret(config: CortexConfig, user_id: str | None) -> str:
    """Return the secret derived for `user_id`, or the operator's secret if `user_id` is None."""
    env_var = config.webhooks.secret_env_var
    key = b""
    with suppress(ValueError):
        key = base64.b64decode(
            os.environ.get(env_var, "").strip().removeprefix("whsec_"), validate=True
        )
    if len(key) < 24:
        raise InvalidRequest(
            f"Webhooks are signed, so the operator must set {env_var} to at least 24 random "
            "bytes in base64: whsec_$(openssl rand -base64 32)",
            code="webhook_refused",
        )
    if user_id:
        key = hmac.digest(key, f"user:{user_id}".encode(), "sha256")
    return f"whsec_{base64.b64encode(key).decode()}"


def build_webhook(config: CortexConfig, actor: Actor, url: str | None) -> Webhook | None:
    if url is None:
        return None
    require_allowed_host(parse_host(url), config.webhooks.allowed_networks)
    get_signing_secret(config, actor.user_id)
    return Webhook(url=url, signer=actor.user_id)


class WebhookDispatcher:
    """Sends each delivery in its own asyncio task, so that a slow receiver blocks no other."""

    def __init__(self, engine: Engine) -> None:
        self._db, self._config = engine.db, engine.config
        self._delivery_tasks: set[asyncio.Task[None]] = set()

    async def start_due_deliveries(self) -> None:
        try:
            get_signing_secret(self._config, None)
        except InvalidRequest:
            return  # Leave the deliveries to a process that has the secret.
        capacity = MAX_CONCURRENT_DELIVERIES - len(self._delivery_tasks)
        for delivery in await webhook_queries.lease_due_deliveries(
            self._db, capacity, TIMEOUT_SECONDS * 2
        ):
            task = asyncio.create_task(self._attempt_delivery(delivery))
            self._delivery_tasks.add(task)
            task.add_done_callback(self._delivery_tasks.discard)

    async def _attempt_delivery(self, delivery: Delivery) -> None:
        secret = get_signing_secret(self._config, delivery.webhook.signer)
        status_or_error = await post_webhook(
            delivery, secret, self._config.webhooks.allowed_networks, TIMEOUT_SECONDS
        )
        is_delivered = isinstance(status_or_error, int) and 200 <= status_or_error < 300
        with suppress(Unavailable):  # The delivery is retried when its lease expires.
            if (
                is_delivered
                or status_or_error == HTTP_GONE
                or delivery.attempts > len(RETRY_SECONDS)
            ):
                action = "webhook.delivered" if is_delivered else "webhook.abandoned"
                subject_and_user = (delivery.subject, delivery.user_id)
                audit_entry = AuditEntry.from_actor(
                    SYSTEM_ACTOR,
                    action,
                    *subject_and_user,
                    answer=status_or_error,
                    attempts=delivery.attempts,
                )
                await webhook_queries.finish_delivery(self._db, delivery.id, audit_entry)
            else:
                delay_seconds = RETRY_SECONDS[delivery.attempts - 1] * random.uniform(0.9, 1.1)
                await webhook_queries.reschedule_delivery(self._db, delivery.id, delay_seconds)
        if not is_delivered:
            log.warning(
                "The webhook for %s was not delivered: %s", delivery.subject, status_or_error
            )

    async def close(self, should_flush: bool) -> None:
        """Cancel the deliveries in flight. If `should_flush`, first attempt all that are due.

        A short-lived command flushes, so that its sessions' webhooks are sent before it exits.
        """
        if should_flush:
            with suppress(Unavailable):
                await self.start_due_deliveries()
            await asyncio.gather(*self._delivery_tasks)
        for task in self._delivery_tasks:
            task.cancel()
        await asyncio.gather(*self._delivery_tasks, return_exceptions=True)
