"""Mounts the API in the user's FastAPI or Starlette app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Mount, Router

from cortex_api.protocols.app import create_full_app
from cortex_worker.config.loader import ConfigSource
from cortex_worker.config.settings import Settings
from cortex_worker.runtime import Runtime


def mount(app: Starlette, path: str, config: ConfigSource | None = None) -> None:
    """Mount the API at `path`, to start and stop with `app`.

    Without a fleet, an embedded worker also runs in the app's process.
    """
    route, host_lifespan = Mount(path, Router()), app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(host: Any) -> AsyncIterator[Any]:
        runtime = Runtime.load(Settings.load(), config)
        tokens = runtime.settings.require_service_tokens()
        async with (
            host_lifespan(host) as state,
            runtime.open_serving_engine(with_worker=not runtime.fleet) as engine,
        ):
            route.app = create_full_app(engine, tokens)
            yield state

    app.router.routes.append(route)
    app.router.lifespan_context = lifespan
