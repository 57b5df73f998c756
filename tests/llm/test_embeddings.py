"""Embeddings, against loopback servers that use each provider's wire format."""

from contextlib import aclosing, closing

import pytest
from aiohttp import web

from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.base.vectors import quantize_vector
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Role
from cortex_worker.llm.transports.embeddings import build_embedding_prompt, parse_vectors
from cortex_worker.pubsub.base import LocalPubSub
from harness.web import WebServer

VECTORS = [[0.5, -0.25], [0.0, 2.0]]
EMBEDDING_ITEMS = [
    {"object": "embedding", "index": index, "embedding": vector}
    for index, vector in enumerate(VECTORS)
]
USAGE = {"prompt_tokens": 1000, "total_tokens": 1000}
OPENAI_RESPONSE = {"object": "list", "model": "m", "data": EMBEDDING_ITEMS[::-1], "usage": USAGE}
GEMINI_RESPONSE = {"embeddings": [{"values": vector} for vector in VECTORS]}


async def request_embeddings(model_config):
    llm_access = {
        "default": {"provider": "local", "model": "chat"},
        "providers": {"vectors": model_config},
        "roles": {"embedding": "vectors"},
    }
    config = CortexConfig(agent={"name": "a", "description": "d"}, llm_access=llm_access)
    async with aclosing(Gateway(config, LocalPubSub(""))) as gateway:
        return await gateway.send_prompt(
            Caller("s", Role.EMBEDDING, None), build_embedding_prompt(["a", "é"])
        )


@pytest.mark.parametrize(
    ("provider", "name", "response_body", "path"),
    [
        ("local", "m", OPENAI_RESPONSE, "/v1/embeddings"),
        ("openai", "text-embedding-3-small", OPENAI_RESPONSE, "/embeddings"),
        ("mistral", "mistral-embed", OPENAI_RESPONSE, "/embeddings"),
        ("gemini", "gemini-embedding-001", GEMINI_RESPONSE, ":batchEmbedContents"),
    ],
)
async def test_embeddings_are_ordered_priced_and_not_retried_by_the_transport(
    provider, name, response_body, path, monkeypatch
):
    path_matches = []

    async def handle_request(request):
        path_matches.append(request.path.endswith(path))
        return web.json_response(response_body, status=200 if len(path_matches) == 1 else 503)

    monkeypatch.setenv("TEST_KEY", "key-of-the-test")
    with closing(WebServer(handle_request)) as server:
        endpoint_settings = {"base_url": server.url, "api_key_env_var": "TEST_KEY"}
        reply = await request_embeddings({"provider": provider, "model": name, **endpoint_settings})
        with pytest.raises(Outage):
            await request_embeddings({"provider": provider, "model": name, **endpoint_settings})

    assert (path_matches, parse_vectors(reply)) == (
        [True, True],
        list(map(quantize_vector, VECTORS)),
    )
    assert bool(reply.spend.cost_usd) == (provider != "local")


@pytest.mark.parametrize(
    "data",
    [
        EMBEDDING_ITEMS[:1],
        None,
        *([{"embedding": invalid_vector}] * 2 for invalid_vector in ([], "x", [float("nan")])),
    ],
)
async def test_response_without_a_valid_vector_per_text_is_rejected(data):
    with pytest.raises(CortexError, match="embeddings"):
        await request_embeddings(
            {"provider": "custom", "model": "m", "function": lambda _: {"data": data}}
        )
