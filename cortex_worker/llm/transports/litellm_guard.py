"""Checks the credentials in each HTTP request that litellm makes during one of our calls.

litellm and the OpenAI SDK choose hosts and add headers from environment variables and module
globals, differently for each provider and operation. Only the finished request shows the result.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from glob import escape
from typing import Any

from cortex_worker.base.errors import ConfigError
from cortex_worker.base.internals import require_attributes
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import PROVIDERS, get_configured_hosts, get_provider, matches_host

# Given no key, litellm falls back on OPENAI_API_KEY or on a host program's `litellm.api_key`.
_PLACEHOLDER_KEY = "cortex-no-api-key"
_OPENAI_ACCOUNT_HEADERS = ("openai-organization", "openai-project")

_active_call: ContextVar[tuple[CredentialGuard, list[ConfigError]] | None] = ContextVar(
    "credential_guard", default=None
)


class CredentialGuard:
    def __init__(self, model: ModelConfig, key: str | None) -> None:
        provider = get_provider(model)
        uses_key_only = provider.auth in ("key", "optional_key")
        self.api_key = key or (_PLACEHOLDER_KEY if uses_key_only else None)
        self._model = model
        self._headers = {name.lower(): value for name, value in model.headers.items()}
        configured_hosts = map(escape, get_configured_hosts(model, os.environ).values())
        self._allowed_hosts = [*provider.hosts, *configured_hosts] or ["*"]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Raise a blocked request's ConfigError, which litellm reports as a connection error."""
        errors: list[ConfigError] = []
        token = _active_call.set((self, errors))
        try:
            yield
        except Exception:
            if errors:
                raise errors[0] from None
            raise
        finally:
            _active_call.reset(token)

    def check_request(self, request: Any) -> None:
        """Raise ConfigError if the `httpx.Request` would send the key to another host."""
        host, headers = request.url.host, request.headers
        is_openai = matches_host(host, PROVIDERS["openai"].hosts)
        if not (is_openai or self._model.api_key_env_var == "OPENAI_API_KEY"):
            self._remove_openai_headers(headers)
        if not matches_host(host, self._allowed_hosts) and self._contains_key(
            str(request.url.params), *headers.values()
        ):
            raise ConfigError(
                f"A request for {self._model.provider}/{self._model.model} was not sent: litellm "
                f"or a redirect addressed it to {host}, which is not the configured host. "
                "Set `base_url` to the URL that serves this model."
            )
        for name, value in headers.items():
            if _PLACEHOLDER_KEY in value:
                self._restore_header(headers, name)

    def _contains_key(self, *values: str) -> bool:
        return self.api_key is not None and any(self.api_key in value for value in values)

    def _remove_openai_headers(self, headers: Any) -> None:
        """Remove OpenAI's account and custom headers, which its SDK adds for every provider."""
        for name in _OPENAI_ACCOUNT_HEADERS:
            self._restore_header(headers, name)
        for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
            name, _, value = map(str.strip, line.partition(":"))
            if headers.get(name) != value:
                continue
            self._restore_header(headers, name.lower())
            was_key_replaced = self.api_key and not self._contains_key(*headers.values())
            if name.lower() == "authorization" and was_key_replaced:
                headers.setdefault(name, f"Bearer {self.api_key}")

    def _restore_header(self, headers: Any, name: str) -> None:
        """Set the header `name` to its value in the model's `headers`, or else remove it."""
        if name in self._headers:
            headers[name] = self._headers[name]
        else:
            headers.pop(name, None)


def _wrap_send(send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def send_checked(client: Any, request: Any) -> Any:
        if call := _active_call.get():
            guard, errors = call
            try:
                guard.check_request(request)
            except ConfigError as error:
                errors.append(error)
                raise
        return send(client, request)

    return send_checked


def install_guard(*client_classes: Any) -> None:
    """Wrap `_send_single_request`, which httpx calls for each request and each redirect."""
    for client_class in client_classes:
        require_attributes(client_class, "_send_single_request")
    for client_class in client_classes:
        client_class._send_single_request = _wrap_send(client_class._send_single_request)
