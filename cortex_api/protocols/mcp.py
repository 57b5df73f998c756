"""The agent as an MCP server, with one tool."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import quote

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import BlobResourceContents, CallToolResult, EmbeddedResource, TextContent
from pydantic import Field
from starlette.types import ASGIApp

from cortex_api.http.app import RequestLogMiddleware
from cortex_api.http.auth import MAX_BODY_BYTES, AuthMiddleware
from cortex_api.protocols.turns import format_session_error
from cortex_worker.admin.tokens import Authenticator
from cortex_worker.base.errors import TOOL_OUTCOME_UNKNOWN, CortexError, convert_validation_errors
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.models.events import StatusEvent
from cortex_worker.models.files import to_base64
from cortex_worker.models.identity import Actor
from cortex_worker.models.sessions import IdempotencyKeyInput, Session, Submission
from cortex_worker.models.states import InteractionMode, SessionStatus
from cortex_worker.services import Services
from cortex_worker.tools.spec import DELEGATION_CHAIN, IDEMPOTENCY_KEY


def create_mcp_server(engine: Engine, anonymous_actor: Actor) -> MCPServer:
    """Create the MCP server. A call without a token runs as `anonymous_actor`."""
    agent = engine.config.agent

    async def ask(
        request: Annotated[str, Field(description="What to do, with all that is needed for it.")],
        context: Context,
        thread_id: Annotated[
            str | None, Field(description="Calls with the same one share a history.")
        ] = None,
    ) -> CallToolResult:
        http_request, meta = (
            context.request_context.request,
            dict(context.request_context.meta or {}),
        )
        actor: Actor = getattr(getattr(http_request, "state", None), "actor", anonymous_actor)
        services = Services(engine, actor)
        try:
            session = await _start_session(services, agent.principal_id, meta, request, thread_id)
            return await _build_tool_result(
                services, await _wait_for_session(services, session, context)
            )
        except CortexError as error:
            return CallToolResult(
                content=[TextContent(text=f"{error.code}: {error}")], is_error=True
            )

    logging_state = logging.root.handlers[:], logging.root.level
    server = MCPServer(agent.name, instructions=agent.description, version=version("cortex-worker"))
    # Undo the SDK's logging configuration.
    logging.root.handlers[:], logging.root.level = logging_state
    # `meta` advertises to a Cortex caller that the tool reads these two keys from a call's `_meta`.
    server.add_tool(
        ask,
        agent.slug,
        agent.name,
        agent.description or agent.name,
        meta={IDEMPOTENCY_KEY: True, DELEGATION_CHAIN: True},
    )
    return server


async def _start_session(
    services: Services, callee: str, meta: dict[str, Any], request: str, thread_id: str | None
) -> Session:
    with convert_validation_errors():
        submission = Submission(
            request=request, thread_id=thread_id, interaction_mode=InteractionMode.RPC
        )
        chain, idempotency_key = (
            meta.get(DELEGATION_CHAIN),
            IdempotencyKeyInput(key=meta.get(IDEMPOTENCY_KEY)).key,
        )
        session = await services.sessions.submit_delegated_request(
            submission, chain, callee, idempotency_key
        )
    if session.status is not SessionStatus.CANCELLED:
        return session
    for task in session.tasks:  # A resume would repeat this call without an operator's consent.
        if task.error and task.error.code == TOOL_OUTCOME_UNKNOWN:
            message = f"Session {session.session_id}, task '{task.id}': {task.error.message}"
            raise CortexError(message, code=TOOL_OUTCOME_UNKNOWN)
    return await services.sessions.resume(session.session_id)  # The caller has reconnected.


async def _wait_for_session(services: Services, session: Session, context: Context) -> Session:
    session_id = session.session_id
    try:
        async with aclosing(services.sessions.events(session_id, session.last_event_id)) as events:
            async for event in events:
                if isinstance(event, StatusEvent) and event.id:
                    await context.report_progress(event.id, None, event.message)
    except asyncio.CancelledError:
        with anyio.move_on_after(2, shield=True), suppress(CortexError):
            await services.sessions.cancel(session_id)
        raise
    return await retry_while_unavailable(partial(services.sessions.get, session_id))


async def _build_tool_result(services: Services, session: Session) -> CallToolResult:
    """Build the tool result.

    A session that is not `completed` is an error, but any partial answer is included.
    """
    error = format_session_error(session)
    content: list[Any] = [TextContent(text=text) for text in (error, session.response) if text]
    for file_info in session.made_files:
        blob = to_base64((await services.sessions.file(session.session_id, file_info.path)).content)
        uri = f"cortex://sessions/{session.session_id}/files/{quote(file_info.path)}"
        content.append(
            EmbeddedResource(
                resource=BlobResourceContents(uri=uri, mime_type=file_info.media_type, blob=blob)
            )
        )
    return CallToolResult(
        content=content, is_error=bool(error), _meta={"cortex/session_id": session.session_id}
    )


@asynccontextmanager
async def create_mcp_http_app(
    server: MCPServer, host: str, authenticator: Authenticator | None
) -> AsyncIterator[ASGIApp]:
    """Yield an app with stateless (replicable) Streamable HTTP at /mcp, and SSE at /sse."""
    # The SDK's default limit of 4 MiB is smaller than the largest valid request.
    options: dict[str, Any] = {"host": host, "max_request_body_size": MAX_BODY_BYTES}
    app = server.streamable_http_app(stateless_http=True, **options)
    app.router.routes.extend(server.sse_app(**options).routes)
    async with app.router.lifespan_context(app):
        yield RequestLogMiddleware(AuthMiddleware(app, authenticator) if authenticator else app)
