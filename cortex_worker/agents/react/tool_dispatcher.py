"""Selects the tools that a task's model is offered, and dispatches the model's tool calls."""

import base64
import json
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import chain, zip_longest

from pydantic import BaseModel, Field, JsonValue, ValidationError

from cortex_worker import builtin_tools
from cortex_worker.agents.context import StepContext
from cortex_worker.agents.react.transcript import READ_MORE, CallResult, Transcript
from cortex_worker.agents.tasks.handoffs import (
    build_handoff_tools,
    build_hatch_ant_tool,
    filter_tools_by_name,
)
from cortex_worker.agents.tasks.tool_calls import call_tool, check_permission, has_stored_reply
from cortex_worker.agents.tool_catalogue import rank_tools, summarize_description
from cortex_worker.base.errors import format_validation_error
from cortex_worker.base.text import count_bytes, parse_json_object, suggest_name, to_json
from cortex_worker.builtin_tools.context import ToolContext
from cortex_worker.config.agent import CapabilityScout
from cortex_worker.config.task_types import TaskType
from cortex_worker.llm.request import JsonObject, Prompt, Role
from cortex_worker.models.calls import ToolRequest, ToolResult
from cortex_worker.models.files import File, FileInfo
from cortex_worker.models.learning import build_tool_id
from cortex_worker.tools.spec import Tool, assign_tool_names, build_function_spec

FIND_TOOLS = "find_tools"
_MAX_SEARCH_RESULTS = 8


class ToolSelection:
    def __init__(
        self,
        tools: dict[str, Tool],
        scout_config: CapabilityScout,
        max_bytes: int,
        topics: list[str],
    ) -> None:
        self._tools, self._max_tools, self._max_bytes = tools, scout_config.max_tools, max_bytes
        # In insertion order, to preserve the prompt cache.
        self._specs: dict[str, JsonObject] = {}
        self._sizes: dict[str, int] = {}  # Least recently used first.
        if not scout_config.enabled or len(tools) <= self._max_tools:
            for name in tools:
                self._add_tool(name)
        self.is_partial = scout_config.enabled and (
            len(tools) > self._max_tools or self._specs_bytes > max_bytes
        )
        self._find_tools_specs = [_build_find_tools_spec(tools.values())] if self.is_partial else []
        if self.is_partial:
            self._specs, self._sizes = {}, {}
            local_names = [
                name for name, tool in tools.items() if tool.run or tool.hand_off
            ]  # Function tools, built-in tools and handoffs.
            interleaved_matches = chain.from_iterable(
                zip_longest(*map(self._rank_tool_names, topics))
            )
            self.select_tools(
                list(dict.fromkeys(filter(None, chain(local_names, interleaved_matches))))[
                    : self._max_tools // 2
                ]
            )

    @property
    def specs(self) -> list[JsonObject]:
        return [*self._find_tools_specs, *self._specs.values()]

    @property
    def size(self) -> int:
        return (
            self._specs_bytes + count_bytes(to_json(self._find_tools_specs))
            if self._find_tools_specs
            else self._specs_bytes
        )

    @property
    def _specs_bytes(self) -> int:
        return sum(self._sizes.values())

    def search_tools(self, query: str) -> dict[str, str]:
        """Return the best matches for `query`, with summaries. An exact name match ranks first."""
        exact_matches = [query.strip()] if query.strip() in self._tools else []
        names = (exact_matches + self._rank_tool_names(query))[
            : min(_MAX_SEARCH_RESULTS, self._max_tools)
        ]
        return {name: summarize_description(self._tools[name].description) for name in names}

    def select_tools(self, names: list[str]) -> None:
        """Offer `names`, which are in priority order, and evict the least recently used tools."""
        names = [name for name in names if name in self._tools] if self.is_partial else []
        for name in names:
            if name not in self._specs:
                self._add_tool(name)
        for name in reversed(names):
            self._sizes[name] = self._sizes.pop(name)
        while names and len(self._sizes) > 1 and self._is_over_limit():
            evicted_name = next(iter(self._sizes))
            del self._sizes[evicted_name], self._specs[evicted_name]

    def _is_over_limit(self) -> bool:
        return len(self._sizes) > self._max_tools or self._specs_bytes > self._max_bytes

    def _add_tool(self, name: str) -> None:
        tool = self._tools[name]
        self._specs[name] = build_function_spec(name, tool.description, tool.schema)
        self._sizes[name] = count_bytes(to_json(self._specs[name])) + 2

    def _rank_tool_names(self, query: str) -> list[str]:
        names = list(self._tools)
        return [names[index] for index in rank_tools(list(self._tools.values()), query)]


def _build_find_tools_spec(tools: Iterable[Tool]) -> JsonObject:
    counts = Counter(tool.server for tool in tools)
    server_counts = ", ".join(f"{count} on {server}" for server, count in counts.most_common(30))
    return build_function_spec(
        FIND_TOOLS,
        f"You are shown only some of the tools ({server_counts}). Search them all by keywords. "
        "Those that are found can then be called.",
        {"properties": {"query": {"type": "string"}}, "required": ["query"]},
    )


REPEAT_REFUSED = (
    "The call was not sent. The same call already returned an error, and may have had its effect, "
    "because the tool is not idempotent. Correct the arguments, check the state with another tool "
    "first, or report the failure."
)


class RepeatGuard:
    """Results take effect from the next turn, so the order of parallel calls does not matter."""

    def __init__(self) -> None:
        self._turn_key = ""
        self._blocked_calls: set[str] = set()
        self._turn_failures: set[str] = set()
        self._turn_has_success = False

    def enter_turn(self, turn_key: str) -> None:
        if turn_key == self._turn_key:
            return
        if self._turn_has_success:
            self._blocked_calls.clear()
        self._blocked_calls |= self._turn_failures
        self._turn_key, self._turn_failures, self._turn_has_success = turn_key, set(), False

    def is_blocked(self, tool: Tool, arguments: dict[str, JsonValue]) -> bool:
        return bool(self._blocked_calls) and _identify_call(tool, arguments) in self._blocked_calls

    def record_result(
        self, tool: Tool, arguments: dict[str, JsonValue], result: ToolResult
    ) -> None:
        if not result.is_error:
            self._turn_has_success = True
        elif not tool.is_repeatable and tool.permission == "allow":  # With `ask`, a person decides.
            self._turn_failures.add(_identify_call(tool, arguments))


def _identify_call(tool: Tool, arguments: dict[str, JsonValue]) -> str:
    return json.dumps([tool.server, tool.name, arguments], sort_keys=True)


ASK_USER = "ask_user"


class _AskUserArguments(BaseModel, coerce_numbers_to_str=True):
    question: str = Field(min_length=1)
    options: list[str] | None = None


class _ReadMoreArguments(BaseModel):
    source: str
    offset: int = Field(ge=0)


class _FindToolsArguments(BaseModel):
    query: str


class _ToolSearchResult(BaseModel):
    tools: dict[str, str]


_ASK_USER_SPEC = build_function_spec(
    ASK_USER,
    "Ask the person who made the request, and wait for the answer.",
    {
        "properties": {
            "question": {"type": "string"},
            "options": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["question"],
    },
)
READ_MORE_SPEC = build_function_spec(
    READ_MORE,
    "Read on in a text that was cut.",
    {
        "properties": {"source": {"type": "string"}, "offset": {"type": "integer"}},
        "required": ["source", "offset"],
    },
)
_RESERVED_SPECS_BYTES = count_bytes(to_json([_ASK_USER_SPEC, READ_MORE_SPEC]))


async def list_task_tools(ctx: StepContext, task_type: TaskType) -> list[Tool]:
    resources = ctx.resources
    tools = [
        *resources.functions[task_type.name],
        *await resources.tools.list_tools(resources.config.get_server_names(task_type)),
    ]
    if hint := resources.config.get_builtin_capability(task_type):
        tools += await builtin_tools.build_tools(
            hint,
            ToolContext(
                resources.config, ctx.claimed_step, ctx.store, partial(_generate_image, ctx)
            ),
        )
    if ant := ctx.claimed_step.state.ant:
        return filter_tools_by_name(tools, ant.tools)
    if task_type.is_react and task_type.capability_hint != "llm_synthesis":
        tools += [build_hatch_ant_tool(ctx, tools)] if resources.config.ant_colony.enabled else []
        tools += build_handoff_tools(ctx)
    if not (allowed_ids := set(ctx.step.only_tools or ())):
        return tools
    # A learned type only restricts tools. If one of its tools is missing, use its base type's
    # tools.
    allowed_tools = [
        tool
        for tool in tools
        if build_tool_id(tool.server, tool.name) in allowed_ids and tool.permission != "deny"
    ]
    return allowed_tools if len(allowed_tools) == len(allowed_ids) else tools


async def _generate_image(ctx: StepContext, stem: str, prompt: str) -> FileInfo:
    key = f"image/{ctx.build_stable_id(to_json([stem, prompt]))}"
    reply = await ctx.ask_model(key, Role.IMAGE, Prompt([{"role": "user", "content": prompt}]))
    content = base64.b64decode(reply.text)
    extension = {b"\xff\xd8": "jpg", b"RI": "webp"}.get(content[:2], "png")
    return await ctx.store.save_file(File(name=f"{stem}.{extension}", content=content))


class ToolDispatcher:
    def __init__(
        self,
        ctx: StepContext,
        tools: list[Tool],
        can_ask_user: bool,
        max_bytes: int,
        topics: list[str],
    ) -> None:
        """If `tools` exceed the count limit or `max_bytes`, offer those that match `topics`."""
        self._ctx, self._can_ask_user = ctx, can_ask_user
        allowed_tools = [tool for tool in tools if tool.permission != "deny"]
        self._tools = assign_tool_names(
            allowed_tools, reserved_names=(ASK_USER, READ_MORE, FIND_TOOLS)
        )
        self._selection = ToolSelection(
            self._tools, ctx.resources.config.agent.capability_scout, max_bytes, topics
        )
        self._repeat_guard = RepeatGuard()

    @property
    def specs(self) -> list[JsonObject]:
        return self._selection.specs + [_ASK_USER_SPEC] * self._can_ask_user

    @property
    def size(self) -> int:
        return self._selection.size + _RESERVED_SPECS_BYTES

    async def dispatch_call(
        self, key: str, request: ToolRequest, transcript: Transcript
    ) -> CallResult:
        """Return the call's result.

        An invalid call returns an error text, so the model can retry.
        """
        arguments = parse_json_object(request.arguments.strip() or "{}")
        if arguments is None:
            return f"Error: the arguments are not a JSON object: {request.arguments[:500]}"
        try:
            if request.name == READ_MORE:
                return _resolve_page(transcript, _ReadMoreArguments.model_validate(arguments))
            if request.name == FIND_TOOLS and self._selection.is_partial:
                return await self._find_tools(
                    key, _FindToolsArguments.model_validate(arguments).query
                )
            if request.name == ASK_USER and self._can_ask_user:
                ask_arguments = _AskUserArguments.model_validate(arguments)
                fields = {
                    "question": ask_arguments.question,
                    "options": ask_arguments.options or [],
                }
                return self._ctx.require_answer(self._ctx.build_question(key, **fields))
        except ValidationError as error:
            return f"Error: {format_validation_error(error)}"
        result = await self._call_tool(key, request.name, arguments)
        return f"Error: {result.text}" if result.is_error else result.text

    async def _find_tools(self, key: str, query: str) -> str:
        """Search the tools. The result is journalled, because listings may differ on a replay."""
        stored_result = self._ctx.journal.get_decision(f"{key}/found", _ToolSearchResult)
        search_result = stored_result or _ToolSearchResult(
            tools=self._selection.search_tools(query)
        )
        self._selection.select_tools(list(search_result.tools))
        if not stored_result:
            await self._ctx.journal.record_decision(f"{key}/found", search_result)
        lines = (f"{name}: {summary}" for name, summary in search_result.tools.items())
        return "\n".join(lines) or "No tool matches. Try other words."

    async def _call_tool(self, key: str, name: str, arguments: dict[str, JsonValue]) -> ToolResult:
        if (tool := self._tools.get(name)) is None:
            reason = f"There is no tool named '{name}'; {suggest_name(name, self._tools)}"
            return ToolResult(text=reason, is_error=True)
        self._selection.select_tools([name])
        if refusal_reason := check_permission(self._ctx, key, tool, arguments):
            return ToolResult(text=refusal_reason, is_error=True)
        self._repeat_guard.enter_turn(key.rpartition("/")[0])
        if self._repeat_guard.is_blocked(tool, arguments) and not has_stored_reply(self._ctx, key):
            return ToolResult(text=REPEAT_REFUSED, is_error=True)
        result = await call_tool(self._ctx, key, tool, arguments)
        self._repeat_guard.record_result(tool, arguments, result)
        return result


def _resolve_page(transcript: Transcript, arguments: _ReadMoreArguments) -> CallResult:
    length = transcript.get_text_length(arguments.source)
    if length is None:
        return f"Error: there is no text named '{arguments.source}'."
    if arguments.offset >= length:
        return f"Error: the text ends at {length}."
    return arguments.source, arguments.offset
