"""Opens the streams to an MCP server: stdio, streamable HTTP or SSE, with auth and TLS."""

import asyncio
import logging
import os
import re
import shutil
import sysconfig
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from aiohttp import ClientConnectorError, ConnectionTimeoutError
from httpx_aiohttp.httpx2 import Httpx2AiohttpClient
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from cortex_worker.base.errors import ConfigError
from cortex_worker.base.text import MAX_OUTPUT_CHARS
from cortex_worker.config.tool_servers import ToolServer
from cortex_worker.tools.credentials import Credentials

log = logging.getLogger(__name__)
# These errors prove that a request was never sent. ConnectError does not, because the transport
# raises it for any lost connection.
CONNECT_ERRORS = (ClientConnectorError, ConnectionTimeoutError)
_STACK_TRACE_LINE_PATTERN = re.compile(r"\s|Traceback \(")
OnResponse = Callable[[httpx2.Response], Awaitable[None]]


class TransportFactory:
    def __init__(self, name: str, config: ToolServer) -> None:
        """Raises ConfigError for a missing secret, certificate or command."""
        self._name, self._config = name, config
        self.stderr_tail = ""  # Often explains why a server failed to start.
        self._credentials = Credentials(f"tool server '{name}'", config)
        self._auth = self._credentials.build_auth(str(config.url))
        self.command = _resolve_command(name, config) if config.command else None

    def _log_stderr(self, pipe_fd: int) -> None:
        stderr_lines: deque[str] = deque(maxlen=4)  # Node's last line is only its version.
        with os.fdopen(pipe_fd, errors="replace") as lines:
            for line in filter(None, map(str.rstrip, lines)):
                if not _STACK_TRACE_LINE_PATTERN.match(line):
                    stderr_lines.append(line[:300])
                    self.stderr_tail = " | ".join(stderr_lines)
                log.info("%s: %s", self._name, line)

    @asynccontextmanager
    async def open_streams(self, on_response: OnResponse) -> AsyncIterator[Any]:
        config, url = self._config, str(self._config.url)

        def create_http_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            # httpx2's default pool scans every connection for each request.
            return Httpx2AiohttpClient(
                headers=self._credentials.headers,
                auth=self._auth,
                verify=self._credentials.verify,
                timeout=httpx2.Timeout(None, connect=config.connection.timeout_seconds),
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
                event_hooks={"response": [on_response]},
            )

        if self.command:
            # The server gets a minimal environment and `env`, and none of the worker's secrets.
            server_parameters = StdioServerParameters(
                command=self.command, args=[*config.args], env=config.env, cwd=config.working_dir
            )
            read_fd, write_fd = os.pipe()
            stderr_thread = threading.Thread(target=self._log_stderr, args=[read_fd], daemon=True)
            stderr_thread.start()
            try:
                with os.fdopen(write_fd, "w") as stderr:
                    async with stdio_client(server_parameters, stderr) as streams:
                        yield streams
            finally:
                # Lets it finish `stderr_tail`.
                await asyncio.to_thread(stderr_thread.join, 0.5)
        elif config.is_legacy_sse:
            async with sse_client(
                url, httpx_client_factory=create_http_client, max_sse_event_size=MAX_OUTPUT_CHARS
            ) as streams:
                yield streams
        else:
            async with (
                create_http_client() as http_client,
                streamable_http_client(
                    url,
                    http_client=http_client,
                    keep_open_on_network_error=True,
                    max_sse_event_size=MAX_OUTPUT_CHARS,
                ) as streams,
            ):
                yield streams


def _resolve_command(name: str, config: ToolServer) -> str:
    """Find the command on PATH or in this Python's scripts directory, which needs no activation."""
    command = str(config.command)
    executable = config.working_dir / command if "/" in command else command
    search_path = config.env.get("PATH") or os.getenv("PATH", "")
    resolved_path = shutil.which(
        str(executable), path=os.pathsep.join([search_path, sysconfig.get_path("scripts")])
    )
    if not resolved_path:
        raise ConfigError(f"Tool server '{name}': the command '{command}' was not found.")
    return resolved_path
