"""Imports and calls the user's Python functions, named in the config or passed to the builder."""

import asyncio
import inspect
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Coroutine
from importlib.machinery import PathFinder
from importlib.util import find_spec
from os.path import realpath
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

lazy import anyio

from cortex_worker.base.errors import ConfigError

EventLoop = asyncio.AbstractEventLoop


def load_object(name: str, directory: Path) -> Any:
    add_import_path(directory)
    try:
        return pkgutil.resolve_name(
            _resolve_package_prefix(re.split("[.:]", name)[0], directory) + name
        )
    except Exception as error:
        raise ConfigError(f"Cannot load '{name}': {type(error).__name__}: {error}") from error


def add_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _resolve_package_prefix(module: str, directory: Path) -> str:
    """Return a synthetic package prefix if another module shadows `module` in `directory`.

    For example, two agents may each have a tools.py. Without shadowing, the prefix is empty.
    """
    local_spec = PathFinder.find_spec(module, [str(directory)])
    default_spec = local_spec and find_spec(module)
    if not (local_spec and default_spec):
        return ""
    if default_spec.origin and (
        not local_spec.origin or realpath(local_spec.origin) == realpath(default_spec.origin)
    ):
        return ""
    # Directories without __init__.py form one namespace package, in which the modules of the first
    # directory take precedence.
    first_location = next(iter(default_spec.submodule_search_locations or ()), "")
    if not (local_spec.origin or default_spec.origin) and realpath(first_location) == realpath(
        directory / module
    ):
        return ""
    package = ModuleType(f"_cortex_{crc32(bytes(directory)):x}")
    package.__path__ = [str(directory)]
    return f"{sys.modules.setdefault(package.__name__, package).__name__}."


def load_function(reference: str | Callable[..., Any], directory: Path) -> Callable[..., Any]:
    function: Callable[..., Any] = (
        load_object(reference, directory) if isinstance(reference, str) else reference
    )
    if not callable(function):
        raise ConfigError(f"'{reference}' is not a function.")
    return function


def get_function_name(reference: object) -> str:
    return (
        reference
        if isinstance(reference, str)
        else getattr(reference, "__name__", type(reference).__name__)
    )


def idempotent[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a tool as safe to call again if its worker dies during the call."""
    vars(function)["cortex_idempotent"] = True
    return function


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ConfigError(
            f"This feature requires the extra cortex-worker[{extra}]. Install it.",
            code="missing_extra",
        )


async def run_on_loop[T](loop: EventLoop | None, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on `loop`, which may belong to another thread. Cancellation propagates."""
    if loop is None or loop is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def call_function(function: Callable[[], Any], loop: EventLoop | None = None) -> Any:
    """Call `function`. A synchronous function gets its own thread, so it blocks no other task."""
    if inspect.iscoroutinefunction(function):
        return await run_on_loop(loop, function())

    unbounded_limiter = anyio.CapacityLimiter(math.inf)
    result = await anyio.to_thread.run_sync(
        function, abandon_on_cancel=True, limiter=unbounded_limiter
    )
    return await run_on_loop(loop, result) if inspect.iscoroutine(result) else result
