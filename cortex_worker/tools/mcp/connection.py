"""One connection to an MCP server, opened and closed by a dedicated task as the SDK requires."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import MCP_SESSION_ID
from mcp_types import ElicitationCapability, ElicitResult, FormElicitationCapability

from cortex_worker.http_client.retry_after import parse_retry_after
from cortex_worker.models.calls import Form
from cortex_worker.tools.mcp.results import build_form_response, parse_form
from cortex_worker.tools.mcp.sdk_patches import CloseNotifyingStream
from cortex_worker.tools.mcp.transports import TransportFactory

log = logging.getLogger(__name__)
AskForm = Callable[[Form], Awaitable[str | None]]


@dataclass(eq=False)
class Exchange:
    """The state of one request.

    The SDK exposes neither the HTTP response nor the call that an elicitation belongs to.
    """

    caller_id: object = None
    ask_form: AskForm | None = None
    status: int | None = None
    retry_after: float = 0
    # A 2xx response was seen. A later `status` is of a stream resumption or an elicitation reply.
    was_accepted: bool = False


# Over streamable HTTP, the SDK handles a response in the context of the request's sender.
_current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class McpConnection:
    def __init__(self, transport_factory: TransportFactory, timeout_seconds: float) -> None:
        self.handshake = Exchange()
        self._client_future: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._client_future.add_done_callback(
            lambda future: future.cancelled() or future.exception()
        )
        self._exchanges: set[Exchange] = set()
        self._close_event = asyncio.Event()
        self.is_retired = False
        self.has_session_id = False
        self.owner_task = asyncio.create_task(
            self._run_connection(transport_factory, timeout_seconds), context=Context()
        )

    async def wait_for_client(self) -> Client:
        return await asyncio.shield(self._client_future)

    @contextmanager
    def track_exchange(self, exchange: Exchange) -> Iterator[None]:
        self._exchanges.add(exchange)
        token = _current_exchange.set(exchange)
        try:
            yield
        finally:
            _current_exchange.reset(token)
            self._exchanges.remove(exchange)
            if self.is_retired:
                self.close_when_idle()

    def close_when_idle(self) -> None:
        """Accept no new requests, and close after the in-flight requests have ended."""
        self.is_retired = True
        if not self._exchanges:
            self._close_event.set()

    def close(self) -> None:
        self._close_event.set()
        if not self._client_future.done():
            self.owner_task.cancel()

    async def _run_connection(
        self, transport_factory: TransportFactory, timeout_seconds: float
    ) -> None:
        _current_exchange.set(self.handshake)

        @asynccontextmanager
        async def open_transport() -> AsyncIterator[Any]:
            async with transport_factory.open_streams(self._record_response) as (
                read_stream,
                write_stream,
            ):
                yield read_stream, CloseNotifyingStream(write_stream, self.close_when_idle)

        client = Client(
            open_transport(),
            cache=None,
            validate_tool_results=False,  # The tool has run, so its result is kept either way.
            elicitation_callback=self._handle_elicitation,
            elicitation_capabilities=ElicitationCapability(form=FormElicitationCapability()),
        )
        try:
            async with asyncio.timeout(timeout_seconds) as handshake_timeout, client:
                handshake_timeout.reschedule(None)
                self._client_future.set_result(client)
                await self._close_event.wait()
        except Exception as error:  # noqa: BLE001 - It is raised in `wait_for_client`.
            log.debug("An MCP connection ended: %r", error)
            if not self._client_future.done():
                self._client_future.set_exception(error)
        finally:
            self.is_retired = True
            self._client_future.cancel()

    async def _record_response(self, response: httpx2.Response) -> None:
        self.has_session_id |= MCP_SESSION_ID in response.headers
        if exchange := _current_exchange.get():
            exchange.status = response.status_code
            exchange.was_accepted |= response.is_success
            exchange.retry_after = parse_retry_after(response.headers) if response.is_error else 0

    async def _handle_elicitation(self, context: Any, params: Any) -> ElicitResult:
        """Relay an elicitation to the call that caused it.

        If that call is ambiguous, cancel the elicitation, so that it never reaches the wrong user.
        """
        exchange = _current_exchange.get()
        candidates = {exchange} if exchange in self._exchanges else self._exchanges
        callbacks_by_caller = {
            candidate.caller_id: candidate.ask_form
            for candidate in candidates
            if candidate and candidate.ask_form
        }
        if len(callbacks_by_caller) != 1:
            log.warning("A tool server's question was dropped: several tasks were calling it.")
            return build_form_response(None)
        [ask_form] = callbacks_by_caller.values()
        return build_form_response(await ask_form(parse_form(params)))
