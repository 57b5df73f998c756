"""Prices and context sizes, read from litellm's data file without importing litellm."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic_core import from_json

from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import PROVIDERS, get_provider

DEFAULT_CONTEXT_WINDOW = 32_768
_INPUT_RATE, _OUTPUT_RATE = "input_cost_per_token", "output_cost_per_token"
_CACHE_READ_RATE, _CACHE_WRITE_RATE = (
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
)
_IMAGE_RATE = "output_cost_per_image_token"
_SEPARATE_REASONING_PROVIDERS = ("anthropic", "openai", "gemini", "xai")
_TIME_RANGE = re.compile(r"(\d\d:\d\d)-(\d\d:\d\d)")
_PRICE_TIER = re.compile(rf"{_INPUT_RATE}(_above_(\d+)k_tokens)")


class TokenUsage(NamedTuple):
    prompt: int  # Includes `cache_read` and `cache_write`.
    completion: int
    cache_read: int = 0
    cache_write: int = 0


class ModelInfo(NamedTuple):
    context_window: int
    supports_schema: bool
    rates: Mapping[str, Any]
    supports_vision: bool
    has_inline_reasoning: bool  # The reply's text may start with a `<think>` block.
    max_output_tokens: int | None
    is_listed: bool

    def compute_cost(self, tokens: TokenUsage) -> float | None:
        rates = self.rates
        if _INPUT_RATE not in rates or _OUTPUT_RATE not in rates:
            return None
        if (off_peak := rates.get("off_peak_pricing")) and _is_in_period(
            off_peak, datetime.now(UTC)
        ):
            rates = {**rates, **off_peak}
        tiers = (
            (int(match[2]) * 1000, match[1])
            for key in rates
            if (match := _PRICE_TIER.fullmatch(key))
        )
        _, tier = max(
            (candidate for candidate in tiers if tokens.prompt > candidate[0]), default=(0, "")
        )

        def get_rate(name: str) -> float:
            return (
                float(rates.get(name + tier, rates[name]))
                if name in rates
                else get_rate(_INPUT_RATE)
            )

        return (
            (tokens.prompt - tokens.cache_read - tokens.cache_write) * get_rate(_INPUT_RATE)
            + tokens.cache_read * get_rate(_CACHE_READ_RATE)
            + tokens.cache_write * get_rate(_CACHE_WRITE_RATE)
            + tokens.completion * get_rate(_OUTPUT_RATE)
        )


def _is_in_period(period: Mapping[str, Any], now: datetime) -> bool:
    """Return whether `now` is in an off-peak `period`, such as DeepSeek's half-price hours."""
    weekday, time_of_day = (
        now.astimezone(ZoneInfo(period.get("weekday_timezone", "UTC"))).isoweekday(),
        f"{now:%H:%M}",
    )
    windows = (
        window
        for window in period.get("windows", [period])
        if weekday in window.get("weekdays", [weekday])
    )
    time_ranges = (
        time_range
        for window in windows
        for time_range in _TIME_RANGE.findall(str(window.get("hours_utc")))
    )
    return any(
        start <= time_of_day < end if start < end else not end <= time_of_day < start
        for start, end in time_ranges
    )


def _load_catalogue() -> Any:
    file = "litellm/model_prices_and_context_window_backup.json"
    return from_json(Path(str(distribution("litellm").locate_file(file))).read_bytes())


def list_chat_models() -> dict[str, list[str]]:
    """Return the chat models that are known to support tool calls, for each of `PROVIDERS`."""
    models_by_provider: dict[str, set[str]] = defaultdict(set)
    for name, entry in _load_catalogue().items():
        if entry.get("mode") == "chat" and entry.get("supports_function_calling"):
            provider = entry["litellm_provider"].removesuffix("_converse")
            models_by_provider[provider].add(name.removeprefix(f"{provider}/"))
    return {
        name: sorted(models_by_provider[provider.litellm_name])
        for name, provider in PROVIDERS.items()
    }


def look_up_models(models: Mapping[str, ModelConfig]) -> dict[str, ModelInfo]:
    is_hosted = any(get_provider(model).litellm_name for model in models.values())
    catalogue = _load_catalogue() if is_hosted else {}
    return {name: _build_model_info(model, catalogue) for name, model in models.items()}


def find_unpriced_model(models: Mapping[str, ModelConfig]) -> str | None:
    unpriced_names = (
        name
        for name, model_info in look_up_models(models).items()
        if model_info.compute_cost(TokenUsage(0, 0)) is None
    )
    return next((f"{models[name].provider}/{models[name].model}" for name in unpriced_names), None)


def _build_model_info(model: ModelConfig, catalogue: Mapping[str, Any]) -> ModelInfo:
    provider = get_provider(model).litellm_name
    entry = catalogue.get(f"{provider}/{model.model}") or {}
    unprefixed_entry = catalogue.get(model.model.removeprefix("converse/"), {})
    if provider and not entry and unprefixed_entry.get("litellm_provider", "").startswith(provider):
        entry = unprefixed_entry
    rates = {_OUTPUT_RATE: entry[_IMAGE_RATE]} | entry if _IMAGE_RATE in entry else entry
    if entry.get("mode") == "embedding":  # Some entries have no output price.
        rates = {_OUTPUT_RATE: 0} | entry
    if prices := model.prices:
        configured_prices = {
            _INPUT_RATE: prices.input,
            _OUTPUT_RATE: prices.output,
            _CACHE_READ_RATE: prices.cached_input,
        }
        rates = {
            name: price / 1e6 for name, price in configured_prices.items() if price is not None
        }
    return ModelInfo(
        model.context_window or entry.get("max_input_tokens") or DEFAULT_CONTEXT_WINDOW,
        entry.get("supports_response_schema", not entry),
        rates,
        entry.get("supports_vision", not entry) if model.vision is None else model.vision,
        not (entry and provider in _SEPARATE_REASONING_PROVIDERS),
        entry.get("max_output_tokens"),
        bool(entry),
    )
