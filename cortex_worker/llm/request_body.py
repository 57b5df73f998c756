"""Builds the body of a chat request from a prompt."""

from collections.abc import Sequence

from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.catalogue import ModelInfo
from cortex_worker.llm.providers import get_provider
from cortex_worker.llm.request import JsonObject, Message, Prompt
from cortex_worker.models.files import File, to_base64

NO_VISION_NOTE = "You cannot see the images that came with the request ({}). Say so if they matter."
_PROVIDERS_WITH_OWN_FORMAT = ("anthropic", "bedrock", "gemini", "vertex_ai")


def build_request_body(prompt: Prompt, config: ModelConfig, model_info: ModelInfo) -> JsonObject:
    body: JsonObject = {"model": config.model, "messages": list(prompt.messages)}
    body["max_tokens"] = prompt.max_tokens
    if prompt.images:
        add_images = _attach_images if model_info.supports_vision else _append_image_names
        body["messages"][1] = add_images(prompt.images, prompt.messages[1])
    if config.temperature is not None:
        body["temperature"] = config.temperature
    if config.reasoning_effort:
        body["reasoning_effort"] = config.reasoning_effort
        litellm_name = get_provider(config).litellm_name
        if (
            litellm_name
            and litellm_name not in _PROVIDERS_WITH_OWN_FORMAT
            and not model_info.is_listed
        ):
            # litellm drops the parameter for a model that it does not list. This option makes it
            # forward the parameter unchanged, which only an API in OpenAI's format accepts.
            body["allowed_openai_params"] = ["reasoning_effort"]
    if prompt.tools:
        body["tools"] = list(prompt.tools)
    if prompt.schema and model_info.supports_schema:
        schema = {"name": "answer", "strict": True, "schema": prompt.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    # Anthropic's caching is opt-in.
    if prompt.is_cacheable and config.provider == "anthropic":
        body["cache_control"] = {"type": "ephemeral"}
    if prompt.on_text:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def _attach_images(images: Sequence[File], message: Message) -> Message:
    parts: list[JsonObject] = []
    for image in images:
        url = f"data:{image.media_type};base64,{to_base64(image.content)}"
        parts += (
            {"type": "text", "text": f"{image.name}:"},
            {"type": "image_url", "image_url": {"url": url}},
        )
    return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}


def _append_image_names(images: Sequence[File], message: Message) -> Message:
    names = ", ".join(image.name for image in images)
    return message | {"content": f"{message['content']}\n\n{NO_VISION_NOTE.format(names)}"}


def build_portable_history(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` without reasoning or signatures, and with ids that all providers accept."""
    portable_messages, new_ids = [], {}
    for message_index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            new_ids = {
                call["id"]: f"c{message_index:04}{call_index:04}"
                for call_index, call in enumerate(calls)
            }
            calls = [
                {"id": new_ids[call["id"]], "type": "function", "function": call["function"]}
                for call in calls
            ]
            portable_messages.append(
                {"role": "assistant", "content": message["content"], "tool_calls": calls}
            )
        elif (call_id := message.get("tool_call_id")) in new_ids:
            portable_messages.append(message | {"tool_call_id": new_ids[call_id]})
        else:
            portable_messages.append(message)
    return portable_messages
