"""Summarizes a long loop's older turns. Between compactions, the prompt is append-only."""

from functools import partial
from itertools import accumulate

from pydantic import BaseModel

from cortex_worker.agents.answer.synthesis import reduce_findings
from cortex_worker.agents.context import retry_with_smaller_prompt
from cortex_worker.agents.prompting import ask_until_valid, get_remaining_bytes, render_messages
from cortex_worker.agents.react.conversation import Conversation
from cortex_worker.agents.react.transcript import LONG_LOOP_TURNS
from cortex_worker.base.errors import CortexError
from cortex_worker.llm.model import BYTES_PER_TOKEN
from cortex_worker.llm.request import ContextExceeded, Prompt, Role

_MIN_KEPT_TURNS, _MIN_COMPACTED_TURNS = 2, 3
_BYTES_PER_WORD, _MAX_SUMMARY_WORDS = 8, 1000


class _CompactionPlan(BaseModel):
    """Journalled, because it depends on the prompt limit that this worker observed."""

    turns: int
    result_bytes: int
    words: int


class Compactor:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._ctx, self._transcript = (
            conversation,
            conversation.ctx,
            conversation.transcript,
        )
        self._cooldown_turns = 0  # Turns to skip after a failed compaction.

    async def compact_if_needed(self, turn_key: str) -> None:
        ctx, key = self._ctx, f"{turn_key}/fold"
        self._cooldown_turns -= 1
        compaction = ctx.journal.get_decision(key, _CompactionPlan)
        if (
            not compaction
            and not ctx.get_replayed_reply(turn_key)
            and (compaction := self._plan_compaction())
        ):
            notice = ctx.step.build_notice(
                "compacting", f"Summarizing {compaction.turns} earlier turns."
            )
            await ctx.journal.record_decision(key, compaction, notice)
        if not compaction:
            return
        if ctx.journal.get(f"{key}/abandoned"):
            self._cooldown_turns = LONG_LOOP_TURNS
            return
        try:
            summarize = partial(self._summarize_turns, key, compaction)
            summary = await retry_with_smaller_prompt(
                ctx.resources.gateway.get_max_prompt_bytes(Role.COMPACTION), summarize
            )
        except CortexError as error:
            if not (isinstance(error, ContextExceeded) or error.code.startswith("output_")):
                raise
            notice = ctx.step.build_notice(
                "not_compacted", ctx.resources.redact(f"Compaction failed. {error}")
            )
            await ctx.journal.record_decision(f"{key}/abandoned", compaction, notice)
            # Until then, results are truncated to fit, as in a short loop.
            self._cooldown_turns = LONG_LOOP_TURNS
        else:
            self._transcript.compact_turns(compaction.turns, summary)

    def _plan_compaction(self) -> _CompactionPlan | None:
        compaction_config, transcript = (
            self._ctx.resources.config.agent.compaction,
            self._transcript,
        )
        if not (compaction_config.enabled and transcript.is_long) or self._cooldown_turns > 0:
            return None
        max_prompt_bytes = self._conversation.max_message_bytes
        limit_bytes = min(
            compaction_config.after_tokens * BYTES_PER_TOKEN,
            transcript.get_turn_byte_limit(max_prompt_bytes),
        )
        if sum(turn_sizes := transcript.turn_sizes) <= limit_bytes:
            return None
        kept_turn_count = sum(
            total_bytes <= limit_bytes // 4 for total_bytes in accumulate(reversed(turn_sizes))
        )
        turn_count = len(turn_sizes) - max(kept_turn_count, _MIN_KEPT_TURNS)
        if turn_count < _MIN_COMPACTED_TURNS or sum(turn_sizes[:turn_count]) < limit_bytes // 2:
            return None  # Most of the size is in the newest turns, which are kept.
        max_words = min(limit_bytes // 4 // _BYTES_PER_WORD, _MAX_SUMMARY_WORDS)
        return _CompactionPlan(
            turns=turn_count, result_bytes=max_prompt_bytes // 2, words=max_words
        )

    async def _summarize_turns(
        self, key: str, compaction: _CompactionPlan, max_prompt_bytes: int
    ) -> str:
        ctx, task_summary = self._ctx, self._conversation.task_summary
        build_messages = partial(
            render_messages, "compaction", task=task_summary, max_words=compaction.words
        )
        findings = self._transcript.render_turns(slice(compaction.turns), compaction.result_bytes)
        findings = await reduce_findings(
            ctx,
            findings,
            get_remaining_bytes(max_prompt_bytes, build_messages(findings=[])),
            task_summary,
            key,
        )
        prompt = Prompt(build_messages(findings=findings))
        return await ask_until_valid(ctx, f"{key}/notes", Role.COMPACTION, prompt, str)
