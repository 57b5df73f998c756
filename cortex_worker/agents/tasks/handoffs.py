"""Delegates work to another agent. The task is suspended meanwhile, and uses no worker slot."""

from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel, JsonValue, ValidationError

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.tasks.remote_handoff import RemoteHandoff
from cortex_worker.base.errors import (
    UNSUPPRESSIBLE_ERROR_CODES,
    CortexError,
    TaskIncomplete,
    format_validation_error,
)
from cortex_worker.base.text import suggest_name
from cortex_worker.models.calls import JournalNote, ToolResult
from cortex_worker.models.common import NonBlankText
from cortex_worker.models.events import TaskToolCallEvent
from cortex_worker.models.identity import build_agent_id
from cortex_worker.models.learning import build_tool_id
from cortex_worker.models.records import SessionRecord
from cortex_worker.models.states import SessionStatus
from cortex_worker.models.suspensions import DelegationPending, HumanInputRequired
from cortex_worker.models.teams import AntSpec
from cortex_worker.tools.spec import Tool, ToolCall, assign_tool_names

AGENTS_SERVER_NAME = "agents"  # The server name of handoff tools.
HATCH_ANT = "hatch_ant"
REQUEST_SCHEMA: JsonValue = {
    "type": "string",
    "description": "All that it needs. It sees nothing else of your task.",
}


class _HandoffArguments(BaseModel):
    request: NonBlankText


def build_handoff_tools(ctx: StepContext) -> list[Tool]:
    """Return a tool per handoff target. Omit agents in the delegation chain, to avoid cycles."""
    names = (
        name
        for name in ctx.resources.config.agent.handoffs
        if build_agent_id(name) not in ctx.delegation_chain
    )
    return [_build_handoff_tool(ctx, name) for name in names]


def _build_handoff_tool(ctx: StepContext, agent: str) -> Tool:
    remote = ctx.resources.remotes.get(agent)
    description = (remote.config if remote else ctx.resources.team[agent].config.agent).description
    schema: dict[str, JsonValue] = {
        "properties": {"request": REQUEST_SCHEMA},
        "required": ["request"],
    }
    run_handoff = partial(_run_handoff_tool, ctx, agent)
    return Tool(
        AGENTS_SERVER_NAME, f"ask_{agent}", description, schema, True, "allow", hand_off=run_handoff
    )


async def _run_handoff_tool(ctx: StepContext, agent: str, key: str, call: ToolCall) -> ToolResult:
    try:
        request = _HandoffArguments.model_validate(call.arguments).request
    except ValidationError as error:
        return ToolResult(text=format_validation_error(error), is_error=True)
    return ToolResult(text=await delegate_to_agent(ctx, key, agent, request))


async def delegate_to_agent(ctx: StepContext, key: str, agent: str | AntSpec, request: str) -> str:
    """Return the complete answer of `agent`.

    Until it exists, raise an error that suspends the step.
    """
    if isinstance(stored_result := ctx.journal.get(key), ToolResult):
        return stored_result.text
    if isinstance(agent, str) and (remote := ctx.resources.remotes.get(agent)):
        answer, duration_seconds = await RemoteHandoff(ctx, remote).fetch_answer(key, request)
        return await record_answer(ctx, key, f"ask_{agent}", request, answer, duration_seconds)
    agent_name = agent if isinstance(agent, str) else agent.name
    child = await ctx.store.open_child(
        ctx.build_stable_id(key), agent, request, ctx.delegation_chain
    )
    if not child.status.finished:
        await _relay_questions(ctx, child.id)
        raise DelegationPending(f"Waiting for {agent_name} in session {child.id}.")
    await ctx.store.copy_child_files(child.id)
    if child.status is not SessionStatus.COMPLETED:
        raise _build_child_error(agent_name, child)
    duration_seconds = (child.finished_at or 0) - child.created_at
    tool_name = f"ask_{agent}" if isinstance(agent, str) else HATCH_ANT
    return await record_answer(ctx, key, tool_name, request, child.response or "", duration_seconds)


async def _relay_questions(ctx: StepContext, child_id: str) -> None:
    """Relay a child's questions as this task's own. They expire only when the child's do."""
    unanswered, has_relayed_answer = [], False
    for question in await ctx.store.read_child_questions(child_id):
        question_fields = question.model_dump(exclude={"clarification_id", "task_id"})
        relayed_question = ctx.build_question(question.clarification_id, **question_fields)
        if isinstance(note := ctx.journal.get(relayed_question.clarification_id), JournalNote):
            await ctx.store.answer_child(child_id, question, note.text)
            has_relayed_answer = True
        else:
            unanswered.append(relayed_question)
    # If the child has just resumed, its next stop would withdraw a question asked now.
    if unanswered and not has_relayed_answer:
        raise HumanInputRequired(unanswered[0], None)


async def record_answer(
    ctx: StepContext, key: str, tool_name: str, request: str, answer: str, duration_seconds: float
) -> str:
    event = TaskToolCallEvent(
        session_id=ctx.step.session_id,
        task_id=ctx.step.name,
        server=AGENTS_SERVER_NAME,
        tool=tool_name,
        is_error=False,
        duration_seconds=round(duration_seconds, 3),
        call_key=key,
    )
    result = ToolResult(text=answer, tool=tool_name, arguments={"request": request})
    await ctx.journal.record_entry(key, result, event)
    return answer


def _build_child_error(agent_name: str, child: SessionRecord) -> CortexError:
    """Build the error for a `child` that did not complete.

    The error fails the task. It is not returned as a tool result, which the model could ignore.
    """
    code, reason = (child.error.code, child.error.message) if child.error else (None, "")
    message = f"{agent_name} ended as {child.status}, in session {child.id}. {reason}"
    for propagated_code in (
        candidate for candidate in (child.cause, code) if candidate in UNSUPPRESSIBLE_ERROR_CODES
    ):
        return CortexError(message, code=propagated_code)
    if child.response is not None:
        return TaskIncomplete(message, f"[Unfinished. {reason}]\n{child.response}")
    is_stopped = child.status in (SessionStatus.CANCELLED, SessionStatus.TIMED_OUT)
    return CortexError(message, code="handoff_failed" if is_stopped else child.cause)


_HATCH_ANT_SCHEMA: dict[str, JsonValue] = {
    "properties": {
        "name": {"type": "string", "description": "One word."},
        "description": {"type": "string", "description": "Who it is, and how it works."},
        "tools": {"type": "array", "items": {"type": "string"}, "description": "Some of yours."},
        "request": REQUEST_SCHEMA,
    },
    "required": ["name", "description", "tools", "request"],
}
_HATCH_ANT_DESCRIPTION = (
    "Make a specialist with some of your tools, have it do one job, and get its answer."
)


class _HatchAntArguments(AntSpec, frozen=True):
    request: NonBlankText


def filter_tools_by_name(tools: Sequence[Tool], names: Sequence[str]) -> list[Tool]:
    """Return the `tools` in `names`.

    A name is the one exposed to the model, NAME or SERVER/NAME.
    """
    tools_by_name = assign_tool_names(
        [tool for tool in tools if tool.permission != "deny"], reserved_names=()
    )
    selected_tools: dict[str, Tool] = {}
    for name in names:
        matches = {
            exposed_name: tool
            for exposed_name, tool in tools_by_name.items()
            if name in (exposed_name, tool.name, build_tool_id(tool.server, tool.name))
        }
        if not matches:
            message = f"The ant's parent has no tool '{name}'; {suggest_name(name, tools_by_name)}"
            raise CortexError(message, code="unknown_tool")
        selected_tools |= matches
    return list(selected_tools.values())


def build_hatch_ant_tool(ctx: StepContext, tools: Sequence[Tool]) -> Tool:
    hatch_ant = partial(_hatch_ant, ctx, tuple(tools))
    return Tool(
        AGENTS_SERVER_NAME,
        HATCH_ANT,
        _HATCH_ANT_DESCRIPTION,
        _HATCH_ANT_SCHEMA,
        True,
        "allow",
        hand_off=hatch_ant,
    )


async def _hatch_ant(
    ctx: StepContext, tools: Sequence[Tool], key: str, call: ToolCall
) -> ToolResult:
    parent_fields = {"agent": ctx.claimed_step.agent, "type": ctx.step.type}
    try:
        arguments = _HatchAntArguments.model_validate(call.arguments | parent_fields)
        tool_ids = tuple(
            build_tool_id(tool.server, tool.name)
            for tool in filter_tools_by_name(tools, arguments.tools)
        )
    except ValidationError as error:
        return ToolResult(text=format_validation_error(error), is_error=True)
    except CortexError as error:
        return ToolResult(text=str(error), is_error=True)
    # The suffix prevents a collision with another ant's name.
    name = f"{arguments.name[:40]}-{ctx.build_stable_id(key)[:12]}"
    ant = AntSpec(**arguments.model_dump(exclude={"request"}) | {"name": name, "tools": tool_ids})
    return ToolResult(text=await delegate_to_agent(ctx, key, ant, arguments.request))
