from contextlib import AsyncExitStack, aclosing
from email.utils import formatdate
from time import time

import pytest
from aiohttp import web

from cortex_worker.base.errors import ConfigError, CortexError, Outage
from cortex_worker.config.loader import load_config
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Prompt, Role
from cortex_worker.pubsub.base import LocalPubSub
from harness.fleet import write_config
from harness.model import Disconnect, HttpErrorReply, ScriptedReply, StreamedReply

PROMPT = Prompt([{"role": "user", "content": "Hello."}])
STREAMED_PROMPT = PROMPT._replace(on_text=lambda *_: None)
TASK_CALLER = Caller("s", Role.TASK, "a")


@pytest.fixture
async def open_gateway(tmp_path, model):
    async with AsyncExitStack() as stack:

        async def open_gateway(**llm_access):
            config = load_config(write_config(tmp_path, model, llm_access=llm_access))
            return await stack.enter_async_context(aclosing(Gateway(config, LocalPubSub(""))))

        yield open_gateway


@pytest.fixture(params=["local", "hosted_vllm"], ids=["direct", "litellm"])
async def gateway(request, open_gateway):
    return await open_gateway(default={"provider": request.param})


@pytest.mark.parametrize(
    "response",
    [
        HttpErrorReply(429),
        HttpErrorReply(500),
        HttpErrorReply(529),
        Disconnect(),
        StreamedReply([{"content": "Half"}]),
        StreamedReply([{"content": "Half"}], finish_reason="error"),
        StreamedReply([]),
    ],
    ids=repr,
)
async def test_transient_failure_raises_outage_after_one_request(gateway, model, response):
    model.set_response("a", response)
    with pytest.raises(Outage):
        await gateway.send_prompt(TASK_CALLER, STREAMED_PROMPT)
    assert len(model.calls) == 1


async def test_interrupted_non_streamed_reply_raises_outage(gateway, model):
    model.set_response("a", ScriptedReply("Half", finish_reason="error"))
    with pytest.raises(Outage):
        await gateway.send_prompt(TASK_CALLER, PROMPT)


@pytest.mark.parametrize("status", [400, 401, 404])
async def test_client_error_is_not_retryable_and_names_the_key_variable(gateway, model, status):
    model.set_response("a", HttpErrorReply(status))
    with pytest.raises(CortexError, match=r"/stand-in answered 40.*_API_KEY") as raised:
        await gateway.send_prompt(TASK_CALLER, PROMPT)
    assert not isinstance(raised.value, Outage) and len(model.calls) == 1


async def test_retry_after_is_parsed_as_seconds_or_as_a_date(gateway, model):
    for value in ("120", formatdate(time() + 120, usegmt=True)):
        model.queue_responses("a", HttpErrorReply(503, headers={"Retry-After": value}))
        with pytest.raises(Outage) as raised:
            await gateway.send_prompt(TASK_CALLER, PROMPT)
        assert 60 < raised.value.retry_after <= 120


async def test_outage_uses_the_shortest_retry_after_among_fallbacks(open_gateway, model):
    fallback_config = {"provider": "local", "model": "spare", "base_url": model.config["base_url"]}
    gateway = await open_gateway(
        default={"fallbacks": ["spare"]}, providers={"spare": fallback_config}
    )
    model.queue_responses(
        "a",
        *(
            HttpErrorReply(503, headers={"Retry-After": retry_after})
            for retry_after in ("3600", "2")
        ),
    )
    with pytest.raises(Outage) as raised:
        await gateway.send_prompt(TASK_CALLER, PROMPT)
    assert raised.value.retry_after == 2


async def test_parallel_calls_streamed_with_one_index_keep_their_own_arguments(gateway, model):
    def build_delta(arguments, call_id=None):
        function = {"arguments": arguments} | ({"name": "read"} if call_id else {})
        return {
            "tool_calls": [{"index": 0, "id": call_id, "type": "function", "function": function}]
        }

    deltas = [
        build_delta('{"k"', "one"),
        build_delta(": 1}"),
        build_delta("", "two"),
        build_delta('{"k": 2}'),
    ]
    model.set_response("a", StreamedReply(deltas, "tool_calls"))
    reply = await gateway.send_prompt(TASK_CALLER, STREAMED_PROMPT)

    assert [(call.id, call.arguments) for call in reply.tool_calls] == [
        ("one", '{"k": 1}'), ("two", '{"k": 2}')
    ]  # fmt: skip


@pytest.mark.parametrize(
    "body", ["<html>Gateway</html>", "[]", '{"error": {"message": "no"}}', "{}"]
)
async def test_http_200_without_a_completion_raises_outage(open_gateway, model, body):
    model.set_response("a", web.Response(text=body))
    with pytest.raises(Outage):
        await (await open_gateway()).send_prompt(TASK_CALLER, PROMPT)


async def test_each_role_has_its_model_and_falls_back_in_order(open_gateway, model):
    providers = {name: model.config | {"model": name} for name in ("spare", "last", "big")}
    default = {"fallbacks": ["spare", "last"], "prices": {"input": 1, "output": 1}}
    providers["last"]["prices"] = {"input": 2, "output": 10}
    gateway = await open_gateway(default=default, providers=providers, roles={"planner": "big"})
    model.queue_responses("a", HttpErrorReply(503), HttpErrorReply(401))
    reply = await gateway.send_prompt(TASK_CALLER, PROMPT)
    await gateway.send_prompt(Caller("s", Role.PLANNER, None), PROMPT)
    await gateway.send_prompt(TASK_CALLER, PROMPT, provider="spare")

    assert [call.body["model"] for call in model.calls] == [
        "stand-in",
        "spare",
        "last",
        "big",
        "spare",
    ]
    assert reply.spend.model == "local/last"
    assert reply.spend.cost_usd == pytest.approx((70 * 2 + 30 * 10) / 1e6)


async def test_response_format_is_omitted_after_the_server_rejects_it(open_gateway, model):
    model.queue_responses(
        "a", HttpErrorReply(400, "response_format is not supported"), ScriptedReply("{}")
    )
    gateway, prompt = await open_gateway(), PROMPT._replace(schema={"type": "object"})
    await gateway.send_prompt(TASK_CALLER, prompt)
    await gateway.send_prompt(TASK_CALLER, prompt)

    assert ["response_format" in call.body for call in model.calls] == [True, False, False]


def echo_request(request):
    return request["messages"][0]["content"] + request["extra_headers"]["X-Cortex-Task"]


async def test_custom_function_is_used_as_a_provider(open_gateway):
    gateway = await open_gateway(
        default={"provider": "custom", "function": f"{__name__}.echo_request"}
    )

    assert (await gateway.send_prompt(TASK_CALLER, STREAMED_PROMPT)).text == "Hello.a"


@pytest.mark.parametrize(
    ("provider", "variable"),
    [("anthropic", "ANTHROPIC"), ("grok", "XAI"), ("azure_ai", "AZURE"), ("mistral", "MISTRAL")],
)
async def test_missing_api_key_error_names_the_variable(open_gateway, provider, variable):
    with pytest.raises(ConfigError, match=f"^Set {variable}_API_KEY to your {provider} API key.$"):
        await open_gateway(default={"provider": provider, "base_url": None})


async def test_misspelt_provider_is_rejected_at_startup(open_gateway):
    with pytest.raises(ConfigError, match="did you mean 'anthropic'"):
        await (await open_gateway(default={"provider": "antropic"})).prepare_transports()
