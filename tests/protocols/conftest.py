import asyncio
import socket
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx
import pytest
import uvicorn

from cortex_api.protocols.app import create_full_app
from cortex_worker.admin import tokens
from cortex_worker.models.identity import SYSTEM_ACTOR, Grant
from harness.remote_agent import RemoteAgent
from tests.api.conftest import SERVICE_TOKENS, build_bearer_headers


@asynccontextmanager
async def serve_app(app, listener=None):
    """Serve `app` on a real socket and yield its URL, as httpx's ASGI transport does not stream."""
    listener = listener or socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        for request in (requests := list(server.server_state.tasks)):
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)


class ServedAgent:
    def __init__(self, stack, agent, url):
        self.stack, self.agent, self.url = stack, agent, url

    async def create_http_client(self, token="writer"):
        headers = build_bearer_headers(token) if token else {}
        client = httpx.AsyncClient(
            base_url=self.url, headers=headers, timeout=30, trust_env=False, verify=False
        )
        return await self.stack.enter_async_context(client)

    async def create_token(self, user_id, **limits):
        grant = Grant(user_id=user_id, scopes=("read", "write"), **limits)
        return (await tokens.create_token(self.agent.engine.db, SYSTEM_ACTOR, grant))[0]


@pytest.fixture
async def remote():
    listener = socket.create_server(("127.0.0.1", 0))
    agent = RemoteAgent(f"http://127.0.0.1:{listener.getsockname()[1]}")
    async with serve_app(agent, listener) as url, aclosing(agent.handler):
        agent.config = {"url": url, "description": "Works afar."}
        yield agent


@pytest.fixture
async def start_agent_server(start_agent):
    """A function that starts an engine, its worker and its API, with A2A and AG-UI enabled."""
    async with AsyncExitStack() as stack:

        async def serve_agent(agent=None, api=None, **overrides):
            agent, api = {"a2a": True, **(agent or {})}, {"ag_ui": True, **(api or {})}
            running = await start_agent(agent=agent, api=api, **overrides)
            url = await stack.enter_async_context(
                serve_app(create_full_app(running.engine, SERVICE_TOKENS))
            )
            return ServedAgent(stack, running, url)

        yield serve_agent
