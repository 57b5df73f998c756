"""Workarounds for gaps in the MCP SDK. Each has a test that fails without it."""

import json
from collections.abc import Callable
from typing import Any, Self

from mcp.client.streamable_http import StreamableHTTPTransport
from mcp_types import jsonrpc_message_adapter
from pydantic import ValidationError

from cortex_worker.base.internals import require_attributes
from cortex_worker.base.text import replace_lone_surrogates, to_json

require_attributes(jsonrpc_message_adapter, "validate_json")
require_attributes(StreamableHTTPTransport(""), "_consume_modern_cancellation", "_in_flight_posts")


class CloseNotifyingStream:
    """Calls `on_close` when the SDK closes its write stream, its only sign of a disconnect."""

    def __init__(self, stream: Any, on_close: Callable[[], None]) -> None:
        self.send, self.aclose = stream.send, stream.aclose
        self._on_close = on_close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._on_close()
        await self.aclose()


_parse_strictly = jsonrpc_message_adapter.validate_json


def _parse_leniently(data: str | bytes, **options: Any) -> Any:
    """Parse a message, repairing any unpaired surrogate.

    A JavaScript server sends one when it truncates text inside an emoji. The SDK would drop that
    reply, although the tool has run.
    """
    try:
        return _parse_strictly(data, **options)
    except ValidationError as error:
        try:
            repaired_json = replace_lone_surrogates(to_json(json.loads(data)))
        except ValueError:
            raise error from None
        return _parse_strictly(repaired_json, **options)


_original_consume_cancellation = StreamableHTTPTransport._consume_modern_cancellation


def _consume_cancellation(transport: StreamableHTTPTransport, session_message: Any) -> bool:
    """Close the HTTP request of a cancelled call.

    Before revision 2026-07-28, the SDK leaves the request open. A server need never answer it, so
    each timeout would leak a connection.
    """
    message = session_message.message
    is_cancellation = getattr(message, "method", None) == "notifications/cancelled"
    if is_cancellation and (post := transport._in_flight_posts.get(message.params["requestId"])):
        post.scope.cancel()
    return _original_consume_cancellation(transport, session_message)


jsonrpc_message_adapter.validate_json = _parse_leniently  # type: ignore[method-assign,assignment]
StreamableHTTPTransport._consume_modern_cancellation = _consume_cancellation  # type: ignore[method-assign,assignment]
