"""Builds one reply from a completion, or from the chunks of a stream."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import MAX_OUTPUT_CHARS, count_bytes, replace_lone_surrogates, to_json
from cortex_worker.llm.catalogue import TokenUsage
from cortex_worker.llm.request import ABORTED_FINISH_REASONS, JsonObject, ModelCallFailed
from cortex_worker.models.budgets import Spend
from cortex_worker.models.calls import Reply, ToolRequest

_OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"


class ThinkBlockFilter:
    """Removes a leading `<think>` block from text that arrives in chunks."""

    def __init__(self) -> None:
        self._expected_tag: str | None = _OPEN_TAG  # None after the closing tag.
        self._partial_tag = ""  # Trailing text that may be a prefix of the tag.
        # If the text ends before the closing tag, these chunks are the answer.
        self.buffered_chunks: list[str] = []

    def filter_chunk(self, chunk: str) -> str:
        """Return the answer text in `chunk`.

        After a non-empty result, all chunks are answer text.
        """
        self.buffered_chunks.append(chunk)
        text = self._partial_tag + chunk
        if self._expected_tag == _OPEN_TAG:
            if _OPEN_TAG.startswith(text := text.lstrip()):
                self._partial_tag = text
                return ""
            if not text.startswith(_OPEN_TAG):
                return "".join(self.buffered_chunks)
            self._expected_tag = _CLOSE_TAG
        if self._expected_tag == _CLOSE_TAG:
            if _CLOSE_TAG not in text:
                self._partial_tag = text[-len(_CLOSE_TAG) :]
                return ""
            self._expected_tag, self._partial_tag, text = None, "", text.partition(_CLOSE_TAG)[2]
        self.buffered_chunks = []
        return text.lstrip()


_CALL_ECHO_KEYS = ("provider_specific_fields", "extra_content")
# Reasoning fields that the next request must include: for Claude, OpenAI's Responses API,
# OpenRouter, Ollama and vLLM.
_MESSAGE_ECHO_KEYS = ("thinking_blocks", "reasoning_items", "reasoning_details", "reasoning")
_MALFORMED_REPLY_ERRORS = (
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)
# Finish reasons that OpenAI-compatible gateways forward from Anthropic, Gemini and Mistral.
_STANDARD_FINISH_REASONS = {
    "refusal": "content_filter",
    "safety": "content_filter",
    "max_tokens": "length",
    "model_length": "length",
}


@dataclass
class _PartialToolCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    echo: dict[str, Any] = field(default_factory=dict)
    repeats_header: bool = False  # Same stream index, id and name as the previous call.

    def has_complete_arguments(self) -> bool:
        ends_object = bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")
        return ends_object and _normalize_json("".join(self.arguments)) is not None


class ReplyBuilder:
    def __init__(
        self, on_text: Callable[[int, str], None] | None, has_inline_reasoning: bool = True
    ) -> None:
        self._on_text = on_text
        self._think_filter = ThinkBlockFilter() if has_inline_reasoning else None
        self._text_chunks: list[str] = []
        self._streamed_char_count = self._char_count = 0
        self._reasoning_chunks: list[str] = []
        self._echo: dict[str, Any] = {}
        self._calls: list[_PartialToolCall] = []
        self._open_calls: dict[int | None, _PartialToolCall] = {}
        self._finish_reason: str | None = None
        self.tokens: TokenUsage | None = None
        self.has_error_status = False

    @property
    def is_finished(self) -> bool:
        return self._finish_reason is not None

    def add_chunk(self, chunk: JsonObject) -> None:
        try:
            self._parse_chunk(chunk)
        except _MALFORMED_REPLY_ERRORS as error:
            raise _build_malformed_error(error) from error

    def _parse_chunk(self, chunk: JsonObject) -> None:
        if error := chunk.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            self.has_error_status = str(code).isdecimal()
            raise ModelCallFailed(to_json(error), int(str(code)) if self.has_error_status else None)
        if usage := chunk.get("usage"):
            self.tokens = _parse_usage(usage)
        for choice in (chunk.get("choices") or ())[:1]:
            complete_message = choice.get("message")
            self._add_message(
                complete_message or choice.get("delta") or {}, is_complete=bool(complete_message)
            )
            reason = choice.get("finish_reason") or ("stop" if complete_message else None)
            if reason in ABORTED_FINISH_REASONS:
                raise ModelCallFailed("The provider aborted its reply with an error.")
            reason = _STANDARD_FINISH_REASONS.get(str(reason).lower(), reason)
            self._finish_reason = self._finish_reason or reason

    def _add_message(self, message: JsonObject, is_complete: bool) -> None:
        content = message.get("content")
        is_refusal = bool(message.get("refusal"))
        if isinstance(content, list):
            is_refusal |= any(part.get("refusal") for part in content)
            content = "".join(part.get("text", "") for part in content)
        if content:
            content = self._count_chars(content)
            self._append_text(
                self._think_filter.filter_chunk(content) if self._think_filter else content
            )
        if is_refusal:
            self._finish_reason = "content_filter"
        self._reasoning_chunks.append(self._count_chars(message.get("reasoning_content") or ""))
        if is_complete:
            self._echo = {key: message.get(key) for key in _MESSAGE_ECHO_KEYS}
        for part in message.get("tool_calls") or ():
            self._add_call(part, is_complete)

    def _append_text(self, text: str) -> None:
        if text:
            self._think_filter = None
            self._text_chunks.append(text)
            if self._on_text:
                self._on_text(self._streamed_char_count, chunk := replace_lone_surrogates(text))
                self._streamed_char_count += len(chunk)

    def _add_call(self, call_delta: JsonObject, is_complete: bool) -> None:
        function = call_delta.get("function") or {}
        call_id, name, arguments = (
            call_delta.get("id"),
            function.get("name"),
            function.get("arguments"),
        )
        call = None if is_complete else self._open_calls.get(call_delta.get("index"))
        # Some servers give parallel calls one index. A new id, or else a new name, starts a call.
        if call is None or (call.id and call_id != call.id if call_id else name and call.name):
            call = self._open_calls[call_delta.get("index")] = _PartialToolCall()
            self._calls.append(call)
        elif name and call.name and (name != call.name or call.has_complete_arguments()):
            call = self._open_calls[call_delta.get("index")] = _PartialToolCall(
                repeats_header=name == call.name
            )
            self._calls.append(call)
        call.id, call.name = call.id or call_id or "", call.name or name or ""
        if arguments:
            text = arguments if isinstance(arguments, str) else to_json(arguments)
            call.arguments.append(self._count_chars(text))
        call.echo |= {key: call_delta[key] for key in _CALL_ECHO_KEYS if call_delta.get(key)}

    def _count_chars(self, chunk: str) -> str:
        self._char_count += str.__len__(chunk)  # Raises TypeError for a non-string.
        if self._char_count > MAX_OUTPUT_CHARS:
            message = f"The reply is over the limit of {MAX_OUTPUT_CHARS:,} characters."
            raise CortexError(message, code="output_too_large")
        return chunk

    @property
    def output_bytes(self) -> int:
        """The approximate size of the model's output: text, reasoning and tool calls."""
        text = replace_lone_surrogates("".join(self._text_chunks))
        return self._char_count - len(text) + count_bytes(text)

    def build_reply(self, spend: Spend) -> Reply:
        if self._finish_reason is None:
            raise ModelCallFailed("The reply ended without a finish reason.")
        if self._think_filter:
            self._append_text("".join(self._think_filter.buffered_chunks))
        try:
            return self._create_reply(spend, replace_lone_surrogates(self._finish_reason))
        except _MALFORMED_REPLY_ERRORS as error:
            raise _build_malformed_error(error) from error

    def _create_reply(self, spend: Spend, finish_reason: str) -> Reply:
        used_ids: set[str] = set()
        calls = []
        for call_index, call in enumerate(_remove_duplicates(self._calls)):
            generated_ids = (f"call{index:05}" for index in itertools.count(call_index))
            candidates = itertools.chain([replace_lone_surrogates(str(call.id))], generated_ids)
            call_id = next(
                candidate for candidate in candidates if candidate and candidate not in used_ids
            )
            used_ids.add(call_id)
            name, arguments = (
                replace_lone_surrogates(call.name),
                replace_lone_surrogates("".join(call.arguments)),
            )
            calls.append(
                ToolRequest(
                    id=call_id, name=name, arguments=arguments, echo=_sanitize_echo(call.echo)
                )
            )
        echo = {"reasoning_content": "".join(self._reasoning_chunks), **self._echo}
        retained_echo = {key: value for key, value in echo.items() if value and calls}
        return Reply(
            text=replace_lone_surrogates("".join(self._text_chunks)),
            tool_calls=calls,
            finish_reason=finish_reason,
            spend=spend,
            echo=_sanitize_echo(retained_echo),
        )


def _normalize_json(text: str) -> str | None:
    """Return the same string for equal JSON values, or None if `text` is not JSON."""
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except RecursionError, ValueError:
        return None


def _remove_duplicates(calls: list[_PartialToolCall]) -> list[_PartialToolCall]:
    """Keep only the first of the calls that have the same id, name and arguments."""
    if len({call.id for call in calls}) == len(calls):
        return calls
    unique_calls: dict[object, _PartialToolCall] = {}
    latest_calls: dict[str, _PartialToolCall] = {}
    for index, call in enumerate(calls):
        arguments = "".join(call.arguments).strip()
        if call.repeats_header and not arguments:  # Some servers send the header in every chunk.
            original = latest_calls[call.id]
        else:
            identity = (call.id, call.name, _normalize_json(arguments or "{}") or arguments)
            original = unique_calls.setdefault(identity if call.id else index, call)
            latest_calls[call.id] = original
        original.echo = call.echo | original.echo
    return list(unique_calls.values())


def _build_malformed_error(error: Exception) -> ModelCallFailed:
    return ModelCallFailed(f"The reply is not a chat completion ({error!r}).")


def _sanitize_echo(echo: dict[str, Any]) -> Any:
    return json.loads(replace_lone_surrogates(to_json(echo))) if echo else {}


def _parse_usage(usage: JsonObject) -> TokenUsage | None:
    details = usage.get("prompt_tokens_details") or {}
    prompt_tokens, total_tokens = (
        int(usage.get("prompt_tokens") or 0),
        int(usage.get("total_tokens") or 0),
    )
    tokens = TokenUsage(
        prompt_tokens,
        # xAI and Gemini count reasoning only in the total.
        max(int(usage.get("completion_tokens") or 0), total_tokens - prompt_tokens),
        int(details.get("cached_tokens") or 0),
        int(usage.get("cache_creation_input_tokens") or details.get("cache_write_tokens") or 0),
    )
    # Out-of-range counts would corrupt a budget, so usage is then estimated as if none were
    # reported.
    return tokens if min(tokens) >= 0 and max(tokens) < 2**31 else None
