"""Runs a task as a ReAct loop: the model calls tools in parallel until its output is valid."""

import itertools
from collections.abc import Sequence

from cortex_worker.agents.context import StepContext, gather_results
from cortex_worker.agents.react.compaction import Compactor
from cortex_worker.agents.react.conversation import Conversation
from cortex_worker.agents.react.steering import SteeringController
from cortex_worker.agents.react.tool_dispatcher import ToolDispatcher, list_task_tools
from cortex_worker.agents.react.transcript import CallResult, Transcript
from cortex_worker.agents.tasks.inputs import TaskInputs
from cortex_worker.agents.tasks.output_validation import validate_output
from cortex_worker.base.errors import AttemptFailed, CortexError
from cortex_worker.builtin_tools import skills
from cortex_worker.config.task_types import TaskType
from cortex_worker.llm.request import Role
from cortex_worker.models.calls import Reply
from cortex_worker.models.files import IMAGE_MEDIA_TYPES, get_media_type

_MIN_PAGE_CHARS = 500


async def run_react_loop(ctx: StepContext, task_type: TaskType, inputs: TaskInputs) -> str:
    conversation = await _start_conversation(ctx, task_type, inputs)
    transcript, turn_limit = conversation.transcript, _TurnLimit(task_type.react.max_iterations)
    steering, compactor = SteeringController(conversation), Compactor(conversation)
    await steering.check_start("turn/0")
    for turn_index in itertools.count():
        key = f"turn/{turn_index}"
        if turn_index and (
            decision := await steering.get_decision(key, turn_limit.remaining_turns > 0)
        ):
            if (output := await steering.apply_decision(key, decision)) is not None:
                return output
            if decision.move == "wrap_up":  # The session was resumed after the wrap-up.
                turn_limit.reset_count()
        await compactor.compact_if_needed(key)
        reply = await conversation.request_reply(key)
        try:
            reply.require_complete()
            if not reply.tool_calls:
                return await validate_output(ctx, key, task_type, reply.text)
        except AttemptFailed as rejection:
            await ctx.journal.raise_once(key, rejection)
            transcript.add_rejection(reply, str(rejection))
            turn_limit.reset_count()
            continue
        if turn_limit.remaining_turns <= 1 and not steering.is_enabled:
            await ctx.journal.raise_once(key, turn_limit.build_error(reply))
            turn_limit.reset_count()
        results = await gather_results(
            conversation.dispatcher.dispatch_call(f"{key}/call/{index}", call, transcript)
            for index, call in enumerate(reply.tool_calls)
        )
        transcript.add_calls(reply, results)
        steering.record_turn(reply, results)
        turn_limit.count_turn(results)
    raise AssertionError


async def _start_conversation(
    ctx: StepContext, task_type: TaskType, inputs: TaskInputs
) -> Conversation:
    request, instruction = (
        ctx.claimed_step.full_request,
        ctx.step.instruction or task_type.description,
    )
    max_prompt_bytes = ctx.resources.gateway.get_max_prompt_bytes(Role.TASK, task_type.llm_provider)
    # Available to every type, including learned types.
    skill_tools = skills.build_skill_tools(ctx.resources.config.agent.skills)
    tools = [*skill_tools, *await list_task_tools(ctx, task_type)]
    images = [
        await ctx.store.read_file(name)
        for name in inputs.files
        if get_media_type(name) in IMAGE_MEDIA_TYPES
    ]
    topics = [instruction, f"{task_type.description} {request}"]
    dispatcher = ToolDispatcher(
        ctx, tools, task_type.human_in_loop and ctx.is_interactive, max_prompt_bytes // 2, topics
    )
    input_texts = {f"input:{name}": text for name, text in inputs.outputs.items()}
    input_texts |= {
        f"input:file {name}": text for name, text in inputs.files.items() if text is not None
    }
    if ctx.memory:
        input_texts["input:what you remember"] = ctx.memory
    if inputs.lessons:
        input_texts["input:lessons from earlier tasks like this"] = inputs.lessons
    if inputs.history:
        input_texts["input:the conversation so far"] = inputs.history
    if ctx.step.item is not None:
        input_texts["input:your item"] = ctx.step.item
    transcript = Transcript(
        {"request": request, "instruction": instruction, **input_texts},
        list(input_texts),
        agent=ctx.resources.config.agent,
        type=task_type,
        has_tools=len(dispatcher.specs) > len(skill_tools),
        has_item=ctx.step.item is not None,
        missing=inputs.missing,
    )
    return Conversation(ctx, task_type, transcript, dispatcher, images, max_prompt_bytes)


class _TurnLimit:
    """Counts an attempt's turns.

    A turn that only pages forward through texts is not counted, because their length bounds it.
    """

    def __init__(self, max_turns: int) -> None:
        self._max_turns, self._used_turns = max_turns, 0
        self._next_offsets: dict[str, int] = {}

    def reset_count(self) -> None:
        self._used_turns = 0

    @property
    def remaining_turns(self) -> int:
        return self._max_turns - self._used_turns

    def count_turn(self, results: Sequence[CallResult]) -> None:
        is_new_page = [
            isinstance(result, tuple) and self._advance_offset(*result) for result in results
        ]
        self._used_turns += not all(is_new_page)

    def _advance_offset(self, source: str, offset: int) -> bool:
        """Record a read of `source`, and return whether `offset` is past the previous read."""
        has_advanced = offset >= self._next_offsets.get(source, 0)
        if has_advanced:
            self._next_offsets[source] = offset + _MIN_PAGE_CHARS
        return has_advanced

    def build_error(self, reply: Reply) -> CortexError:
        return CortexError(
            f"The model was still calling tools ({reply.tool_calls[0].name}) after "
            f"{self._max_turns} turns, which is the limit (react.max_iterations).",
            code="max_iterations",
        )
