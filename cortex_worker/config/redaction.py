"""Redacts known secret values from logs and error messages. Data is never altered."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import unquote

from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.settings import Settings

Redactor = Callable[[str], str]

REDACTED_PLACEHOLDER = "[redacted]"
SECRET_NAME_PATTERN = re.compile(
    r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTHORIZATION|COOKIE", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^@]+)@|[?&]\w*password=([^&]+)")
_MIN_SECRET_LENGTH = 6  # Redacting a shorter value would corrupt ordinary words.


def build_config_redactor(config: CortexConfig, settings: Settings) -> Redactor:
    return build_redactor(
        secret
        for agent_config in config.agent_configs
        for secret in _iter_config_secrets(agent_config, settings)
    )


def build_redactor(secrets: Iterable[str]) -> Redactor:
    unique_secrets = {text.strip() for text in secrets}
    sorted_secrets = sorted(
        (text for text in unique_secrets if len(text) >= _MIN_SECRET_LENGTH), key=len, reverse=True
    )

    def redact_text(text: str) -> str:
        for secret in sorted_secrets:
            text = text.replace(secret, REDACTED_PLACEHOLDER)
        return text

    return redact_text


def _iter_config_secrets(config: CortexConfig, settings: Settings) -> Iterator[str]:
    models, servers = config.llm_access.models.values(), config.tool_servers.values()
    remotes = config.remote_agents.values()
    variables = [
        config.redis.password_env_var,
        config.history.encryption_key_env_var,
        config.webhooks.secret_env_var,
        *(login.password_env_var for login in config.ui.auth.users.values()),
        *(model.api_key_env_var for model in models),
        *(server.auth.secret_variable for server in servers if server.auth),
        *(remote.auth.secret_variable for remote in remotes if remote.auth),
    ]
    yield from (os.environ.get(variable, "") for variable in variables if variable)
    yield from re.split(r"[;:]", settings.api_tokens)[::2]
    for values_by_name in (
        os.environ,
        settings.model_dump(mode="json", exclude_none=True),
        *(model.headers for model in models),
        *(server.headers | server.env | {"url": server.url or ""} for server in servers),
        *(remote.headers | {"url": remote.url} for remote in remotes),
    ):
        yield from find_secrets(values_by_name)


def find_secrets(values_by_name: Mapping[str, str]) -> Iterator[str]:
    for name, value in values_by_name.items():
        if SECRET_NAME_PATTERN.search(name):
            yield from (value, value.removeprefix("Bearer "))
        for password in map("".join, _URL_PASSWORD.findall(value)):
            yield from (password, unquote(password))
