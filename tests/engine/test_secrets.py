import json
import sqlite3

import pytest
from cryptography.fernet import Fernet

from cortex_worker.base.errors import ConfigError
from cortex_worker.db.tables import metadata
from harness.model import HttpErrorReply, build_scores, build_task, build_tool_call
from harness.servers import execute_sql
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import fleet_only
from tests.running_agent import get_outcome

ENCRYPTED_HISTORY = {"encryption_enabled": True}


def dump_database(urls):
    queries = [f"SELECT * FROM {table}" for table in metadata.tables]
    if urls:
        return repr([execute_sql(urls["database_url"], query) for query in queries])
    connection = sqlite3.connect("cortex_storage/cortex.db")
    return repr([connection.execute(query).fetchall() for query in queries])


async def test_encryption_stores_no_user_text_as_plaintext(
    start_agent, model, tools, urls, monkeypatch
):
    # Standard base64, as from OpenSSL.
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", "+/" * 21 + "A=")
    model.plan = [build_task("a", instruction="PRIVATE"), build_task("b")]
    model.queue_responses(
        "a",
        build_tool_call("read", key="PRIVATE"),
        build_tool_call("ask_user", question="PRIVATE?"),
        "PRIVATE",
    )
    model.set_response("b", HttpErrorReply(400, "PRIVATE"))
    model.set_response("synthesis", "PRIVATE")
    model.set_response("validation", build_scores(feedback="PRIVATE"))
    agent = await start_agent(history=ENCRYPTED_HISTORY, work={"human_in_loop": True})
    session_id = await agent.submit_session("PRIVATE", metadata={"note": "PRIVATE"})
    await agent.wait_for_question(session_id)
    assert "PRIVATE" not in dump_database(urls)
    await agent.answer_question(session_id, "PRIVATE")

    assert (await agent.wait_for_session(session_id)).response == "PRIVATE"
    assert session_id in dump_database(urls) and "PRIVATE" not in dump_database(urls)


async def test_keys_can_be_rotated_and_a_missing_key_is_reported(start_agent, monkeypatch):
    old_key, new_key = (Fernet.generate_key().decode() for _ in range(2))

    async def start_with_keys(keys):
        monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", keys)
        return await start_agent(workers=0, history=ENCRYPTED_HISTORY)

    plaintext_session_id = await (await start_agent(workers=0)).submit_session("plain")
    encrypted_session_id = await (await start_with_keys(old_key)).submit_session("sealed")
    services = (await start_with_keys(f"{new_key}, {old_key}")).services
    assert [
        (await services.sessions.get(session_id)).request
        for session_id in (plaintext_session_id, encrypted_session_id)
    ] == ["plain", "sealed"]
    with pytest.raises(ConfigError, match="key that this process does not have"):
        await (await start_with_keys(new_key)).services.sessions.get(encrypted_session_id)
    with pytest.raises(ConfigError, match="openssl rand"):
        await start_with_keys("too short")


async def test_api_key_is_redacted_from_errors_and_tool_output_is_unchanged(
    start_agent, model, tools, urls, monkeypatch
):
    monkeypatch.setenv("MY_CREDS", "sk-very-secret")
    tool_output = '{"next": "https://example.com/?page_token=abc123&api_key=def456"}'
    tools.queue_responses("read", tool_output)
    tools.queue_responses(
        "send", {"content": [{"type": "text", "text": "bad sk-very-secret"}], "isError": True}
    )
    model.queue_responses(
        "a",
        build_tool_call("read"),
        build_tool_call("send"),
        HttpErrorReply(401, "Wrong key: sk-very-secret"),
    )
    agent = await start_agent(llm_access={"default": {"api_key_env_var": "MY_CREDS"}})
    session = await agent.run_session(tasks=[build_task("a")])

    assert get_outcome(session) == ("failed", "tasks_failed") and len(model.calls) == 3
    assert "local/stand-in" in session.error.message and "MY_CREDS" in session.error.message
    assert model.calls[0].headers["Authorization"] == "Bearer sk-very-secret"
    assert model.calls[1].results == [tool_output]
    assert "sk-very-secret" not in dump_database(urls)


@fleet_only
async def test_encryption_covers_the_events_on_redis(start_agent, model, redis, monkeypatch):
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", (key := Fernet.generate_key()).decode())
    hold = model.set_response("synthesis", BlockedResponse("PRIVATE"))
    agent, published_events = await start_agent(history=ENCRYPTED_HISTORY), []
    with redis.client.pubsub(ignore_subscribe_messages=True) as pubsub:
        pubsub.psubscribe("cortex:events:*")
        session_id = await agent.submit_session(tasks=[build_task("a", instruction="PRIVATE")])
        async with agent.engine.pubsub.subscribe("ends", session_id) as inbox:
            await inbox.take_all()  # Redis has confirmed the subscription.
            hold.release()
            [end_event] = await inbox.take_all()

        def has_session_ended():
            while message := pubsub.get_message():
                published_events.append(json.loads(message["data"]))
            return published_events and published_events[-1]["type"] == "session_end"

        await wait_until_async(has_session_ended)

    decrypted_events = [
        json.loads(Fernet(key).decrypt(event["sealed"])) for event in published_events
    ]
    assert "PRIVATE" not in str(published_events) and "PRIVATE" in str(decrypted_events)
    assert (end_event.status, end_event.id) == ("completed", published_events[-1]["id"])
