"""A worker's MCP servers. Their connections stay open and are shared by all of its tasks."""

import asyncio
from collections.abc import Iterable, Mapping

from cortex_worker.config.tool_servers import ToolServer
from cortex_worker.models.calls import InputNeeded, ToolResult
from cortex_worker.telemetry import traces
from cortex_worker.tools.spec import Tool, ToolCall
lazy from cortex_worker.tools.mcp.server import McpServerClient


def _create_server(name: str, config: ToolServer) -> McpServerClient:
    return McpServerClient(name, config)


class ToolPool:
    def __init__(
        self, configs: Mapping[str, ToolServer], lead_pool: ToolPool | None = None
    ) -> None:
        """Reuse each server of `lead_pool` that has the same name and config."""
        self._configs = configs
        self._servers: dict[str, McpServerClient] = {
            name: lead_pool._servers[name]
            if lead_pool and lead_pool._configs.get(name) == config
            else _create_server(name, config)
            for name, config in configs.items()
        }

    async def list_tools(self, servers: Iterable[str]) -> list[Tool]:
        return [tool for name in servers for tool in await self._servers[name].list_tools()]

    async def execute_call(self, call: ToolCall) -> ToolResult | InputNeeded:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool.name,
            "cortex.tool_server": call.tool.server,
        }
        with traces.start_span(f"execute_tool {call.tool.name}", attributes) as span:
            reply = await (call.tool.run or self._servers[call.tool.server].call_tool)(call)
            traces.mark_span_failed(
                span, "tool_error" if isinstance(reply, ToolResult) and reply.is_error else None
            )
        return reply

    async def aclose(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))
