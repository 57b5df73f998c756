import base64
import json
from contextlib import closing

import pytest
from aiohttp import web
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.http_client.client import post_webhook
from cortex_worker.models.audit import AuditFilter
from cortex_worker.models.identity import Actor
from cortex_worker.models.webhooks import Delivery, Webhook
from cortex_worker.services import Services
from cortex_worker.webhooks import dispatcher as webhook_dispatcher
from harness.model import build_task
from harness.waiting import wait_until_async
from harness.web import WebServer
from tests.conftest import embedded_only

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
ALLOW_LOOPBACK = {"allowed_networks": ["127.0.0.0/8"]}


class WebhookReceiver(WebServer):
    def __init__(self):
        self.requests, self.statuses = [], []
        super().__init__(self._handle_request)

    async def _handle_request(self, request):
        self.requests.append((await request.read(), dict(request.headers)))
        status = self.statuses.pop(0) if self.statuses else 204
        return web.Response(status=status, headers={"Location": "/elsewhere"})


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("CORTEX_WEBHOOK_SECRET", SECRET)
    monkeypatch.setattr(webhook_dispatcher, "RETRY_SECONDS", (0.01, 0.01))
    with closing(WebhookReceiver()) as server:
        yield server


async def wait_for_delivery_outcome(agent, subject):
    async def get_delivery_outcome():
        audit_entries = (await agent.services.reports.ledger(AuditFilter(subject=subject))).data
        return audit_entries[0].action.startswith("webhook") and (
            audit_entries[0].action,
            audit_entries[0].detail["attempts"],
        )

    return await wait_until_async(get_delivery_outcome)


async def test_session_end_webhook_is_signed_and_retried_with_the_same_id(start_agent, receiver):
    receiver.statuses = [500, 307]
    agent = await start_agent(webhooks=ALLOW_LOOPBACK)
    session_id = await agent.submit_session(
        tasks=[build_task("t")], webhook_url=receiver.url, metadata={"k": "é"}
    )

    assert (
        await wait_for_delivery_outcome(agent, session_id) == ("webhook.delivered", 3)
        and len(receiver.requests) == 3
    )
    assert len({headers["webhook-id"] for _, headers in receiver.requests}) == 1
    body = Verifier(SECRET).verify(*receiver.requests[-1])
    assert (body["type"], body["data"]["session_id"]) == ("session.completed", session_id)
    assert await agent.execute_sql("SELECT * FROM outbox") == []


@pytest.mark.parametrize(("statuses", "expected_attempts"), [([410], 1), ([500] * 3, 3)])
@embedded_only
async def test_abandoned_delivery_is_recorded_in_the_ledger(
    start_agent, receiver, statuses, expected_attempts
):
    receiver.statuses = list(statuses)
    agent = await start_agent(workers=0, webhooks=ALLOW_LOOPBACK)
    session_id = await agent.submit_session(webhook_url=receiver.url)
    await agent.services.sessions.cancel(session_id)

    assert await wait_for_delivery_outcome(agent, session_id) == (
        "webhook.abandoned",
        expected_attempts,
    )


async def test_batch_sends_one_webhook_signed_with_its_users_secret(start_agent, receiver):
    agent = await start_agent(webhooks=ALLOW_LOOPBACK)
    agent.services = Services(agent.engine, Actor("token:1", "ana"))
    await wait_for_delivery_outcome(agent, await agent.submit_batch(3, webhook_url=receiver.url))
    [request] = receiver.requests

    body = Verifier(await agent.services.fleet.webhook_secret()).verify(*request)
    assert (body["type"], body["data"]["counts"]) == ("batch.completed", {"completed": 3})
    other_user_secret = await Services(agent.engine, Actor("token:2", "bob")).fleet.webhook_secret()
    for secret in (SECRET, other_user_secret):
        with pytest.raises(WebhookVerificationError):
            Verifier(secret).verify(*request)


@embedded_only
async def test_scheduled_run_that_fails_to_start_sends_a_webhook(start_agent, receiver):
    schedule_config = {
        "cron": "* * * * * *",
        "batch": {"file": "none.csv"},
        "webhook_url": receiver.url,
    }
    await start_agent(workers=0, webhooks=ALLOW_LOOPBACK, schedules={"job": schedule_config})
    body = json.loads((await wait_until_async(lambda: receiver.requests))[0][0])

    assert body["type"] == "schedule.failed" and "none.csv" in body["data"]["error"]["message"]


@embedded_only
async def test_loopback_and_unsigned_webhooks_are_rejected_by_default(
    start_agent, receiver, monkeypatch
):
    with pytest.raises(InvalidRequest, match="not a public address"):
        await (await start_agent(workers=0)).submit_session(webhook_url=receiver.url)
    monkeypatch.delenv("CORTEX_WEBHOOK_SECRET")
    with pytest.raises(InvalidRequest, match="CORTEX_WEBHOOK_SECRET"):
        await (await start_agent(workers=0, webhooks=ALLOW_LOOPBACK)).submit_session(
            webhook_url=receiver.url
        )


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
async def test_address_is_checked_again_at_connection_time(receiver, host):
    delivery = Delivery("id", "s", "u", Webhook(url=f"http://{host}:{receiver.port}/"), "{}")

    assert (
        "allowed_networks" in await post_webhook(delivery, SECRET, [], 5)
        and receiver.requests == []
    )
