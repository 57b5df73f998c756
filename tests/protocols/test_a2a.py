"""The agent as an A2A server, called by the official client."""

import asyncio
import sys
from uuid import uuid4

import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_message_text, new_data_part
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import Part
from a2a.types import TaskState as State
from a2a.utils import errors

from cortex_api.protocols.a2a import handler
from cortex_api.protocols.app import create_full_app
from cortex_worker.base.errors import ConfigError
from cortex_worker.models.sessions import SessionFilter
from harness.model import build_scores, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.api.conftest import get_status_and_error_code
from tests.conftest import embedded_only

pytestmark = embedded_only


def build_send_request(*parts, message_id=None, return_immediately=False, **fields):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    return types.SendMessageRequest(
        message=types.Message(
            message_id=message_id or uuid4().hex, role="ROLE_USER", parts=parts, **fields
        ),
        configuration=types.SendMessageConfiguration(return_immediately=return_immediately),
    )


async def connect_client(served, token="writer", streaming=False, path=""):
    config = ClientConfig(httpx_client=await served.create_http_client(token), streaming=streaming)
    return await create_client(served.url + path, config)


async def collect_responses(responses):
    """Return the task that a client assembles from `responses`, and the list of responses."""
    all_responses = [response async for response in responses]
    merged_task = types.Task()
    merged_task.CopyFrom(all_responses[0].task)
    for response in all_responses[1:]:
        if response.HasField("artifact_update"):
            append_artifact_to_task(merged_task, response.artifact_update)
        else:
            merged_task.status.CopyFrom(response.status_update.status)
    return merged_task, all_responses


async def send_message(client, *parts, **fields):
    return (await collect_responses(client.send_message(build_send_request(*parts, **fields))))[0]


def get_state_and_answer(task):
    return task.status.state, get_artifact_text(task.artifacts[0], "")


COMPLETED_RESULT = (State.TASK_STATE_COMPLETED, "The answer.")


@pytest.fixture(autouse=True)
def _one_task(model):
    model.plan = [build_task("a")]


async def test_a_task_completes_once_and_its_context_is_a_thread(start_agent_server, model):
    served = await start_agent_server()
    client = await connect_client(served)
    first = await send_message(
        client, "Report on Oslo.", new_data_part({"order": 7}), message_id="m"
    )
    duplicate = await send_message(
        client, "Report on Oslo.", new_data_part({"order": 7}), message_id="m"
    )
    second = await send_message(client, "Report on Rome.", context_id=first.context_id)

    assert get_state_and_answer(first) == get_state_and_answer(second) == COMPLETED_RESULT
    assert duplicate == first == await client.get_task(types.GetTaskRequest(id=first.id))
    assert len(model.get_calls("planner")) == 2
    assert 'Report on Oslo.\n{"order": 7}' in model.get_calls("planner")[1].text
    with pytest.raises(errors.InvalidParamsError, match="used by another message"):
        await send_message(client, "Something else.", message_id="m")
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=first.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await send_message(client, "More.", task_id=first.id)


async def test_a_client_of_the_older_version_is_served(start_agent_server):
    served = await start_agent_server(api={"public_url": "https://agents.example.com/"})
    http = await served.create_http_client()
    card = await A2ACardResolver(
        await served.create_http_client(None), f"{served.url}/a2a"
    ).get_agent_card()
    assert card.supported_interfaces.pop(0).url == "https://agents.example.com/a2a"
    card.supported_interfaces[0].url = f"{served.url}/a2a"

    client = await create_client(card, ClientConfig(httpx_client=http))
    assert get_state_and_answer(await send_message(client, "Report.")) == COMPLETED_RESULT


async def test_a_stream_ends_with_the_rewritten_answer(start_agent_server, model):
    model.queue_responses("synthesis", "A poor first draft.")
    model.queue_responses("validation", build_scores(0.1))
    client = await connect_client(await start_agent_server(), streaming=True)
    merged_task, all_responses = await collect_responses(
        client.send_message(build_send_request("Report."))
    )

    assert get_state_and_answer(merged_task) == COMPLETED_RESULT
    assert any(response.artifact_update.append for response in all_responses)
    assert "a: started" in [
        get_message_text(response.status_update.status.message) for response in all_responses
    ]


async def test_a_partial_session_is_a_failure_that_keeps_its_answer(start_agent_server, model):
    model.set_response("validation", build_scores(0.1))
    failed = await send_message(await connect_client(await start_agent_server()), "Report.")

    assert get_state_and_answer(failed) == (State.TASK_STATE_FAILED, "The answer.")
    assert get_message_text(failed.status.message).startswith("partial (validation_failed)")


async def test_a_resent_answer_does_not_answer_the_next_question(start_agent_server, model, tools):
    model.queue_responses(
        "a",
        build_tool_call("ask_user", question="Go on?", options=["yes", "no"]),
        build_tool_call("send"),
    )
    tool_servers = {"kit": {"permissions": {"ask": ["send"]}}}
    client = await connect_client(
        await start_agent_server(work={"human_in_loop": True}, tool_servers=tool_servers)
    )
    question = await send_message(client, "Report.")
    approval = await send_message(client, "yes", message_id="m", task_id=question.id)

    assert question.status.state == approval.status.state == State.TASK_STATE_INPUT_REQUIRED
    assert get_message_text(question.status.message) == "Go on? (yes / no)"
    assert await send_message(client, "yes", message_id="m", task_id=question.id) == approval
    with pytest.raises(errors.InvalidParamsError, match="invalid_answer"):
        await send_message(client, "Perhaps.", task_id=question.id)
    assert not tools.get_calls("send")
    assert (
        get_state_and_answer(await send_message(client, "approve", task_id=question.id))
        == COMPLETED_RESULT
    )
    assert len(tools.get_calls("send")) == 1


async def test_running_task_is_subscribed_to_and_cancelled(start_agent_server, model):
    hold = model.set_response("a", BlockedResponse())
    served = await start_agent_server()
    client, listener = (
        await connect_client(served),
        await connect_client(served, "reader", streaming=True),
    )
    task_id = (await send_message(client, "Report.", return_immediately=True)).id
    await wait_until_async(lambda: hold.blocked_count)
    stream = listener.subscribe(types.SubscribeToTaskRequest(id=task_id))
    assert (await anext(stream)).task.status.state == State.TASK_STATE_WORKING
    cancelled = await client.cancel_task(types.CancelTaskRequest(id=task_id))

    assert cancelled.status.state == State.TASK_STATE_CANCELED
    assert [response async for response in stream][-1].status_update.status == cancelled.status


async def test_input_files_are_accepted_and_output_files_are_returned(
    start_agent_server, model, monkeypatch
):
    model.queue_responses("a", build_tool_call("create_document", name="r é.md", content="# Sales"))
    served = await start_agent_server(work={"capability_hint": "document_generation"})
    client = await connect_client(served)
    completed_task = await send_message(
        client, "Report.", Part(raw=b"Sales fell.", media_type="text/plain")
    )
    monkeypatch.setattr(handler, "MAX_INLINE_BYTES", 1)
    [url_part] = (
        (await client.get_task(types.GetTaskRequest(id=completed_task.id))).artifacts[1].parts
    )

    assert "Sales fell." in model.get_calls("a")[0].text
    [inline_part] = completed_task.artifacts[1].parts
    assert (inline_part.filename, inline_part.raw) == ("r é.md", b"# Sales")
    assert (await (await served.create_http_client()).get(url_part.url)).content == b"# Sales"
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send_message(client, "Report.", Part(url=f"{served.url}/a.txt"))
    with pytest.raises(errors.InvalidParamsError, match="name"):
        await send_message(client, "Report.", Part(raw=b"x", filename="../a.txt"))


async def test_tokens_scopes_rate_limits_and_user_isolation_are_enforced(start_agent_server):
    served = await start_agent_server(workers=0)
    ana, ben = [
        await connect_client(served, await served.create_token(name)) for name in ("ana", "ben")
    ]
    chain = {"cortex/delegation_chain": ["ben", "agent:boss"]}
    task_id = (
        await send_message(ana, "Report.", message_id="m", return_immediately=True, metadata=chain)
    ).id

    assert (
        await send_message(ben, "Report.", message_id="m", return_immediately=True)
    ).id != task_id
    [ana_session] = (await served.agent.services.sessions.find(SessionFilter(user_id="ana"))).data
    assert (ana_session.session_id, ana_session.principal.principal_id) == (task_id, "agent:boss")
    exceptions = await asyncio.gather(
        ben.get_task(types.GetTaskRequest(id=task_id)),
        ben.cancel_task(types.CancelTaskRequest(id=task_id)),
        send_message(ben, "Yes.", task_id=task_id),
        return_exceptions=True,
    )
    assert {type(exception) for exception in exceptions} == {errors.TaskNotFoundError}

    async def post_rpc(token, method):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": task_id}}
        return await (await served.create_http_client(token)).post("/a2a", json=body)

    assert get_status_and_error_code(await post_rpc(None, "tasks/get")) == (401, "unauthorized")
    assert get_status_and_error_code(await post_rpc("reader", "tasks/cancel")) == (403, "forbidden")
    assert (await post_rpc("reader", "tasks/get")).json()["result"]["id"] == task_id
    limited_token = await served.create_token("cy", requests_per_minute=1)
    assert 429 in [(await post_rpc(limited_token, "tasks/get")).status_code for _ in range(3)]
    surrogate_body = (
        rb'{"jsonrpc": "2.0", "id": "\ud800", "method": "GetTask", "params": {"id": "a"}}'
    )
    for body in (b"{", b"[]", surrogate_body, b'{"jsonrpc": "2.0", "id": 1, "method": []}'):
        reply = await (await served.create_http_client()).post("/a2a", content=body)
        assert reply.json()["error"]["code"] in (-32700, -32600)


@pytest.mark.parametrize(
    ("module", "overrides"),
    [("a2a", {"agent": {"a2a": True}}), ("ag_ui", {"api": {"ag_ui": True}})],
)
async def test_missing_extra_is_named_in_the_error(start_agent, monkeypatch, module, overrides):
    engine = (await start_agent(workers=0, **overrides)).engine
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(ConfigError, match=rf"cortex-worker\[{module.replace('_', '-')}\]"):
        create_full_app(engine, {})
