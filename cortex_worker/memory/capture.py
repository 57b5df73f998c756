"""Extracts durable facts from a request and its answer with a model, and stores them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from pydantic import BaseModel, Field, JsonValue

from cortex_worker.agents.context import StepContext, retry_with_smaller_prompt
from cortex_worker.agents.prompting import (
    ask_until_valid,
    build_strict_schema,
    get_remaining_bytes,
    parse_json_reply,
    render_messages,
)
from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.base.text import allocate_fair_shares, count_bytes, truncate_with_marker
from cortex_worker.db.connection import Connection, Database, retry_while_unavailable
from cortex_worker.llm.request import Prompt, Role
from cortex_worker.memory.queries import capture as capture_queries
from cortex_worker.memory.queries import facts
from cortex_worker.memory.queries import vectors as vector_queries
from cortex_worker.memory.queries.capture import FactSource
from cortex_worker.memory.recall import get_accessible_scopes
from cortex_worker.memory.vector_search import embed_texts, report_embedding_error
from cortex_worker.models.answer import Answer
from cortex_worker.models.memory import (
    MAX_CAPTURED_FACTS,
    MAX_FACT_CHARS,
    FactScope,
    MemoryStepOutput,
    Statement,
)
from cortex_worker.models.records import ClaimedStep
from cortex_worker.models.states import StepKind, StepState
from cortex_worker.sessions.queries import outputs

MAX_INPUT_BYTES = 24_000  # For the request and the answer combined.
EMBEDDING_BATCH_SIZE = 96  # Cohere's limit. Other providers accept more.
_STRING_SCHEMA: JsonValue = {"type": "string"}


class _ExtractedFacts(BaseModel):
    facts: list[Statement] = Field(max_length=MAX_CAPTURED_FACTS)


async def capture_facts(db: Database, ctx: StepContext) -> MemoryStepOutput:
    config, claimed_step = ctx.resources.config, ctx.claimed_step
    if not (stored := ctx.journal.get_decision("stored", MemoryStepOutput)):
        source_fields = (
            claimed_step.user_id,
            config.agent.name,
            claimed_step.thread_id,
            claimed_step.step.session_id,
        )
        source = FactSource(*source_fields, config.memory.outlives_history)
        statements = await _extract_statements(
            ctx, await retry_while_unavailable(partial(_fetch_answer, db, claimed_step))
        )
        write_facts = partial(
            capture_queries.store_statements, source=source, statements=statements
        )
        stored = await retry_while_unavailable(
            partial(capture_queries.write_once, db, claimed_step, "stored", write_facts)
        )
    if (model := config.llm_access.embedding_model) and not ctx.journal.get("embedded"):
        try:
            await _embed_pending_facts(db, ctx, model)
        except CortexError as error:
            consequence = (
                "Only keyword search finds the new facts until a later session embeds them."
            )
            return MemoryStepOutput(
                facts=stored.facts, error=await report_embedding_error(ctx, consequence, error)
            )
    return stored


async def _fetch_answer(db: Database, claimed_step: ClaimedStep) -> str:
    step_names = [step_kind.step_name for step_kind in (StepKind.SYNTHESIS, StepKind.VALIDATION)]
    steps = await outputs.fetch_named_steps(db, claimed_step.step.session_id, step_names)
    step_outputs = [
        step.output for step in steps if step.output and step.state is StepState.COMPLETED
    ]
    return (
        Answer.model_validate_json(step_outputs[-1]).text
        if step_outputs
        else claimed_step.state.brief.reply or ""
    )


async def _extract_statements(ctx: StepContext, answer: str) -> list[Statement]:
    config, claimed_step, scopes = (
        ctx.resources.config,
        ctx.claimed_step,
        get_accessible_scopes(ctx),
    )
    build_messages = partial(
        render_messages,
        "capture",
        agent=config.agent,
        guidance=config.memory.guidance,
        scopes=scopes,
        most=MAX_CAPTURED_FACTS,
        longest=MAX_FACT_CHARS,
        today=datetime.fromtimestamp(claimed_step.step.started_at or 0, UTC).date(),
        memory=ctx.memory,
    )
    scope_schema: JsonValue = {"type": "string", "enum": list(map(str, scopes))}
    fact_schema = build_strict_schema(
        scope=scope_schema,
        entity=_STRING_SCHEMA,
        key=_STRING_SCHEMA,
        text=_STRING_SCHEMA,
        date=_STRING_SCHEMA,
    )
    schema = build_strict_schema(facts={"type": "array", "items": fact_schema})

    async def request_statements(max_prompt_bytes: int) -> list[Statement]:
        remaining_bytes, texts = (
            get_remaining_bytes(max_prompt_bytes, build_messages(request="", answer="")),
            (claimed_step.full_request, answer),
        )
        byte_limits = allocate_fair_shares(
            list(map(count_bytes, texts)), min(remaining_bytes, MAX_INPUT_BYTES)
        )
        request, shortened_answer = map(truncate_with_marker, texts, byte_limits, strict=True)
        prompt = Prompt(build_messages(request=request, answer=shortened_answer), schema=schema)
        return await ask_until_valid(
            ctx, "facts", Role.MEMORY, prompt, partial(_parse_statements, scopes)
        )

    try:
        return (
            await retry_with_smaller_prompt(
                ctx.resources.gateway.get_max_prompt_bytes(Role.MEMORY), request_statements
            )
            if scopes
            else []
        )
    except Outage as outage:  # The session's answer is blocked until this step ends.
        outage.retry_timeout_seconds = min(
            outage.retry_timeout_seconds, config.memory.timeout_seconds
        )
        raise


def _parse_statements(scopes: Sequence[FactScope], text: str) -> list[Statement]:
    """Parse the model's reply. Statements with the same slot are both valid, so they are merged."""
    statements_by_slot: dict[object, Statement] = {}
    for statement in (
        candidate
        for candidate in parse_json_reply(_ExtractedFacts, text).facts
        if candidate.scope in scopes
    ):
        existing = statements_by_slot.setdefault(statement.replacement_key, statement)
        if statement.text not in existing.text:
            if len(merged_text := f"{existing.text} {statement.text}") > MAX_FACT_CHARS:
                raise CortexError("Give each fact a key of its own.", code="output_invalid")
            statements_by_slot[statement.replacement_key] = existing.model_copy(
                update={"text": merged_text}
            )
    return list(statements_by_slot.values())


async def _embed_pending_facts(db: Database, ctx: StepContext, model: str) -> None:
    claimed_step, user_id = ctx.claimed_step, ctx.claimed_step.user_id
    if not (
        selection := ctx.journal.get_decision(journal_key := f"lacking/{model}", MemoryStepOutput)
    ):
        fact_ids = await retry_while_unavailable(
            partial(vector_queries.find_unembedded_facts, db, user_id, model, EMBEDDING_BATCH_SIZE)
        )
        if not fact_ids:
            return
        await ctx.journal.record_decision(
            journal_key, selection := MemoryStepOutput(facts=fact_ids)
        )
    stored_facts = await retry_while_unavailable(
        partial(facts.fetch_facts, db, user_id, selection.facts)
    )
    texts_by_id = dict.fromkeys(selection.facts, "(erased)") | {
        fact.id: fact.search_text for fact in stored_facts
    }
    timeout_seconds = ctx.resources.config.memory.timeout_seconds / 2
    vectors = await embed_texts(ctx, model, list(texts_by_id.values()), timeout_seconds)

    async def write_vectors(tx: Connection) -> list[str]:
        await vector_queries.insert_vectors(
            tx, user_id, model, dict(zip(texts_by_id, vectors, strict=True))
        )
        return []

    await retry_while_unavailable(
        partial(capture_queries.write_once, db, claimed_step, "embedded", write_vectors)
    )
