"""A task's conversation with its model: the transcript, the tools and the prompt size limit."""

from collections.abc import Sequence
from dataclasses import dataclass

from cortex_worker.agents.context import StepContext, retry_with_smaller_prompt
from cortex_worker.agents.react.tool_dispatcher import READ_MORE_SPEC, ToolDispatcher
from cortex_worker.agents.react.transcript import Transcript
from cortex_worker.base.text import truncate_with_marker
from cortex_worker.config.task_types import TaskType
from cortex_worker.llm.request import JsonObject, Prompt, Role
from cortex_worker.models.calls import Reply
from cortex_worker.models.files import File

_MAX_SUMMARY_PART_BYTES = 2000


@dataclass
class Conversation:
    ctx: StepContext
    task_type: TaskType
    transcript: Transcript
    dispatcher: ToolDispatcher
    images: Sequence[File]
    max_prompt_bytes: int  # Stays reduced after the model rejects a prompt as too long.

    @property
    def max_message_bytes(self) -> int:
        """The prompt limit minus the size of the tool definitions."""
        return self.max_prompt_bytes - self.dispatcher.size

    @property
    def task_summary(self) -> str:
        """A short description of the task, for the steering and compaction prompts."""
        step = self.ctx.step
        parts = {
            "The whole request, for context": self.ctx.claimed_step.full_request,
            "The task": step.instruction or self.task_type.description,
            "Its item": step.item,
        }
        max_part_bytes = min(self.max_prompt_bytes // 16, _MAX_SUMMARY_PART_BYTES)
        return "\n\n".join(
            f"{name}:\n{truncate_with_marker(text, max_part_bytes)}"
            for name, text in parts.items()
            if text
        )

    async def request_reply(self, key: str, only_tool: JsonObject | None = None) -> Reply:
        """Return the model's next reply. If `only_tool` is set, offer no other tool."""

        async def attempt_request(max_message_bytes: int) -> Reply:
            messages, is_paged, is_growing = self.transcript.fit_messages(max_message_bytes)
            tools = (
                [only_tool] if only_tool else self.dispatcher.specs + [READ_MORE_SPEC] * is_paged
            )
            prompt = Prompt(
                messages, tools, images=self.images, is_cacheable=is_growing and not only_tool
            )
            reply = await self.ctx.ask_model(key, Role.TASK, prompt, self.task_type.llm_provider)
            self.max_prompt_bytes -= self.max_message_bytes - max_message_bytes
            return reply

        return self.ctx.get_replayed_reply(key) or await retry_with_smaller_prompt(
            self.max_message_bytes, attempt_request
        )
