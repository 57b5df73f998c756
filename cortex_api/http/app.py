"""Builds the FastAPI application, with its routes and middleware."""

import logging
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as Connection

from cortex_api.http.auth import PUBLIC_PATHS, AuthMiddleware
from cortex_api.http.errors import add_error_handlers
from cortex_api.http.routes import (
    agents,
    batches,
    console,
    fleet,
    learning,
    memory,
    reports,
    schedules,
    sessions,
)
from cortex_api.statuses import ErrorBody
from cortex_worker.admin.tokens import Authenticator
from cortex_worker.engine import Engine
from cortex_worker.models.identity import ANONYMOUS_ACTOR, Actor, Scope

log = logging.getLogger("cortex_api.requests")


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        start_time, status = time.monotonic(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(connection, receive, send_and_record_status)
        finally:
            actor = connection.get("state", {}).get("actor", ANONYMOUS_ACTOR)
            is_probe = actor is ANONYMOUS_ACTOR and status < 400
            method, path = connection.get("method"), connection.get("path", "")[:300]
            fields = {
                "method": method,
                "path": path,
                "status": status,
                "duration_ms": round(1000 * (time.monotonic() - start_time), 1),
                "actor": actor.name,
                "user_id": None if actor is ANONYMOUS_ACTOR else actor.user_id,
                "client": (connection.get("client") or [None])[0],
            }
            level = logging.DEBUG if is_probe else logging.INFO
            log.log(level, "%s %r %d", method, path, status, extra={"fields": fields})


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the bearer security scheme. FastAPI cannot infer it from the middleware."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, methods in document["paths"].items():
            for operation in methods.values():
                operation["security"] = [] if path in PUBLIC_PATHS else [{"token": []}]
        return document


def create_app(
    engine: Engine, service_tokens: Mapping[str, frozenset[Scope]], local_actor: Actor | None = None
) -> FastAPI:
    """Build the app.

    With `local_actor`, a loopback request without credentials acts as that actor.
    """
    app = _Api(
        title="Cortex Worker",
        version=version("cortex-worker"),
        docs_url=None,  # Both pages load their scripts from another host.
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}},
        # Operation ids are public. A route whose function name differs from its id sets `name`.
        generate_unique_id_function=lambda route: route.name,
        telemetry={
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "exclude": lambda request: request.get("method") == "GET",  # Probes and polling.
        },
    )
    app.state.engine = engine
    route_modules = (
        sessions,
        agents,
        batches,
        schedules,
        learning,
        memory,
        reports,
        fleet,
        console,
    )
    for route_module in route_modules:
        app.include_router(route_module.router, prefix="/v1")
    app.include_router(schedules.cron_router, prefix="/v1")
    app.include_router(fleet.unversioned_router)
    if engine.config.ui.enabled:
        console.add_console(app, engine.config.ui)
    add_error_handlers(app)
    app.add_middleware(
        AuthMiddleware,
        authenticator=Authenticator(engine, service_tokens),
        max_file_bytes=engine.config.file_input.max_bytes,
        local_actor=local_actor,
    )
    if engine.config.api.log_requests:
        app.add_middleware(RequestLogMiddleware)
    return app
