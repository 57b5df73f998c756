"""Provider-specific error responses, finish reasons and token counts."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing, closing
from datetime import datetime

import pytest
from aiohttp import ClientTimeout, web

from cortex_worker.agents.context import retry_with_smaller_prompt
from cortex_worker.base.errors import AttemptFailed, CortexError, Outage
from cortex_worker.config.models import ModelConfig
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm import catalogue
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.reply_builder import ReplyBuilder
from cortex_worker.llm.request import Caller, ContextExceeded, Prompt, Role
from cortex_worker.llm.transports import direct
from cortex_worker.models.budgets import Spend
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.tools.spec import build_function_spec
from harness.web import WebServer
from tests.llm import mock_responses

CALLER = Caller("s", Role.TASK, "a")
PROMPT = Prompt([{"role": "user", "content": "Hello."}])
STREAMED_PROMPT = PROMPT._replace(on_text=lambda *_: None)
LOCAL, GPT, CLAUDE = "local/m", "openai/gpt-5.6", "anthropic/claude-sonnet-5-5"
GEMINI, NOVA = "gemini/gemini-2.5-pro", "bedrock/amazon.nova-pro-v1:0"
QUOTA_EXHAUSTED, CONTEXT_EXCEEDED, OUTAGE = (
    "provider_quota_exhausted",
    "context_exceeded",
    "provider_unavailable",
)


@pytest.fixture(scope="module")
def server():
    async def handle_request(request):
        server.bodies.append(body := await request.json() if request.can_read_body else None)
        return server.build_response(request.path, body)

    with closing(WebServer(handle_request)) as server:
        yield server


@pytest.fixture(scope="module")
def catalogue_entries():
    return catalogue._load_catalogue()


@pytest.fixture
async def open_gateway(server, catalogue_entries, monkeypatch):
    # Cached, because loading the catalogue is slow.
    monkeypatch.setattr(catalogue, "_load_catalogue", lambda: catalogue_entries)
    for name, value in (mock_responses.AWS_ENVIRONMENT | {"TEST_KEY": "made-up"}).items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:

        async def open_gateway(name, build_response):
            server.build_response, server.bodies = build_response, []
            model = dict(zip(("provider", "model"), name.split("/"), strict=True))
            model["base_url"] = server.url
            model |= {} if name == NOVA else {"api_key_env_var": "TEST_KEY"}
            agent = {"name": "a", "description": "d"}
            config = CortexConfig.model_validate({"agent": agent, "llm_access": {"default": model}})
            return await stack.enter_async_context(aclosing(Gateway(config, LocalPubSub(""))))

        yield open_gateway


def build_error_responder(status, headers=None, **error):
    error = {"message": "No."} | error
    return lambda *_: web.json_response({"error": error}, status=status, headers=headers)


def build_replacing_responder(old, new):
    def build_response(path, body):
        default_response = mock_responses.build_response(path, body)
        assert old.encode() in default_response.body
        text = default_response.body.replace(old.encode(), new.encode())
        return web.Response(body=text, content_type=default_response.content_type)

    return build_response


def build_gemini_quota_error(quota_id):
    return {"details": [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "26s"}]}


@pytest.mark.parametrize(
    ("name", "status", "error", "expected_code"),
    [
        (
            GPT,
            429,
            {"type": "insufficient_quota", "code": "credit_balance_exhausted"},
            QUOTA_EXHAUSTED,
        ),
        (CLAUDE, 429, {"details": {"error_code": "enforced_spend_limit_reached"}}, QUOTA_EXHAUSTED),
        (
            CLAUDE,
            400,
            {"message": "Your credit balance is too low to access the API."},
            QUOTA_EXHAUSTED,
        ),
        (
            GEMINI,
            429,
            build_gemini_quota_error("GenerateRequestsPerDayPerProjectPerModel"),
            QUOTA_EXHAUSTED,
        ),
        ("deepseek/deepseek-v4-pro", 402, {}, QUOTA_EXHAUSTED),
        (
            "grok/grok-4.5",
            429,
            {"message": "Your team has used all available credits."},
            QUOTA_EXHAUSTED,
        ),
        (LOCAL, 429, {"type": "insufficient_quota", "message": "error-code#token-limit"}, OUTAGE),
        (NOVA, 424, {}, OUTAGE),
        (CLAUDE, 413, {"type": "request_too_large"}, CONTEXT_EXCEEDED),
        (LOCAL, 413, {}, CONTEXT_EXCEEDED),
        (
            GPT,
            429,
            {"message": "Request too large for gpt-5.6 on tokens per min."},
            CONTEXT_EXCEEDED,
        ),
        (
            "grok/grok-4.5",
            400,
            {"message": "This model's maximum prompt length is 9."},
            CONTEXT_EXCEEDED,
        ),
        ("grok/grok-4.5", 400, {"message": "Incorrect API key provided."}, "provider_auth_failed"),
        (LOCAL, 200, {"code": "400"}, "provider_refused"),
    ],
)
async def test_error_response_is_classified_by_its_cause(
    open_gateway, server, name, status, error, expected_code
):
    with pytest.raises(CortexError) as raised:
        await (await open_gateway(name, build_error_responder(status, **error))).send_prompt(
            CALLER, PROMPT
        )
    # A listed model's default max_tokens may be what exceeds the context, so it is lowered once.
    request_count = 2 if expected_code == CONTEXT_EXCEEDED and name != LOCAL else 1
    assert (raised.value.code, len(server.bodies)) == (expected_code, request_count)


@pytest.mark.parametrize(
    ("name", "build_response"),
    [
        (
            GEMINI,
            build_error_responder(
                429, **build_gemini_quota_error("GenerateRequestsPerMinutePerProjectPerModel")
            ),
        ),
        (GPT, build_error_responder(429, {"retry-after-ms": "26000"})),
    ],
)
async def test_provider_specific_retry_delay_is_parsed(open_gateway, name, build_response):
    with pytest.raises(Outage) as raised:
        await (await open_gateway(name, build_response)).send_prompt(CALLER, PROMPT)
    assert raised.value.retry_after == 26


def build_malformed_call_response(*_):
    candidate = {"finishReason": "MALFORMED_FUNCTION_CALL", "index": 0}
    return web.json_response({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 7}})


@pytest.mark.parametrize(
    ("name", "build_response", "prompt"),
    [
        (GEMINI, build_replacing_responder("STOP", "MALFORMED_FUNCTION_CALL"), PROMPT),
        (GEMINI, build_replacing_responder("STOP", "UNEXPECTED_TOOL_CALL"), STREAMED_PROMPT),
        (GEMINI, build_malformed_call_response, PROMPT),
        (NOVA, build_replacing_responder("end_turn", "malformed_tool_use"), PROMPT),
        (LOCAL, build_replacing_responder('"stop"', '"repetition"'), STREAMED_PROMPT),
    ],
)
async def test_reply_with_an_abnormal_finish_reason_is_incomplete(
    open_gateway, name, build_response, prompt
):
    reply = await (await open_gateway(name, build_response)).send_prompt(CALLER, prompt)
    with pytest.raises(AttemptFailed, match="ended the answer early"):
        reply.require_complete()


@pytest.mark.parametrize(
    ("name", "rejected_fragment", "message"),
    [
        (CLAUDE, "SIGNED", "Invalid `signature` in `thinking` block."),
        ("mistral/mistral-large-latest", "toolu_1", "Tool call id was toolu_1 but must be 9 long."),
    ],
)
async def test_rejected_history_is_resent_without_provider_metadata(
    open_gateway, server, name, rejected_fragment, message
):
    def build_response(path, body):
        responder = (
            build_error_responder(400, message=message)
            if rejected_fragment in json.dumps(body)
            else mock_responses.build_response
        )
        return responder(path, body)

    call = {"id": "toolu_1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}]
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call], "thinking_blocks": thinking},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "forty-two"},
    ]
    prompt = Prompt([*PROMPT.messages, *turn], [build_function_spec("read", "Reads.", {})])
    gateway = await open_gateway(name, build_response)

    assert (await gateway.send_prompt(CALLER, prompt)).text == "All done."
    assert (
        "forty-two" in (retried_body := json.dumps(server.bodies[1]))
        and retried_body.count("c00010000") == 2
    )
    server.build_response = build_error_responder(400, message=message)
    with pytest.raises(CortexError, match="answered 400"):
        await gateway.send_prompt(CALLER, prompt)
    assert len(server.bodies) == 4


async def test_openais_encrypted_reasoning_is_kept_for_the_next_turn(open_gateway):
    def build_response(*_):
        reply = json.loads(
            mock_responses.build_responses_api_response(
                has_tool_call=True, is_streamed=False, is_complete=True
            ).body
        )
        reasoning_item = {
            "type": "reasoning",
            "id": "rs",
            "summary": [],
            "encrypted_content": "SEALED",
        }
        return web.json_response(reply | {"output": [reasoning_item, *reply["output"]]})

    reply = await (await open_gateway("openai/gpt-5-pro", build_response)).send_prompt(
        CALLER, PROMPT
    )
    assert reply.echo["reasoning_items"][0]["encrypted_content"] == "SEALED"


@pytest.mark.parametrize(("name", "is_kept"), [(LOCAL, False), (CLAUDE, True)])
async def test_think_block_is_stripped_only_if_the_provider_inlines_reasoning(
    open_gateway, name, is_kept
):
    gateway = await open_gateway(
        name, build_replacing_responder("All done.", "<think>Hm.</think>All done.")
    )
    assert (
        await gateway.send_prompt(CALLER, PROMPT)
    ).text == "<think>Hm.</think>" * is_kept + "All done."


@pytest.mark.parametrize(
    ("raw_text", "expected_text"),
    [
        ("\n<think>\nHm.\n</think>\n\nNo </think> here.", "No </think> here."),
        ("<think></think> ", ""),
        *((text, text) for text in (" <thin>", "<th", "<think>Open", "A <think>b</think>")),
    ],
)
def test_streamed_text_excludes_the_think_block_for_any_chunk_size(raw_text, expected_text):
    for chunk_size in range(1, len(raw_text) + 1):
        chunks_by_offset = {}
        builder = ReplyBuilder(chunks_by_offset.__setitem__)
        for offset in range(0, len(raw_text), chunk_size):
            delta = {"content": raw_text[offset : offset + chunk_size]}
            builder.add_chunk({"choices": [{"delta": delta, "finish_reason": "stop"}]})
        reply = builder.build_reply(Spend("task", "m", 0, 0, None))
        assert (reply.text, "".join(chunks_by_offset.values())) == (expected_text, expected_text)


async def test_token_estimate_includes_tool_calls_and_reasoning(open_gateway):
    call = {"function": {"name": "write", "arguments": "a" * 300}}
    message = {"reasoning_content": "r" * 300, "tool_calls": [call]}
    gateway = await open_gateway(
        LOCAL, lambda *_: web.json_response({"choices": [{"message": message}]})
    )
    assert (await gateway.send_prompt(CALLER, PROMPT)).spend.completion_tokens == 200


async def test_spend_includes_all_billed_tokens(open_gateway):
    async def measure_spend(name, old, new):
        return (
            await (await open_gateway(name, build_replacing_responder(old, new))).send_prompt(
                CALLER, PROMPT
            )
        ).spend

    total_tokens_json = '"total_tokens": 100'
    cache_write_json = f'{total_tokens_json}, "prompt_tokens_details": {{"cache_write_tokens": 60}}'
    assert (await measure_spend(GPT, total_tokens_json, cache_write_json)).cost_usd > (
        await measure_spend(GPT, total_tokens_json, total_tokens_json)
    ).cost_usd
    assert (
        await measure_spend(LOCAL, total_tokens_json, '"total_tokens": 600')
    ).completion_tokens == 530
    assert (await measure_spend(GPT, '"usage"', '"nothing"')).cost_usd > 0


def test_off_peak_discount_is_applied(monkeypatch):
    model = ModelConfig(provider="deepseek", model="deepseek-v4-pro")
    model_info = catalogue.look_up_models({"m": model})["m"]

    def compute_cost(time):
        clock = type("Clock", (), {"now": lambda _: datetime.fromisoformat(f"2027-01-{time}Z")})
        monkeypatch.setattr(catalogue, "datetime", clock)
        return model_info.compute_cost(catalogue.TokenUsage(1000, 1000))

    off_peak_cost = pytest.approx(compute_cost("04T08:00") / 2)  # Half of the Monday morning cost.
    assert [compute_cost("04T04:00"), compute_cost("04T23:59"), compute_cost("09T08:00")] == [
        off_peak_cost
    ] * 3


build_ollama_response = build_replacing_responder(
    '"model"', '"system_fingerprint": "fp_ollama", "model"'
)


async def test_reply_is_discarded_if_ollama_truncated_the_prompt(open_gateway):
    def build_response(path, body):
        if path == "/api/ps":
            return web.json_response({"models": [{"name": "m:latest", "context_length": 4096}]})
        return build_ollama_response(path, body)

    gateway = await open_gateway(LOCAL, build_response)
    with pytest.raises(ContextExceeded, match=r"4,096 tokens.*OLLAMA_CONTEXT_LENGTH"):
        await gateway.send_prompt(CALLER, Prompt([{"role": "user", "content": "word " * 5000}]))
    fitting_prompt = Prompt(
        [{"role": "user", "content": "w" * gateway.get_max_prompt_bytes(Role.TASK)}]
    )
    assert (await gateway.send_prompt(CALLER, fitting_prompt)).text == "All done."


async def test_reply_is_kept_if_the_ollama_context_query_times_out(open_gateway, monkeypatch):
    async def stream_endless_body():
        yield b"{"
        await asyncio.Event().wait()

    def build_response(path, body):
        if path == "/api/ps":
            return web.Response(body=stream_endless_body(), content_type="application/json")
        return build_ollama_response(path, body)

    monkeypatch.setattr(direct, "TIMEOUT", ClientTimeout(0.01))
    assert (
        await (await open_gateway(LOCAL, build_response)).send_prompt(CALLER, PROMPT)
    ).text == "All done."


async def test_rejected_prompt_is_shortened_even_within_the_context_window(open_gateway):
    def build_response(path, body):
        reject_as_too_large = build_error_responder(413, type="request_too_large")
        return (reject_as_too_large if len(str(body)) > 60_000 else mock_responses.build_response)(
            path, body
        )

    async def send_truncated_prompt(max_prompt_bytes):
        prompt = Prompt([{"role": "user", "content": ("word " * 20_000)[:max_prompt_bytes]}])
        return await gateway.send_prompt(CALLER, prompt)

    gateway = await open_gateway(CLAUDE, build_response)
    assert (
        await retry_with_smaller_prompt(
            gateway.get_max_prompt_bytes(Role.TASK), send_truncated_prompt
        )
    ).text == "All done."


def test_nullable_array_schema_gets_an_items_keyword():
    spec = build_function_spec("read", "", {"properties": {"keys": {"type": ["array", "null"]}}})
    assert "items" in spec["function"]["parameters"]["properties"]["keys"]


@pytest.mark.parametrize("prompt", [PROMPT, STREAMED_PROMPT], ids=["plain", "streamed"])
async def test_responses_api_refusal_is_recognised(open_gateway, prompt):
    def build_refusal(path, body):
        response = mock_responses.build_response(path, body)
        text = response.body.decode().replace("response.output_text.", "response.refusal.")
        text = text.replace('"output_text", "text"', '"refusal", "refusal"')
        return web.Response(text=text, content_type=response.content_type)

    gateway = await open_gateway("openai/gpt-5-pro", build_refusal)
    assert (await gateway.send_prompt(CALLER, prompt)).is_refusal
