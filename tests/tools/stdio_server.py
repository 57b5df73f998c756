"""A real stdio MCP server that uses the latest protocol revision and spawns a child process."""

import asyncio
import os
import subprocess
import sys
from typing import Annotated

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from mcp_types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("stdio")
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def pid() -> int:
    return os.getpid()


@server.tool(annotations=READ_ONLY)
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
async def hang() -> None:
    await asyncio.Event().wait()


@server.tool()
def die() -> None:
    os._exit(1)


class Seats(BaseModel):
    seats: int


def elicit_seats() -> Elicit[Seats]:
    return Elicit("How many seats?", Seats)


@server.tool()
def book(order: Annotated[Seats, Resolve(elicit_seats)]) -> str:
    return f"booked {order.seats}"


child_command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
with subprocess.Popen(child_command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
    server.run()
