"""Decides whether a failed MCP call may have run its tool.

A proxy can return any 4xx or 5xx status after it has delivered the request. So a status counts as
proof only where the MCP specification assigns it to a check that precedes the tool's execution.
"""

import mcp_types
from mcp import MCPError
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from cortex_worker.tools.errors import iterate_causes
from cortex_worker.tools.mcp.connection import Exchange
from cortex_worker.tools.mcp.transports import CONNECT_ERRORS

# The server rejected the request itself, before dispatching it.
_REJECTION_CODES = (
    mcp_types.METHOD_NOT_FOUND,
    mcp_types.INVALID_PARAMS,
    mcp_types.HEADER_MISMATCH,
    mcp_types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    mcp_types.UNSUPPORTED_PROTOCOL_VERSION,
)
# The SDK and MCP gateways report a missing or unreadable response with these.
_NO_RESPONSE_CODES = (
    mcp_types.CONNECTION_CLOSED,
    mcp_types.REQUEST_TIMEOUT,
    mcp_types.PARSE_ERROR,
    mcp_types.INVALID_REQUEST,
)


def is_connect_failure(error: BaseException) -> bool:
    return any(isinstance(cause, CONNECT_ERRORS) for cause in iterate_causes(error))


def is_outcome_unknown(error: MCPError | OAuthError, exchange: Exchange) -> bool:
    """Return False only if the call was not delivered, or if `error` is the server's own reply."""
    if isinstance(error, OAuthError):
        return exchange.was_accepted
    status = exchange.status or 200
    if not exchange.was_accepted and (
        is_connect_failure(error)
        or status in (401, 403)
        or isinstance(error, SessionNotFoundError)  # HTTP 404 for a request with a session id.
    ):
        return False
    if isinstance(error, ConnectionClosedError) or status == 429 or status >= 500:
        return True
    if status >= 300:
        return error.code not in _REJECTION_CODES
    return error.code in _NO_RESPONSE_CODES
