"""Checks a request's token, rate, scope and size before any of its body is read."""

import re
from base64 import b64decode
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as Connection

from cortex_api.http.errors import build_body_too_large_error, build_error_response
from cortex_api.http.routes.console import is_console_path
from cortex_worker.admin.tokens import Authenticator
from cortex_worker.base.errors import CortexError, Forbidden
from cortex_worker.models.batches import MAX_BATCH_BYTES
from cortex_worker.models.identity import ANONYMOUS_ACTOR, Actor, Scope


async def authenticate_request(
    request: HTTPConnection, authenticator: Authenticator, local_actor: Actor | None
) -> Actor:
    """Return the request's actor. A loopback request without credentials gets `local_actor`."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        _require_same_origin(request)
        return await authenticator.authenticate_login(_decode_basic_credentials(credentials))
    if local_actor and not scheme and _is_local(request):
        _require_same_origin(request)
        return local_actor
    return await authenticator.authenticate_token(
        credentials.strip() if scheme.lower() == "bearer" else ""
    )


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


def _decode_basic_credentials(credentials: str) -> str:
    with suppress(ValueError):
        return b64decode(credentials).decode()
    return ""


def _is_local(request: HTTPConnection) -> bool:
    """Return whether both the client address and the Host header are loopback.

    The header is checked to prevent DNS rebinding: any site can resolve its own name to 127.0.0.1.
    """
    with suppress(ValueError):
        hostname = urlsplit(f"//{request.headers.get('host', '')}").hostname
        return is_loopback(hostname) and is_loopback(request.client and request.client.host)
    return False


def _require_same_origin(request: HTTPConnection) -> None:
    """Reject a cross-origin request, to prevent cross-site request forgery.

    Unlike a bearer token, Basic credentials and loopback access apply to requests that another site
    makes a browser send.
    """
    fetch_site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if fetch_site:
        is_cross_origin = fetch_site not in ("same-origin", "none")
    else:  # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        is_cross_origin = bool(origin) and str(origin).partition("://")[2] != request.headers.get(
            "host"
        )
    if is_cross_origin:
        raise Forbidden("A request from another site needs a token.")


MAX_BODY_BYTES = 16 * 2**20
PUBLIC_PATHS = {"/v1/health", "/v1/ready", "/openapi.json"}
A2A_PATH, AG_UI_PATH, AGENT_CARD_PATH = "/a2a", "/ag-ui", "/.well-known/agent-card.json"
_AGENT_CARD_PATTERN = re.compile(rf"({A2A_PATH}(/[^/]+)?)?{re.escape(AGENT_CARD_PATH)}")
_FILE_UPLOAD_PATTERN = re.compile(rf"/v1/sessions|({A2A_PATH}|{AG_UI_PATH})(/[^/]+)?")
_MONITORING_PATHS = ("/metrics", "/v1/scaling", "/v1/workers")
_BATCH_UPLOAD_PATHS = ("/v1/batches", "/v1/batches/upload", "/v1/batches/preview")


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        max_file_bytes: int = 0,
        local_actor: Actor | None = None,
    ) -> None:
        self._body_limits = dict.fromkeys(_BATCH_UPLOAD_PATHS, MAX_BATCH_BYTES)
        # Files are base64-encoded.
        self._file_upload_limit = MAX_BODY_BYTES + max_file_bytes * 4 // 3
        self._app, self._authenticator, self._local_actor = app, authenticator, local_actor

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        app = self._app
        if connection["type"] == "http":
            path = connection["path"].removeprefix(connection.get("root_path", ""))
            default_limit = (
                self._file_upload_limit if _FILE_UPLOAD_PATTERN.fullmatch(path) else MAX_BODY_BYTES
            )
            max_body_bytes = self._body_limits.get(path, default_limit)
            app = RequestBodyLimitMiddleware(app, max_body_size=max_body_bytes)
            connection.setdefault("state", {})["actor"] = ANONYMOUS_ACTOR
            try:
                if not (
                    path in PUBLIC_PATHS
                    or is_console_path(path)
                    or _AGENT_CARD_PATTERN.fullmatch(path)
                ):
                    await self._check_request(connection, path, max_body_bytes)
            except CortexError as error:
                app = build_error_response(error)
        await app(connection, receive, send)

    async def _check_request(self, connection: Connection, path: str, max_body_bytes: int) -> None:
        request = HTTPConnection(connection)
        actor = await authenticate_request(request, self._authenticator, self._local_actor)
        connection["state"]["actor"] = actor
        await self._authenticator.count_request(actor)
        if not (path in _MONITORING_PATHS and Scope.MONITOR in actor.scopes):
            is_read_only = connection["method"] in ("GET", "HEAD") or path == "/v1/markdown"
            # Every A2A call is a POST, so its route checks the scope that the method needs.
            is_read_only |= path.startswith(A2A_PATH) and Scope.READ in actor.scopes
            actor.require_scope(Scope.READ if is_read_only else Scope.WRITE)
        if int(request.headers.get("content-length", 0)) > max_body_bytes:
            raise build_body_too_large_error(max_body_bytes)
