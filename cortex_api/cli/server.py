"""Runs an HTTP server until a stop signal, and sets up its socket, tokens and console link."""

import asyncio
import atexit
import gc
import logging
import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import click
lazy import uvicorn

from cortex_worker.base.errors import ConfigError
from cortex_worker.models.identity import Actor, Scope
lazy from cortex_api.http.header_limits import HeaderLimitProtocol
lazy from cortex_worker.runtime import Runtime


def get_or_create_tokens(runtime: Runtime) -> dict[str, frozenset[Scope]]:
    if tokens := runtime.settings.parse_service_tokens():
        return tokens
    click.echo(f"CORTEX_API_TOKEN={(token := secrets.token_urlsafe(24))}")
    return {token: frozenset(Scope)}


def get_anonymous_actor(runtime: Runtime, host: str) -> Actor | None:
    """Return the actor for requests without credentials, or None if the config requires them."""
    if runtime.config.ui.auth.mode != "none":
        return None
    if host not in LOOPBACK_HOSTS:
        raise ConfigError("`ui.auth.mode: none` is only for a loopback address, such as 127.0.0.1.")
    return Actor("console")


def print_console_link(
    runtime: Runtime, listener: socket.socket, tokens: Iterable[str], page: str = ""
) -> None:
    """Print the console's URL. A newly generated token goes in the URL fragment, which browsers
    never send to the server.
    """
    if not (ui := runtime.config.ui).enabled:
        return
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    is_generated = not runtime.settings.parse_service_tokens()
    should_include_token = is_generated and host in LOOPBACK_HOSTS and ui.auth.mode == "token"
    token = f"?token={next(iter(tokens))}" if should_include_token else ""
    click.echo(f"The console: {build_url(host, port)}/console/#/{page}{token}")


log = logging.getLogger(__name__)
LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
INHERITED_SOCKET_VARIABLE = "CORTEX_INHERITED_SOCKET"


def build_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def open_listener(host: str, port: int) -> socket.socket:
    if inherited_fd := os.environ.pop(INHERITED_SOCKET_VARIABLE, None):
        listener = socket.socket(fileno=int(inherited_fd))
        listener.set_inheritable(False)
        return listener
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


def freeze_gc() -> None:
    """Exclude existing objects from garbage collection, since imports never become garbage."""
    gc.freeze()
    # Without this, a file that a handler's module keeps open is never flushed.
    atexit.register(gc.unfreeze)


async def serve_http(
    app: Any, listener: socket.socket, stop: asyncio.Event, server_name: str, path: str = ""
) -> None:
    options = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    config = uvicorn.Config(app, http=HeaderLimitProtocol, timeout_graceful_shutdown=2, **options)  # type: ignore[arg-type]
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]
    log.info("%s is at %s%s", server_name, build_url(*listener.getsockname()[:2]), path)
    freeze_gc()
    server_task = asyncio.create_task(server.serve([listener.dup()]))
    server_task.add_done_callback(lambda _: stop.set())
    await stop.wait()
    server.should_exit = True
    await server_task
