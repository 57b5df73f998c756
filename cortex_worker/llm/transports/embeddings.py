"""Embedding transports, which share the rate limiting and accounting of chat calls."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from cortex_worker.base.text import count_bytes, to_json
from cortex_worker.base.vectors import quantize_vector
from cortex_worker.llm.model import BYTES_PER_TOKEN
from cortex_worker.llm.request import JsonObject, ModelCallFailed, Prompt, Transport
from cortex_worker.llm.transports.litellm import LitellmTransport
from cortex_worker.models.calls import Reply


def build_embedding_prompt(texts: Sequence[str]) -> Prompt:
    return Prompt([{"role": "user", "content": to_json(texts)}], max_tokens=1)


def parse_vectors(reply: Reply) -> list[str]:
    return reply.text.split()


class EmbeddingAdapter(Transport):
    """Adapts a transport that uses OpenAI's embeddings format to the chat format."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner

    async def prepare(self) -> None:
        await self._inner.prepare()

    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        texts = json.loads(body["messages"][-1]["content"])
        request = {"model": body["model"], "input": texts}
        async with aclosing(self._inner.send(request, headers)) as replies:
            reply = await anext(replies)
        try:
            entries = sorted(reply["data"], key=lambda entry: entry.get("index") or 0)
            vectors = [quantize_vector(entry["embedding"]) for entry in entries]
            prompt_tokens = (reply.get("usage") or {}).get("prompt_tokens")
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelCallFailed(
                f"The reply is not a list of embeddings ({error!r}).", 400
            ) from error
        if len(vectors) != len(texts):
            raise ModelCallFailed(
                f"The provider returned {len(vectors)} embeddings for {len(texts)} texts.", 400
            )
        yield {
            "choices": [{"message": {"content": " ".join(vectors)}}],
            "usage": {
                "prompt_tokens": prompt_tokens or sum(map(count_bytes, texts)) // BYTES_PER_TOKEN
            },
        }


class LitellmEmbeddingTransport(LitellmTransport):
    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        reply = await self._call_litellm("aembedding", headers, input=body["input"])
        yield reply.model_dump(warnings=False)
