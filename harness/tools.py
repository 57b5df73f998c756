"""A scripted MCP server over streamable HTTP, which can simulate the faults of real servers."""

import secrets
import time
from dataclasses import dataclass, field

from aiohttp import web

from harness.web import ResponseScript, WebServer


def build_tool_definition(name, read_only=True, schema=None):
    schema = schema or {"type": "object", "properties": {"key": {"type": "string"}}}
    return {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": read_only}}


@dataclass
class RecordedToolCall:
    name: str
    arguments: dict
    meta: dict
    received_at: float = field(default_factory=time.time)


class ScriptedToolServer(ResponseScript):
    """Responses are scripted by tool name. `read` is read-only, and `send` has a side effect."""

    def __init__(self, tls=None):
        super().__init__()
        self.tools = [build_tool_definition("read"), build_tool_definition("send", read_only=False)]
        self.calls, self.sessions = [], set()
        self.get_tools_page = lambda cursor: {"tools": self.tools}
        self.intercept = None  # Optional hook whose response replaces the server's.
        self.server = WebServer(self._handle_request, tls)
        self.config = {"url": f"{self.server.url}/mcp"}

    def get_calls(self, name):
        return [call for call in self.calls if call.name == name]

    async def _handle_request(self, request):
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        method, params = message.get("method"), message.get("params") or {}

        def build_response(headers=None, **body):
            return web.json_response(
                {"jsonrpc": "2.0", "id": message["id"]} | body, headers=headers
            )

        if method == "initialize":
            self.sessions.add(session_id := secrets.token_hex())
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "stand-in", "version": "0"}
            return build_response({"Mcp-Session-Id": session_id}, result=result)
        if (session_id := request.headers.get("Mcp-Session-Id")) not in self.sessions:
            return web.Response(status=404 if session_id else 400)
        if method == "tools/list":
            return build_response(result=self.get_tools_page(params.get("cursor")))
        if method != "tools/call":
            return web.Response(status=202)
        call = RecordedToolCall(params["name"], params.get("arguments"), params.get("_meta"))
        self.calls.append(call)
        scripted_response = await self.resolve_response(
            call, [call.name], f"{call.name} gave {call.arguments}"
        )
        if isinstance(scripted_response, web.Response):
            return scripted_response
        if isinstance(scripted_response, str):
            scripted_response = {"content": [{"type": "text", "text": scripted_response}]}
        return build_response(result=scripted_response)
