"""Steers a task that repeats itself or nears a limit: first one replan, then a wrap-up."""

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Literal, Protocol

from pydantic import BaseModel, JsonValue

from cortex_worker.agents.context import StepContext, retry_with_smaller_prompt
from cortex_worker.agents.prompting import get_remaining_bytes, render_messages, render_prompt
from cortex_worker.agents.react.conversation import Conversation
from cortex_worker.agents.react.transcript import CallResult
from cortex_worker.agents.tasks.output_validation import validate_output
from cortex_worker.base.errors import WRAPPED_UP, AttemptFailed, CortexError, TaskIncomplete
from cortex_worker.base.text import (
    allocate_fair_shares,
    count_bytes,
    parse_json_object,
    to_json,
    truncate_with_marker,
)
from cortex_worker.config.task_types import TaskType
from cortex_worker.llm.request import Prompt, Role
from cortex_worker.models.answer import Finding
from cortex_worker.models.calls import Reply, ToolRequest
from cortex_worker.tools.spec import build_function_spec


class WrappedUp(TaskIncomplete):
    code = WRAPPED_UP

    def __init__(self, reason: str, result: str, undone: Sequence[str]) -> None:
        undone_text = "; ".join(undone)
        message = f"The task was wrapped up. {reason} Left undone: {undone_text}"
        super().__init__(message, f"[Unfinished. Left undone: {undone_text}]\n{result}")


class SteeringDecision(BaseModel, frozen=True):
    move: Literal["replan", "wrap_up"]
    reason: str
    # The session's resume count. A wrap-up applies until the next resume.
    resumes: int = 0


class SteeringThresholds(Protocol):
    @property
    def stale_turns(self) -> int: ...
    @property
    def replan_at(self) -> float: ...
    @property
    def wrap_up_at(self) -> float: ...


class ProgressMonitor:
    """Tracks a task's turns. `usage` maps each limit's name to the fraction consumed."""

    def __init__(self, thresholds: SteeringThresholds) -> None:
        self._thresholds = thresholds
        self._seen_hashes: set[int] = set()
        self._stale_turn_count = 0
        self._has_replanned = False
        self._usage: Mapping[str, float] = {}

    def record_turn(self, calls: Sequence[ToolRequest], results: Sequence[Hashable]) -> None:
        """Count a turn as stale if each of its `calls` was made before with the same result."""
        call_hashes = {
            hash((call.name, _normalize_arguments(call.arguments), result))
            for call, result in zip(calls, results, strict=True)
        }
        self._stale_turn_count = (
            self._stale_turn_count + 1 if call_hashes <= self._seen_hashes else 0
        )
        self._seen_hashes |= call_hashes

    def record_decision(self, decision: SteeringDecision) -> None:
        """Reset the stale count.

        A task passes a wrap-up only on resume, and may then replan again.
        """
        self._stale_turn_count, self._has_replanned = 0, decision.move == "replan"

    def get_start_blocker(self, usage: Mapping[str, float]) -> str | None:
        self._usage = usage
        return next(
            (
                _describe_usage(name, usage)
                for name in usage
                if self._should_wrap_up(usage[name], 0)
            ),
            None,
        )

    def choose_action(
        self, usage: Mapping[str, float], has_turns_left: bool
    ) -> SteeringDecision | None:
        previous_usage, self._usage = self._usage, usage
        for name, fraction in usage.items():
            if self._should_wrap_up(fraction, fraction - previous_usage.get(name, fraction)):
                return SteeringDecision(move="wrap_up", reason=_describe_usage(name, usage))
        if not has_turns_left:
            return SteeringDecision(
                move="wrap_up", reason="The turns are used up (react.max_iterations)."
            )
        if self._stale_turn_count >= self._thresholds.stale_turns:
            reason = (
                f"For {self._stale_turn_count} turns, the same calls have given the same results."
            )
            return SteeringDecision(
                move="wrap_up" if self._has_replanned else "replan", reason=reason
            )
        near_limits = [
            name for name, fraction in usage.items() if fraction >= self._thresholds.replan_at
        ]
        if near_limits and not self._has_replanned:
            return SteeringDecision(move="replan", reason=_describe_usage(near_limits[0], usage))
        return None

    def _should_wrap_up(self, fraction: float, last_turn_fraction: float) -> bool:
        """Return whether a similar turn would reach `wrap_up_at` or leave too little to wrap up."""
        return (
            fraction + last_turn_fraction >= self._thresholds.wrap_up_at
            or fraction + 2 * last_turn_fraction >= 1
        )


def _describe_usage(name: str, usage: Mapping[str, float]) -> str:
    return f"{usage[name]:.0%} of {name} is used."


def _normalize_arguments(arguments: str) -> str:
    return json.dumps(parse_json_object(arguments) or arguments, sort_keys=True)


HAND_IN = "hand_in"
_UNDONE_UNKNOWN = ["unknown, as the model did not say."]
_HAND_IN_SPEC = build_function_spec(
    HAND_IN,
    "Hand in the result as far as you have it, and list each part of the task that is not done.",
    {
        "properties": {
            "result": {"type": "string"},
            "undone": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["result", "undone"],
    },
)


class _HandInArguments(BaseModel):
    result: JsonValue
    undone: list[str] = _UNDONE_UNKNOWN


async def wrap_up_task(conversation: Conversation, key: str, reason: str) -> str:
    """Request the final output.

    Raises WrappedUp unless the model reports nothing undone and the result passes output
    validation.
    """
    conversation.transcript.add_user_message(render_prompt("wrap_up", reason=reason, tool=HAND_IN))
    result, undone = _parse_wrap_up_reply(
        await conversation.request_reply(key, only_tool=_HAND_IN_SPEC)
    )
    if not result.strip():
        raise CortexError(f"The task was stopped without a result. {reason}", code="no_result")
    if not undone:
        try:
            return await validate_output(conversation.ctx, key, conversation.task_type, result)
        except AttemptFailed as rejection:
            undone = [str(rejection)]
    raise WrappedUp(reason, result, undone)


def _parse_wrap_up_reply(reply: Reply) -> tuple[str, list[str]]:
    try:
        reply.require_complete()
        [call] = reply.tool_calls
        arguments = _HandInArguments.model_validate_json(call.arguments)
        if call.name == HAND_IN and arguments.result not in (None, ""):
            return arguments.result if isinstance(arguments.result, str) else to_json(
                arguments.result
            ), arguments.undone
    except AttemptFailed, ValueError:
        pass
    return reply.text, _UNDONE_UNKNOWN


_RECENT_TURN_COUNT = 8
_MAX_ADVICE_PROMPT_BYTES, _MAX_ADVICE_BYTES = 16_000, 2_000
_LABEL_BYTES = 60
_NOTICES = {
    "replan": ("replanning", "Changing the plan."),
    "wrap_up": ("wrapping_up", "Wrapping up."),
}


class SteeringController:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._ctx = conversation, conversation.ctx
        steering_config = conversation.ctx.resources.config.agent.steering
        self.is_enabled, self._monitor = steering_config.enabled, ProgressMonitor(steering_config)

    async def check_start(self, turn_key: str) -> None:
        """Raise CortexError if the remaining time or budget must be reserved for the answer."""
        if self.is_enabled and not self._ctx.get_replayed_reply(turn_key):
            usage = await _measure_usage(self._ctx, self._conversation.task_type)
            if reason := self._monitor.get_start_blocker(usage):
                raise CortexError(f"The task was not started. {reason}", code="not_started")

    def record_turn(self, reply: Reply, results: Sequence[CallResult]) -> None:
        if self.is_enabled:
            self._monitor.record_turn(reply.tool_calls, results)

    async def get_decision(self, turn_key: str, has_turns_left: bool) -> SteeringDecision | None:
        """Return the steering decision that precedes the turn, if any.

        Elapsed time and spending differ on a replay, so only a turn with no journalled reply gets a
        new decision.
        """
        ctx, key = self._ctx, f"{turn_key}/course"
        decision = ctx.journal.get_decision(key, SteeringDecision)
        if not decision and self.is_enabled and not ctx.get_replayed_reply(turn_key):
            usage = await _measure_usage(ctx, self._conversation.task_type)
            if decision := self._monitor.choose_action(usage, has_turns_left):
                decision = decision.model_copy(update={"resumes": ctx.claimed_step.state.resumes})
                code, action_text = _NOTICES[decision.move]
                notice = ctx.step.build_notice(code, f"{decision.reason} {action_text}")
                await ctx.journal.record_decision(key, decision, notice)
        return decision

    async def apply_decision(self, turn_key: str, decision: SteeringDecision) -> str | None:
        """Apply `decision`. Return the task's output if a wrap-up reports nothing undone."""
        ctx = self._ctx
        self._monitor.record_decision(decision)
        if decision.move == "replan":
            request_advice = partial(self._request_advice, f"{turn_key}/advice", decision.reason)
            advice = await retry_with_smaller_prompt(
                min(
                    ctx.resources.gateway.get_max_prompt_bytes(Role.STEERING),
                    _MAX_ADVICE_PROMPT_BYTES,
                ),
                request_advice,
            )
            self._conversation.transcript.add_user_message(
                render_prompt("replan", reason=decision.reason, advice=advice)
            )
        elif decision.resumes == ctx.claimed_step.state.resumes:
            return await wrap_up_task(self._conversation, f"{turn_key}/wrap_up", decision.reason)
        return None

    async def _request_advice(self, key: str, reason: str, max_prompt_bytes: int) -> str:
        """Make one model call of bounded size, with no retry: the task gets `reason` regardless."""
        tool_names = [spec["function"]["name"] for spec in self._conversation.dispatcher.specs]
        build_messages = partial(
            render_messages,
            "advice",
            task=self._conversation.task_summary,
            reason=reason,
            tools=tool_names,
        )
        turn_findings = self._conversation.transcript.render_turns(
            slice(-_RECENT_TURN_COUNT, None), max_prompt_bytes // _RECENT_TURN_COUNT
        )
        remaining_bytes = get_remaining_bytes(
            max_prompt_bytes, build_messages(findings=[])
        ) - _LABEL_BYTES * len(turn_findings)
        byte_limits = allocate_fair_shares(
            [count_bytes(finding.text) for finding in turn_findings], remaining_bytes
        )
        findings = [
            Finding(source, truncate_with_marker(text, max_bytes))
            for (source, text), max_bytes in zip(turn_findings, byte_limits, strict=True)
        ]
        reply = await self._ctx.ask_model(
            key, Role.STEERING, Prompt(build_messages(findings=findings))
        )
        return truncate_with_marker(reply.text.strip(), _MAX_ADVICE_BYTES)


async def _measure_usage(ctx: StepContext, task_type: TaskType) -> dict[str, float]:
    claimed_step, elapsed_seconds = ctx.claimed_step, ctx.deadline.elapsed_seconds
    usage = {
        "the session's time": (claimed_step.busy_seconds + elapsed_seconds)
        / claimed_step.state.max_seconds
    }
    # Only the last attempt's timeout counts: after an earlier one, the next attempt continues from
    # the journal.
    if ctx.step.failures + 1 >= task_type.retry.max_attempts:
        default_timeout_seconds = ctx.resources.config.agent.time.default_task_timeout_seconds
        usage["the task's time"] = elapsed_seconds / (
            task_type.timeout_seconds or default_timeout_seconds
        )
    if budget := claimed_step.state.budget:
        usage["the session's budget"] = budget.compute_share(await ctx.store.read_spent_amount())
    return usage
