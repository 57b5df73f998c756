"""A peer's model and tool calls, on persistent clients."""

import json
import os
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from mcp import Client

clients = SimpleNamespace()


def _build_completion_function():
    options = {"base_url": os.environ["MODEL_URL"], "api_key": "unused"}
    if os.environ["TRANSPORT"] == "litellm":
        import litellm

        return partial(litellm.acompletion, model="hosted_vllm/stand-in", **options)
    from openai import AsyncOpenAI, DefaultAioHttpClient

    # The faster of the SDK's transports.
    client = AsyncOpenAI(http_client=DefaultAioHttpClient(), **options)
    return partial(client.chat.completions.create, model="stand-in")


@asynccontextmanager
async def open_clients(_app=None):
    async with Client(os.environ["TOOLS_URL"]) as clients.mcp:
        clients.complete = _build_completion_function()
        clients.tools = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.input_schema}}
            for tool in (await clients.mcp.list_tools()).tools
        ]
        yield


async def call_model(caller, messages):
    # The scripted model selects its response by these headers.
    headers = {f"X-Cortex-{name}": value for name, value in caller.items()}
    tools = {"tools": clients.tools} if caller["Role"] == "task" else {}
    completion = await clients.complete(messages=messages, extra_headers=headers, **tools)
    return completion.choices[0].message.model_dump(include={"role", "content", "tool_calls"})


async def call_tool(function):
    result = await clients.mcp.call_tool(function["name"], json.loads(function["arguments"]))
    return result.content[0].text
