"""Each provider's hosts and key variables, and the rule for which key may go to which host."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.models import ModelConfig
from cortex_worker.config.settings import read_secret

Auth = Literal[
    "key",  # A key is required.
    "optional_key",
    "discovered",  # Without a key, litellm finds other credentials of the same provider.
    "aws",  # Without a key, litellm signs the request, which discloses no secret.
    "oauth",  # litellm always sends an access token, represented by `key_variables[0]`.
]
# Represents AWS's credential chain, including roles.
_AWS_CREDENTIALS = "AWS_ACCESS_KEY_ID"


class Provider(NamedTuple):
    litellm_name: str
    key_variables: Sequence[str] = ()
    auth: Auth = "optional_key"
    hosts: Sequence[str] = ("*",)
    url_variables: Sequence[str] = ()
    is_self_hosted: bool = True

    @property
    def needs_key(self) -> bool:
        return self.auth == "key"


class EndpointError(NamedTuple):
    field: Literal["api_key_env_var", "base_url"]  # The key of the model's config to set.
    message: str


def _load_litellm_providers() -> dict[str, Provider]:
    table = tomllib.loads(files(__package__).joinpath("providers.toml").read_text("utf-8"))
    providers = {}
    for section, entries in table.items():
        for name, entry in entries.items():
            prefix = name.upper().replace("-", "_")
            providers[name] = Provider(
                name,
                entry.get("key_variables", [f"{prefix}_API_KEY"]),
                entry.get("auth", "key"),
                entry.get("hosts", []),
                entry.get("url_variables", [f"{prefix}_API_BASE"]),
                is_self_hosted=section == "self_hosted",
            )
    return providers


LITELLM_PROVIDERS = _load_litellm_providers()
# The providers that Cortex documents. Any other name is passed to litellm unchanged.
PROVIDERS = {
    "anthropic": LITELLM_PROVIDERS["anthropic"],
    "anthropic_compatible": LITELLM_PROVIDERS["anthropic"],
    "openai": LITELLM_PROVIDERS["openai"],
    "gemini": LITELLM_PROVIDERS["gemini"],
    "grok": LITELLM_PROVIDERS["xai"],
    "mistral": LITELLM_PROVIDERS["mistral"],
    "deepseek": LITELLM_PROVIDERS["deepseek"],
    "azure_ai": LITELLM_PROVIDERS["azure_ai"],
    "bedrock": LITELLM_PROVIDERS["bedrock"],
    "local": Provider("", ["LOCAL_LLM_API_KEY"], hosts=["127.0.0.1"]),
    "custom": Provider(""),
}


def get_provider(model: ModelConfig) -> Provider:
    name = model.provider
    listed_provider = PROVIDERS.get(name) or LITELLM_PROVIDERS.get(name)
    # An unlisted provider is a vendor with no known host, so every URL counts as foreign.
    return listed_provider or Provider(
        name, [f"{name.upper()}_API_KEY"], hosts=(), is_self_hosted=False
    )


def matches_host(host: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(host, pattern) for pattern in patterns)


def _parse_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def get_configured_hosts(model: ModelConfig, environ: Mapping[str, str]) -> dict[str, str]:
    """Map `base_url`, or else each URL variable that is set, to its host."""
    if model.base_url:
        return {"`base_url`": _parse_host(model.base_url)}
    names = get_provider(model).url_variables
    return {name: _parse_host(environ[name]) for name in names if environ.get(name)}


def _find_foreign_host(model: ModelConfig, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the setting and the host, if requests go to a host that is not the vendor's."""
    provider = get_provider(model)
    if provider.is_self_hosted:
        return None
    configured_hosts = get_configured_hosts(model, environ).items()
    return next(
        (
            setting_and_host
            for setting_and_host in configured_hosts
            if not matches_host(setting_and_host[1], provider.hosts)
        ),
        None,
    )


def _find_set_variables(names: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    return [name for name in names if environ.get(name, "").strip()]


def get_key_variable(model: ModelConfig, environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the name of the API key variable.

    Return None if no variable applies, such as for a foreign host without `api_key_env_var`.
    """
    if model.api_key_env_var or _find_foreign_host(model, environ):
        return model.api_key_env_var
    names = get_provider(model).key_variables
    return next(iter(_find_set_variables(names, environ) or names), None)


def _find_withheld_variable(model: ModelConfig, environ: Mapping[str, str]) -> str | None:
    """Return the variable whose secret a foreign host would require or receive implicitly."""
    provider = get_provider(model)
    default = provider.key_variables[0]
    if provider.auth == "oauth":
        return None if model.api_key_env_var == default else default
    if model.api_key_env_var:
        return None
    names = (name for name in provider.key_variables if name != _AWS_CREDENTIALS)
    return next(iter(_find_set_variables(names, environ)), default if provider.needs_key else None)


def find_endpoint_error(
    model: ModelConfig, environ: Mapping[str, str] = os.environ
) -> EndpointError | None:
    """Return the reason why requests must not be sent, regardless of whether the key is set."""
    provider = get_provider(model)
    foreign_host = _find_foreign_host(model, environ)
    if foreign_host and (variable := _find_withheld_variable(model, environ)):
        setting, host = foreign_host
        alternative = "" if provider.auth == "oauth" else "the variable with that host's key, or "
        return EndpointError(
            "api_key_env_var",
            f"{setting} sends {model.provider}/{model.model} to {host or 'an invalid URL'}, which "
            f"is not a known {provider.litellm_name} host, so it does not get {variable}. "
            f"In `api_key_env_var`, name {alternative}{variable} to send it there.",
        )
    # For most of these, litellm would default to api.openai.com.
    if provider.is_self_hosted and not (provider.hosts or get_configured_hosts(model, environ)):
        settings = " or ".join(["`base_url`", *provider.url_variables])
        message = f"{model.provider}/{model.model} has no default host. Set {settings}."
        return EndpointError("base_url", message)
    return None


def _read_key(model: ModelConfig) -> str | None:
    provider, variable = get_provider(model), get_key_variable(model)
    is_default = variable in provider.key_variables
    if (
        variable is None
        or variable == _AWS_CREDENTIALS
        or (is_default and provider.auth == "oauth")
    ):
        return None
    if provider.needs_key or not is_default:
        return read_secret(variable, f"your {model.provider} API key")
    return os.environ.get(variable, "").strip() or None


def resolve_api_key(model: ModelConfig) -> str | None:
    """Return the key. Raise ConfigError if it is required but unset, or invalid for the host."""
    key = _read_key(model)
    if error := find_endpoint_error(model):
        code = "missing_secret" if error.field == "api_key_env_var" else None
        raise ConfigError(error.message, code=code)
    return key
