"""Each provider family, through litellm, against a loopback server that uses its wire format."""

import json
from contextlib import aclosing, closing
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from cortex_worker.agents.react.transcript import Transcript
from cortex_worker.base.errors import Outage
from cortex_worker.config.models import ModelConfig
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.catalogue import TokenUsage, look_up_models
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Prompt, Role
from cortex_worker.llm.transports.litellm import _import_litellm
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.tools.spec import build_function_spec
from harness.web import WebServer
from tests.llm import mock_responses

API_KEY = "key-of-the-test"
CALLER = Caller("session", Role.TASK, "a")
TOOLS = [build_function_spec("read", "Reads.", {"type": "object"})]


class ProviderFamily(NamedTuple):
    provider: str
    model: str
    build_response: object
    path: str
    key_header: str
    tool_result_field: str  # The request field that identifies a tool result.


CLAUDE, NOVA = "claude-sonnet-4-6", "amazon.nova-pro-v1:0"
CHAT_COMPLETIONS_FIELDS = ("/chat/completions", "authorization", "tool_call_id")
FAMILIES = [
    ProviderFamily(
        "openai", "gpt-4o", mock_responses.build_openai_response, *CHAT_COMPLETIONS_FIELDS
    ),
    ProviderFamily(
        "grok", "grok-4", mock_responses.build_openai_response, *CHAT_COMPLETIONS_FIELDS
    ),
    ProviderFamily(
        "mistral",
        "mistral-large-latest",
        mock_responses.build_openai_response,
        *CHAT_COMPLETIONS_FIELDS,
    ),
    ProviderFamily(
        "deepseek", "deepseek-chat", mock_responses.build_openai_response, *CHAT_COMPLETIONS_FIELDS
    ),
    ProviderFamily(
        "azure_ai", "Phi-4", mock_responses.build_openai_response, *CHAT_COMPLETIONS_FIELDS
    ),
    ProviderFamily(
        "azure",
        "gpt-4o",
        mock_responses.build_openai_response,
        "/deployments/gpt-4o/",
        "api-key",
        "tool_call_id",
    ),
    ProviderFamily(
        "anthropic",
        CLAUDE,
        mock_responses.build_anthropic_response,
        "/v1/messages",
        "x-api-key",
        "tool_use_id",
    ),
    ProviderFamily(
        "anthropic_compatible",
        "m",
        mock_responses.build_anthropic_response,
        "/messages",
        "x-api-key",
        "tool_use_id",
    ),
    ProviderFamily(
        "gemini",
        "gemini-2.5-pro",
        mock_responses.build_gemini_response,
        "enerateContent",
        "x-goog-api-key",
        "function_response",
    ),
    ProviderFamily(
        "bedrock",
        NOVA,
        mock_responses.build_bedrock_response,
        "/converse",
        "authorization",
        "toolResult",
    ),
]


@pytest.fixture(params=FAMILIES, ids=lambda family: family.provider)
async def endpoint(request, monkeypatch):
    family, state = request.param, SimpleNamespace(requests=[], is_complete=True)

    async def handle_request(request):
        body = await request.json()
        state.requests.append((request.path, request.headers, json.dumps(body)))
        is_streamed = bool(body.get("stream")) or "stream" in request.path.lower()
        return family.build_response(
            len(state.requests) == 1 and state.is_complete, is_streamed, state.is_complete
        )

    for name in ("TEST_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, API_KEY)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with closing(WebServer(handle_request)) as server:
        model = {"provider": family.provider, "model": family.model, "base_url": server.url}
        model |= {} if family.provider == "bedrock" else {"api_key_env_var": "TEST_KEY"}
        model |= {"api_version": "2024-10-21"} if family.provider == "azure" else {}
        agent = {"name": "a", "description": "d"}
        config = CortexConfig.model_validate({"agent": agent, "llm_access": {"default": model}})
        async with aclosing(Gateway(config, LocalPubSub(""))) as gateway:
            state.family, state.gateway, state.config = family, gateway, config
            yield state


@pytest.mark.parametrize("is_streamed", [False, True], ids=["plain", "streamed"])
async def test_tool_call_and_result_round_trip(endpoint, is_streamed):
    text_chunks, config = [], endpoint.config
    template_variables = {
        "agent": config.agent,
        "type": config.task_types[0],
        "has_tools": True,
        "has_item": False,
        "missing": [],
    }
    transcript = Transcript({"request": "Go.", "instruction": "Read."}, [], **template_variables)

    async def send_transcript():
        on_text = (lambda _, text_chunk: text_chunks.append(text_chunk)) if is_streamed else None
        messages, _, grows = transcript.fit_messages(9999)
        return await endpoint.gateway.send_prompt(
            CALLER, Prompt(messages, TOOLS, None, on_text, is_cacheable=grows)
        )

    first_reply = await send_transcript()
    [call] = first_reply.tool_calls
    transcript.add_calls(first_reply, ["forty-two"])
    second_reply = await send_transcript()

    assert (call.name, json.loads(call.arguments)) == ("read", mock_responses.ARGUMENTS)
    assert (second_reply.text, second_reply.finish_reason) == ("All done.", "stop")
    assert text_chunks == mock_responses.TEXT_CHUNKS * is_streamed
    assert (second_reply.spend.prompt_tokens, second_reply.spend.completion_tokens) == (70, 30)
    path, headers, body = endpoint.requests[1]
    assert endpoint.family.path in path and API_KEY in headers[endpoint.family.key_header]
    assert (headers["X-Cortex-Session"], headers["X-Cortex-Task"]) == ("session", "a")
    assert endpoint.family.tool_result_field in body and "forty-two" in body
    if endpoint.family.provider in ("anthropic", "gemini") and not is_streamed:
        assert "SIGNED" in body  # Reasoning models reject a turn without its signature.
    transcript.add_user_message("Take another way.")
    await send_transcript()
    has_cache_control = ['"cache_control"' in body for _, _, body in endpoint.requests]
    assert has_cache_control == [False, False, endpoint.family.provider == "anthropic"]


async def test_truncated_stream_raises_outage(endpoint):
    endpoint.is_complete = False
    with pytest.raises(Outage):
        prompt = Prompt([{"role": "user", "content": "Go."}], on_text=lambda *_: None)
        await endpoint.gateway.send_prompt(CALLER, prompt)
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", "gpt-5.5"), ("anthropic", CLAUDE), ("gemini", "gemini-2.5-pro"), ("bedrock", NOVA)],
)
@pytest.mark.parametrize("prompt_tokens", [5000, 300_000])
def test_costs_match_litellm(provider, model, prompt_tokens):
    litellm = _import_litellm()
    cached_tokens = 0 if provider == "bedrock" else 1000
    details = {"cached_tokens": cached_tokens}
    usage = litellm.Usage(
        prompt_tokens=prompt_tokens, completion_tokens=500, prompt_tokens_details=details
    )
    expected_costs = litellm.cost_per_token(model, custom_llm_provider=provider, usage_object=usage)
    model_info = look_up_models({"m": ModelConfig(provider=provider, model=model)})["m"]

    assert model_info.compute_cost(TokenUsage(prompt_tokens, 500, cached_tokens)) == pytest.approx(
        sum(expected_costs)
    )
