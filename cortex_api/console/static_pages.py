"""Serves static pages with a Content Security Policy that blocks resources from other hosts."""

from pathlib import Path

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope as Connection

STATIC_DIRECTORY = Path(__file__).with_name("static")
_CSP_DIRECTIVES = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no Trusted Types policy allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
SECURITY_HEADERS = {
    "Content-Security-Policy": "; ".join(_CSP_DIRECTIVES),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    # Revalidated by ETag on every request, so an upgrade never mixes versions.
    "Cache-Control": "no-cache",
}


class StaticPages(StaticFiles):
    """Serves `directory`, falling back to the console's files, such as base.css and dom.js."""

    def __init__(self, directory: Path = STATIC_DIRECTORY) -> None:
        super().__init__(directory=directory, html=True)
        self.all_directories.append(STATIC_DIRECTORY)

    async def get_response(self, path: str, scope: Connection) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(SECURITY_HEADERS)
        return response
