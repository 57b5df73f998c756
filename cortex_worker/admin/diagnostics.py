"""Describes a config, and checks the dependencies of a worker without calling a model."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from cortex_worker import builtin_tools
from cortex_worker.agents.context import AgentResources
from cortex_worker.agents.tasks.tool_calls import find_tool
from cortex_worker.base.cron import iterate_due_times
from cortex_worker.base.errors import ConfigError, CortexError, Unavailable
from cortex_worker.base.templates import map_strings
from cortex_worker.config.functions import get_function_name
from cortex_worker.config.redaction import Redactor
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.skills import Skill
from cortex_worker.db.schema import require_current_schema
from cortex_worker.engine import FLEET, Engine
from cortex_worker.llm.catalogue import TokenUsage, look_up_models
from cortex_worker.llm.providers import find_endpoint_error, get_key_variable
from cortex_worker.models.plan import compute_waves
from cortex_worker.models.sessions import Submission
from cortex_worker.schedules.config_sync import find_differences
from cortex_worker.schedules.definitions import build_scheduled_run, validate_budget_and_schedules
from cortex_worker.sessions.admission import count_demand
from cortex_worker.sessions.queries import admission_queue, workers
from cortex_worker.tools.mcp.pool import ToolPool

_MANIFEST_TASK_TYPE_FIELDS = {
    "name",
    "description",
    "capability_hint",
    "output_format",
    "output_schema",
    "depends_on",
    "for_each",
    "mandatory",
}


class ModelDescription(BaseModel):
    name: str
    provider: str
    model: str
    key_variable: str | None
    key_is_set: bool
    context_window: int
    input_price: float | None  # In dollars per million tokens.
    output_price: float | None
    error: str | None  # The reason that a worker rejects the model's endpoint.


class ToolDescription(BaseModel):
    """A tool, or the error that prevented listing the tools of `server`."""

    server: str
    tool: str | None = None
    description: str = ""
    permission: str | None = None
    repeatable: bool = False
    error: str | None = None


def build_manifest(config: CortexConfig) -> dict[str, Any]:
    return config.agent.model_dump(
        mode="json", include={"name", "description", "execution_mode"}
    ) | {
        "skills": {skill.name: skill.description for skill in config.agent.skills},
        "task_types": [
            task_type.model_dump(mode="json", include=_MANIFEST_TASK_TYPE_FIELDS)
            for task_type in config.task_types
        ],
        "tool_servers": {
            name: server.model_dump(mode="json", include={"description", "capability_hints"})
            for name, server in config.tool_servers.items()
        },
        "file_input": config.file_input.model_dump(mode="json"),
        "agents": [build_manifest(member) for member in config.team.values()],
    }


def dump_redacted_config(config: CortexConfig, redact: Redactor) -> Any:
    return map_strings(config.model_dump(mode="json", exclude_none=True), redact)


def describe_models(config: CortexConfig) -> list[ModelDescription]:
    model_configs, descriptions = config.llm_access.models, []
    for name, model_info in look_up_models(model_configs).items():
        model, variable_name = model_configs[name], get_key_variable(model_configs[name])
        costs = (model_info.compute_cost(tokens) for tokens in (TokenUsage(1, 0), TokenUsage(0, 1)))
        input_price, output_price = (cost and round(cost * 1e6, 6) for cost in costs)
        error = find_endpoint_error(model)
        descriptions.append(
            ModelDescription(
                name=name,
                provider=model.provider,
                model=model.model,
                key_variable=variable_name,
                key_is_set=bool(os.environ.get(variable_name or "", "").strip()),
                context_window=model_info.context_window,
                input_price=input_price,
                output_price=output_price,
                error=error.message if error else None,
            )
        )
    return descriptions


async def describe_tools(config: CortexConfig, redact: Redactor) -> list[ToolDescription]:
    descriptions: list[ToolDescription] = []
    async with aclosing(ToolPool(config.tool_servers)) as pool:
        for server in config.tool_servers:
            try:
                descriptions += (
                    ToolDescription(tool=tool.name, **tool._asdict())
                    for tool in await pool.list_tools([server])
                )
            except CortexError as error:
                descriptions.append(ToolDescription(server=server, error=redact(str(error))))
    return descriptions


class Check(BaseModel):
    subject: str
    ok: bool
    detail: str
    mend: str | None = None  # How to fix the failure, if `detail` does not say.

    @property
    def line(self) -> str:
        fix_hint = f"\n    {self.mend}" if self.mend else ""
        return f"{'✓' if self.ok else '✗'} {self.subject}: {self.detail}{fix_hint}"


class DryRun(BaseModel):
    checks: list[Check]
    execution_mode: str
    waves: list[list[str]]  # Task type names.
    depends_on: dict[str, tuple[str, ...]]
    routes_to: list[str]  # The team's members, if the agent only routes requests.

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def _describe_server_usage(server: str, tool_count: int, config: CortexConfig) -> str:
    """Return the server's tool count, and the task types or team members that use it.

    A configured server may be unused: a capability hint such as `web_search` bypasses it silently.
    """
    task_types = () if config.is_router else config.task_types
    consumer_names = ", ".join(
        task_type.name for task_type in task_types if server in config.get_server_names(task_type)
    )
    consumer_names = consumer_names or ", ".join(
        name for name, member in config.team.items() if server in member.tool_servers
    )
    unused_text = "no task type. Name it in a type's `tool_servers`"
    return f"{tool_count} tool{'s' * (tool_count != 1)}, for {consumer_names or unused_text}"


def _check_skill(skill: Skill) -> Check:
    front_matter, file_count = skill.front_matter, len(skill.files)
    details = (
        f"{file_count} file{'s' * (file_count > 1)} in {skill.directory}",
        f"its name is the directory's name, not '{front_matter.name}'"
        if front_matter.name != skill.name
        else None,
        front_matter.compatibility and f"requires: {front_matter.compatibility}",
        "`allowed-tools` is ignored" if front_matter.allowed_tools else None,
    )
    return Check(subject=f"skill {skill.name}", ok=True, detail="; ".join(filter(None, details)))


async def _check_agent_resources(resources: AgentResources) -> list[Check]:
    config = resources.config
    checks = [
        Check(subject=f"model {name}", ok=True, detail=f"{model.provider}/{model.model}")
        for name, model in config.llm_access.models.items()
    ]
    checks += map(_check_skill, config.agent.skills)
    for name in config.tool_servers:
        try:
            is_ok, detail = (
                True,
                _describe_server_usage(name, len(await resources.tools.list_tools([name])), config),
            )
        except CortexError as error:
            is_ok, detail = False, resources.redact(str(error))
        fix_hint = None if is_ok else f"Start it, or correct `tool_servers.{name}`."
        checks.append(Check(subject=f"tool server {name}", ok=is_ok, detail=detail, mend=fix_hint))
    are_servers_reachable = all(check.ok for check in checks)
    for task_type in config.task_types:
        subject = f"task type {task_type.name}"
        if task_type.handler:
            checks.append(
                Check(
                    subject=subject,
                    ok=True,
                    detail=f"handler {get_function_name(task_type.handler)}",
                )
            )
        elif hint := config.get_builtin_capability(task_type):
            try:
                await builtin_tools.require_capability(hint)
                is_ok, detail = True, f"built-in {hint}"
            except CortexError as error:
                is_ok, detail = False, str(error)
            checks.append(Check(subject=subject, ok=is_ok, detail=detail))
        elif task_type.tool and are_servers_reachable:
            try:
                tool = find_tool(
                    [
                        *resources.functions[task_type.name],
                        *await resources.tools.list_tools(config.get_server_names(task_type)),
                    ],
                    task_type.tool,
                )
                is_ok, detail = tool.permission != "deny", f"tool {tool} ({tool.permission})"
            except CortexError as error:
                is_ok, detail = False, str(error)
            checks.append(Check(subject=subject, ok=is_ok, detail=detail))
    return checks


async def _check_remote_agent(resources: AgentResources, name: str) -> Check:
    subject = f"remote agent {name}"
    try:
        await resources.remotes[name].ensure_client()
    except CortexError as error:
        fix_hint = f"Start it, or correct `remote_agents.{name}`."
        return Check(subject=subject, ok=False, detail=resources.redact(str(error)), mend=fix_hint)
    return Check(subject=subject, ok=True, detail="agent card fetched")


async def check_agent(resources: AgentResources) -> DryRun:
    """Check the agent, its team, remote agents and schedules.

    API keys and handlers were already resolved when `resources` was built.
    """
    config, checks = resources.config, await _check_agent_resources(resources)
    for name, member in resources.team.items():
        checks += (
            check.model_copy(update={"subject": f"{name}: {check.subject}"})
            for check in await _check_agent_resources(member)
        )
    checks += [await _check_remote_agent(resources, name) for name in resources.remotes]
    for name, schedule in config.schedules.items():
        due_time = next(iterate_due_times(schedule.cron, schedule.timezone, time.time()))
        try:
            config.require_agent_config(schedule.agent)
            run = await build_scheduled_run(name, schedule, schedule.batch, due_time)
            items_text = "" if isinstance(run, Submission) else f", with {len(run[1]):,} items"
            is_ok, detail = (
                True,
                f"next at {schedule.build_placeholder_values(due_time)['scheduled_for']}"
                f"{items_text}",
            )
        except CortexError as error:
            is_ok, detail = False, str(error)
        checks.append(Check(subject=f"schedule {name}", ok=is_ok, detail=detail))
    graph = {name: task_type.depends_on for name, task_type in config.task_types_by_name.items()}
    wave_by_type = compute_waves(graph)
    return DryRun(
        checks=checks,
        execution_mode=config.agent.execution_mode,
        waves=[
            [type_name for type_name in graph if wave_by_type[type_name] == wave]
            for wave in range(max(wave_by_type.values()) + 1)
        ],
        depends_on=graph,
        routes_to=list(config.team) if config.is_router else [],
    )


async def check_installation(engine: Engine) -> AsyncIterator[Check]:
    """Check the config, database, schedules, Redis and queues. `check_agent` checks the rest."""
    try:
        validate_budget_and_schedules(engine)
    except CortexError as error:
        yield Check(subject="config", ok=False, detail=str(error))
    yield (database_check := await _check_database(engine))
    if database_check.ok:
        for check in await _check_schedules(engine):
            yield check
    if engine.owner == FLEET:
        yield await _check_redis(engine)
        if database_check.ok:
            async for check in _check_queues(engine):
                yield check


async def _check_database(engine: Engine) -> Check:
    try:
        await require_current_schema(engine.db)
    except Unavailable as error:
        fix_hint = "Start PostgreSQL, or correct CORTEX_DATABASE_URL."
        return Check(subject="database", ok=False, detail=str(error), mend=fix_hint)
    except ConfigError as error:
        return Check(subject="database", ok=False, detail=str(error))
    return Check(
        subject="database", ok=True, detail=f"at revision {await engine.db.fetch_revision()}"
    )


async def _check_schedules(engine: Engine) -> list[Check]:
    try:
        differences = await find_differences(engine.db, engine.config)
    except CortexError as error:
        return [Check(subject="schedules", ok=False, detail=str(error))]
    return [
        Check(subject=f"schedule {difference.name}", ok=False, detail=difference.message)
        for difference in differences
    ]


async def _check_redis(engine: Engine) -> Check:
    try:
        policy = await engine.pubsub.fetch_eviction_policy()
    except Unavailable as error:
        fix_hint = "Start Redis, or correct CORTEX_REDIS_URL."
        return Check(subject="Redis", ok=False, detail=str(error), mend=fix_hint)
    if policy in (None, "noeviction"):
        return Check(subject="Redis", ok=True, detail=f"eviction policy: {policy or 'unknown'}")
    detail = f"With the eviction policy {policy}, Redis may drop messages and rate limit counters."
    return Check(
        subject="Redis", ok=False, detail=detail, mend="Set `maxmemory-policy noeviction`."
    )


async def _check_queues(engine: Engine) -> AsyncIterator[Check]:
    live_workers = await workers.fetch_accepting_workers(engine.db, engine.owner)
    steps_by_queue = (await admission_queue.fetch_load(engine.db, engine.owner)).steps_by_queue
    for queue in sorted({*engine.config.queues, *steps_by_queue}):
        queue_workers = [worker for worker in live_workers if queue in worker.queues]
        slot_count = sum(worker.concurrency for worker in queue_workers)
        queue_demand = await count_demand(engine, queue)
        fix_hint = f"Unless it is scaled to zero: cortex worker --queues {queue}"
        yield Check(
            subject=f"queue {queue}",
            ok=bool(queue_workers),
            detail=f"workers: {len(queue_workers)}, slots: {slot_count}, demand: {queue_demand}",
            mend=None if queue_workers else fix_hint,
        )
