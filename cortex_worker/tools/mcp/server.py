"""A worker's client for one MCP server. It connects on first use, and reconnects as needed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, MCPError
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types import CONNECTION_CLOSED, PARSE_ERROR
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from cortex_worker.base.deadline import Deadline
from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.config.tool_servers import ToolServer, matches_tool_pattern
from cortex_worker.models.calls import Form, InputNeeded, ToolResult
from cortex_worker.tools.errors import is_credential_error, iterate_causes
from cortex_worker.tools.mcp.connection import Exchange, McpConnection
from cortex_worker.tools.mcp.delivery import is_connect_failure, is_outcome_unknown
from cortex_worker.tools.mcp.results import build_form_response, convert_call_result
from cortex_worker.tools.mcp.transports import TransportFactory
from cortex_worker.tools.spec import (
    DELEGATION_CHAIN,
    IDEMPOTENCY_KEY,
    Tool,
    ToolCall,
    UnansweredCall,
)

LISTING_TTL_SECONDS = 60
MAX_PAGES = 10_000
STARTUP_FAILURE_RETRY_SECONDS = 3


class _ConnectionLost(UnansweredCall):
    """The connection or a proxy failed during a request that is safe to repeat."""


class McpServerClient:
    def __init__(self, name: str, config: ToolServer) -> None:
        self.name, self._config = name, config
        self._transport_factory = TransportFactory(name, config)
        self._connection: McpConnection | None = None
        self._connections: set[McpConnection] = set()
        self._listing_task: asyncio.Task[list[Tool]] | None = None
        self._listing_expires_at = 0.0
        self._has_answered = False

    async def list_tools(self) -> list[Tool]:
        """Return the server's tools.

        Concurrent callers share one request, including its failure.
        """
        listing_task = self._listing_task
        if listing_task is None or (
            listing_task.done() and time.monotonic() > self._listing_expires_at
        ):
            listing_task = self._listing_task = asyncio.create_task(self._fetch_tools())
            listing_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return listing_task.result() if listing_task.done() else await asyncio.shield(listing_task)

    async def _fetch_tools(self) -> list[Tool]:
        try:
            async with asyncio.timeout(2 * self._config.connection.timeout_seconds):
                tools = await self._send_request(Exchange(), self._read_pages, is_repeatable=True)
        except (TimeoutError, UnansweredCall, MCPError, ValidationError) as error:
            raise self._build_outage(
                f"listing its tools failed ({_describe_error(error)})"
            ) from error
        self._listing_expires_at = time.monotonic() + LISTING_TTL_SECONDS
        return tools

    async def _read_pages(self, client: Client) -> list[Tool]:
        tools_by_name: dict[str, Tool] = {}
        seen_cursors: set[str | None] = set()
        cursor = None
        # Only since revision 2026-07-28 is an empty cursor not the end.
        is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        while cursor not in seen_cursors and len(seen_cursors) < MAX_PAGES:
            seen_cursors.add(cursor)
            page = await client.list_tools(cursor=cursor)
            tools_by_name |= {tool.name: self._convert_tool(tool) for tool in page.tools}
            cursor = page.next_cursor if is_modern else page.next_cursor or None
        return list(tools_by_name.values())

    def _convert_tool(self, mcp_tool: Any) -> Tool:
        hints, meta = mcp_tool.annotations, mcp_tool.meta or {}
        is_idempotent = hints and (hints.read_only_hint or hints.idempotent_hint)
        # A tool that supports the idempotency key runs once, however often it is called.
        is_repeatable = bool(is_idempotent or meta.get(IDEMPOTENCY_KEY))
        return Tool(
            self.name,
            mcp_tool.name,
            mcp_tool.description or "",
            mcp_tool.input_schema,
            is_repeatable or matches_tool_pattern(mcp_tool.name, self._config.idempotent_tools),
            self._config.permissions.get_permission(mcp_tool.name),
            is_agent=bool(meta.get(DELEGATION_CHAIN)),
        )

    async def call_tool(self, call: ToolCall) -> ToolResult | InputNeeded:
        deadline, timeout_seconds = Deadline(), self._config.connection.read_timeout_seconds

        async def ask_form(form: Form) -> str | None:
            with deadline.pause_timeout():
                return await call.ask_form(form)

        async def send_call(client: Client) -> ToolResult | InputNeeded:
            responses: Any = {
                key: build_form_response(answer) for key, answer in (call.answers or {}).items()
            }
            meta: Any = {IDEMPOTENCY_KEY: call.idempotency_key}
            meta |= {DELEGATION_CHAIN: list(call.delegation_chain)} if call.tool.is_agent else {}
            async with deadline.enforce_timeout(timeout_seconds):
                result = await client.session.call_tool(
                    call.tool.name,
                    call.arguments,
                    input_responses=responses or None,
                    request_state=call.state,
                    meta=meta,
                    allow_input_required=True,
                )
            return convert_call_result(result)

        if not call.tool.is_repeatable:
            await self._verify_session()
        try:
            return await self._send_request(
                Exchange(call.caller_id, ask_form), send_call, call.tool.is_repeatable
            )
        except TimeoutError:
            raise UnansweredCall(
                f"The tool {call.tool} did not answer in {timeout_seconds:g} s."
            ) from None
        except (MCPError, ValidationError) as error:
            if isinstance(error, MCPError) and error.code != PARSE_ERROR:
                return ToolResult(text=error.message, is_error=True)
            raise UnansweredCall(
                f"The answer of the tool {call.tool} could not be read."
            ) from error

    async def _verify_session(self) -> None:
        """Ping an open HTTP session, and reconnect if the server no longer has it.

        Many servers answer an unknown session id with HTTP 400 instead of the specified 404. For
        a non-idempotent call, 400 would leave the outcome unknown; a ping is safe to repeat.
        """
        if (
            self._connection is None
            or self._connection.is_retired
            or not self._connection.has_session_id
        ):
            return
        exchange = Exchange()
        try:
            async with asyncio.timeout(self._config.connection.timeout_seconds):
                await self._send_request(
                    exchange, lambda client: client.session.send_ping(), is_repeatable=True
                )
        except Outage:
            raise
        except (TimeoutError, CortexError, MCPError, ValidationError) as error:
            # Any other failure may only mean that the server does not support ping.
            if exchange.status in (502, 504):
                raise self._classify_connection_error(error, exchange) from error

    async def _send_request[T](
        self, exchange: Exchange, send: Callable[[Client], Awaitable[T]], is_repeatable: bool
    ) -> T:
        """Call `send`, and retry once on a new connection if the connection or session was lost."""
        try:
            return await self._send_request_once(
                exchange, send, is_repeatable, is_first_attempt=True
            )
        except _ConnectionLost, SessionNotFoundError:
            pass
        return await self._send_request_once(exchange, send, is_repeatable, is_first_attempt=False)

    async def _send_request_once[T](
        self,
        exchange: Exchange,
        send: Callable[[Client], Awaitable[T]],
        is_repeatable: bool,
        is_first_attempt: bool,
    ) -> T:
        connection = self._get_connection()
        try:
            client = await connection.wait_for_client()
        except Exception as error:
            raise self._classify_connection_error(error, connection.handshake) from error
        exchange.status, exchange.was_accepted, self._has_answered = None, False, True
        try:
            with connection.track_exchange(exchange):
                return await send(client)
        except (MCPError, OAuthError) as error:
            status = exchange.status or 200
            if isinstance(error, ConnectionClosedError) and not error.__cause__:
                connection.close_when_idle()  # With a cause, only this one HTTP request has failed.
            if not is_repeatable and is_outcome_unknown(error, exchange):
                # Later calls then wait at the handshake while the server is unavailable.
                if status >= 400:
                    connection.close_when_idle()
                reason = f"HTTP {status}: " * (status >= 300) + _describe_error(error)
                message = f"Tool server '{self.name}' did not confirm a call ({reason})."
                raise UnansweredCall(message) from error
            has_session = client.protocol_version not in MODERN_PROTOCOL_VERSIONS
            # Servers use either status.
            is_session_lost = has_session and status in (400, 404)
            if is_first_attempt and (
                is_session_lost if is_repeatable else isinstance(error, SessionNotFoundError)
            ):
                connection.close_when_idle()
                raise SessionNotFoundError(CONNECTION_CLOSED, str(error)) from error
            is_refused = is_connect_failure(error)
            if is_refused or isinstance(error, OAuthError) or status in (401, 403, 429, 503):
                raise self._classify_connection_error(error, exchange) from error
            if isinstance(error, ConnectionClosedError) or status >= 500:
                raise _ConnectionLost(
                    f"Tool server '{self.name}' was lost during a call."
                ) from error
            raise

    def _get_connection(self) -> McpConnection:
        if self._connection is None or self._connection.is_retired:
            connection = self._connection = McpConnection(
                self._transport_factory, self._config.connection.timeout_seconds
            )
            self._connections.add(connection)
            connection.owner_task.add_done_callback(lambda _: self._connections.discard(connection))
        return self._connection

    def _classify_connection_error(self, error: BaseException, exchange: Exchange) -> CortexError:
        causes, status = list(iterate_causes(error)), exchange.status or 200
        reason = f"it returned HTTP {status}" if status >= 400 else _describe_error(causes[-1])
        if status in (401, 403) or is_credential_error(error):
            message = f"Tool server '{self.name}': {reason}. Check its `auth` and `tls`."
            return CortexError(message, code="tool_server_refused")
        # The full path, because it may resolve to an unintended Python.
        command = self._transport_factory.command
        if command and any(isinstance(cause, ConnectionClosedError) for cause in causes):
            return self._build_outage(
                f"{command} exited during startup", is_startup_failure=not self._has_answered
            )
        return self._build_outage(reason, retry_after=exchange.retry_after)

    def _build_outage(
        self, reason: str, is_startup_failure: bool = False, retry_after: float = 0
    ) -> Outage:
        """Build the Outage for `reason`.

        Retrying seldom fixes a command that has never worked, so a startup failure gets a short
        retry timeout unless `retry_for_seconds` is set.
        """
        connection_config = self._config.connection
        should_fail_fast = (
            is_startup_failure and "retry_for_seconds" not in connection_config.model_fields_set
        )
        stderr_note = (
            f" Last stderr output: {self._transport_factory.stderr_tail}"
            if self._transport_factory.stderr_tail
            else ""
        )
        return Outage(
            f"Tool server '{self.name}' is unavailable: {reason}.{stderr_note}",
            code="tool_server_unavailable",
            retry_timeout_seconds=STARTUP_FAILURE_RETRY_SECONDS
            if should_fail_fast
            else connection_config.retry_for_seconds,
            retry_after=retry_after,
        )

    async def close(self) -> None:
        if self._listing_task:
            self._listing_task.cancel()
        for connection in self._connections:
            connection.close()
        await asyncio.gather(
            *(connection.owner_task for connection in self._connections), return_exceptions=True
        )


def _describe_error(error: BaseException) -> str:
    return str(error).rstrip(".") or type(error).__name__
