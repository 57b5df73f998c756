import sys
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import pytest

from cortex_worker.config.tool_servers import ToolServer
from cortex_worker.tools.mcp.pool import ToolPool
from cortex_worker.tools.spec import ToolCall
from harness.servers import (
    ManagedProcess,
    NotInstalledError,
    find_program,
    find_unused_port,
    is_port_open,
)
from harness.waiting import wait_until
from tests.conftest import call_or_skip

TEST_DIRECTORY = Path(__file__).parent
STDIO_CONFIG = {"command": sys.executable, "args": [str(TEST_DIRECTORY / "stdio_server.py")]}


class NamedToolPool(ToolPool):
    async def list_tool_names(self, server="kit"):
        return [tool.name for tool in await self.list_tools([server])]

    async def call_tool_by_name(self, name, server="kit", /, **arguments):
        [tool] = (tool for tool in await self.list_tools([server]) if tool.name == name)
        return await self.execute_call(ToolCall(tool, arguments, "key", object(), ask_form=None))


@pytest.fixture
async def open_pool():
    async with AsyncExitStack() as stack:

        async def open_pool(kit_config, **other_configs):
            configs = {
                name: ToolServer(**settings)
                for name, settings in {"kit": kit_config, **other_configs}.items()
            }
            return await stack.enter_async_context(aclosing(NamedToolPool(configs)))

        yield open_pool


class EverythingServer:
    """The MCP reference server, `server-everything` from npm."""

    def __init__(self, transport):
        script = (
            TEST_DIRECTORY / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
        )
        if not script.exists():
            raise NotInstalledError("server-everything is not installed; it needs npm")
        self.command, self.port, self.process = (
            [find_program("node"), script, transport],
            find_unused_port(),
            None,
        )
        self.config = {"command": self.command[0], "args": [str(script)]}
        if transport != "stdio":
            # The server has no bind address option, so loopback.cjs binds it to loopback.
            self.command[1:1] = ["--require", TEST_DIRECTORY / "loopback.cjs"]
            path = "sse" if transport == "sse" else "mcp"
            self.config = {"transport": "sse", "url": f"http://127.0.0.1:{self.port}/{path}"}
            self.start()

    def start(self):
        self.process = ManagedProcess(self.command, env={"PORT": str(self.port)})
        wait_until(lambda: is_port_open(self.port))

    def stop(self):
        if self.process:
            self.process.kill_group()


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
def everything_server(request):
    server = call_or_skip(lambda: EverythingServer(request.param))
    yield server
    server.stop()
