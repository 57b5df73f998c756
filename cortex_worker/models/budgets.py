"""Budgets and token usage.

A call starts only if the amount spent plus the maximum cost of the calls in flight is under budget.
"""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Self

from pydantic import BaseModel, Field

from cortex_worker.base.errors import InvalidRequest


class Amount(NamedTuple):
    tokens: int
    usd: float


class Budget(BaseModel, frozen=True, extra="forbid"):
    tokens: int | None = Field(default=None, ge=1, le=10**15)
    usd: float | None = Field(default=None, gt=0, le=10**9)

    def __bool__(self) -> bool:
        return bool(self.tokens or self.usd)

    def with_defaults(self, default: Budget) -> Budget:
        """Return this budget with each unset limit taken from `default`."""
        return Budget(tokens=self.tokens or default.tokens, usd=self.usd or default.usd)

    def exceeds(self, other: Budget) -> bool:
        pairs = ((self.tokens, other.tokens), (self.usd, other.usd))
        return any(limit and other_limit and limit > other_limit for limit, other_limit in pairs)

    def compute_share(self, spent: Amount) -> float:
        """Return the largest fraction of a limit that `spent` uses."""
        return max(spent.tokens / (self.tokens or inf), spent.usd / (self.usd or inf))

    def find_reached_limit(self, *amounts: Amount) -> str | None:
        """Return the formatted limit that the sum of `amounts` reaches, or None."""
        if self.tokens and sum(amount.tokens for amount in amounts) >= self.tokens:
            return f"{self.tokens:,} tokens"
        if self.usd and round(sum(amount.usd for amount in amounts), 10) >= self.usd:
            return f"${self.usd:g}"
        return None


def build_unpriced_model_error(model: str) -> InvalidRequest:
    return InvalidRequest(
        f"A dollar budget cannot be enforced: the price of {model} is not known. "
        "Set its `prices`, or give the budget in tokens.",
        code="unpriced_model",
    )


class Spend(NamedTuple):
    """The usage of one call, or of several with the same `role` and `model`.

    `cost_usd` is None if the price is unknown.
    """

    role: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None


class TokenUsage(BaseModel, frozen=True):
    total_tokens: int
    prompt_tokens: int
    completion_tokens: int
    by_role: dict[str, int]
    by_model: dict[str, int]
    cost_usd: float | None

    @classmethod
    def from_spends(cls, spends: Sequence[Spend]) -> Self:
        by_role: Counter[str] = Counter()
        by_model: Counter[str] = Counter()
        for spend in spends:
            by_role[spend.role] += spend.prompt_tokens + spend.completion_tokens
            by_model[spend.model] += spend.prompt_tokens + spend.completion_tokens
        costs = [spend.cost_usd for spend in spends if spend.cost_usd is not None]
        return cls(
            total_tokens=by_role.total(),
            prompt_tokens=sum(spend.prompt_tokens for spend in spends),
            completion_tokens=sum(spend.completion_tokens for spend in spends),
            by_role=by_role,
            by_model=by_model,
            cost_usd=round(sum(costs), 10) if len(costs) == len(spends) else None,
        )
