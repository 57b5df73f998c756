"""Selects where a command runs: on a remote API, on the fleet, or in this process.

The engine and the client are lazy imports, because each is slow to import.
"""

# Without this, a NamedTuple evaluates its annotations, which would resolve the lazy imports.
from __future__ import annotations

import asyncio
import gc
import getpass
import os
import resource
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from cortex_api.cli.process import configure_logging, run_async
from cortex_worker.base.errors import ConfigError, Forbidden, Unavailable
from cortex_worker.config.settings import Settings, read_secret
from cortex_worker.models.identity import Actor
lazy from cortex_api.client import AsyncClient
lazy from cortex_worker.batches import queries as batch_queries
lazy from cortex_worker.db.connection import Database
lazy from cortex_worker.db.schema import require_current_schema
lazy from cortex_worker.engine import Engine
lazy from cortex_worker.models.resources import Resources
lazy from cortex_worker.runtime import INTERRUPT_GRACE_SECONDS, Runtime, WorkerOptions
lazy from cortex_worker.services import Services
lazy from cortex_worker.sessions.queries import workers
lazy from cortex_worker.sessions.recovery import is_owner_dead
lazy from cortex_worker.telemetry import traces

_MODEL_OPTION_ERROR = "--model applies only to embedded runs; workers use their own config."


def load_runtime(
    config_path: Path | None,
    model: str | None = None,
    is_server: bool = False,
    embedded: bool = False,
) -> Runtime:
    load = Runtime.load  # Resolves the lazy import first, so that gc.freeze() covers its modules.
    # Freezing speeds up exit. It precedes loading the user's code, whose open files must still be
    # finalized.
    gc.freeze()
    settings = Settings.load()
    runtime = load(settings, config_path, model)
    if embedded:
        runtime = runtime.copy_as_embedded()
    log_format = settings.log_format or (
        "json" if is_server and not sys.stderr.isatty() else "text"
    )
    level = settings.log_level or ("INFO" if is_server else "WARNING")
    configure_logging(level, runtime.redact, as_json=log_format == "json")
    traces.configure_trace_export()
    if model and runtime.fleet:
        raise ConfigError(_MODEL_OPTION_ERROR)
    return runtime


def load_server_runtime(config_path: Path | None, model: str | None = None) -> Runtime:
    # Raise the file descriptor limit: each in-flight call and each event subscriber uses a socket.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return load_runtime(config_path, model, is_server=True)


def load_fleet_runtime(config_path: Path | None) -> Runtime:
    runtime = load_server_runtime(config_path)
    if not runtime.fleet:
        raise ConfigError(
            "A fleet needs CORTEX_DATABASE_URL and CORTEX_REDIS_URL. "
            "To run without them, use `cortex dev`."
        )
    return runtime


class EmbeddedEngine(NamedTuple):
    runtime: Runtime
    engine: Engine


class Backend(NamedTuple):
    services: Resources
    embedded: EmbeddedEngine | None = None

    async def is_unattended(self) -> bool:
        """Return whether the engine is embedded and no worker is registered for its `owner`."""
        if not self.embedded:
            return False

        engine = self.embedded.engine
        return await workers.fetch_last_heartbeat_time(engine.db, engine.owner) is None

    async def warn_if_no_workers(self) -> None:
        if not self.embedded:
            with suppress(Forbidden, Unavailable):  # Only an operator may list workers.
                if not (await self.services.fleet.workers()).data:
                    click.echo("No worker is running. Start one with `cortex worker`.", err=True)

    async def adopt_batch(self, batch_id: str) -> Backend | None:
        """Return a backend that runs under the owner name of batch `batch_id`.

        Return None if the engine is not embedded, or if another live process owns the batch.
        """
        if not self.embedded:
            return None

        runtime, engine = self.embedded
        owner = (await batch_queries.fetch_batch(engine.db, batch_id)).owner
        if owner != engine.owner and not await is_owner_dead(engine, owner):
            return None
        return Backend(self.services, EmbeddedEngine(runtime, replace(engine, owner=owner)))

    @asynccontextmanager
    async def run_embedded_worker(self, force_stop: asyncio.Event) -> AsyncIterator[None]:
        """Run an in-process worker for the duration of the block, if the engine is embedded."""
        async with AsyncExitStack() as stack:
            if self.embedded:
                runtime, engine = self.embedded
                options = WorkerOptions(
                    grace_seconds=INTERRUPT_GRACE_SECONDS, force_stop=force_stop
                )
                await stack.enter_async_context(runtime.run_embedded_worker(engine, options))
            yield


@asynccontextmanager
async def connect_backend(
    config_path: Path | None, model: str | None, owner: str | None, embedded: bool = False
) -> AsyncIterator[Backend]:
    settings = Settings.load()
    if settings.api_url and not embedded:
        if model:
            raise ConfigError(_MODEL_OPTION_ERROR)
        token = read_secret("CORTEX_API_TOKEN", "a token for the API at CORTEX_API_URL")
        async with aclosing(AsyncClient(settings.api_url, token)) as client:
            yield Backend(client)
        return

    runtime = load_runtime(config_path, model, embedded=embedded)
    async with runtime.open_engine(owner) as engine:
        await require_current_schema(engine.db)
        services = Services(engine, get_local_actor())
        yield Backend(services, None if runtime.fleet else EmbeddedEngine(runtime, engine))


def get_local_actor() -> Actor:
    """Return the actor for the operating system user.

    Database access already grants every permission, so the name is used only in the ledger.
    """
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return Actor(f"cli:{getpass.getuser()}")
    return Actor(f"cli:{os.getuid()}")


def run_with_backend[T](
    config_path: Path | None,
    action: Callable[[Backend], Awaitable[T]],
    model: str | None = None,
    owner: str | None = None,
    embedded: bool = False,
) -> T:
    """Run `action` with a connected backend and return its result.

    In embedded mode, new work belongs to `owner`, which defaults to this process.
    """

    async def main() -> T:
        async with connect_backend(config_path, model, owner, embedded) as backend:
            return await action(backend)

    return run_async(main())


def run_with_database[T](
    config_path: Path | None, action: Callable[[Database, Runtime], Awaitable[T]]
) -> T:
    settings = Settings.load()
    if settings.api_url and not settings.database_url:
        raise ConfigError(
            "This command needs direct database access and cannot use CORTEX_API_URL. "
            "Set CORTEX_DATABASE_URL, or unset CORTEX_API_URL to use the local SQLite file."
        )
    runtime = load_runtime(config_path)

    async def main() -> T:
        db = await runtime.connect_database()
        try:
            await require_current_schema(db)
            return await action(db, runtime)
        finally:
            await db.close()

    return run_async(main())
