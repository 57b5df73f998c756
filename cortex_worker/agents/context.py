"""The resources and context of a claimed step, and helpers for making model calls in it."""

# Without this, a dataclass evaluates its annotations, which would resolve the lazy imports.
from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cortex_worker.agents.journal import Journal, StoredCallJournal, get_stored_reply
from cortex_worker.agents.store import AgentStore
from cortex_worker.agents.tool_catalogue import ToolCatalogue
from cortex_worker.base.deadline import Deadline
from cortex_worker.base.errors import Outage
from cortex_worker.config.functions import EventLoop
from cortex_worker.config.redaction import Redactor
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, ContextExceeded, Prompt, Role
from cortex_worker.models.calls import JournalNote, Reply
from cortex_worker.models.questions import Question
from cortex_worker.models.records import ClaimedStep, Step
from cortex_worker.models.states import InteractionMode, StepKind
from cortex_worker.models.suspensions import HumanInputRequired, StepSuspended
from cortex_worker.tools.mcp.pool import ToolPool
from cortex_worker.tools.spec import Tool
lazy from cortex_worker.a2a_client.client import RemoteAgentClient

_SMALL_PROMPT_BYTES = 32_000
MAX_IN_CALL_QUESTION_SECONDS = 300


@dataclass(frozen=True)
class AgentResources:
    """The resources that all steps of one agent share on one worker."""

    config: CortexConfig
    gateway: Gateway
    tools: ToolPool
    handlers: dict[str, Callable[..., Any]]
    functions: dict[str, list[Tool]]  # Keyed by task type, like `handlers`.
    redact: Redactor
    caller_loops: Mapping[str, EventLoop]
    team: Mapping[str, AgentResources]  # The resources of every agent except the lead.
    remotes: Mapping[str, RemoteAgentClient]
    catalogue: ToolCatalogue = field(default_factory=ToolCatalogue)

    def select_for_step(self, claimed_step: ClaimedStep) -> AgentResources:
        """Return the resources of the step's agent, or the lead's if it is not in `team`."""
        resources = self.team.get(claimed_step.agent, self) if claimed_step.agent else self
        return (
            replace(resources, config=resources.config.build_ant_config(ant))
            if (ant := claimed_step.state.ant)
            else resources
        )


@dataclass
class StepContext:
    resources: AgentResources
    claimed_step: ClaimedStep
    journal: Journal
    store: AgentStore
    deadline: Deadline
    # In-flight calls that may have a side effect, keyed by journal key.
    effects_in_flight: dict[str, str] = field(default_factory=dict)
    memory: str = ""  # The session's recalled facts, formatted for a prompt.

    @property
    def step(self) -> Step:
        return self.claimed_step.step

    @property
    def is_interactive(self) -> bool:
        return self.claimed_step.state.interaction_mode is InteractionMode.INTERACTIVE

    @property
    def caller_loop(self) -> EventLoop | None:
        return self.resources.caller_loops.get(self.claimed_step.root_session_id)

    @property
    def delegation_chain(self) -> tuple[str, ...]:
        principal = self.claimed_step.principal
        return (
            *principal.delegation_chain,
            principal.principal_id,
            self.resources.config.agent.principal_id,
        )

    def get_replayed_reply(self, key: str) -> Reply | None:
        return get_stored_reply(self.journal, key)

    async def ask_model(
        self, key: str, role: Role, prompt: Prompt, provider: str | None = None
    ) -> Reply:
        if reply := self.get_replayed_reply(key):
            return reply
        task_id = self.step.name if self.step.kind is StepKind.TASK else None
        claimed_step = self.claimed_step
        call_journal = StoredCallJournal(self.journal, self.store, key)
        budgets = (
            claimed_step.state.budget,
            claimed_step.batch_budget,
            self.resources.config.budget.per_user_per_day,
        )
        caller = Caller(
            self.step.session_id,
            role,
            task_id,
            is_batch=claimed_step.batch_id is not None,
            pause_deadline=self.deadline.pause_timeout,
            confirm_request=self.store.confirm_claim,
            journal=call_journal,
            budgets=[budget for budget in budgets if budget],
        )
        reply = await self.resources.gateway.send_prompt(caller, prompt, provider)
        await call_journal.select_reply(reply)
        return reply

    def build_stable_id(self, key: str) -> str:
        """Return an id for `key` in this step that is identical on every worker and replay."""
        qualified_key = f"{self.step.session_id}/{self.step.name}/{key}"
        return hashlib.sha256(qualified_key.encode()).hexdigest()[:32]

    def build_question(self, key: str, **fields: Any) -> Question:
        question_id = f"{self.step.session_id}-{self.build_stable_id(key)[:16]}"
        return Question(clarification_id=question_id, task_id=self.step.name, **fields)

    def require_answer(self, question: Question) -> str:
        """Return the journalled answer to `question`, or raise HumanInputRequired."""
        if isinstance(note := self.journal.get(question.clarification_id), JournalNote):
            return note.text
        timeout_seconds = self.resources.config.agent.time.answer_timeout_seconds
        # An external task becomes overdue, and expires only if its type sets `timeout_seconds`.
        if question.kind == "external":
            timeout_seconds = (
                self.resources.config.task_types_by_name[self.step.type].timeout_seconds or 0
            )
        raise HumanInputRequired(question, timeout_seconds or None)

    async def wait_for_answer(self, question: Question) -> str | None:
        """Wait for an answer during an open tool call, when the step cannot be suspended."""
        configured_seconds = self.resources.config.agent.time.answer_timeout_seconds
        timeout_seconds = min(MAX_IN_CALL_QUESTION_SECONDS, configured_seconds)
        with self.deadline.pause_timeout():
            return await self.store.wait_for_answer(question, timeout_seconds)


async def gather_results[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await all `calls` before raising any error, so that no billed reply is discarded."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        # A failure takes precedence over an exception after which the step would run again.
        raise min(errors, key=lambda error: isinstance(error, StepSuspended | Outage))
    return [result for result in results if not isinstance(result, BaseException)]


async def retry_with_smaller_prompt[T](
    max_prompt_bytes: int, attempt: Callable[[int], Awaitable[T]]
) -> T:
    """Call `attempt` with `max_prompt_bytes`, and halve that limit after each ContextExceeded.

    Prompt sizes are estimates, so a model can reject a prompt that is within the limit.
    """
    for _ in range(3):
        try:
            return await attempt(max_prompt_bytes)
        # The prompt may have been far below the limit.
        except ContextExceeded as error:
            max_prompt_bytes = (
                min(
                    max_prompt_bytes,
                    max(error.prompt_bytes or max_prompt_bytes, _SMALL_PROMPT_BYTES),
                )
                // 2
            )
    return await attempt(max_prompt_bytes)
