"""Authorizes and journals a tool call, and never repeats one that may have had a side effect."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from pydantic import JsonValue

from cortex_worker.agents.context import StepContext
from cortex_worker.base.errors import TOOL_OUTCOME_UNKNOWN, CortexError
from cortex_worker.base.ids import generate_id
from cortex_worker.base.text import suggest_name, to_json
from cortex_worker.models.calls import Form, InputNeeded, JournalNote, ToolResult
from cortex_worker.models.events import TaskToolCallEvent
from cortex_worker.models.questions import APPROVE, DECLINE, DENY, Question
from cortex_worker.tools.spec import Tool, ToolCall, UnansweredCall

MAX_INPUT_ROUNDS = 20


def build_outcome_unknown_error(reason: str) -> CortexError:
    return CortexError(
        f"{reason} The call may have had a side effect, so it was not repeated. Check the "
        "target system, and resume the session to call it again.",
        code=TOOL_OUTCOME_UNKNOWN,
    )


def find_tool(tools: Sequence[Tool], name: str) -> Tool:
    matches = [tool for tool in tools if tool.name == name]
    if len(matches) > 1:
        message = f"Several servers have a tool '{name}'. Name one in the type's `tool_servers`."
        raise CortexError(message, code="unknown_tool")
    if not matches:
        hint = suggest_name(name, [tool.name for tool in tools])
        raise CortexError(f"There is no tool named '{name}'; {hint}", code="unknown_tool")
    return matches[0]


def check_permission(
    ctx: StepContext, key: str, tool: Tool, arguments: dict[str, JsonValue]
) -> str | None:
    """Return why the call is refused. Raises HumanInputRequired while approval is pending."""
    if tool.permission == "allow":
        return None
    if tool.permission == "deny":
        return f"The tool {tool} is denied by its server's `permissions`."
    if not ctx.is_interactive:
        return (
            f"The tool {tool} needs approval, but the session is not interactive. "
            "The tool was not called."
        )
    # The arguments are part of the question's id, so an approval applies only to them.
    question = ctx.build_question(
        f"{key}/approval/{tool}/{to_json(arguments)}",
        kind="approval",
        question=f"May the tool {tool} be called with these arguments?",
        options=[APPROVE, DENY],
        tool=tool.name,
        arguments=arguments,
    )
    return (
        None if ctx.require_answer(question) == APPROVE else f"The user refused the call to {tool}."
    )


def has_stored_reply(ctx: StepContext, key: str) -> bool:
    """Return whether the journal has a reply for `key`, which a replay must use."""
    return ctx.journal.get(f"{key}/0") is not None


async def call_tool(
    ctx: StepContext, key: str, tool: Tool, arguments: dict[str, JsonValue]
) -> ToolResult:
    def build_form_question(key: str, form: Form) -> Question:
        return ctx.build_question(
            key, kind="form", question=form.message, tool=tool.name, form=form.fields
        )

    async def ask_form(form: Form) -> str | None:
        return (
            await ctx.wait_for_answer(build_form_question(generate_id(), form))
            if ctx.is_interactive
            else DECLINE
        )

    call = ToolCall(
        tool,
        arguments,
        ctx.build_stable_id(key),
        ctx.claimed_step.claim,
        ask_form,
        delegation_chain=ctx.delegation_chain,
        loop=ctx.caller_loop,
    )
    if tool.hand_off:
        return await tool.hand_off(key, call)
    for index in range(MAX_INPUT_ROUNDS):
        round_key = f"{key}/{index}"
        reply = ctx.journal.get(round_key)
        if not isinstance(reply, ToolResult | InputNeeded):
            reply = await _send_call(ctx, round_key, call)
        if isinstance(reply, ToolResult):
            return reply
        answers = {
            name: ctx.require_answer(build_form_question(f"{round_key}/{name}", form))
            if ctx.is_interactive
            else DECLINE
            for name, form in reply.forms.items()
        }
        if not answers and ctx.journal.get(f"{key}/{index + 1}") is None:
            # The server requested another call, with no input.
            await asyncio.sleep(0.25)
        call = call._replace(answers=answers, state=reply.state)
    return ToolResult(text=f"The tool asked for input {MAX_INPUT_ROUNDS} times.", is_error=True)


async def _send_call(ctx: StepContext, key: str, call: ToolCall) -> ToolResult | InputNeeded:
    ctx.journal.raise_if_draining()
    started_at = time.monotonic()
    if call.tool.is_repeatable:
        await ctx.store.confirm_claim()
        try:
            reply = await ctx.resources.tools.execute_call(call)
        except UnansweredCall as error:
            reply = ToolResult(text=str(error), is_error=True)
    else:
        reply = await send_at_most_once(
            ctx, key, str(call.tool), partial(ctx.resources.tools.execute_call, call)
        )
    event = None
    if isinstance(reply, ToolResult):
        text = ctx.resources.redact(reply.text) if reply.is_error else reply.text
        updates = {"text": text, "tool": str(call.tool), "arguments": call.arguments}
        reply = reply.model_copy(update=updates)
        event = TaskToolCallEvent(
            session_id=ctx.step.session_id,
            task_id=ctx.step.name,
            server=call.tool.server,
            tool=call.tool.name,
            is_error=reply.is_error,
            duration_seconds=round(time.monotonic() - started_at, 3),
            call_key=key,
        )
    await ctx.journal.record_entry(key, reply, event)
    return reply


async def send_at_most_once[T](
    ctx: StepContext, key: str, recipient: str, send: Callable[[], Awaitable[T]]
) -> T:
    """Call `send`, unless an earlier attempt may have been delivered.

    Each attempt is journalled before it starts, and marked as unsent if it certainly was not
    delivered.
    """
    attempt_keys = (f"{key}/round/{ctx.step.round}/try/{index}" for index in itertools.count())
    attempt_key = next(
        attempt_key
        for attempt_key in attempt_keys
        if ctx.journal.get(f"{attempt_key}/unsent") is None
    )
    if ctx.journal.get(attempt_key):
        raise build_outcome_unknown_error(f"A call to {recipient} was interrupted.")
    await ctx.journal.record_entry(attempt_key, JournalNote(kind="started", text=recipient))
    ctx.effects_in_flight[key] = recipient
    await ctx.store.confirm_claim()
    try:
        reply = await send()
    except UnansweredCall as error:
        raise build_outcome_unknown_error(str(error)) from error
    except CortexError:
        del ctx.effects_in_flight[key]
        await ctx.journal.record_entry(f"{attempt_key}/unsent", JournalNote(kind="unsent"))
        raise
    del ctx.effects_in_flight[key]
    return reply
