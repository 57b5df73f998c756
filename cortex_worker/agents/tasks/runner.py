"""Runs a task as its type specifies: by a model, a handler, an agent, a tool or a person."""

import itertools
from functools import partial
from typing import Any

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.prompting import render_prompt
from cortex_worker.agents.react.loop import run_react_loop
from cortex_worker.agents.react.tool_dispatcher import list_task_tools
from cortex_worker.agents.tasks.fan_out import add_item_steps, gather_item_outputs, parse_items
from cortex_worker.agents.tasks.handlers import run_handler
from cortex_worker.agents.tasks.handoffs import delegate_to_agent
from cortex_worker.agents.tasks.inputs import TaskInputs
from cortex_worker.agents.tasks.output_validation import validate_output
from cortex_worker.agents.tasks.tool_calls import call_tool, check_permission, find_tool
from cortex_worker.base.errors import AttemptFailed, CortexError, Outage
from cortex_worker.base.templates import render_templates
from cortex_worker.config.task_types import TaskType
from cortex_worker.models.suspensions import SessionMutationRequired

DEPLOY_TIMEOUT_SECONDS = 3600


async def run_task(ctx: StepContext, inputs: TaskInputs) -> str:
    step = ctx.step
    if (task_type := ctx.resources.config.task_types_by_name.get(step.type)) is None:
        # During a deploy, another worker may have the type.
        message = f"This worker has no task type '{step.type}'."
        raise Outage(
            message, code="unknown_task_type", retry_timeout_seconds=DEPLOY_TIMEOUT_SECONDS
        )
    if ctx.claimed_step.state.ant:
        task_type = task_type.copy_for_ant(has_parent_task=bool(ctx.claimed_step.root_id))
    if step.width is not None:
        return gather_item_outputs(step, inputs.steps, as_json=task_type.format == "json")
    if task_type.for_each and step.item is None:
        raise _build_fan_out_exception(ctx, task_type, inputs)
    if task_type.is_react:
        return await run_react_loop(ctx, task_type, inputs)
    if task_type.agent:
        return await _run_agent(ctx, task_type, inputs)
    run_function = (
        _await_report if task_type.is_external else run_handler if task_type.handler else _run_tool
    )
    return await run_function(ctx, task_type, inputs.build_context_fields(ctx.claimed_step))


def _build_fan_out_exception(
    ctx: StepContext, task_type: TaskType, inputs: TaskInputs
) -> Exception:
    if not (sources := [step for step in inputs.steps if step.type == task_type.for_each]):
        message = f"The task must depend directly on a task of the type '{task_type.for_each}'."
        return CortexError(message, code="invalid_items")
    items = [item for source in sources for item in parse_items(source)]
    if len(items) > (max_items := ctx.resources.config.agent.concurrency.max_items_per_task):
        message = f"There are {len(items):,} items, and `max_items_per_task` is {max_items:,}."
        return CortexError(message, code="invalid_items")
    return SessionMutationRequired(
        partial(add_item_steps, items, [source.name for source in sources])
    )


async def _await_report(
    ctx: StepContext, task_type: TaskType, context_fields: dict[str, Any]
) -> str:
    """Return the reported evidence. If it fails validation, request it again with the reason."""
    rejection_reason = None
    for index in itertools.count():
        key = f"report/{index}"
        question = ctx.build_question(
            key,
            kind="external",
            question=ctx.step.instruction or task_type.description,
            arguments={name: context_fields[name] for name in ("request", "deps", "item")},
            owner=task_type.owner or ctx.claimed_step.user_id,
            due_at=(ctx.step.started_at or 0) + task_type.due_seconds,
            note=rejection_reason,
        )
        try:
            return await validate_output(ctx, key, task_type, ctx.require_answer(question))
        except AttemptFailed as error:
            await ctx.journal.raise_once(key, error)
            rejection_reason = str(error)
    raise AssertionError


async def _run_agent(ctx: StepContext, task_type: TaskType, inputs: TaskInputs) -> str:
    """Return the agent's answer. If it fails validation, request it again with the reason."""
    rejection_reason = None
    for index in itertools.count():
        key = f"handoff/{index}"
        request = render_prompt(
            "stage",
            type=task_type,
            instruction=ctx.step.instruction,
            request=ctx.claimed_step.full_request,
            history=inputs.history,
            deps=inputs.outputs,
            missing=inputs.missing,
            item=ctx.step.item,
            rejection_reason=rejection_reason,
        )
        answer = await delegate_to_agent(ctx, key, str(task_type.agent), request)
        try:
            return await validate_output(ctx, key, task_type, answer)
        except AttemptFailed as error:
            await ctx.journal.raise_once(key, error)
            rejection_reason = str(error)
    raise AssertionError


async def _run_tool(ctx: StepContext, task_type: TaskType, context_fields: dict[str, Any]) -> str:
    tool = find_tool(await list_task_tools(ctx, task_type), str(task_type.tool))
    arguments = render_templates(task_type.arguments, context_fields)
    for index in itertools.count():
        key = f"call/{index}"
        if refusal_reason := check_permission(ctx, key, tool, arguments):
            await ctx.journal.raise_once(key, CortexError(refusal_reason, code="tool_refused"))
            continue
        result = await call_tool(ctx, key, tool, arguments)
        try:
            if result.is_error:
                raise AttemptFailed(f"The tool {tool} failed: {result.text}", code="tool_failed")
            return await validate_output(ctx, key, task_type, result.text)
        except AttemptFailed as error:
            non_retryable_error = CortexError(str(error), code=error.code)
            await ctx.journal.raise_once(key, error if tool.is_repeatable else non_retryable_error)
    raise AssertionError
