"""The `llm_access` section: the models, and the model that each role uses."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from cortex_worker.base.errors import ConfigError, format_validation_error
from cortex_worker.base.text import Name, suggest_name
from cortex_worker.config.functions import get_function_name
from cortex_worker.config.section import (
    EnvVarName,
    FunctionReference,
    PositiveCount,
    Section,
    Url,
    build_field_error,
)

DEFAULT_MODEL_NAME = "default"
ModelRole = Literal["planner", "synthesis", "validation", "helper", "image", "memory", "embedding"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Prices(Section):
    """Prices in US dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)


class ModelConfig(Section):
    provider: Annotated[Name, AfterValidator(str.lower)]
    """The model's provider: any that litellm supports, or `local` for Ollama, LM Studio, vLLM or a
    proxy."""
    model: str = Field(min_length=1)
    """The provider's name for the model."""
    api_key_env_var: EnvVarName | None = None
    """The environment variable that holds the API key. Each provider has a default."""
    base_url: Url | None = None
    """The endpoint URL. Overrides the provider's default."""
    max_tokens: PositiveCount | None = None
    """A fixed limit on a reply's tokens. If unset, the limit is chosen for the model, and raised
    when a reply is truncated."""
    reasoning_effort: ReasoningEffort | None = None
    """How much a reasoning model reasons. If unset, the provider's default applies."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    headers: dict[str, str] = {}
    """Additional HTTP headers for each request."""
    api_version: str | None = None
    function: FunctionReference | None = None
    """For the `custom` provider: the function that handles each request, as `module:function`."""
    context_window: PositiveCount | None = None
    """The context window, in tokens. Known for hosted models, and 32,768 for others."""
    vision: bool | None = None
    """Whether the model receives images. Known for hosted models, and assumed true for others."""
    prices: Prices | None = None
    fallbacks: tuple[Name, ...] = ()
    """Providers to try, in order, when this model fails or refuses to answer."""
    retry_for_seconds: float = Field(default=900, ge=0)
    """How long to keep retrying after a 429, a 5xx or a lost connection."""
    requests_per_minute: PositiveCount | None = None
    """Maximum requests to this model in any 60 seconds, across the whole fleet."""
    tokens_per_minute: PositiveCount | None = None
    """Maximum tokens for this model in any 60 seconds, across the whole fleet."""
    max_concurrent_calls: PositiveCount | None = None
    """Maximum concurrent calls to this model, across the whole fleet."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_model_name(cls, raw_value: Any) -> Any:
        if (
            isinstance(raw_value, dict)
            and raw_value.get("function")
            and raw_value.get("model") is None
        ):
            return raw_value | {"model": get_function_name(raw_value["function"])}
        return raw_value

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if (self.provider == "custom") != (self.function is not None):
            raise build_field_error(
                "`function` is required for the `custom` provider, and invalid for any other",
                "provider",
            )
        if self.provider == "anthropic_compatible" and not self.base_url:
            raise build_field_error("`anthropic_compatible` requires a `base_url`", "provider")
        if self.context_window and self.context_window < (self.max_tokens or 1024) + 1024:
            message = (
                f"`context_window` ({self.context_window}) must exceed "
                f"`max_tokens` ({self.max_tokens}) by at least 1024"
                if self.max_tokens
                else f"`context_window` ({self.context_window}) must be at least 2048"
            )
            raise build_field_error(message, "context_window")
        return self


class LlmAccess(Section):
    default: ModelConfig | None = None
    """The model for every role and task type that does not name another."""
    providers: dict[Name, ModelConfig] = {}
    """Additional models, each under a name of your choice."""
    roles: dict[ModelRole, Name] = {}
    """Maps a role, such as `planner`, to the name of a configured model."""

    @property
    def models(self) -> dict[str, ModelConfig]:
        return {DEFAULT_MODEL_NAME: self.default, **self.providers} if self.default else {}

    @property
    def embedding_model(self) -> str | None:
        """The embedding model's name. Vectors are compared only if their model names are equal."""
        name = self.roles.get("embedding")
        return self.models[name].model if name else None

    def get_role_providers(self, role: ModelRole) -> tuple[str, ...]:
        """Return the provider configured for `role` and its fallbacks, or () if there is none."""
        name = self.roles.get(role)
        return (name, *self.models[name].fallbacks) if name else ()

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if self.providers and not self.default:
            raise build_field_error("`llm_access.default` is required as well", "providers")
        if DEFAULT_MODEL_NAME in self.providers:
            raise build_field_error(
                "the name 'default' is reserved for `llm_access.default`",
                "providers",
                DEFAULT_MODEL_NAME,
            )
        for role, name in self.roles.items():
            self.require_provider(name, "roles", role)
        for name, model in self.models.items():
            key_path = (DEFAULT_MODEL_NAME,) if name == DEFAULT_MODEL_NAME else ("providers", name)
            for fallback in model.fallbacks:
                self.require_provider(fallback, *key_path, "fallbacks")
        if DEFAULT_MODEL_NAME in self.get_role_providers("image"):
            message = (
                "the `image` role requires a provider other than `default`, as do its fallbacks"
            )
            raise build_field_error(message, "roles", "image")
        for name in self.get_role_providers("embedding"):
            if name == DEFAULT_MODEL_NAME or self.models[name].model != self.embedding_model:
                message = (
                    "the `embedding` role requires a provider other than `default`, "
                    "whose fallbacks have the same `model`"
                )
                raise build_field_error(message, "roles", "embedding")
        return self

    def require_provider(self, name: str, *key_path: str | int) -> None:
        if name not in self.models:
            raise build_field_error(
                f"no provider is named '{name}'; {suggest_name(name, self.models)}", *key_path
            )


_PROVIDERS_BY_MODEL_PREFIX = {"claude": "anthropic", "gpt": "openai"} | {
    name: name for name in ("gemini", "grok", "mistral", "deepseek")
}


def parse_model_name(model: str, option_name: str = "--model") -> dict[str, Any]:
    provider, _, name = model.partition("/")
    if not name:
        # The provider is only suggested: a guess could bypass a proxy, and send requests to a
        # provider that the user did not choose.
        likely_provider = _PROVIDERS_BY_MODEL_PREFIX.get(model.lower().partition("-")[0])
        example = f"{likely_provider}/{model}" if likely_provider else "openai/gpt-5.5"
        raise ConfigError(f"{option_name} takes PROVIDER/NAME, as in {example}, not '{model}'.")
    return {"provider": provider, "model": name}


def set_default_model(data: dict[str, Any], model: str, option_name: str = "--model") -> None:
    """Set `llm_access.default` in `data` to `model`: PROVIDER/NAME, or a configured provider."""
    llm_access = data.get("llm_access") or {}
    if not isinstance(llm_access, dict):
        return  # Validation reports the invalid section later.
    default, providers = llm_access.get("default") or {}, llm_access.get("providers") or {}
    if not (isinstance(default, dict) and isinstance(providers, dict)):
        return
    if model in providers:
        model_data = providers[model]
    elif (model_data := parse_model_name(model, option_name))["provider"] == default.get(
        "provider"
    ):
        # The URL and API key still apply, but the previous model's metadata does not.
        model_data = default | model_data | {"prices": None, "context_window": None, "vision": None}
    else:
        try:
            ModelConfig.model_validate(model_data)
        except ValidationError as error:
            raise ConfigError(
                f"{option_name} cannot be '{model}': {format_validation_error(error)}"
            ) from None
    data["llm_access"] = llm_access | {"default": model_data}
