"""Chooses `max_tokens` for the requests to a model whose config does not set it."""

from collections.abc import Sequence

from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.catalogue import ModelInfo, TokenUsage
from cortex_worker.llm.request import Role
from cortex_worker.models.budgets import Amount, Budget

BASE_MAX_TOKENS = 4096  # Accepted by nearly every server.
LARGEST_INITIAL_MAX_TOKENS = 32_768
GROWTH_FACTOR = 4
# Budgets and `tokens_per_minute` reserve `max_tokens` for each request in flight. An initial limit
# above BASE_MAX_TOKENS must leave capacity for this many requests.
_CONCURRENT_REQUEST_COUNT = 32
# litellm's `thinking.budget_tokens` for each `reasoning_effort`. `max_tokens` must exceed it.
_REASONING_TOKENS = {"medium": 2048, "high": 4096, "xhigh": 8192, "max": 16_384}


class OutputLimits:
    def __init__(self, config: ModelConfig, model_info: ModelInfo) -> None:
        self._model_info, self._tokens_per_minute = model_info, config.tokens_per_minute
        base_limit = BASE_MAX_TOKENS + _REASONING_TOKENS.get(config.reasoning_effort or "", 0)
        context_window, listed_limit = (
            model_info.context_window,
            model_info.max_output_tokens or base_limit,
        )
        self.base = min(base_limit, listed_limit, context_window // 2)
        self.default = max(
            self.base, min(LARGEST_INITIAL_MAX_TOKENS, listed_limit, context_window // 8)
        )
        self._learned_limits: dict[Role, int] = {}

    def get_initial_limit(self, role: Role, budgets: Sequence[Budget]) -> int:
        if learned_limit := self._learned_limits.get(role):
            return learned_limit
        one_token = Amount(1, self._model_info.compute_cost(TokenUsage(0, 1)) or 0)
        capacities = [1 / share for budget in budgets if (share := budget.compute_share(one_token))]
        if self._tokens_per_minute:
            capacities.append(self._tokens_per_minute)
        limits = (round(capacity / _CONCURRENT_REQUEST_COUNT) for capacity in capacities)
        return max(self.base, min([self.default, *limits]))

    def get_maximum_limit(self, prompt_tokens: int, server_context_window: int | None) -> int:
        """Return the highest limit that the model allows for a prompt of `prompt_tokens`."""
        context_window = min(filter(None, (self._model_info.context_window, server_context_window)))
        available_tokens = context_window - prompt_tokens
        if self._tokens_per_minute:  # Other requests would starve a larger reservation.
            available_tokens = min(available_tokens, self._tokens_per_minute // 2)
        return min(available_tokens, self._model_info.max_output_tokens or available_tokens)

    def learn_limit(self, role: Role, max_tokens: int) -> None:
        """Start later requests of `role` at `max_tokens`, so that they do not repeat the search."""
        self._learned_limits[role] = min(max_tokens, LARGEST_INITIAL_MAX_TOKENS)
