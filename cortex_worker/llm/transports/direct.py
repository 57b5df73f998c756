"""Calls OpenAI-compatible endpoints directly, at an eighth of litellm's CPU cost."""

import json
from collections.abc import AsyncGenerator, Mapping
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from pydantic_core import to_json
from yarl import URL

from cortex_worker.base.text import MAX_OUTPUT_CHARS
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.request import JsonObject, ModelCallFailed, Transport

OLLAMA_FINGERPRINT = "fp_ollama"
# Short, because the metadata request delays a reply.
TIMEOUT = aiohttp.ClientTimeout(2)


async def fetch_ollama_context_window(
    model: str,
    chat_url: URL,
    http: aiohttp.ClientSession,
    headers: Mapping[str, str],
    proxy: str | None,
) -> int | None:
    """Return the context window of `model`, which Ollama has loaded because it just replied.

    Return None if the request fails, such as when a gateway does not expose /api/ps.
    """
    url, model_names = (
        chat_url.parent.parent.parent / "api/ps",
        (model.lower(), f"{model.lower()}:latest"),
    )
    try:
        async with http.get(url, headers=headers, proxy=proxy, timeout=TIMEOUT) as response:
            loaded_models = (await response.json())["models"]
        return next(
            int(entry["context_length"])
            for entry in loaded_models
            if entry["name"].lower() in model_names
        )
    except Exception:  # noqa: BLE001 - No failure here may discard the reply.
        return None


DEFAULT_OLLAMA_URL = "http://127.0.0.1:11434"


def create_direct_client() -> aiohttp.ClientSession:
    """Create a session with no total timeout or connection limit.

    The step's timeout limits a call, and the worker's slots limit the connection count.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(sock_connect=15),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class DirectTransport(Transport):
    def __init__(
        self,
        model: ModelConfig,
        key: str | None,
        http: aiohttp.ClientSession,
        route: str = "chat/completions",
    ) -> None:
        base_url = URL(model.base_url or DEFAULT_OLLAMA_URL)
        path = f"{base_url.path.rstrip('/') or '/v1'}/{route}"
        self._url = base_url.with_path(path, keep_query=True)
        self._proxy = (
            None if proxy_bypass(base_url.host or "") else getproxies().get(base_url.scheme)
        )
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._http = http

    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        headers, last_chunk = self._headers | headers, {}
        try:
            async with self._http.post(
                self._url, data=to_json(body), headers=headers, proxy=self._proxy
            ) as response:
                if response.status != 200:
                    detail = await response.text(errors="replace")
                    raise ModelCallFailed(detail, response.status, response.headers)
                if response.content_type != "text/event-stream":
                    yield (last_chunk := json.loads(await response.read()))
                while line := await response.content.readline(max_line_length=MAX_OUTPUT_CHARS):
                    if line.startswith(b"data:") and line[5:].strip() not in (b"[DONE]", b""):
                        yield (last_chunk := json.loads(line[5:]))
            # A restart may change the window.
            if last_chunk.get("system_fingerprint") == OLLAMA_FINGERPRINT:
                context_window = await fetch_ollama_context_window(
                    body["model"], self._url, self._http, headers, self._proxy
                )
                self.server_context_window = context_window or self.server_context_window
        except aiohttp.ClientConnectorCertificateError as error:
            raise ModelCallFailed(str(error), status=495) from error
        except (
            aiohttp.ClientError,
            HttpProcessingError,
            OSError,
            ValueError,
            RecursionError,
        ) as error:
            raise ModelCallFailed(str(error) or type(error).__name__) from error
