"""Selects a session's facts once, before its tasks. Every later step receives the same facts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby, zip_longest
from typing import NamedTuple

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.prompting import render_prompt
from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import count_bytes, truncate_to_bytes
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.llm.model import BYTES_PER_TOKEN
from cortex_worker.memory import keyword_search
from cortex_worker.memory.queries import facts
from cortex_worker.memory.vector_search import VectorIndex, embed_texts, report_embedding_error
from cortex_worker.models.memory import Fact, FactScope, MemoryStepOutput
from cortex_worker.models.records import ClaimedStep
from cortex_worker.models.sessions import parse_memory_output
from cortex_worker.models.states import StepKind
from cortex_worker.sessions.queries import outputs

MAX_EARLIER_VALUES = 3
# The request is truncated to this size, because small embedding models accept only 512 tokens.
_MAX_EMBEDDING_INPUT_BYTES = 1500
_EMBEDDING_TIMEOUT_SECONDS = 10
_RANK_FUSION_CONSTANT = 60  # The usual constant of reciprocal rank fusion.
_BYTES_PER_FACT = 60  # A low estimate, used to bound the number of facts to fetch.


class RecallQuery(NamedTuple):
    """The text to search for, and the scopes to search in."""

    user_id: str
    agent: str
    thread_id: str | None
    scopes: Sequence[FactScope]
    text: str
    embedding: tuple[str, str] | None = None  # The model's name, and the text's vector.

    def get_scope_keys(self, *only_scopes: FactScope) -> list[str]:
        scopes = (scope for scope in self.scopes if scope in only_scopes or not only_scopes)
        return [scope.build_partition(self.agent, self.thread_id) for scope in scopes]

    def is_visible(self, fact: Fact) -> bool:
        return fact.scope.build_partition(fact.agent, fact.thread_id) in self.get_scope_keys()


def get_accessible_scopes(ctx: StepContext) -> list[FactScope]:
    claimed_step, configured_scopes = ctx.claimed_step, ctx.resources.config.memory.scopes
    return [
        scope
        for scope in dict.fromkeys(configured_scopes)
        if scope.is_available_to(claimed_step.user_id, claimed_step.thread_id)
    ]


async def recall_facts(
    db: Database, vector_index: VectorIndex, ctx: StepContext
) -> MemoryStepOutput:
    config, claimed_step, error_info = ctx.resources.config, ctx.claimed_step, None
    query = RecallQuery(
        claimed_step.user_id,
        config.agent.name,
        claimed_step.thread_id,
        get_accessible_scopes(ctx),
        claimed_step.request,
    )
    if model := config.llm_access.embedding_model:
        timeout_seconds = min(_EMBEDDING_TIMEOUT_SECONDS, config.memory.timeout_seconds / 2)
        try:
            [vector] = await embed_texts(
                ctx,
                model,
                [truncate_to_bytes(claimed_step.request, _MAX_EMBEDDING_INPUT_BYTES)],
                timeout_seconds,
            )
            query = query._replace(embedding=(model, vector))
        except CortexError as error:
            error_info = await report_embedding_error(
                ctx, "Memory was searched by keyword only.", error
            )
    max_bytes = config.memory.max_tokens * BYTES_PER_TOKEN
    selected = await retry_while_unavailable(
        partial(select_facts, db, vector_index, query, max_bytes)
    )
    return MemoryStepOutput(facts=[fact.id for fact in selected], error=error_info)


async def find_relevant_facts(
    db: Database, vector_index: VectorIndex, query: RecallQuery, limit: int
) -> list[Fact]:
    keyword_matches = await keyword_search.search_facts(
        db, query.user_id, query.get_scope_keys(), query.text, limit
    )
    if not query.embedding:
        return keyword_matches
    nearest_ids = await vector_index.find_nearest(
        query.user_id, query.get_scope_keys(), *query.embedding, limit
    )
    scores: Counter[str] = Counter()
    for fact_ids in (nearest_ids, [fact.id for fact in keyword_matches]):
        scores.update(
            {
                fact_id: 1 / (_RANK_FUSION_CONSTANT + rank)
                for rank, fact_id in enumerate(fact_ids, start=1)
            }
        )
    return await facts.fetch_facts(
        db, query.user_id, [fact_id for fact_id, _ in scores.most_common(limit)]
    )


async def select_facts(
    db: Database, vector_index: VectorIndex, query: RecallQuery, max_bytes: int
) -> list[Fact]:
    """Return facts, each followed by its earlier values, that render to at most `max_bytes`.

    A preference such as "Answer in Portuguese" matches few requests. So the newest facts of the
    thread, the user and the agent get a third of `max_bytes`, plus the bytes that the relevant
    facts leave unused.
    """
    limit, scope_keys = (
        max_bytes // _BYTES_PER_FACT,
        query.get_scope_keys(FactScope.USER, FactScope.AGENT),
    )
    fact_lists = await facts.fetch_newest_facts(
        db, query.user_id, query.thread_id, scope_keys, limit
    )
    newest_facts = [
        fact
        for same_rank_facts in zip_longest(*fact_lists)
        for fact in same_rank_facts
        if fact and query.is_visible(fact)
    ]
    relevant_facts = await find_relevant_facts(db, vector_index, query, limit)
    earlier_values = await facts.fetch_earlier_values(db, relevant_facts, MAX_EARLIER_VALUES)
    selected: dict[str, list[Fact]] = {}
    used_bytes = count_bytes(render_prompt("memory", lines=[""]))
    for candidates, byte_limit in (
        (newest_facts, used_bytes + (max_bytes - used_bytes) // 3),
        (relevant_facts, max_bytes),
        (newest_facts, max_bytes),
    ):
        for fact in (candidate for candidate in candidates if candidate.first_id not in selected):
            for values in ([fact, *earlier_values.get(fact.id, ())], [fact]):
                if (
                    used_bytes + (line_bytes := count_bytes(_format_fact_line(values)) + 1)
                    <= byte_limit
                ):
                    selected[fact.first_id], used_bytes = values, used_bytes + line_bytes
                    break
    return [fact for values in selected.values() for fact in values]


def _format_fact_line(values: Iterable[Fact]) -> str:
    """Format a fact and its earlier values.

    No text can close the enclosing block or start a line.
    """
    fact, *earlier_values = values
    qualifiers = " ".join(str(part) for part in (fact.entity, fact.date) if part)
    line = (
        f"- [{fact.scope}, {fact.key}{qualifiers and ', '}{qualifiers}] {_format_dated_text(fact)}"
    )
    return " Before that: ".join([line, *map(_format_dated_text, earlier_values)]).replace(
        "<", "&lt;"
    )


def _format_dated_text(fact: Fact) -> str:
    return f"{fact.text} (noted {fact.since:%Y-%m-%d})"


async def render_recalled_facts(db: Database, claimed_step: ClaimedStep) -> str:
    """Render the recalled facts for a prompt.

    Every attempt gets the same text, minus erased facts.
    """
    if not (
        claimed_step.state.memory
        and claimed_step.state.memory.should_recall(claimed_step.batch_id, claimed_step.schedule)
    ):
        return ""
    step_names = [StepKind.RECALL.step_name]
    steps = await retry_while_unavailable(
        partial(outputs.fetch_named_steps, db, claimed_step.step.session_id, step_names)
    )
    fact_ids = parse_memory_output(next(iter(steps), None)).facts
    stored_facts = await retry_while_unavailable(
        partial(facts.fetch_facts, db, claimed_step.user_id, fact_ids)
    )
    lines = [
        _format_fact_line(values) for _, values in groupby(stored_facts, lambda fact: fact.first_id)
    ]
    return render_prompt("memory", lines=lines) if lines else ""
