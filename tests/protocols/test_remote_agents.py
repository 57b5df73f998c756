"""Handoffs to a remote agent served by the official A2A SDK or by another Cortex."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest
from a2a import types
from a2a.helpers import get_message_text
from starlette.responses import Response

from cortex_api.protocols.app import create_full_app
from cortex_worker.a2a_client import client, messages
from cortex_worker.a2a_client.client import RemoteAgentClient
from cortex_worker.base.errors import ConfigError, Outage
from cortex_worker.config.loader import load_config
from cortex_worker.config.tool_servers import RemoteAgent
from cortex_worker.models.sessions import SessionFilter
from harness.fleet import write_config
from harness.model import build_scores, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.api.conftest import SERVICE_TOKENS
from tests.conftest import embedded_only, fleet_only
from tests.protocols.conftest import serve_app
from tests.protocols.test_a2a import (
    COMPLETED_RESULT,
    connect_client,
    get_state_and_answer,
    send_message,
)
from tests.running_agent import RunningAgent, get_outcome

REMOTE_TASKS = [build_task("far", type="afar")]
TASK_TYPES = [{"name": "work"}, {"name": "afar", "agent": "analyst"}]


def build_remote_config(remote, **overrides):
    return {"remote_agents": {"analyst": remote.config | overrides}, "task_types": TASK_TYPES}


@embedded_only
async def test_handoff_retries_after_an_outage_and_relays_a_question(
    start_agent, model, remote, monkeypatch
):
    async def fail_first_request(request):
        return Response(status_code=503) if len(remote.requests) == 1 else None

    monkeypatch.setenv("ANALYST_TOKEN", "the-analysts-token")
    remote.intercept = fail_first_request
    remote.queue_responses("message", ("requires_input", "Which year?"))
    model.queue_responses("a", build_tool_call("ask_analyst", request="Analyse."))
    auth = {"type": "bearer", "token_env_var": "ANALYST_TOKEN"}
    agent = await start_agent(
        agent={"handoffs": ["analyst"]}, **build_remote_config(remote, auth=auth)
    )
    session_id = await agent.submit_session(
        tasks=[build_task("a")], files=[{"name": "own.txt", "content": b"Private."}]
    )

    assert (await agent.answer_question(session_id, "2026")).question == "Which year?"
    session = await agent.wait_for_session(session_id)
    assert get_outcome(session) == ("completed", None)
    assert model.get_calls("a")[1].results == ["Done afar."]
    assert (await agent.services.sessions.file(session_id, "a/-table.csv")).content == b"a,b"
    first, second = remote.messages
    assert [get_message_text(message) for message in remote.messages] == ["Analyse.", "2026"]
    assert second.task_id == first.task_id and len(first.parts) == 1 and not first.metadata
    assert {request.headers["authorization"] for request in remote.requests} == {
        "Bearer the-analysts-token"
    }


@embedded_only
async def test_remote_failure_unanswered_question_or_timeout_fails_the_local_task(
    start_agent, remote
):
    scripts = {
        "Fail": ("failed", "No data."),
        "Ask": ("requires_input", "Who?"),
        "Hang": BlockedResponse(),
    }
    remote.set_response(
        "message",
        lambda message: next(
            scripts[keyword] for keyword in scripts if keyword in get_message_text(message)
        ),
    )
    agent = await start_agent(**build_remote_config(remote, timeout_seconds=0.5))
    failed, needs_input, timed_out = await asyncio.gather(
        *(agent.run_session(keyword, REMOTE_TASKS, interaction_mode="rpc") for keyword in scripts)
    )

    for session, expected_message in [
        (failed, "No data."),
        (needs_input, "Who?"),
        (timed_out, "timeout_seconds"),
    ]:
        assert (
            session.tasks[0].error.code == "remote_agent_failed"
            and expected_message in session.error.message
        )
    assert len(remote.messages) == 3
    remote.clear_responses()
    assert (await agent.resume_session(failed)).node_outputs == {"far": "Done afar."}
    await wait_until_async(lambda: len(set(remote.cancelled)) == 2)


@embedded_only
async def test_pending_handoff_uses_no_worker_slot_and_cancellation_propagates(start_agent, remote):
    hold = remote.queue_responses("message", BlockedResponse())
    agent = await start_agent(workers=0, **build_remote_config(remote, send_files=True))
    await agent.add_worker(concurrency=1)
    session_id = await agent.submit_session(
        tasks=REMOTE_TASKS, files=[{"name": "a.txt", "content": b"Sales."}]
    )
    await wait_until_async(lambda: hold.blocked_count)

    assert (await agent.run_session(tasks=[build_task("a")], user_id="ben")).status == "completed"
    cancelled = await agent.services.sessions.cancel(session_id)
    await wait_until_async(lambda: remote.cancelled == [remote.messages[0].task_id])
    assert remote.messages[0].parts[1].raw == b"Sales."
    assert (await agent.resume_session(cancelled)).status == "completed"


@embedded_only
async def test_http_401_or_a_card_with_another_origin_fails_the_task(start_agent, remote, tools):
    async def reject_request(request):
        return Response(status_code=401)

    agent = await start_agent(**build_remote_config(remote))
    remote.card.supported_interfaces[0].url = tools.server.url
    wrong_origin = await agent.run_session(tasks=REMOTE_TASKS)
    remote.intercept = reject_request
    unauthorized = await agent.run_session(tasks=REMOTE_TASKS)

    assert (
        wrong_origin.tasks[0].error.code
        == unauthorized.tasks[0].error.code
        == "remote_agent_refused"
    )
    assert (
        tools.server.url in wrong_origin.error.message and "HTTP 401" in unauthorized.error.message
    )


def test_message_parts_are_newline_separated_and_artifact_parts_concatenated():
    parts = [types.Part(text="12"), types.Part(text="3"), types.Part(url="u", filename="f")]
    completed_status = types.TaskStatus(state=types.TaskState.TASK_STATE_COMPLETED)
    streamed = types.Task(status=completed_status, artifacts=[types.Artifact(parts=parts)])

    assert messages.parse_reply(types.Message(parts=parts)).answer == "12\n3\nf: u"
    assert messages.parse_task(streamed, is_cortex=False).answer == "123\nf: u"


async def test_http_429_raises_an_outage_with_retry_after(remote):
    async def rate_limit_request(request):
        return Response(status_code=429, headers={"Retry-After": "7"})

    remote.intercept = rate_limit_request
    async with aclosing(RemoteAgentClient("analyst", RemoteAgent(**remote.config))) as client:
        with pytest.raises(Outage) as raised:
            await client.ensure_client()
    assert raised.value.retry_after == 7


@embedded_only
@pytest.mark.parametrize("status", [303, 400, 404, 408, 429, 500, 503])
async def test_message_is_not_resent_after_an_http_error(start_agent, remote, status):
    async def fail_messages(request):
        return Response(status_code=status) if request.method == "POST" else None

    remote.intercept = fail_messages
    session = await (await start_agent(**build_remote_config(remote))).run_session(
        tasks=REMOTE_TASKS
    )

    assert session.tasks[0].error.code == "tool_outcome_unknown"
    assert f"HTTP {status}" in session.tasks[0].error.message
    assert [request.method for request in remote.requests].count("POST") == 1


@embedded_only
async def test_oversized_reply_to_a_message_is_an_unknown_outcome(start_agent, remote, monkeypatch):
    async def send_oversized_reply(request):
        return Response(" " * 20_000) if request.method == "POST" else None

    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 10_000)
    remote.intercept = send_oversized_reply
    session = await (await start_agent(**build_remote_config(remote))).run_session(
        tasks=REMOTE_TASKS
    )

    assert session.tasks[0].error.code == "tool_outcome_unknown"


@embedded_only
async def test_oversized_reply_is_rejected(start_agent, remote, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 100)
    session = await (await start_agent(**build_remote_config(remote))).run_session(
        tasks=REMOTE_TASKS
    )

    assert session.tasks[0].error.code == "too_large"


def test_remote_agent_name_cannot_duplicate_a_local_agent_name(tmp_path, model):
    remote_agents = {"tester": {"url": "https://example.com", "description": ""}}
    with pytest.raises(
        ConfigError, match=r"cortex.yaml:\d+: remote_agents.tester: duplicate agent name"
    ):
        load_config(write_config(tmp_path, model, remote_agents=remote_agents))


@embedded_only
async def test_remote_cortex_receives_the_principal_and_its_partial_answer_is_kept(
    start_agent, model, tools, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "writer")
    model.plan = [build_task("a", instruction="Call send.")]
    model.set_response("validation", build_scores(0.1))
    (directory := tmp_path / "other").mkdir()
    remote_agent_config = {"name": "Analyst", "a2a": True}
    path = write_config(
        directory,
        model,
        tools,
        agent=remote_agent_config,
        tool_servers={"kit": {"permissions": {"ask": ["send"]}}},
    )
    async with AsyncExitStack() as stack:
        remote_cortex = await RunningAgent.open(stack, path, {}, 1)
        url = await stack.enter_async_context(
            serve_app(create_full_app(remote_cortex.engine, SERVICE_TOKENS))
        )
        analyst = {
            "url": url,
            "description": "",
            "auth": {"type": "bearer", "token_env_var": "TOKEN"},
        }
        agent = await start_agent(remote_agents={"analyst": analyst}, task_types=TASK_TYPES)
        session_id = await agent.submit_session("Report.", REMOTE_TASKS, user_id="ana")
        approval, session = (
            await agent.answer_question(session_id, "yes"),
            await agent.wait_for_session(session_id),
        )
        [remote_session] = (await remote_cortex.services.sessions.find(SessionFilter())).data

    assert (approval.kind, approval.tool, len(tools.get_calls("send"))) == ("approval", "send", 1)
    assert (remote_session.user_id, remote_session.principal.principal_id) == (
        "ana",
        "agent:tester",
    )
    assert session.status == "partial" and session.node_outputs["far"].endswith("The answer.")


@fleet_only
async def test_a_killed_worker_loses_no_task_and_sends_none_twice(
    start_agent_server, fleet, model, remote
):
    """One message was confirmed before the kill, and one was not."""
    model.plan, working_hold, unconfirmed_hold = (
        REMOTE_TASKS,
        remote.queue_responses("message", BlockedResponse("Done afar.")),
        BlockedResponse(None),
    )
    served = await start_agent_server(workers=0, **build_remote_config(remote))
    client, sessions = await connect_client(served), served.agent.services.sessions
    worker_to_kill = await asyncio.to_thread(fleet.add_worker)
    session_id = (await send_message(client, "Report.", return_immediately=True)).id
    await wait_until_async(
        lambda: served.agent.execute_sql("SELECT 1 FROM steps WHERE state = 'awaiting'")
    )

    async def hold_messages(request):
        is_message = int(request.headers.get("content-length", 0)) > 200
        return await unconfirmed_hold(None) if is_message else None

    remote.intercept = hold_messages
    unconfirmed_session_id = await served.agent.submit_session(tasks=REMOTE_TASKS)
    await wait_until_async(lambda: unconfirmed_hold.blocked_count)
    worker_to_kill.kill_group()
    working_hold.release()
    await served.agent.add_worker()
    (
        await served.agent.wait_for_session(session_id),
        await served.agent.wait_for_session(unconfirmed_session_id),
    )
    # A second API server.
    async with serve_app(create_full_app(served.agent.engine, SERVICE_TOKENS)) as served.url:
        completed_task = await (await connect_client(served)).get_task(
            types.GetTaskRequest(id=session_id)
        )

    assert get_state_and_answer(completed_task) == COMPLETED_RESULT
    assert (await sessions.get(unconfirmed_session_id)).tasks[
        0
    ].error.code == "tool_outcome_unknown"
    assert (len(remote.messages), unconfirmed_hold.call_count) == (1, 1)
