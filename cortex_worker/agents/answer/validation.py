"""Scores the answer, rewrites it while it is below the threshold, and keeps the best version."""

import itertools
from collections.abc import Sequence
from functools import partial

from pydantic import JsonValue

from cortex_worker.agents.answer.checkpoints import format_checkpoint_key
from cortex_worker.agents.answer.synthesis import (
    Evidence,
    build_synthesis_messages,
    reduce_findings,
)
from cortex_worker.agents.context import StepContext, retry_with_smaller_prompt
from cortex_worker.agents.planning.extra_wave import (
    GapPlanningError,
    get_first_answer,
    plan_extra_tasks,
)
from cortex_worker.agents.prompting import (
    ThreadTurns,
    ask_until_valid,
    build_strict_schema,
    get_remaining_bytes,
    parse_json_reply,
    render_history,
    render_messages,
)
from cortex_worker.llm.request import Message, Prompt, Role
from cortex_worker.models.answer import (
    Answer,
    Scores,
    ValidationReport,
    build_validation_report,
    select_best_answer,
)
from cortex_worker.models.records import Step

_SCORE_PROPERTIES: dict[str, JsonValue] = {
    "intent_match": {"type": "number"},
    "completeness": {"type": "number"},
    "coherence": {"type": "number"},
    "feedback": {"type": "string"},
}
_SCHEMA = build_strict_schema(**_SCORE_PROPERTIES)
_SCHEMA_WITH_CRITERIA = build_strict_schema(
    **_SCORE_PROPERTIES, unmet={"type": "array", "items": {"type": "integer"}}
)


async def validate_answer(
    ctx: StepContext,
    draft: Answer,
    evidence: Evidence,
    turns: ThreadTurns,
    steps: Sequence[Step],
    max_rewrites: int,
) -> Answer:
    """Return the best answer. If this raises, the best so far is a checkpoint in the journal."""

    async def attempt_validation(max_prompt_bytes: int) -> Answer:
        history, request = (
            render_history(ctx.memory, turns, max_prompt_bytes),
            ctx.claimed_step.full_request,
        )
        fixed_messages = _build_validation_messages(
            ctx, draft.text, evidence._replace(findings=[]), history
        )
        findings = draft.notes or evidence.findings
        notes = await reduce_findings(
            ctx, findings, get_remaining_bytes(max_prompt_bytes, fixed_messages), request, "notes"
        )
        reduced_evidence = evidence._replace(findings=notes)
        return await _score_and_rewrite(
            ctx, draft.text, reduced_evidence, history, steps, max_rewrites
        )

    return await retry_with_smaller_prompt(
        min(map(ctx.resources.gateway.get_max_prompt_bytes, (Role.VALIDATION, Role.SYNTHESIS))),
        attempt_validation,
    )


async def _score_answer(
    ctx: StepContext, rewrite_count: int, text: str, evidence: Evidence, history: str
) -> ValidationReport:
    validation_config, criteria = (
        ctx.resources.config.validation,
        ctx.claimed_step.state.brief.criteria,
    )
    schema = _SCHEMA_WITH_CRITERIA if criteria else _SCHEMA
    prompt = Prompt(_build_validation_messages(ctx, text, evidence, history), schema=schema)
    apply_grading = partial(
        build_validation_report,
        weights=validation_config.weights,
        threshold=validation_config.threshold,
        criteria=criteria,
    )
    return await ask_until_valid(
        ctx,
        f"score/{rewrite_count}",
        Role.VALIDATION,
        prompt,
        lambda reply_text: apply_grading(parse_json_reply(Scores, reply_text)),
    )


async def _score_and_rewrite(
    ctx: StepContext,
    text: str,
    evidence: Evidence,
    history: str,
    steps: Sequence[Step],
    max_rewrites: int,
) -> Answer:
    best_answer, planning_error = get_first_answer(steps), None
    for rewrite_count in itertools.count():
        report = await _score_answer(ctx, rewrite_count, text, evidence, history)
        latest_answer = Answer(text=text, report=report)
        if report.passed:
            return latest_answer
        best_answer = select_best_answer(best_answer, latest_answer)
        if not ctx.journal.get(key := format_checkpoint_key(rewrite_count)):
            await ctx.journal.record_decision(key, best_answer)
        try:
            if rewrite_count == 0 and (tasks := await plan_extra_tasks(ctx, report, steps)):
                return Answer(text=text, report=report, extra_tasks=tasks)
        except GapPlanningError as error:  # Raised only if no rewrite passes.
            planning_error = error
        if rewrite_count == max_rewrites:
            break
        prompt = Prompt(build_synthesis_messages(ctx, evidence, history, latest_answer))
        key = f"rewrite/{rewrite_count + 1}"
        text = await ask_until_valid(ctx, key, Role.SYNTHESIS, prompt, str)
    if planning_error:
        raise planning_error
    return select_best_answer(best_answer)


def _build_validation_messages(
    ctx: StepContext, answer: str, evidence: Evidence, history: str
) -> list[Message]:
    return render_messages(
        "validation",
        request=ctx.claimed_step.full_request,
        criteria=ctx.claimed_step.state.brief.criteria,
        answer=answer,
        history=history,
        **evidence._asdict(),
    )
