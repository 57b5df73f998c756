"""Requests that litellm bridges to a Responses API store nothing, and have non-strict tools."""

from contextlib import aclosing, closing
from types import SimpleNamespace

import pytest
from aiohttp import web

from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Prompt, Role
from cortex_worker.llm.transports.litellm import _import_litellm
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.tools.spec import build_function_spec
from harness.web import WebServer
from tests.llm import mock_responses

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}  # `key` is optional.
TOOLS = [build_function_spec("read", "Reads.", PARAMETERS)]
USER_MESSAGE = {"role": "user", "content": "Go."}


@pytest.fixture
def api(monkeypatch):
    bodies = []

    async def handle_request(request):
        assert request.path.endswith("/responses")
        bodies.append(body := await request.json())
        reasoning = [item for item in body["input"] if item.get("type") == "reasoning"]
        if not all(item.get("encrypted_content") for item in reasoning):
            return web.json_response({"error": {"message": "Item not found."}}, status=404)
        return mock_responses.build_response(
            request.path, body, has_tool_call="tools" in body and len(bodies) == 1
        )

    async def send_prompt(model, prompt):
        provider, _, name = model.partition("/")
        default = {"provider": provider, "model": name, "base_url": server.url}
        config = CortexConfig(
            agent={"name": "a", "description": "d"},
            llm_access={"default": default | {"api_key_env_var": "TEST_KEY"}},
        )
        async with aclosing(Gateway(config, LocalPubSub(""))) as gateway:
            return await gateway.send_prompt(Caller("s", Role.TASK, "a"), prompt)

    monkeypatch.setenv("TEST_KEY", "key-of-the-test")
    with closing(WebServer(handle_request)) as server:
        yield SimpleNamespace(send_prompt=send_prompt, bodies=bodies, url=server.url)


def build_second_prompt(call_id, echo):
    call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": "{}"}}
    assistant = {"role": "assistant", "content": None, "tool_calls": [call], **echo}
    result = {"role": "tool", "tool_call_id": call_id, "content": "forty-two"}
    return Prompt([USER_MESSAGE, assistant, result], TOOLS)


@pytest.mark.parametrize(
    "model", ["openai/gpt-5-pro", "openai/responses/gpt-5.6", "azure/gpt-5-pro"]
)
async def test_tool_loop_replays_encrypted_reasoning(api, model):
    first_reply = await api.send_prompt(model, Prompt([USER_MESSAGE], TOOLS))
    second_reply = await api.send_prompt(
        model, build_second_prompt(first_reply.tool_calls[0].id, first_reply.echo)
    )

    assert second_reply.text == "All done."
    for body in api.bodies:
        assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
        assert [(tool["strict"], tool["parameters"]) for tool in body["tools"]] == [
            (False, PARAMETERS)
        ]
        assert "previous_response_id" not in body
    _, reasoning, call, result = api.bodies[1]["input"]
    assert reasoning == mock_responses.REASONING_ITEM
    assert "id" not in call and call["call_id"] == result["call_id"]


async def test_reasoning_item_without_encrypted_content_is_not_replayed(api):
    echo = {"reasoning_items": [mock_responses.REASONING_ITEM | {"encrypted_content": None}]}
    await api.send_prompt("openai/gpt-5-pro", build_second_prompt("c1", echo))

    [body] = api.bodies
    assert [item["type"] for item in body["input"][1:]] == ["function_call", "function_call_output"]


async def test_encrypted_reasoning_is_not_requested_from_a_non_reasoning_model(api):
    await api.send_prompt("openai/responses/gpt-4o", Prompt([USER_MESSAGE], TOOLS))
    assert api.bodies[0]["store"] is False and "include" not in api.bodies[0]


async def test_streamed_request_without_tools_is_not_stored(api):
    await api.send_prompt(
        "openai/responses/gpt-5.6", Prompt([USER_MESSAGE], on_text=lambda *_: None)
    )
    assert (api.bodies[0]["stream"], api.bodies[0]["store"]) == (True, False)


async def test_host_programs_request_is_unchanged(api):
    options = {"api_base": api.url, "api_key": "theirs", "tools": TOOLS}
    await _import_litellm().acompletion("openai/gpt-5-pro", [USER_MESSAGE], **options)
    assert "store" not in api.bodies[0]
