"""Builds each agent's model gateway, tools and handlers, from the worker's own config only."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from cortex_worker.agents.context import AgentResources
from cortex_worker.config.functions import EventLoop, add_import_path, load_function, require_extra
from cortex_worker.config.redaction import Redactor
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.gateway import Gateway
from cortex_worker.ratelimit.counters import CounterStore
from cortex_worker.tools.functions import create_function_tool
from cortex_worker.tools.mcp.pool import ToolPool
lazy from cortex_worker.a2a_client.client import RemoteAgentClient


@asynccontextmanager
async def open_resources(
    config: CortexConfig,
    redact: Redactor,
    counter_store: CounterStore,
    caller_loops: Mapping[str, EventLoop] = {},
) -> AsyncIterator[AgentResources]:
    """Yield the lead agent's resources, which include those of its team.

    Raise ConfigError for a missing key, handler or command, before the worker consumes a message.
    """
    team: dict[str, AgentResources] = {}
    async with AsyncExitStack() as stack:
        remotes = {}
        for name, remote in config.remote_agents.items():
            require_extra("a2a", "a2a")

            remotes[name] = await stack.enter_async_context(
                aclosing(RemoteAgentClient(name, remote))
            )

        async def open_agent_resources(
            config: CortexConfig, lead: AgentResources | None
        ) -> AgentResources:
            gateway = Gateway(config, counter_store, lead.gateway if lead else None)
            await stack.enter_async_context(aclosing(gateway))
            tools = ToolPool(config.tool_servers, lead.tools if lead else None)
            await stack.enter_async_context(aclosing(tools))
            handlers = {
                task_type.name: load_function(task_type.handler, config.directory)
                for task_type in config.task_types
                if task_type.handler
            }
            functions = {
                task_type.name: [
                    create_function_tool(load_function(reference, config.directory), "python")
                    for reference in task_type.tools
                ]
                for task_type in config.task_types
            }
            await gateway.prepare_transports()
            return AgentResources(
                config, gateway, tools, handlers, functions, redact, caller_loops, team, remotes
            )

        lead = await open_agent_resources(config, None)
        for name, member_config in config.team.items():
            add_import_path(config.directory)  # For code that the team shares.
            team[name] = await open_agent_resources(member_config, lead)
        yield lead
