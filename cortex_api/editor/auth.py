"""Authenticates only the browser that first opens the link. An editor user can run commands."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as Connection

from cortex_api.http.errors import build_error_response
from cortex_worker.base.errors import CortexError, Forbidden, Unauthorized

API_PREFIX, LOGIN_PATH = "/api/", "/api/enter"
# Any port is allowed, to support SSH tunnels.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")


class EditorTokens:
    """Exchanges the link token for a session token once, so a link that leaks later is useless."""

    def __init__(self) -> None:
        self.link_token = secrets.token_urlsafe(24)
        self._session_token: str | None = None

    def exchange_link_token(self, link_token: str) -> str:
        if self._session_token or not _tokens_match(link_token, self.link_token):
            raise Unauthorized("This link has been used, or is from an earlier run.")
        self._session_token = secrets.token_urlsafe(32)
        return self._session_token

    def require_session_token(self, session_token: str) -> None:
        if not (self._session_token and _tokens_match(session_token, self._session_token)):
            raise Unauthorized("Open this page with the link that the command printed.")


def _tokens_match(candidate: str, token: str) -> bool:
    return secrets.compare_digest(candidate.encode(), token.encode())


def get_bearer_token(headers: Headers) -> str:
    """Return the token in the Authorization header.

    A cookie is not used, because a browser would also send it to other ports and on cross-site
    requests.
    """
    return headers.get("authorization", "").removeprefix("Bearer ")


class EditorAuthMiddleware:
    def __init__(self, app: ASGIApp, tokens: EditorTokens) -> None:
        self._app, self._tokens = app, tokens

    async def __call__(self, scope: Connection, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._authorize_request(Headers(scope=scope), scope["path"])
        except CortexError as error:
            app = build_error_response(error)
        await app(scope, receive, send)

    def _authorize_request(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):  # Prevents DNS rebinding.
            raise Forbidden("The Host header must be 127.0.0.1 or localhost.")
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            raise Forbidden("The editor rejects cross-origin requests.")
        if path.startswith(API_PREFIX) and path != LOGIN_PATH:
            self._tokens.require_session_token(get_bearer_token(headers))
