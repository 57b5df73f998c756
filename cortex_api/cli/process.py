"""Process-wide setup: environment, logging, signals and exit codes."""

import asyncio
import logging
import os
import signal
import sys
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import click
import uvloop

from cortex_api.cli.output.terminal import sanitize_text
from cortex_worker.base import errors
from cortex_worker.config.redaction import Redactor
from cortex_worker.config.settings import load_env_file
from cortex_worker.telemetry.logs import JsonFormatter

INITIAL_ENVIRONMENT = dict(os.environ)  # Before .env is read.
EXIT_INCOMPLETE, EXIT_USAGE_ERROR = 1, 2
_USAGE_ERRORS = (errors.ConfigError, errors.InvalidRequest, errors.Unauthorized, errors.Forbidden)


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        load_env_file()
        yield
    except errors.CortexError as error:
        click.echo(sanitize_text(str(error)), err=True)
        sys.exit(EXIT_USAGE_ERROR if isinstance(error, _USAGE_ERRORS) else EXIT_INCOMPLETE)


def run_async[T](main: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(main)


def install_stop_signals() -> tuple[asyncio.Event, asyncio.Event]:
    """Return two events: the first SIGINT or SIGTERM sets `stop`, the second `force_stop`."""
    stop, force_stop = asyncio.Event(), asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            signal_number, lambda: (force_stop if stop.is_set() else stop).set()
        )
    return stop, force_stop


async def run_until_stopped[T](stop: asyncio.Event, coroutine: Coroutine[Any, Any, T]) -> T | None:
    """Return the result of `coroutine`, or cancel it and return None if `stop` is set first."""
    main_task, stop_task = asyncio.create_task(coroutine), asyncio.create_task(stop.wait())
    await asyncio.wait([main_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
    stop_task.cancel()
    main_task.cancel()
    await asyncio.wait([main_task])
    return None if main_task.cancelled() else main_task.result()


def configure_logging(level: str, redact: Redactor, as_json: bool) -> None:
    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Resolve `sys.stderr` on each call, so that lines appear above a live view.
            line = self.format(record)
            sys.stderr.write(f"{line if as_json else sanitize_text(redact(line))}\n")

    handler = StderrHandler()
    if as_json:
        handler.setFormatter(JsonFormatter(redact))
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level]),
        handlers=[handler],
        force=True,
    )
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", "Items? .* on TypedDict")  # From litellm, on a first call.
    for logger_name in ("cortex_worker", "cortex_api"):
        logging.getLogger(logger_name).setLevel(level)
    # The SDK logs a traceback for failures that are reported as a task's error anyway.
    logging.getLogger("mcp").setLevel(logging.DEBUG if level == "DEBUG" else logging.CRITICAL)
