"""Classifies provider errors by status and message, because one status can have several causes."""

import re
from textwrap import shorten

from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import get_key_variable
from cortex_worker.llm.request import ContextExceeded, ModelCallFailed


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


SCHEMA_UNSUPPORTED_PATTERN = _compile_alternatives(
    "response_format", "json_schema", "structured.output"
)
# Claude's signatures are valid only while all earlier content is unchanged, and a fallback model
# receives another provider's tool call ids and reasoning.
INVALID_HISTORY_PATTERN = _compile_alternatives(
    "signature",
    "thinking",
    "reasoning",
    "encrypted.content",
    r"tool.(call|use).?id",
    "extra_content",
)
_CONTEXT_EXCEEDED = _compile_alternatives(
    "context.?(window|length|size)",
    "(prompt|input) is too long",
    "maximum prompt length",  # xAI
    "exceeds the maximum number of tokens allowed",  # Gemini
    "request_too_large",  # Anthropic's 413, which litellm reports as 400.
)
# An OpenAI 429 that no retry can resolve.
_EXCEEDS_TOKENS_PER_MINUTE = _compile_alternatives("request too large for")
_QUOTA_EXHAUSTED = _compile_alternatives(
    "insufficient_quota",  # OpenAI
    "spend_limit_reached|credit balance is too low",  # Anthropic
    "reached your specified (workspace )?API usage limits",  # Anthropic
    "used all available credits",  # xAI
    r"Generate\w+PerDay",  # Gemini
)
_RATE_LIMIT_MARKER = "error-code#token-limit"  # Alibaba calls its rate limit `insufficient_quota`.
_INVALID_KEY = _compile_alternatives(
    "incorrect api key", "api key not valid"
)  # xAI and Gemini answer 400.
_OUTPUT_LIMIT = _compile_alternatives(
    "max.?(new|completion|output)?.?tokens", "(output|completion).tokens"
)


def may_be_caused_by_max_tokens(error: Exception, is_prompt_accepted: bool) -> bool:
    """Return whether a lower `max_tokens` may avoid `error`.

    Servers count `max_tokens` against the context window, and have their own output limits.
    `is_prompt_accepted` is whether the server has answered the same prompt at a lower limit.
    """
    if isinstance(error, CortexError) and error.code == "provider_refused":
        return is_prompt_accepted or _OUTPUT_LIMIT.search(str(error)) is not None
    return isinstance(error, ContextExceeded)


def classify_failure(
    failure: ModelCallFailed, model_name: str, config: ModelConfig, prompt_bytes: int
) -> CortexError:
    """Convert `failure` to a quota, context, outage, authentication or rejection error."""
    status, error_text = failure.status, str(failure)[:20_000]
    outcome = f"answered {status}" if status else "did not answer"
    message = f"{model_name} {outcome}: {shorten(error_text[:2000], 600)}"
    variable = get_key_variable(config)
    hint = f" (The key is read from {variable}.)" if variable else ""
    if status == 402 or (
        _QUOTA_EXHAUSTED.search(error_text) and _RATE_LIMIT_MARKER not in error_text
    ):
        return CortexError(message + hint, code="provider_quota_exhausted")
    if status == 413 or (_EXCEEDS_TOKENS_PER_MINUTE if status == 429 else _CONTEXT_EXCEEDED).search(
        error_text
    ):
        return ContextExceeded(f"{message} Check the model's `context_window`.", prompt_bytes)
    if failure.is_retryable:
        return Outage(
            message,
            code="provider_unavailable",
            retry_timeout_seconds=config.retry_for_seconds,
            retry_after=failure.retry_after,
        )
    is_auth_error = status in (401, 403) or _INVALID_KEY.search(error_text)
    return CortexError(
        message + hint, code="provider_auth_failed" if is_auth_error else "provider_refused"
    )
