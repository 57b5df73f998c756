"""Selects the model for a role, and tries its fallbacks when it fails."""

from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.config.functions import load_function
from cortex_worker.config.models import DEFAULT_MODEL_NAME, ModelConfig, ModelRole
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.catalogue import look_up_models
from cortex_worker.llm.delivery import add_delivery_tracing
from cortex_worker.llm.model import Model
from cortex_worker.llm.providers import resolve_api_key
from cortex_worker.llm.request import Caller, Prompt, Role, Transport
from cortex_worker.llm.transports.custom import CustomTransport
from cortex_worker.llm.transports.direct import DirectTransport, create_direct_client
from cortex_worker.llm.transports.embeddings import EmbeddingAdapter, LitellmEmbeddingTransport
from cortex_worker.llm.transports.images import ImageTransport
from cortex_worker.llm.transports.litellm import LitellmTransport, create_litellm_client
from cortex_worker.llm.truncation_retry import ModelResult, request_reply
from cortex_worker.models.calls import Reply
from cortex_worker.models.suspensions import ModelCooldown
from cortex_worker.ratelimit.counters import CounterStore
from cortex_worker.ratelimit.limiter import RateLimiter

_CONFIG_ROLES: dict[Role, ModelRole] = {
    Role.ROUTER: "helper",
    Role.PLANNER: "planner",
    Role.GATE: "validation",
    Role.CONDENSE: "helper",
    Role.COMPACTION: "helper",
    Role.STEERING: "planner",
    Role.SYNTHESIS: "synthesis",
    Role.VALIDATION: "validation",
    Role.IMAGE: "image",
    Role.MEMORY: "memory",
    Role.EMBEDDING: "embedding",
}


class Gateway:
    def __init__(
        self, config: CortexConfig, counter_store: CounterStore, lead: Gateway | None = None
    ) -> None:
        """Raise ConfigError if a key is missing. Models that `lead` also has share its limiters."""
        self._config = config
        models = config.llm_access.models
        api_keys = {name: resolve_api_key(model) for name, model in models.items()}
        shared_limiters = {
            name: lead and lead._find_rate_limiter(name, model) for name, model in models.items()
        }
        custom_transports = {
            name: CustomTransport(
                load_function(
                    model.function,
                    config.root_directory if shared_limiters[name] else config.directory,
                )
            )
            for name, model in models.items()
            if model.function
        }
        model_infos, name_prefix = look_up_models(models), f"{config.agent.name}/" if lead else ""
        self._direct_http, self._litellm_http = map(
            add_delivery_tracing, (create_direct_client(), create_litellm_client())
        )
        self._rate_limiters: dict[str, RateLimiter] = {
            name: shared_limiters[name] or RateLimiter(name_prefix + name, model, counter_store)
            for name, model in models.items()
        }
        self._models = {
            name: Model(
                model,
                model_infos[name],
                self._create_transport(name, model, api_keys[name], custom_transports.get(name)),
                self._rate_limiters[name],
            )
            for name, model in models.items()
        }

    def _find_rate_limiter(self, name: str, model: ModelConfig) -> RateLimiter | None:
        """Return the rate limiter of a model equal to `model`, preferring the one named `name`."""
        models = self._config.llm_access.models
        matching_names = (
            candidate for candidate in (name, *models) if models.get(candidate) == model
        )
        return next((self._rate_limiters[candidate] for candidate in matching_names), None)

    def _create_transport(
        self,
        name: str,
        model: ModelConfig,
        key: str | None,
        custom_transport: CustomTransport | None,
    ) -> Transport:
        llm_access = self._config.llm_access
        if name in llm_access.get_role_providers("embedding"):
            if model.provider == "local":
                return EmbeddingAdapter(
                    DirectTransport(model, key, self._direct_http, "embeddings")
                )
            return EmbeddingAdapter(
                custom_transport or LitellmEmbeddingTransport(model, key, self._litellm_http)
            )
        if custom_transport:
            return custom_transport
        if name in llm_access.get_role_providers("image"):
            return ImageTransport(model, key, self._litellm_http)
        if model.provider == "local":
            return DirectTransport(model, key, self._direct_http)
        return LitellmTransport(model, key, self._litellm_http)

    async def prepare_transports(self) -> None:
        """Import litellm if a model requires it, so that an unknown provider fails at start-up."""
        for model in self._models.values():
            await model.transport.prepare()

    def _get_fallback_chain(self, role: Role, provider: str | None) -> dict[str, Model]:
        roles = self._config.llm_access.roles
        role_provider = roles.get(_CONFIG_ROLES[role]) if role in _CONFIG_ROLES else None
        if not self._models:
            raise CortexError("This worker has no model configured.", code="no_model")
        primary_provider = provider or role_provider or DEFAULT_MODEL_NAME
        return {
            name: self._models[name]
            for name in (primary_provider, *self._models[primary_provider].config.fallbacks)
        }

    def get_max_prompt_bytes(self, role: Role, provider: str | None = None) -> int:
        return min(
            model.max_prompt_bytes for model in self._get_fallback_chain(role, provider).values()
        )

    async def send_prompt(
        self, caller: Caller, prompt: Prompt, provider: str | None = None
    ) -> Reply:
        """Try each model until one neither fails nor refuses. The engine retries an `Outage`."""
        results: list[ModelResult] = []
        for name, model in self._get_fallback_chain(caller.role, provider).items():
            result = await request_reply(model, name, caller, prompt)
            if isinstance(result, Reply) and not result.is_refusal:
                return result
            results.append(result)
        if outages := [result for result in results if isinstance(result, Outage)]:
            # A `retry_after` beyond one model's retry timeout must not fail a step that another
            # model can serve.
            raise max(
                outages,
                key=lambda outage: (
                    outage.retry_after < outage.retry_timeout_seconds,
                    outage.retry_after,
                ),
            )
        result = max(results, key=lambda result: isinstance(result, ModelCooldown))
        if isinstance(result, Reply):
            return result
        raise result

    async def aclose(self) -> None:
        await self._direct_http.close()
        await self._litellm_http.close()
