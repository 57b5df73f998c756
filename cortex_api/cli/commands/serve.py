"""`cortex api`, `worker`, `dev` and `flower`."""

import asyncio
import logging
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import click

from cortex_api.cli.backend import load_fleet_runtime, load_server_runtime
from cortex_api.cli.options import config_option, host_option, model_option, port_option
from cortex_api.cli.process import install_stop_signals, run_async, run_until_stopped
from cortex_api.cli.server import (
    LOOPBACK_HOSTS,
    build_url,
    freeze_gc,
    get_anonymous_actor,
    get_or_create_tokens,
    open_listener,
    print_console_link,
    serve_http,
)
from cortex_worker.base.errors import ConfigError, CortexError
from cortex_worker.models.identity import Actor, Scope
lazy from cortex_api.cli import reloader
lazy from cortex_api.protocols.app import create_full_app
lazy from cortex_worker.engine import Engine
lazy from cortex_worker.runtime import WorkerOptions
lazy from cortex_worker.worker.liveness import serve_probe

log = logging.getLogger(__name__)
ScopesByToken = Mapping[str, frozenset[Scope]]


@click.command()
@host_option
@port_option(8080)
@config_option
def api(host: str, port: int, path: Path | None) -> None:
    """Serve the HTTP API of a fleet, and the console."""
    runtime = load_fleet_runtime(path)
    tokens = runtime.settings.require_service_tokens()

    async def main() -> None:
        stop, _ = install_stop_signals()
        async with runtime.open_serving_engine(with_worker=False) as engine:
            await serve_api(engine, tokens, open_listener(host, port), stop)

    run_async(main())


@click.command()
@click.option(
    "--concurrency",
    type=click.IntRange(1, 100_000),
    default=WorkerOptions.concurrency,
    show_default=True,
    help="Maximum number of concurrent steps.",
)
@click.option("--queues", default="", help="Comma-separated.  [default: all in the config]")
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=WorkerOptions.grace_seconds,
    show_default=True,
    help="Seconds to wait for in-flight calls after SIGTERM.",
)
@click.option(
    "--probe-port", type=click.IntRange(1, 65_535), help="Port of the event loop liveness probe."
)
@click.option("--probe-host", default="127.0.0.1", show_default=True)
@config_option
def worker(
    concurrency: int,
    queues: str,
    grace: float,
    probe_port: int | None,
    probe_host: str,
    path: Path | None,
) -> None:
    """Run a Celery worker. On SIGTERM it drains, requeues unfinished steps and exits 0."""
    runtime = load_fleet_runtime(path)

    async def main() -> None:
        stop, force_stop = install_stop_signals()
        options = WorkerOptions(queues.replace(",", " ").split(), concurrency, grace, force_stop)
        probe = await serve_probe(probe_host, probe_port) if probe_port else nullcontext()
        async with (
            probe,
            runtime.open_serving_engine(with_worker=False) as engine,
            runtime.run_worker(engine, options) as running_worker,
        ):
            freeze_gc()
            if await run_until_stopped(stop, running_worker.consumer_stopped.wait()):
                raise CortexError("Celery's consumer has stopped; the log has the cause.")
            log.info("Draining: calls in flight have %g s", grace)

    run_async(main())


@click.command()
@click.option("--watch", is_flag=True, help="Restart after each edit that passes a dry run.")
@host_option
@port_option(8080)
@model_option
@config_option
def dev(watch: bool, host: str, port: int, model: str | None, path: Path | None) -> None:
    """Serve the API, the console and a worker in one process. Needs no server."""
    runtime = load_server_runtime(path, model)
    anonymous_actor, listener = get_anonymous_actor(runtime, host), open_listener(host, port)

    async def main() -> ScopesByToken | None:
        stop, _ = install_stop_signals()
        async with runtime.open_serving_engine(with_worker=True) as engine:
            tokens = get_or_create_tokens(runtime)
            print_console_link(runtime, listener, tokens)
            watch_task = asyncio.create_task(
                reloader.wait_for_valid_edit(runtime, path, model) if watch else stop.wait()
            )
            watch_task.add_done_callback(lambda _: stop.set())
            await serve_api(engine, tokens, listener, stop, anonymous_actor)
        return tokens if watch and watch_task.done() and watch_task.result() else None

    if tokens := run_async(main()):
        reloader.restart_process(listener, tokens)


async def serve_api(
    engine: Engine,
    tokens: ScopesByToken,
    listener: socket.socket,
    stop: asyncio.Event,
    anonymous_actor: Actor | None = None,
) -> None:
    await serve_http(create_full_app(engine, tokens, anonymous_actor), listener, stop, "The API")


_FLOWER_DEFAULTS = {
    "FLOWER_TASKS_COLUMNS": "name,args,state,result,received,runtime,worker",
    "FLOWER_PURGE_OFFLINE_WORKERS": "300",  # Each autoscaled worker has a new name.
}


@click.command()
@host_option
@port_option(5555)
@config_option
def flower(host: str, port: int, path: Path | None) -> None:
    """Serve Flower for this fleet. Credentials come from FLOWER_BASIC_AUTH, as USER:PASSWORD."""
    runtime = load_fleet_runtime(path)
    environment = _FLOWER_DEFAULTS | {name: value for name, value in os.environ.items() if value}
    environment["CORTEX_CONFIG"] = str(path or runtime.settings.config)
    if not environment.keys() & {"FLOWER_BASIC_AUTH", "FLOWER_AUTH"}:
        if host not in LOOPBACK_HOSTS:
            raise ConfigError("Set FLOWER_BASIC_AUTH, as USER:PASSWORD. Flower requires a login.")
        environment["FLOWER_BASIC_AUTH"] = credentials = f"cortex:{secrets.token_hex(12)}"
        click.echo(f"FLOWER_BASIC_AUTH={credentials}")
    # Check the port first, because Flower prints a traceback if it is in use.
    open_listener(host, port).close()
    click.echo(f"Flower is at {build_url(host, port)}", err=True)
    celery_command = [
        sys.executable,
        "-P",
        "-m",
        "celery",
        "--quiet",
        "--app",
        "cortex_worker.celery",
    ]
    os.execve(
        sys.executable,
        [*celery_command, "flower", f"--address={host}", f"--port={port}"],
        environment,
    )
