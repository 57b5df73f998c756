"""Tool and call types, and tool names and schemas that every provider accepts."""

import hashlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import JsonValue

from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import MAX_OUTPUT_CHARS
from cortex_worker.config.functions import EventLoop
from cortex_worker.config.tool_servers import Permission
from cortex_worker.models.calls import Form, ToolResult

IDEMPOTENCY_KEY = "cortex/idempotency_key"
DELEGATION_CHAIN = "cortex/delegation_chain"


class Tool(NamedTuple):
    server: str
    name: str
    description: str
    schema: dict[str, JsonValue]
    is_repeatable: bool  # Read-only or idempotent.
    permission: Permission
    # Set for an in-process tool.
    run: Callable[[ToolCall], Awaitable[ToolResult]] | None = None
    # The server is another Cortex, which receives the delegation chain.
    is_agent: bool = False
    # Replaces `run` for a handoff. It journals its own result under the key that it receives.
    hand_off: Callable[[str, ToolCall], Awaitable[ToolResult]] | None = None

    def __str__(self) -> str:
        return f"'{self.name}' on '{self.server}'"


class ToolCall(NamedTuple):
    tool: Tool
    arguments: dict[str, JsonValue]
    idempotency_key: str
    caller_id: object  # Equal for all calls of one step.
    # Answers a form that the server sends during the call.
    ask_form: Callable[[Form], Awaitable[str | None]]
    answers: Mapping[str, str] | None = None  # Answers to the previous round's forms.
    state: str | None = None
    # The principals from the original caller to this agent.
    delegation_chain: tuple[str, ...] = ()
    # The event loop for an async function, if not the worker's.
    loop: EventLoop | None = None


class UnansweredCall(CortexError):
    """The call may have reached the tool. Any other error from a call means that it did not."""

    code = "tool_unanswered"


def limit_result_size(result: ToolResult) -> ToolResult:
    if len(result.text) <= MAX_OUTPUT_CHARS:
        return result
    message = f"The tool ran, but its result is over {MAX_OUTPUT_CHARS:,} characters."
    return ToolResult(text=message, is_error=True)


MAX_NAME_LENGTH = 64
_VALID_NAME_PATTERN = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{MAX_NAME_LENGTH - 1}}}")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAP_KEYS = ("properties", "$defs", "definitions")


def assign_tool_names(tools: Sequence[Tool], reserved_names: Collection[str]) -> dict[str, Tool]:
    """Give each tool a unique, valid name: its own, or else prefixed with its server or a hash."""
    name_counts = Counter([*reserved_names, *(tool.name for tool in tools)])
    tools_by_name: dict[str, Tool] = {}
    for tool in tools:
        if name_counts[tool.name] == 1 and _VALID_NAME_PATTERN.fullmatch(tool.name):
            tools_by_name[tool.name] = tool
            continue
        sanitized_name = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)
        prefixed_name = f"{tool.server}__{sanitized_name}"
        digest = hashlib.sha256(f"{tool.server}/{tool.name}".encode()).hexdigest()[:8]
        if (
            _VALID_NAME_PATTERN.fullmatch(prefixed_name)
            and prefixed_name not in name_counts
            and prefixed_name not in tools_by_name
        ):
            name = prefixed_name
        else:
            name = f"t{digest}_{sanitized_name[-(MAX_NAME_LENGTH - 10) :]}"
        tools_by_name[name] = tool
    return tools_by_name


def build_function_spec(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Build a tool definition whose top-level schema is a plain object, as providers require.

    The server still validates the arguments against the full `schema`.
    """
    dropped_keys = {"$schema", "not", "enum", *_COMBINATORS}
    parameters = {key: value for key, value in schema.items() if key not in dropped_keys}
    branches = [subschema for key in _COMBINATORS for subschema in schema.get(key, ())]
    parameters["type"] = "object"
    parameters["properties"] = {
        field: field_schema
        for part in (*branches, schema)
        if isinstance(part, dict)
        for field, field_schema in (part.get("properties") or {}).items()
    }
    function = {
        "name": name,
        "description": description,
        "parameters": _fill_schema_defaults(parameters),
    }
    return {"type": "function", "function": function}


def _fill_schema_defaults(schema: Any) -> Any:
    """Add `properties` to each object schema and `items` to each array schema, where missing."""
    if isinstance(schema, list):
        return [_fill_schema_defaults(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", *_COMBINATORS}:
        result[key] = _fill_schema_defaults(schema[key])
    for key in schema.keys() & set(_SCHEMA_MAP_KEYS):
        result[key] = {
            name: _fill_schema_defaults(subschema)
            for name, subschema in (schema[key] or {}).items()
        }
    type_names = (
        schema_type if isinstance(schema_type := schema.get("type"), list) else [schema_type]
    )
    if "object" in type_names:
        result.setdefault("properties", {})
    if "array" in type_names:
        result.setdefault("items", {})
    return result
