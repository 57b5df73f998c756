"""Converts between the MCP SDK's result and elicitation types and Cortex's models."""

import json
from typing import Any

from mcp_types import (
    CallToolResult,
    ElicitResult,
    EmbeddedResource,
    InputRequiredResult,
    ResourceLink,
    TextContent,
    TextResourceContents,
)
from pydantic import JsonValue

from cortex_worker.base.text import to_json
from cortex_worker.models.calls import Form, InputNeeded, ToolResult
from cortex_worker.models.questions import DECLINE
from cortex_worker.tools.spec import limit_result_size


def convert_call_result(result: CallToolResult | InputRequiredResult) -> ToolResult | InputNeeded:
    if isinstance(result, InputRequiredResult):
        return _convert_input_request(result)
    texts: list[str] = []
    attachments: list[JsonValue] = []
    for block in result.content:
        if isinstance(block, TextContent):
            texts.append(block.text)
        elif isinstance(block, ResourceLink):
            texts.append(f"[link to {block.name}: {block.uri}]")
        elif isinstance(block, EmbeddedResource) and isinstance(
            block.resource, TextResourceContents
        ):
            texts.append(f"[resource {block.resource.uri}]\n{block.resource.text}")
        else:
            attachments.append(block.model_dump(mode="json", by_alias=True, exclude_none=True))
            media_type = getattr(getattr(block, "resource", block), "mime_type", None) or "binary"
            texts.append(f"[{block.type} ({media_type}), stored with the call]")
    if result.structured_content is not None and not _is_duplicated_in_texts(
        result.structured_content, texts
    ):
        texts.append(to_json(result.structured_content))
    text = "\n".join(texts)
    if result.is_error and not text:
        text = "The tool failed and gave no reason."
    return limit_result_size(
        ToolResult(text=text, is_error=bool(result.is_error), attachments=attachments)
    )


def _is_duplicated_in_texts(structured_content: Any, texts: list[str]) -> bool:
    """Return whether `texts` already contain `structured_content`.

    Servers should also send structured content as text. Some wrap the value in a single-key object.
    """
    parsed_texts: list[Any] = []
    for text in texts:
        try:
            parsed_texts.append(json.loads(text))
        except ValueError, RecursionError:
            parsed_texts.append(text)
    wrapped_values = [*structured_content.values()] if isinstance(structured_content, dict) else []
    candidates = (
        [structured_content, *wrapped_values] if len(wrapped_values) == 1 else [structured_content]
    )
    return any(
        candidate in (*parsed_texts, *texts, parsed_texts, texts) for candidate in candidates
    ) and bool(texts)


def _convert_input_request(result: InputRequiredResult) -> ToolResult | InputNeeded:
    requests = result.input_requests or {}
    if not all(hasattr(request.params, "requested_schema") for request in requests.values()):
        return ToolResult(text="The tool asked for input of an unsupported kind.", is_error=True)
    forms = {key: parse_form(request.params) for key, request in requests.items()}
    return InputNeeded(forms=forms, state=result.request_state)


def parse_form(params: Any) -> Form:
    return Form(message=params.message, fields=params.requested_schema)


def build_form_response(answer: str | None) -> ElicitResult:
    if answer is None:
        return ElicitResult(action="cancel")
    if answer == DECLINE:
        return ElicitResult(action="decline")
    return ElicitResult(action="accept", content=json.loads(answer))
