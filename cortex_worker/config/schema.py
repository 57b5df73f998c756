"""`CortexConfig`, the root model of cortex.yaml."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.text import Name, suggest_name
from cortex_worker.config.agent import Agent, AntColony, Validation
from cortex_worker.config.capabilities import (
    BUILTIN_CAPABILITIES,
    CodeSandbox,
    FileInput,
    Web,
    WorkspaceBash,
)
from cortex_worker.config.cross_validation import validate_sections
from cortex_worker.config.installation import (
    Api,
    Budgets,
    History,
    Redis,
    Sqlite,
    Storage,
    Ui,
    Webhooks,
)
from cortex_worker.config.learning import Blueprints, Learning
from cortex_worker.config.memory import Memory
from cortex_worker.config.models import LlmAccess
from cortex_worker.config.schedules import ScheduleConfig
from cortex_worker.config.section import LocalPath, Section
from cortex_worker.config.task_types import TaskType
from cortex_worker.config.tool_servers import RemoteAgent, ToolServer
from cortex_worker.models.plan import (
    DEFAULT_QUEUE,
    ExecutionPlan,
    Plan,
    PlanTask,
    ValidatedTask,
    check_plan,
)
from cortex_worker.models.schedules import ScheduleName
from cortex_worker.models.teams import AntSpec

DEFAULT_TASK_TYPE = TaskType(name="answer", description="Do a part of the request")


class CortexConfig(Section):
    agent: Agent
    """The agent's identity, and how it processes a request."""
    agents: LocalPath | None = None
    """A directory of additional agents. Each subdirectory has a cortex.yaml or an AGENTS.md."""
    remote_agents: dict[Name, RemoteAgent] = {}
    """Remote agents that the team may delegate to over A2A. Requires the extra `a2a`."""
    llm_access: LlmAccess = LlmAccess()
    """The models that plan, run the tasks and write the answer."""
    tool_servers: dict[Name, ToolServer] = {}
    """MCP servers, whose tools the tasks may call."""
    task_types: tuple[TaskType, ...] = Field(default=(DEFAULT_TASK_TYPE,), min_length=1)
    """The task types that a plan may use."""
    validation: Validation = Validation()
    """A model scores each answer before the answer is returned."""
    storage: Storage = Field(default={}, validate_default=True)
    """Where data is stored when PostgreSQL is not configured."""
    sqlite: Sqlite = Sqlite()
    """The embedded database."""
    redis: Redis = Redis()
    """The fleet's Redis broker, as an alternative to CORTEX_REDIS_URL."""
    history: History = History()
    """Thread history, and the retention and encryption of stored data."""
    schedules: dict[ScheduleName, ScheduleConfig] = {}
    """Requests and batches that run on a cron schedule."""
    budget: Budgets = Budgets()
    """Spending limits, beyond which no model call starts. `tokens` and `usd` are per session."""
    webhooks: Webhooks = Webhooks()
    """HTTP requests that notify another system when a session or a batch ends."""
    api: Api = Api()
    """Rate limits, logging and protocols of the HTTP API."""
    ui: Ui = Ui()
    """The web console, and who may sign in."""
    file_input: FileInput = FileInput()
    """Limits on the files attached to a request."""
    web: Web = Web()
    """Network access for tasks that search the web and fetch pages."""
    code_sandbox: CodeSandbox = CodeSandbox()
    """The sandbox in which tasks run model-generated code."""
    workspace_bash: WorkspaceBash = WorkspaceBash()
    """A workspace directory that tasks may read and, with approval, modify."""
    learning: Learning = Learning()
    """Learned task types, each restricted to the tools that high-scoring sessions used."""
    blueprint: Blueprints = Blueprints()
    """Lessons that are added to a task type's prompt."""
    memory: Memory = Memory()
    """Facts that are captured from a user's sessions, and recalled in later sessions."""
    ant_colony: AntColony = AntColony()
    """Specialist agents (ants) that are created at run time from a description."""

    _directory: Path = PrivateAttr()
    _root_directory: Path = PrivateAttr()
    _team: dict[str, CortexConfig] = PrivateAttr(default_factory=dict)

    @property
    def directory(self) -> Path:
        """The base directory for relative paths and for importing handlers."""
        return self._directory

    @property
    def root_directory(self) -> Path:
        """The directory of the team's main config."""
        return self._root_directory

    @property
    def team(self) -> dict[str, CortexConfig]:
        """The configs of the agents that this agent leads, by name."""
        return self._team

    @property
    def agent_configs(self) -> list[CortexConfig]:
        return [self, *self.team.values()]

    def require_agent_config(self, agent_name: str | None) -> CortexConfig:
        agent_names = [config.agent.name for config in self.agent_configs]
        if agent_name and agent_name not in agent_names:
            message = f"No agent is named '{agent_name}'; {suggest_name(agent_name, agent_names)}"
            raise InvalidRequest(message, code="unknown_agent")
        return self.get_agent_config(agent_name)

    def get_agent_config(self, agent_name: str | None) -> CortexConfig:
        """Return the config for a stored session's agent, or the lead's if it left the team."""
        return self.team.get(agent_name, self) if agent_name else self

    @property
    def is_router(self) -> bool:
        """Whether this agent is a lead with no tasks, which routes each request to a member."""
        has_own_tasks = "task_types" in self.model_fields_set or self.agent.handoffs
        return not has_own_tasks and bool(self.team)

    def build_ant_config(self, ant: AntSpec) -> CortexConfig:
        instructions = f"{self.agent.instructions}\n\n{ant.description}".strip()
        agent_updates = {"name": ant.name, "description": "", "instructions": instructions}
        agent = self.agent.model_copy(update=agent_updates | {"synthesise": False})
        return self.model_copy(update={"agent": agent, "ant_colony": AntColony()})

    def copy_with_updates(
        self, get_updates: Callable[[CortexConfig], dict[str, Any]]
    ) -> CortexConfig:
        """Copy this config and its members' configs, replacing the sections from `get_updates`."""
        copy = self.model_copy(update=get_updates(self))
        copy._team = {
            name: member.copy_with_updates(get_updates) for name, member in self.team.items()
        }
        return copy

    @cached_property
    def task_types_by_name(self) -> dict[str, TaskType]:
        return {task_type.name: task_type for task_type in self.task_types}

    @cached_property
    def blueprint_type_names(self) -> frozenset[str]:
        """The names of the task types that store lessons."""
        return frozenset(
            task_type.name
            for task_type in self.task_types
            if task_type.is_react
            and (self.blueprint.enabled if task_type.blueprint is None else task_type.blueprint)
        )

    @property
    def is_learning_enabled(self) -> bool:
        return self.learning.enabled or bool(
            self.blueprint_type_names and self.blueprint.auto_update
        )

    @property
    def queues(self) -> list[str]:
        task_types = (task_type for config in self.agent_configs for task_type in config.task_types)
        return sorted({DEFAULT_QUEUE, *(task_type.queue for task_type in task_types)})

    def check_plan(self, plan: Plan) -> ExecutionPlan:
        return check_plan(
            plan, self.task_types_by_name, self.agent.concurrency.max_tasks_per_session
        )

    @cached_property
    def static_plan(self) -> ExecutionPlan | None:
        if self.agent.execution_mode != "static":
            return None
        tasks = (
            PlanTask(
                id=task_type.name,
                type=task_type.name,
                instruction=task_type.description,
                depends_on=task_type.depends_on,
            )
            for task_type in self.task_types
        )
        return self.check_plan(Plan(tasks=tuple(tasks)))

    def build_ant_plan(self, ant: AntSpec) -> ExecutionPlan:
        """Build the single-task plan of `ant`. The task type's `depends_on` is ignored."""
        react_type_names = [task_type.name for task_type in self.task_types if task_type.is_react]
        if (type_name := ant.type or next(iter(react_type_names), "")) not in react_type_names:
            hint = suggest_name(type_name, react_type_names)
            raise InvalidRequest(f"An ant requires a task type that runs a model; {hint}")
        task_fields = {"id": "answer", "type": type_name, "instruction": "Answer the request."}
        task = ValidatedTask(
            **task_fields, wave=0, mandatory=True, queue=self.task_types_by_name[type_name].queue
        )
        return ExecutionPlan(tasks=(task,))

    def get_server_names(self, task_type: TaskType) -> tuple[str, ...]:
        if task_type.tool_servers is not None:
            return task_type.tool_servers
        hint = task_type.capability_hint
        return tuple(
            name
            for name, server in self.tool_servers.items()
            if hint == "auto" or hint in server.capability_hints
        )

    def get_builtin_capability(self, task_type: TaskType) -> str | None:
        """Return the task type's `capability_hint` if a built-in capability serves it.

        A tool server with the same hint takes precedence.
        """
        hint = task_type.capability_hint
        has_matching_server = any(
            hint in self.tool_servers[name].capability_hints
            for name in self.get_server_names(task_type)
        )
        return (
            hint
            if hint in BUILTIN_CAPABILITIES
            and not (has_matching_server or task_type.tool_servers or task_type.handler)
            else None
        )

    @model_validator(mode="after")
    def _validate_sections(self, info: ValidationInfo) -> Self:
        self._directory = (info.context or {}).get("folder") or Path.cwd()
        self._root_directory = (info.context or {}).get("root") or self._directory
        validate_sections(self)
        return self
