"""Measures the caller's CPU ms per model call, by provider: plain, and streamed in 200 chunks."""

import asyncio
import json
import multiprocessing
import os
import socket
import statistics
import time
import warnings
from contextlib import aclosing

import uvloop
from aiohttp import web

from cortex_api.cli.server import freeze_gc
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Prompt, Role
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.tools.spec import build_function_spec
from tests.llm import mock_responses

MODELS = {
    "local": "stand-in",
    "hosted_vllm": "stand-in",
    "anthropic": "claude-sonnet-4-6",
    "azure_ai": "Phi-4",
    "bedrock": "us.anthropic.claude-sonnet-4-6",
    "gemini": "gemini-2.5-pro",
    "mistral": "mistral-large-latest",
    "openai": "gpt-4o",
}
TEXT_CHUNKS = [f"word{index} " for index in range(200)]
PLAIN_PROMPT = Prompt(
    [{"role": "system", "content": "Be brief. " * 100}, {"role": "user", "content": "Go. " * 100}],
    [
        build_function_spec(
            "read", "Reads.", {"type": "object", "properties": {"key": {"type": "string"}}}
        )
    ],
)
STREAMED_PROMPT = PLAIN_PROMPT._replace(on_text=lambda *_: None)


def serve_mock_provider(listener):
    async def handle_request(request):
        body = await request.json()
        is_streamed = body.get("stream") or "stream" in request.path.lower()
        mock_responses.TEXT_CHUNKS = TEXT_CHUNKS if is_streamed else ["".join(TEXT_CHUNKS)]
        return mock_responses.build_response(request.path, body)

    app = web.Application()
    app.router.add_post("/{path:.*}", handle_request)
    web.run_app(app, sock=listener, print=None)


async def measure_cpu_ms(gateway, prompt, call_count):
    async def measure_round():
        started_at = time.process_time()
        for _ in range(call_count):
            reply = await gateway.send_prompt(Caller("session", Role.TASK, "a"), prompt)
            assert reply.text == "".join(TEXT_CHUNKS)
        await asyncio.sleep(0.02)  # Include background work.
        return 1000 * (time.process_time() - started_at) / call_count

    await measure_round()
    freeze_gc()
    return round(statistics.median([await measure_round() for _ in range(5)]), 2)


async def measure_provider(provider, url):
    model = {"provider": provider, "model": MODELS[provider], "base_url": url}
    model |= {} if provider == "bedrock" else {"api_key_env_var": "STAND_IN_KEY"}
    agent = {"name": "a", "description": "d"}
    config = CortexConfig.model_validate({"agent": agent, "llm_access": {"default": model}})
    async with aclosing(Gateway(config, LocalPubSub(""))) as gateway:
        return {
            "plain": await measure_cpu_ms(gateway, PLAIN_PROMPT, 30),
            "streamed": await measure_cpu_ms(gateway, STREAMED_PROMPT, 3),
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ |= mock_responses.AWS_ENVIRONMENT | {"STAND_IN_KEY": "unused"}
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve_mock_provider, args=[listener], daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(json.dumps({name: uvloop.run(measure_provider(name, url)) for name in MODELS}, indent=2))
