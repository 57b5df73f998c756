"""Wraps a typed Python function as a tool."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call
from pydantic_core import to_jsonable_python

from cortex_worker.base.errors import ConfigError, format_validation_error
from cortex_worker.base.text import replace_lone_surrogates, to_json
from cortex_worker.config.functions import EventLoop, call_function, get_function_name
from cortex_worker.config.tool_servers import Permission
from cortex_worker.models.calls import ToolResult
from cortex_worker.tools.spec import Tool, ToolCall, limit_result_size

log = logging.getLogger(__name__)


def serialize_result(value: object) -> str:
    if value is None:
        return ""
    return replace_lone_surrogates(
        value if isinstance(value, str) else to_json(to_jsonable_python(value))
    )


def create_function_tool(
    function: Callable[..., Any],
    server: str,
    permission: Permission = "allow",
    reported_errors: tuple[type[BaseException], ...] = (Exception, SystemExit),
) -> Tool:
    """Wrap `function` as a tool.

    An exception in `reported_errors` is returned to the model, which may retry. Any other exception
    propagates to the task.
    """
    try:
        validated_function, schema = validate_call(function), TypeAdapter(function).json_schema()  # type: ignore[arg-type]
    except PydanticUserError as error:
        raise ConfigError(
            f"The tool {get_function_name(function)} has a parameter that is not JSON: "
            f"{error.message}"
        ) from None

    async def run_tool(call: ToolCall) -> ToolResult:
        try:
            return await run_for_tool_result(
                partial(validated_function, **call.arguments), call.loop, serialize_result
            )
        except ValidationError as error:
            return ToolResult(text=format_validation_error(error), is_error=True)
        except reported_errors as error:
            log.debug("The tool %s failed", call.tool, exc_info=True)
            return ToolResult(
                text=replace_lone_surrogates(f"{type(error).__name__}: {error}"), is_error=True
            )

    is_repeatable = getattr(function, "cortex_idempotent", False)
    return Tool(
        server,
        get_function_name(function),
        inspect.getdoc(function) or "",
        schema,
        is_repeatable,
        permission,
        run_tool,
    )


async def run_for_tool_result(
    call: Callable[[], Any], loop: EventLoop | None, serialize: Callable[[Any], str]
) -> ToolResult:
    value = await call_function(call, loop)
    return (
        value
        if isinstance(value, ToolResult)
        else limit_result_size(ToolResult(text=serialize(value)))
    )
