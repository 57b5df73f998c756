"""Synthesizes the answer from task outputs.

Outputs that exceed one prompt are summarized in stages, and never truncated.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from cortex_worker.agents.context import StepContext, gather_results, retry_with_smaller_prompt
from cortex_worker.agents.prompting import (
    ThreadTurns,
    ask_until_valid,
    get_remaining_bytes,
    render_history,
    render_messages,
)
from cortex_worker.base.text import count_bytes, split_into_pages
from cortex_worker.llm.request import ContextExceeded, Message, Prompt, Role
from cortex_worker.models.answer import Answer, Finding, MissingResult
from cortex_worker.models.records import Step
from cortex_worker.models.states import StepKind, StepState

_LABEL_BYTES = 120  # The size of a finding's enclosing tags and source name.
_BYTES_PER_WORD = 8


class Evidence(NamedTuple):
    findings: list[Finding]
    missing: list[MissingResult]

    @classmethod
    def from_steps(cls, steps: Sequence[Step]) -> Self:
        # Omit a completed item if its `for_each` parent has already gathered the outputs.
        names_with_output = {step.name for step in steps if step.output is not None}
        tasks = [
            step
            for step in steps
            if step.kind is StepKind.TASK
            and not (step.parent in names_with_output and step.name in names_with_output)
        ]
        return cls(
            [Finding(task.name, task.output) for task in tasks if task.output is not None],
            [
                MissingResult(task.name, task.state, task.instruction)
                for task in tasks
                if task.state is not StepState.COMPLETED
            ],
        )


def _measure_findings(findings: Sequence[Finding]) -> int:
    return sum(count_bytes(finding.text) + _LABEL_BYTES for finding in findings)


async def reduce_findings(
    ctx: StepContext, findings: list[Finding], target_bytes: int, purpose: str, key: str
) -> list[Finding]:
    """Return `findings` unchanged if they fit in `target_bytes`, or else their summaries."""
    stage = 0
    while (previous_bytes := _measure_findings(findings)) > target_bytes:
        findings = await _condense_findings(
            ctx, findings, target_bytes, purpose, f"{key}/{target_bytes}/{stage}"
        )
        if _measure_findings(findings) > max(target_bytes, 0.9 * previous_bytes):
            raise ContextExceeded(
                "The results exceed the model's context window, and summarizing did not "
                "shorten them enough. Use a larger `context_window`."
            )
        stage += 1
    return findings


async def _condense_findings(
    ctx: StepContext, findings: list[Finding], target_bytes: int, purpose: str, key: str
) -> list[Finding]:
    fixed_messages = render_messages("condense", purpose=purpose, findings=[], max_words=0)
    # Capped at `target_bytes`, which decreases when a model rejects the final prompt as too long.
    max_chunk_bytes = min(
        get_remaining_bytes(
            ctx.resources.gateway.get_max_prompt_bytes(Role.CONDENSE), fixed_messages
        ),
        target_bytes,
    )
    chunks = list(_chunk_findings(findings, max_chunk_bytes))
    max_words = max(target_bytes // len(chunks), max_chunk_bytes // 8) // _BYTES_PER_WORD // 2
    semaphore = asyncio.Semaphore(ctx.claimed_step.state.max_parallel_tasks)

    async def summarize_chunk(index: int, chunk: list[Finding]) -> Finding:
        prompt = Prompt(
            render_messages(
                "condense", purpose=purpose, findings=chunk, max_words=min(max_words, 800)
            )
        )
        async with semaphore:
            text = await ask_until_valid(ctx, f"{key}/{index}", Role.CONDENSE, prompt, str)
        return Finding(f"notes {index + 1} of {len(chunks)}", text)

    return await gather_results(summarize_chunk(index, chunk) for index, chunk in enumerate(chunks))


def _chunk_findings(findings: list[Finding], max_chunk_bytes: int) -> Iterator[list[Finding]]:
    chunk: list[Finding] = []
    chunk_bytes = 0
    for source, text in findings:
        for page in split_into_pages(text, max_chunk_bytes - _LABEL_BYTES):
            if chunk_bytes + count_bytes(page) + _LABEL_BYTES > max_chunk_bytes:
                yield chunk
                chunk, chunk_bytes = [], 0
            chunk.append(Finding(source, page))
            chunk_bytes += count_bytes(page) + _LABEL_BYTES
    yield chunk


def join_final_outputs(steps: Sequence[Step]) -> Answer:
    """Build the answer without synthesis, from the outputs that no other task consumed."""
    dependency_names = {
        name for step in steps if step.output is not None for name in step.depends_on
    }
    findings = Evidence.from_steps(steps).findings
    return Answer(
        text="\n\n".join(text for source, text in findings if source not in dependency_names)
    )


def build_synthesis_messages(
    ctx: StepContext, evidence: Evidence, history: str, draft: Answer | None = None
) -> list[Message]:
    return render_messages(
        "synthesis",
        agent=ctx.resources.config.agent,
        request=ctx.claimed_step.full_request,
        criteria=ctx.claimed_step.state.brief.criteria,
        history=history,
        draft=draft,
        **evidence._asdict(),
    )


async def synthesize_answer(
    ctx: StepContext,
    evidence: Evidence,
    turns: ThreadTurns,
    on_text: Callable[[int, str], None] | None,
) -> Answer:
    async def attempt_synthesis(max_prompt_bytes: int) -> Answer:
        history = render_history(ctx.memory, turns, max_prompt_bytes)

        def build_messages(findings: list[Finding]) -> list[Message]:
            return build_synthesis_messages(ctx, evidence._replace(findings=findings), history)

        target_bytes, request = (
            get_remaining_bytes(max_prompt_bytes, build_messages([])),
            ctx.claimed_step.full_request,
        )
        notes = await reduce_findings(ctx, evidence.findings, target_bytes, request, "notes")
        prompt = Prompt(build_messages(notes), on_text=on_text)
        text = await ask_until_valid(ctx, "answer", Role.SYNTHESIS, prompt, str)
        return Answer(text=text, notes=None if notes is evidence.findings else notes)

    return await retry_with_smaller_prompt(
        ctx.resources.gateway.get_max_prompt_bytes(Role.SYNTHESIS), attempt_synthesis
    )
