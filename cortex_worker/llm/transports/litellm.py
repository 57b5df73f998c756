"""Calls hosted providers through litellm, which is imported lazily because that takes seconds."""

import asyncio
import importlib
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

import aiohttp

from cortex_worker.base.errors import ConfigError
from cortex_worker.base.text import suggest_name
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import get_provider
from cortex_worker.llm.request import JsonObject, ModelCallFailed, Transport
from cortex_worker.llm.transports.litellm_guard import CredentialGuard
from cortex_worker.llm.transports.litellm_stream import ChunkReader

# `_import_litellm` imports both modules eagerly, and so applies the patches, before any use.
lazy from cortex_worker.llm.transports.litellm_call import request_completion
lazy from cortex_worker.llm.transports.litellm_patches import activate_patches

_NO_TIMEOUT_SECONDS = 86_400  # The step's own deadline ends a call.


@cache
def _import_litellm() -> Any:
    # Without these variables, importing litellm sends requests to GitHub and loads a .env file.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True  # Otherwise litellm prints to stdout.
    try:
        # litellm_patches is last: it patches litellm, after every check has passed.
        for module in ("litellm_call", "litellm_patches"):
            importlib.import_module(f"cortex_worker.llm.transports.{module}")
    except ImportError as error:
        raise ConfigError(
            f"litellm lacks a name that Cortex Worker requires ({error}). "
            "Install the version that cortex-worker pins; `pip check` names it."
        ) from error
    return litellm


def create_litellm_client() -> aiohttp.ClientSession:
    """Create a session like litellm's, but unlimited: the worker's slots limit the connections."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=15, ttl_dns_cache=300),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class LitellmTransport(Transport):
    def __init__(self, model: ModelConfig, key: str | None, http: aiohttp.ClientSession) -> None:
        # `local` uses OpenAI's format.
        self._provider = get_provider(model).litellm_name or "openai"
        self._litellm: Any = None
        self._http = http
        self._guard = CredentialGuard(model, key)
        self._options = {
            "model": f"{self._provider}/{model.model}",
            "api_key": self._guard.api_key,
            "api_base": model.base_url,
            "api_version": model.api_version,
            "max_retries": 0,
            "timeout": _NO_TIMEOUT_SECONDS,
            # Such as `temperature`, which reasoning models reject.
            "drop_params": True,
        }

    async def prepare(self) -> None:
        if self._litellm:
            return
        litellm = await asyncio.to_thread(_import_litellm)
        known_providers = [provider.value for provider in litellm.provider_list]
        if self._provider not in known_providers:
            hint = suggest_name(self._provider, known_providers)
            raise ConfigError(f"There is no provider '{self._provider}'; {hint}")
        self._litellm = litellm

    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        await self.prepare()

        request = body | self._options | {"extra_headers": headers}
        try:
            with activate_patches(self._http), self._guard.activate():
                reply = await request_completion(request)
            if not body.get("stream"):
                completion = reply.model_dump(warnings=False)
                # litellm reports missing usage as zeros.
                total_tokens = (completion.get("usage") or {}).get("total_tokens")
                yield completion if total_tokens else completion | {"usage": None}
                return
            async with aclosing(reply):
                chunks = ChunkReader(reply)
                while True:
                    # These contexts must not span a yield, where the caller's code runs.
                    with activate_patches(self._http), self._guard.activate():
                        chunk = await chunks.read_chunk()
                    if chunk is None:
                        break
                    yield chunk
        except ConfigError:
            raise
        except Exception as error:
            raise self._convert_error(error) from error
        if not chunks.is_finished:
            raise ModelCallFailed("The stream ended without a finish reason.")

    async def _call_litellm(
        self, function_name: str, headers: dict[str, str], **arguments: Any
    ) -> Any:
        """Call the non-streaming litellm function `function_name`."""
        await self.prepare()

        function = getattr(self._litellm, function_name)
        try:
            with activate_patches(self._http), self._guard.activate():
                return await function(**arguments, extra_headers=headers, **self._options)
        except ConfigError:
            raise
        except Exception as error:
            raise self._convert_error(error) from error

    def _convert_error(self, error: Exception) -> ModelCallFailed:
        status = getattr(error, "status_code", 400)
        if "credentials" in str(error).lower() and status == 500:
            # litellm reports missing cloud credentials as a connection error.
            status = 401
        response_headers = getattr(error, "litellm_response_headers", None)
        error_text = str(error).partition("\nTraceback")[0]
        if "insufficient_quota" in str(getattr(error, "body", "")):
            error_text += " (insufficient_quota)"  # litellm omits OpenAI's error code.
        return ModelCallFailed(error_text, status, response_headers)
