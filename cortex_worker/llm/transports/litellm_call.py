"""`litellm.acompletion` without its logging, pricing and caching, which are most of its CPU."""

import asyncio
from datetime import datetime
from functools import cache
from typing import Any

import litellm
from litellm.litellm_core_utils.litellm_logging import Logging
from litellm.llms.bedrock.base_aws_llm import BaseAWSLLM
from litellm.utils import messages_without_foreign_thought_signatures

from cortex_worker.base.internals import require_attributes
from cortex_worker.llm.request import JsonObject


class _NullLogging(Logging):  # type: ignore[misc]
    """A no-op logging object. Providers require one, because they store call state in it."""

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    async def _do_nothing_async(self, *_: Any, **__: Any) -> None:
        pass

    pre_call = post_call = response_cost_calculator = _do_nothing
    success_handler = failure_handler = _do_nothing
    async_success_handler = async_failure_handler = _do_nothing_async
    dispatch_success_handlers = dispatch_failure_handlers = _do_nothing_async


require_attributes(Logging, *(name for name in vars(_NullLogging) if not name.startswith("_")))
require_attributes(BaseAWSLLM, "get_aws_region_name")
require_attributes(litellm.main, "completion")


async def request_completion(request: JsonObject) -> Any:
    """Return a completion, or a stream if `request` sets `stream`."""
    model, messages = request["model"], request["messages"]
    call_logging = _NullLogging(
        model=model,
        messages=messages,
        stream=request.get("stream", False),
        call_type="acompletion",
        start_time=datetime.now(),  # noqa: DTZ005 (litellm subtracts naive datetimes.)
        litellm_call_id="",
        function_id="",
    )
    call_logging.stream_options = request.get("stream_options")
    # After a fallback from Gemini, the ids of earlier tool calls contain Gemini's signatures.
    unsigned_messages = messages_without_foreign_thought_signatures(
        "acompletion", model, messages, None
    )
    request = request | {
        "messages": unsigned_messages or messages,
        "litellm_logging_obj": call_logging,
    }
    try:
        # May block to fetch credentials.
        reply = await asyncio.to_thread(_start_completion, request)
        reply = await reply if asyncio.iscoroutine(reply) else reply
    except Exception as error:
        provider = call_logging.model_call_details.get("custom_llm_provider")
        raise litellm.exception_type(model, error, provider, request, request) from error
    if isinstance(reply, litellm.TextCompletionResponse):
        convert_to_chat = litellm.OpenAITextCompletionConfig().convert_to_chat_model_response_object
        return convert_to_chat(reply, litellm.ModelResponse())
    return reply


def _start_completion(request: JsonObject) -> Any:
    provider, _, name = request["model"].partition("/")
    if provider == "bedrock" and "/" not in name:  # A path or an ARN may name its own region.
        request["aws_region_name"] = _get_aws_region()
    # `litellm.completion` would delegate to `acompletion`, which runs the logging.
    return litellm.main.completion(**request, acompletion=True)


@cache
def _get_aws_region() -> Any:
    """Cache the region. Without AWS_REGION, litellm creates a boto3 session per call to find it."""
    return BaseAWSLLM().get_aws_region_name({})
