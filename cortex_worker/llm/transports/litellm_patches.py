"""Patches to litellm. They apply only to Cortex's calls, as a host program may also use litellm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any

import httpx
import litellm
from aiohttp import ClientSession
from litellm import CustomStreamWrapper, main, utils
from litellm.completion_extras.litellm_responses_transformation.transformation import (
    LiteLLMResponsesTransformationHandler as ResponsesBridge,
)
from litellm.completion_extras.litellm_responses_transformation.transformation import (
    OpenAiResponsesToChatCompletionStreamIterator as ResponsesStream,
)
from litellm.exceptions import ModelNotMappedError
from litellm.litellm_core_utils import core_helpers
from litellm.llms.custom_httpx.aiohttp_transport import LiteLLMAiohttpTransport
from litellm.llms.vertex_ai.gemini import vertex_and_google_ai_studio_gemini as gemini
from openai._models import FinalRequestOptions

from cortex_worker.base.internals import require_attributes
from cortex_worker.llm.request import ABORTED_FINISH_REASONS, JsonObject
from cortex_worker.llm.transports.litellm_guard import install_guard
from cortex_worker.llm.transports.litellm_stream import require_stream_attributes
from cortex_worker.models.calls import INCOMPLETE_FINISH_REASON

# Other hosts, and models that do not reason, may reject a request for encrypted reasoning.
_ENCRYPTING_PROVIDERS = ("openai", "azure", "azure_ai", "xai")


def make_stateless(request: JsonObject) -> JsonObject:
    """Override two defaults of the Responses API in the arguments of `litellm.aresponses`.

    Without `store: false`, OpenAI keeps the prompt and the response for at least 30 days. Without
    `strict: false`, OpenAI makes every optional parameter of a function tool required.
    """
    items = [item for item in request["input"] if not _needs_stored_response(item)]
    request = request | {"store": False, "input": items}
    if tools := request.get("tools"):
        request["tools"] = [
            tool | {"strict": False} if tool["type"] == "function" else tool for tool in tools
        ]
        provider = request.get("custom_llm_provider")
        if provider in _ENCRYPTING_PROVIDERS and litellm.supports_reasoning(
            request["model"], provider
        ):
            request["include"] = ["reasoning.encrypted_content"]
    return request


def _needs_stored_response(item: dict[str, Any]) -> bool:
    """Return whether the server fetches `item` by id, which is a 404 if nothing is stored."""
    return item.get("type") == "reasoning" and "id" in item and not item.get("encrypted_content")


require_attributes(LiteLLMAiohttpTransport, "get_valid_client_session")
require_attributes(FinalRequestOptions, "get_max_retries")
require_attributes(ResponsesBridge, "transform_request", "transform_response")
require_attributes(ResponsesStream, "chunk_parser")
require_attributes(core_helpers, "_FINISH_REASON_MAP")
require_attributes(gemini, "_malformed_without_output_error")
require_attributes(main, "_get_encoding")
require_attributes(
    utils, "_look_up_model_info", "_build_model_info", "looks_up_model_info_at_runtime"
)
require_stream_attributes(CustomStreamWrapper)

_active_session: ContextVar[ClientSession | None] = ContextVar("litellm_session", default=None)
_original_get_session = LiteLLMAiohttpTransport.get_valid_client_session
_original_get_tokenizer = main._get_encoding
_original_build_malformed_error = gemini._malformed_without_output_error
_original_get_max_retries = FinalRequestOptions.get_max_retries
_original_transform_request = ResponsesBridge.transform_request
_original_parse_chunk = ResponsesStream.chunk_parser
_original_transform_response = ResponsesBridge.transform_response


@contextmanager
def activate_patches(http: ClientSession) -> Iterator[None]:
    token = _active_session.set(http)
    try:
        yield
    finally:
        _active_session.reset(token)


def _get_session(transport: Any) -> Any:
    """Return Cortex's HTTP session during a Cortex call.

    litellm's pools allow only 500 connections per host, and few providers accept a custom pool.
    """
    return _active_session.get() or _original_get_session(transport)


def _cache_model_lookup(look_up_model: Callable[..., Any]) -> Callable[..., Any]:
    """Cache `look_up_model`, including misses. litellm repeats a lookup up to 16 times per call."""

    @cache
    def get_cached_result(*arguments: Any, **options: Any) -> Any:
        try:
            return look_up_model(*arguments, **options)
        except ModelNotMappedError as error:
            # Drops the traceback, which references the call's messages.
            return copy(error)

    def look_up_cached(
        model: str, custom_llm_provider: str | None = None, *extra_arguments: Any, **options: Any
    ) -> Any:
        arguments = (model, custom_llm_provider, *extra_arguments)
        if not _active_session.get() or utils.looks_up_model_info_at_runtime(
            model, custom_llm_provider
        ):
            return look_up_model(*arguments, **options)
        result = copy(get_cached_result(*arguments, **options))
        if isinstance(result, Exception):
            raise result
        return result

    return look_up_cached


class _LazyTokenizer:
    """Defers loading the tokenizer.

    litellm loads it on the first call, but few providers use it.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(_original_get_tokenizer(), name)


class _FinishReasons(dict[str, str]):
    """Preserves abnormal finish reasons.

    litellm maps them to "stop", which hides a partial reply.
    """

    def get(self, reason: str, default: Any = None) -> Any:
        mapped_reason = super().get(reason, default)
        if mapped_reason not in ("stop", None) or not _active_session.get():
            return mapped_reason
        if INCOMPLETE_FINISH_REASON.search(str(reason)):
            return "malformed_function_call"  # The closest value in litellm's types.
        return reason if reason in ABORTED_FINISH_REASONS else mapped_reason


def _build_malformed_error(*arguments: Any) -> Any:
    """Suppress litellm's HTTP 500 for a malformed Gemini tool call.

    A 500 would be retried as an outage, and each retry would be billed.
    """
    return None if _active_session.get() else _original_build_malformed_error(*arguments)


def _get_max_retries(options: Any, max_retries: int) -> int:
    """Disable the OpenAI SDK's two retries, which would bypass rate limits and budgets.

    litellm drops `max_retries=0` for embeddings and for many OpenAI-compatible providers.
    """
    return 0 if _active_session.get() else _original_get_max_retries(options, max_retries)


def _transform_responses_request(*arguments: Any, **options: Any) -> Any:
    """Apply `make_stateless` to every request that litellm bridges to a Responses API."""
    request = _original_transform_request(*arguments, **options)
    return make_stateless(request) if _active_session.get() else request


def _parse_responses_chunk(stream: Any, event: Any) -> Any:
    """Mark a Responses API refusal, which litellm would stream as the answer's content."""
    chunk = _original_parse_chunk(stream, event)
    if _active_session.get() and event.get("type") == "response.refusal.delta":
        delta = chunk.choices[0].delta
        delta.refusal, delta.content = delta.content, None
    return chunk


def _transform_responses_response(bridge: Any, **options: Any) -> Any:
    """Mark a Responses API refusal, which litellm would report as an empty answer."""
    response = _original_transform_response(bridge, **options)
    items = (
        options["raw_response"].model_dump(warnings=False)["output"]
        if _active_session.get()
        else ()
    )
    if any(part.get("refusal") for item in items for part in item.get("content") or ()):
        response.choices[0].finish_reason = "content_filter"
    return response


install_guard(httpx.Client, httpx.AsyncClient)
ResponsesStream.chunk_parser = _parse_responses_chunk
ResponsesBridge.transform_response = _transform_responses_response
ResponsesBridge.transform_request = _transform_responses_request
LiteLLMAiohttpTransport.get_valid_client_session = _get_session
FinalRequestOptions.get_max_retries = _get_max_retries  # type: ignore[assignment]
utils._look_up_model_info = _cache_model_lookup(utils._look_up_model_info)
utils._build_model_info = _cache_model_lookup(utils._build_model_info)
main._get_encoding = lambda: (
    _LazyTokenizer() if _active_session.get() else _original_get_tokenizer()
)
gemini._malformed_without_output_error = _build_malformed_error
core_helpers._FINISH_REASON_MAP = _FinishReasons(core_helpers._FINISH_REASON_MAP)
