"""The `agent`, `ant_colony` and `validation` sections: identity and request processing."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from cortex_worker.base.text import Label
from cortex_worker.config.section import PositiveCount, Seconds, Section, build_field_error
from cortex_worker.config.skills import Skills
from cortex_worker.models.identity import build_agent_id
from cortex_worker.models.states import InteractionMode


class IntentGate(Section):
    enabled: bool = True
    """In interactive mode, the planner may reply to small talk, or ask a clarifying question."""
    max_questions: int = Field(default=2, ge=0, le=10)


class CapabilityScout(Section):
    enabled: bool = True
    """Lists the tools for the planner, and selects the relevant tools for a task that has many."""
    max_tools: int = Field(default=40, ge=2, le=120)
    """Maximum tools in one prompt."""
    timeout_seconds: Seconds = 5
    """How long planning waits for a worker to first list a server's tools."""


class Steering(Section):
    enabled: bool = False
    """A task that loops or nears a limit gets one change of plan, and then must wrap up."""
    stale_turns: PositiveCount = 3
    """The number of consecutive turns without new information that counts as a loop."""
    replan_at: float = Field(default=0.7, gt=0, le=1)
    """The fraction of the time limit or session budget at which a task changes its plan."""
    wrap_up_at: float = Field(default=0.85, gt=0, le=1)
    """The fraction of the time limit or session budget at which a task must wrap up."""

    @model_validator(mode="after")
    def _validate_thresholds(self) -> Self:
        if "replan_at" in self.model_fields_set and self.replan_at > self.wrap_up_at:
            raise build_field_error(
                f"`replan_at` ({self.replan_at:g}) must not exceed "
                f"`wrap_up_at` ({self.wrap_up_at:g})",
                "replan_at",
            )
        return self


class Compaction(Section):
    enabled: bool = True
    """The helper model summarizes the older turns of a long ReAct loop."""
    after_tokens: int = Field(default=32_000, ge=1000, le=10_000_000)
    """Compaction starts when the turns reach this many tokens, or fill the context window."""


class Acceptance(Section):
    enabled: bool = False
    """The planner defines acceptance criteria. An answer that misses one fails validation."""
    max_extra_tasks: int = Field(default=5, ge=0, le=100)
    """Maximum tasks in the single extra wave that may be added to meet the criteria."""


class Time(Section):
    default_max_wait_seconds: Seconds = 1800
    """Session timeout. Counts only the time during which a step of the session is running."""
    default_task_timeout_seconds: Seconds = 400
    """Timeout for one attempt of a task, unless its task type sets `timeout_seconds`."""
    answer_timeout_seconds: Seconds = 3 * 86_400
    """How long a question waits for a person's answer."""


class Concurrency(Section):
    max_concurrent_sessions: PositiveCount | None = None
    """Maximum running sessions. Further sessions are queued. If unset, worker capacity is the only
    limit."""
    max_concurrent_sessions_per_user: PositiveCount | None = None
    max_parallel_tasks: PositiveCount = 10
    """Maximum tasks of one session that run in parallel."""
    max_tasks_per_session: PositiveCount = 100
    """Maximum tasks in a plan. A larger plan is rejected."""
    max_items_per_task: PositiveCount = 10_000
    """Maximum items in a `for_each` list. A longer list is rejected."""


class Agent(Section):
    name: Label
    """The name that identifies the agent to other agents and in the ledger."""
    description: str
    """The agent's purpose. The planning and synthesis prompts include it."""
    instructions: str = ""
    """Added to the prompts for planning, for each task and for the answer."""
    handoffs: tuple[Label, ...] = ()
    """The agents of the team that this agent's tasks may delegate to, each through a tool."""
    synthesise: bool = True
    """A model writes the answer. If false, the answer is the output of the final tasks."""
    synthesis_guidance: str = ""
    """Added to the prompt that writes the answer, to set its tone, length or language."""
    interaction_mode: InteractionMode = InteractionMode.INTERACTIVE
    """`rpc` never asks a person: `ask_user` is unavailable, and calls that need approval are
    denied."""
    execution_mode: Literal["planned", "static"] = "planned"
    """`planned` lets a model plan the tasks. `static` runs each task type once, with no planner."""
    skills: Skills = ()
    """Instructions that a task loads on demand, as names under skills/ or as paths."""
    a2a: bool = False
    """The API also serves the agent over A2A. Requires the extra `a2a`."""
    time: Time = Time()
    concurrency: Concurrency = Concurrency()
    intent_gate: IntentGate = IntentGate()
    capability_scout: CapabilityScout = CapabilityScout()
    steering: Steering = Steering()
    compaction: Compaction = Compaction()
    acceptance: Acceptance = Acceptance()

    @property
    def principal_id(self) -> str:
        return build_agent_id(self.name)

    @property
    def slug(self) -> str:
        """The agent's name in a form that is valid for a tool, a skill or a package."""
        return self.principal_id.removeprefix("agent:")


class AntColony(Section):
    enabled: bool = False
    """Lets users and tasks create ants: specialist agents with a subset of this agent's tools."""
    max_ants_per_user: PositiveCount = 100
    """Maximum ants that one user has created and not stopped."""


class Validation(Section):
    enabled: bool = True
    threshold: float = Field(default=0.75, ge=0.6, le=1)
    """The lowest score that passes, from 0.6 to 1. An answer that scores lower is rewritten."""
    max_remediation_attempts: int = Field(default=2, ge=0, le=10)
    """Maximum rewrites of an answer; none with `synthesise: false`. The best answer is kept."""
    weights_intent_match: float = Field(default=0.5, ge=0)
    """The weight of intent match in the composite score. The three weights must sum to 1."""
    weights_completeness: float = Field(default=0.3, ge=0)
    weights_coherence: float = Field(default=0.2, ge=0)

    @property
    def weights(self) -> tuple[float, float, float]:
        return self.weights_intent_match, self.weights_completeness, self.weights_coherence

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not math.isclose(sum(self.weights), 1):
            raise build_field_error(f"the three weights add up to {sum(self.weights):g}, not 1")
        return self
