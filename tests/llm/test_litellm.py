"""`LitellmTransport`'s fast paths match unmodified `litellm.acompletion`.

They also do not change litellm's behaviour for a host program.
"""

import asyncio
import json
import re
import threading
from contextlib import aclosing, closing
from copy import deepcopy
from types import SimpleNamespace

import pytest
from aiohttp import web

from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.reply_builder import ReplyBuilder
from cortex_worker.llm.request import ModelCallFailed
from cortex_worker.llm.transports.litellm import (
    LitellmTransport,
    _import_litellm,
    create_litellm_client,
)
from cortex_worker.models.budgets import Spend
from cortex_worker.tools.spec import build_function_spec
from harness.web import WebServer
from tests.llm import mock_responses

ONE_MODEL_PER_CLIENT = [
    "hosted_vllm/stand-in",
    "openai/gpt-4o",
    "anthropic/claude-sonnet-4-6",
    "gemini/gemini-2.5-pro",
    "bedrock/amazon.nova-pro-v1:0",
]
MODELS = [
    *ONE_MODEL_PER_CLIENT,
    "openai/o3",
    "openai/gpt-5-pro",
    "azure/gpt-4o",
    "azure_ai/Phi-4",
    "azure_ai/claude-sonnet-4-6",
    "bedrock/us.anthropic.claude-sonnet-4-6",
    "bedrock/us-west-2/amazon.nova-pro-v1:0",
    "deepseek/deepseek-reasoner",
    "grok/grok-4",
    "mistral/mistral-large-latest",
]
HEADERS = {"X-Cortex-Session": "s"}
JSON_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
SIGNED_CALL_ID = "call1__thought__U0lHTkVE"  # The format of Gemini's tool call ids.
TOOL_CALL = {
    "id": SIGNED_CALL_ID,
    "type": "function",
    "function": {"name": "read", "arguments": "{}"},
}
BASIC_BODY = {"messages": [{"role": "user", "content": "Grüß dich."}], "max_tokens": 99}
STREAM_OPTIONS = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS_BODY = BASIC_BODY | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "Go."}]},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "tool_call_id": SIGNED_CALL_ID, "content": "forty-two"},
    ],
    "tools": [build_function_spec("read", "Reads.", JSON_SCHEMA)],
    "temperature": 0.2,
}
RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "strict": True, "schema": JSON_SCHEMA},
}
SCHEMA_BODY = BASIC_BODY | {"response_format": RESPONSE_FORMAT}


class ReferenceTransport(LitellmTransport):
    async def send(self, body, headers):
        try:
            reply = await _import_litellm().acompletion(
                **body | self._options, extra_headers=headers
            )
            if not body.get("stream"):
                yield reply.model_dump(warnings=False)
                return
            async for chunk in reply:
                yield chunk.model_dump(warnings=False)
        except Exception as error:
            raise self._convert_error(error) from error


def mask_responses_overrides(request):
    """Mask the fields that only Cortex sets. test_responses_api.py asserts their values."""
    path, headers, content = request
    if not path.endswith("/responses"):
        return request
    body = json.loads(content) | {"store": None, "include": None}
    body["tools"] = [tool | {"strict": None} for tool in body.get("tools", [])]
    return path, headers | {"content-length": None}, body


@pytest.fixture(scope="module")
def server():
    async def handle_request(request):
        content = await request.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        if headers.pop("x-amz-date", None):  # The signature depends on the time.
            headers["authorization"] = re.sub(r"/\d{8}/|Signature=.*", "", headers["authorization"])
        server.requests.append((request.path_qs, headers, content))
        response = server.build_response(request, json.loads(content))
        return await response if asyncio.iscoroutine(response) else response

    with closing(WebServer(handle_request)) as server:
        yield server


@pytest.fixture
async def client(server, monkeypatch):
    for name, value in mock_responses.AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        mock_responses, "TEXT_CHUNKS", ["One, ", "two, ", "two, ", "three, ", "four."]
    )
    server.requests = []
    server.build_response = lambda request, body: mock_responses.build_response(request.path, body)

    async def send_request(model, body, transport_class=LitellmTransport):
        provider, _, name = model.partition("/")
        version = {"api_version": "2024-10-21"} if provider == "azure" else {}
        config = ModelConfig(provider=provider, model=name, base_url=server.url, **version)
        transport = transport_class(config, None if provider == "bedrock" else "key", http)
        text_chunks = []
        builder = ReplyBuilder(lambda _, text_chunk: text_chunks.append(text_chunk))
        try:
            async with aclosing(transport.send(deepcopy(body), dict(HEADERS))) as chunks:
                async for chunk in chunks:
                    builder.add_chunk(chunk)
        except ModelCallFailed as failure:
            return SimpleNamespace(
                status=failure.status, retry_after=failure.retry_after, error_message=str(failure)
            )
        reply = builder.build_reply(Spend("task", "m", 0, 0, None))
        calls = [(call.name, call.arguments, call.echo) for call in reply.tool_calls]
        return SimpleNamespace(
            text_chunks=text_chunks,
            calls=calls,
            echo=reply.echo,
            finish_reason=reply.finish_reason,
            tokens=builder.tokens,
        )

    async def compare_transports(model, body):
        server.requests.clear()
        actual, expected = (
            await send_request(model, body),
            await send_request(model, body, ReferenceTransport),
        )
        assert actual == expected
        actual_request, expected_request = map(mask_responses_overrides, server.requests)
        assert actual_request == expected_request
        return actual

    async with create_litellm_client() as http:
        yield SimpleNamespace(send_request=send_request, compare_transports=compare_transports)


@pytest.mark.parametrize("model", MODELS)
async def test_requests_and_replies_match_unmodified_litellm(client, server, model):
    server.build_response = lambda request, body: mock_responses.build_response(
        request.path, body, has_tool_call=True
    )
    for body in (TOOLS_BODY, TOOLS_BODY | STREAM_OPTIONS):
        assert (await client.compare_transports(model, body)).calls
    server.build_response = lambda request, body: mock_responses.build_response(request.path, body)
    for body in (SCHEMA_BODY, SCHEMA_BODY | STREAM_OPTIONS, BASIC_BODY | STREAM_OPTIONS):
        reply = await client.compare_transports(model, body)
        assert "".join(reply.text_chunks) == "".join(mock_responses.TEXT_CHUNKS) and reply.tokens[
            :2
        ] == (
            70,
            30,
        )


@pytest.mark.parametrize("model", MODELS)
async def test_http_errors_match_unmodified_litellm(client, server, model):
    for status, body in ((429, BASIC_BODY), (401, BASIC_BODY), (503, BASIC_BODY | STREAM_OPTIONS)):
        error_response = {"error": {"message": "No."}}, status
        server.build_response = lambda *_, error_response=error_response: web.json_response(
            error_response[0], status=error_response[1], headers={"Retry-After": "7"}
        )
        assert (await client.compare_transports(model, body)).status == status


def build_chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def build_sse_response(chunks):
    common_fields = {"id": "c", "created": 1, "model": "m", "object": "chat.completion.chunk"}
    return mock_responses._build_sse_response(common_fields | chunk for chunk in chunks)


TEXT_CHUNKS = [build_chunk(content=f"word {index} ") for index in range(6)]
USAGE = {"prompt_tokens": 70, "completion_tokens": 30, "total_tokens": 100}
CACHED_USAGE = {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 64}}}
STREAMS = {
    "no usage": [*TEXT_CHUNKS, build_chunk("stop")],
    "text in the last chunk": [*TEXT_CHUNKS, build_chunk("length", content="cut") | CACHED_USAGE],
    "usage between text chunks": [
        *TEXT_CHUNKS,
        build_chunk(content="and") | CACHED_USAGE,
        *TEXT_CHUNKS,
        build_chunk("stop"),
    ],
    "text after finish_reason": [*TEXT_CHUNKS, build_chunk("stop"), *TEXT_CHUNKS],
    "tool call between text chunks": [
        *TEXT_CHUNKS,
        build_chunk(content="so", reasoning_content="Hm."),
        build_chunk(content="then", tool_calls=[TOOL_CALL | {"index": 0}]),
        *TEXT_CHUNKS,
        build_chunk("tool_calls"),
    ],
    "error chunk": [*TEXT_CHUNKS, {"error": {"message": "Overloaded.", "code": 529}}],
    "repeated chunks": [*TEXT_CHUNKS, *[build_chunk(content="again")] * 110, build_chunk("stop")],
}


@pytest.mark.parametrize("model", ONE_MODEL_PER_CLIENT[:2])
@pytest.mark.parametrize("name", STREAMS)
async def test_irregular_streams_match_unmodified_litellm(client, server, model, name):
    server.build_response = lambda *_: build_sse_response(STREAMS[name])
    outcome = await client.compare_transports(model, BASIC_BODY | STREAM_OPTIONS)
    assert hasattr(outcome, "error_message") == (name in ("error chunk", "repeated chunks"))


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_text_completion_model_is_supported(client, server):
    choice = {"index": 0, "text": "Done.", "finish_reason": "stop"}
    completion = {"id": "c", "created": 1, "model": "m", "choices": [choice], "usage": USAGE}
    server.build_response = lambda *_: web.json_response(completion | {"object": "text_completion"})
    model = "text-completion-openai/gpt-3.5-turbo-instruct"
    assert (await client.compare_transports(model, BASIC_BODY)).text_chunks == ["Done."]


@pytest.mark.parametrize("model", ONE_MODEL_PER_CLIENT)
async def test_cancelled_stream_closes_the_connection(client, server, model):
    stream_started, client_disconnected = threading.Event(), threading.Event()

    async def stall_stream(request, body):
        partial_response = mock_responses.build_response(request.path, body, is_complete=False)
        response = web.StreamResponse(headers={"Content-Type": partial_response.content_type})
        await response.prepare(request)
        await response.write(partial_response.body)
        stream_started.set()
        try:
            await asyncio.Future()
        finally:
            client_disconnected.set()

    server.build_response = stall_stream
    call = asyncio.create_task(client.send_request(model, BASIC_BODY | STREAM_OPTIONS))
    assert await asyncio.to_thread(stream_started.wait, 30)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert await asyncio.to_thread(client_disconnected.wait, 30)


async def test_concurrency_is_not_limited_by_the_litellm_connection_pool(
    client, server, monkeypatch
):
    http_handler = _import_litellm().llms.custom_httpx.http_handler
    # litellm's default is 500.
    monkeypatch.setattr(http_handler, "AIOHTTP_CONNECTOR_LIMIT_PER_HOST", 5)
    call_count, all_open = 101, asyncio.Event()  # aiohttp's own default is 100.

    async def respond_when_all_are_open(request, body):
        if len(server.requests) == call_count:
            all_open.set()
        await all_open.wait()
        return mock_responses.build_response(request.path, body)

    server.build_response = respond_when_all_are_open
    async with asyncio.timeout(20):
        replies = await asyncio.gather(
            *(client.send_request("hosted_vllm/m", BASIC_BODY) for _ in range(call_count))
        )
    assert {reply.finish_reason for reply in replies} == {"stop"}


def record_calling_threads(monkeypatch, owner, name):
    """Patch `owner.name`, and return a list that collects the thread of each call."""
    threads, original = [], getattr(owner, name)

    def call_and_record(*args, **options):
        threads.append(threading.current_thread())
        return original(*args, **options)

    monkeypatch.setattr(owner, name, call_and_record)
    return threads


async def test_aws_credentials_are_resolved_off_the_event_loop(client, monkeypatch):
    aws_base_class = _import_litellm().llms.bedrock.base_aws_llm.BaseAWSLLM
    threads = record_calling_threads(monkeypatch, aws_base_class, "resolve_credentials")
    await client.send_request("bedrock/amazon.nova-pro-v1:0", BASIC_BODY)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("model", ONE_MODEL_PER_CLIENT)
async def test_second_request_reuses_cached_setup(client, monkeypatch, model):
    import boto3

    litellm = _import_litellm()
    monkeypatch.setattr(mock_responses, "TEXT_CHUNKS", [f"word {index} " for index in range(50)])
    await client.send_request(model, TOOLS_BODY | STREAM_OPTIONS)
    sessions = record_calling_threads(monkeypatch, boto3, "Session")
    model_lookups = record_calling_threads(monkeypatch, litellm.utils, "get_potential_model_names")
    chunk_rebuilds = record_calling_threads(
        monkeypatch, litellm.CustomStreamWrapper, "chunk_creator"
    )
    parameter_lookups = record_calling_threads(monkeypatch, litellm, "get_supported_openai_params")
    assert len((await client.send_request(model, TOOLS_BODY | STREAM_OPTIONS)).text_chunks) == 50
    assert (
        not (sessions or parameter_lookups)
        and len(model_lookups) <= 1
        and 0 < len(chunk_rebuilds) < 25
    )


async def test_the_tokenizer_is_loaded_only_to_count_tokens(client, server, monkeypatch):
    main = _import_litellm().main
    monkeypatch.setattr(main, "_encoding_cache", None)
    await client.send_request("anthropic/claude-sonnet-4-6", BASIC_BODY)
    assert main._encoding_cache is None

    response_body = {
        "generated_text": "All done.",
        "details": {"finish_reason": "length", "tokens": []},
    }
    server.build_response = lambda *_: web.json_response(response_body)
    monkeypatch.setenv("PREDIBASE_TENANT_ID", "t")
    assert (await client.compare_transports("predibase/m", BASIC_BODY)).tokens.completion == 3


async def test_litellm_is_unchanged_for_the_host_program(client, server, monkeypatch):
    litellm, logged_models = _import_litellm(), []

    class RecordingLogger(litellm.integrations.custom_logger.CustomLogger):
        def log_pre_api_call(self, model, messages, kwargs):
            logged_models.append(model)

    monkeypatch.setattr(litellm, "input_callback", [RecordingLogger()])
    server.build_response = lambda *_: build_sse_response(
        [*TEXT_CHUNKS, build_chunk("network_error")]
    )

    assert (
        "aborted its reply"
        in (
            await client.send_request("hosted_vllm/ours", BASIC_BODY | STREAM_OPTIONS)
        ).error_message
    )
    assert (
        await client.send_request(
            "hosted_vllm/theirs", BASIC_BODY | STREAM_OPTIONS, ReferenceTransport
        )
    ).finish_reason == "stop"
    assert logged_models == ["theirs"]
