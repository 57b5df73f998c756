"""One configured model: sends a request, accounts for its usage and classifies its failures."""

from contextlib import aclosing
from functools import partial

from cortex_worker.base.errors import Outage
from cortex_worker.base.text import count_bytes, to_json
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.catalogue import ModelInfo, TokenUsage
from cortex_worker.llm.delivery import Delivery, track_delivery
from cortex_worker.llm.failures import (
    INVALID_HISTORY_PATTERN,
    SCHEMA_UNSUPPORTED_PATTERN,
    classify_failure,
)
from cortex_worker.llm.output_limits import OutputLimits
from cortex_worker.llm.reply_builder import ReplyBuilder
from cortex_worker.llm.request import (
    Caller,
    ContextExceeded,
    JsonObject,
    ModelCallFailed,
    Prompt,
    Role,
    Transport,
)
from cortex_worker.llm.request_body import build_portable_history, build_request_body
from cortex_worker.models.budgets import Amount, Spend, build_unpriced_model_error
from cortex_worker.models.calls import Reply
from cortex_worker.ratelimit.limiter import RateLimiter
from cortex_worker.telemetry import traces

# Conservative for prose. A prompt that is rejected as too long is rebuilt at a smaller size.
BYTES_PER_TOKEN = 3
IMAGE_BYTES = 6000  # The size that one image adds to a prompt's estimate.
OUTPUT_TOKENS_PER_SECOND = 50  # Assumed for a request whose output was not received.
# Providers whose OpenTelemetry name differs from their name in the config.
_OTEL_PROVIDER_NAMES = {
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "grok": "x_ai",
    "mistral": "mistral_ai",
}


def _count_prompt_bytes(prompt: Prompt) -> int:
    return count_bytes(to_json([prompt.messages, prompt.tools, prompt.schema])) + IMAGE_BYTES * len(
        prompt.images
    )


def estimate_prompt_tokens(prompt: Prompt) -> int:
    return _count_prompt_bytes(prompt) // BYTES_PER_TOKEN


class Model:
    def __init__(
        self,
        config: ModelConfig,
        model_info: ModelInfo,
        transport: Transport,
        rate_limiter: RateLimiter,
    ) -> None:
        self.config, self._model_info, self.transport = config, model_info, transport
        self.name = f"{config.provider}/{config.model}"
        self._rate_limiter = rate_limiter
        self.output_limits = OutputLimits(config, model_info)

    @property
    def max_prompt_bytes(self) -> int:
        """The maximum size of a prompt, in bytes."""
        context_window = self._model_info.context_window
        tokens = max(
            context_window - (self.config.max_tokens or self.output_limits.default),
            context_window // 8,
        )
        if server_context_window := self.transport.server_context_window:
            tokens = min(tokens, server_context_window * 3 // 4)
        return tokens * BYTES_PER_TOKEN

    def estimate_max_cost(self, prompt: Prompt, requires_price: bool) -> Amount:
        """Return an upper bound on usage: one token per prompt byte, all written to the cache."""
        prompt_bytes, max_output_tokens = _count_prompt_bytes(prompt), prompt.max_tokens or 0
        usd = self._model_info.compute_cost(
            TokenUsage(prompt_bytes, max_output_tokens, cache_write=prompt_bytes)
        )
        if requires_price and usd is None:
            raise build_unpriced_model_error(self.name)
        return Amount(prompt_bytes + max_output_tokens, usd or 0)

    async def send_prompt(self, caller: Caller, prompt: Prompt) -> Reply:
        """Send `prompt` within the rate limits. `prompt.max_tokens` must be set."""
        body = build_request_body(prompt, self.config, self._model_info)
        try:
            estimate_tokens = partial(self._estimate_total_tokens, prompt)
            async with self._rate_limiter.reserve_call(
                caller.is_batch, estimate_tokens, caller.pause_deadline
            ) as reservation:
                await caller.confirm_request()
                reply = await self._send_traced_request(caller, prompt, body)
                reservation.used_tokens = reply.spend.prompt_tokens + reply.spend.completion_tokens
            return reply
        except ModelCallFailed as failure:
            error = classify_failure(failure, self.name, self.config, _count_prompt_bytes(prompt))
            if failure.status == 429 and isinstance(error, Outage):
                await self._rate_limiter.start_cooldown(failure.retry_after)
            if error.code != "provider_refused" or not (
                simplified_prompt := self._simplify_prompt(prompt, failure)
            ):
                raise error from failure
        return await self.send_prompt(caller, simplified_prompt)

    def _simplify_prompt(self, prompt: Prompt, rejection: ModelCallFailed) -> Prompt | None:
        """Return `prompt` without the feature that was rejected, or None if there is no such
        feature.
        """
        if prompt.schema and SCHEMA_UNSUPPORTED_PATTERN.search(str(rejection)):
            # The prompt's text also describes the schema.
            self._model_info = self._model_info._replace(supports_schema=False)
            return prompt._replace(schema=None)
        if INVALID_HISTORY_PATTERN.search(str(rejection)):
            portable_messages = build_portable_history(prompt.messages)
            return (
                prompt._replace(messages=portable_messages)
                if portable_messages != list(prompt.messages)
                else None
            )
        return None

    def _estimate_total_tokens(self, prompt: Prompt) -> int:
        return estimate_prompt_tokens(prompt) + (prompt.max_tokens or 0)

    async def _send_traced_request(self, caller: Caller, prompt: Prompt, body: JsonObject) -> Reply:
        operation = "embeddings" if caller.role is Role.EMBEDDING else "chat"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _OTEL_PROVIDER_NAMES.get(
                self.config.provider, self.config.provider
            ),
            "gen_ai.request.model": self.config.model,
            "gen_ai.request.max_tokens": prompt.max_tokens,
            "gen_ai.request.temperature": self.config.temperature,
            "cortex.role": str(caller.role),
        }
        span_name = f"{operation} {self.config.model}"
        with traces.start_span(span_name, attributes, traces.SpanKind.CLIENT) as span:
            reply = await self._build_reply(caller, prompt, body)
            if span:
                span.set_attribute("gen_ai.usage.input_tokens", reply.spend.prompt_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", reply.spend.completion_tokens)
                span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
        return reply

    async def _build_reply(self, caller: Caller, prompt: Prompt, body: JsonObject) -> Reply:
        reply_builder = ReplyBuilder(prompt.on_text, self._model_info.has_inline_reasoning)
        with track_delivery() as delivery:
            try:
                await self._receive_response(caller, prompt, body, reply_builder)
                # If the server reports no usage, an estimate is charged so that budgets still
                # apply.
                tokens = reply_builder.tokens or TokenUsage(
                    estimate_prompt_tokens(prompt), reply_builder.output_bytes // BYTES_PER_TOKEN
                )
                return reply_builder.build_reply(self._build_spend(caller, tokens))
            except BaseException as error:  # Includes the CancelledError of a timeout or a cancel.
                if tokens_used := _estimate_unanswered_tokens(
                    prompt, reply_builder, delivery, error
                ):
                    await caller.journal.charge_unanswered(self._build_spend(caller, tokens_used))
                raise

    def _build_spend(self, caller: Caller, tokens: TokenUsage) -> Spend:
        cost = self._model_info.compute_cost(tokens)
        return Spend(caller.role, self.name, tokens.prompt, tokens.completion, cost)

    async def _receive_response(
        self, caller: Caller, prompt: Prompt, body: JsonObject, reply_builder: ReplyBuilder
    ) -> None:
        headers = self.config.headers | caller.headers
        async with aclosing(self.transport.send(body, headers)) as parts:
            async for part in parts:
                reply_builder.add_chunk(part)
        server_context_window = self.transport.server_context_window
        if (
            server_context_window
            and (prompt_bytes := _count_prompt_bytes(prompt))
            > server_context_window * BYTES_PER_TOKEN
        ):
            raise ContextExceeded(
                f"Ollama limits {self.name} to {server_context_window:,} tokens of context, "
                "and truncates a longer prompt. Start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
                prompt_bytes,
            )


def _estimate_unanswered_tokens(
    prompt: Prompt, reply_builder: ReplyBuilder, delivery: Delivery, error: BaseException
) -> TokenUsage | None:
    """Return the usage of a request that ended in `error`, or None if it is not billable."""
    if reply_builder.tokens and reply_builder.is_finished:
        return reply_builder.tokens
    # Some gateways report a rejection in the body of an HTTP 200 response.
    is_rejected = reply_builder.has_error_status or (
        isinstance(error, ModelCallFailed) and error.status == 429
    )
    if not reply_builder.output_bytes and (is_rejected or not delivery.is_billable):
        return None
    tokens = reply_builder.tokens or TokenUsage(estimate_prompt_tokens(prompt), 0)
    # Reasoning, and a response that is not streamed, are generated without being received.
    generated_tokens = int(delivery.elapsed_seconds) * OUTPUT_TOKENS_PER_SECOND
    output_tokens = max(generated_tokens, reply_builder.output_bytes // BYTES_PER_TOKEN)
    return tokens._replace(
        completion=max(tokens.completion, min(output_tokens, prompt.max_tokens or 0))
    )
