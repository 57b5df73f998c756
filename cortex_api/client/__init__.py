"""The async client of the HTTP API."""

import os
from typing import Any, Self

from cortex_api.client.resources import (
    Agents,
    Ants,
    Batches,
    Blueprints,
    Deltas,
    Fleet,
    Memory,
    Reports,
    Schedules,
    Sessions,
)
from cortex_api.client.transport import RETRY_FOR_SECONDS, HttpTransport, ReconnectTimeout
from cortex_worker.base.errors import ConfigError, Unavailable, convert_validation_errors
from cortex_worker.models.sessions import Session, Submission
from cortex_worker.models.states import SessionStatus


class AsyncClient:
    """An async client of the HTTP API. Errors are raised as `CortexError`.

    `url` and `token` default to CORTEX_API_URL and CORTEX_API_TOKEN.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for_seconds: float = RETRY_FOR_SECONDS,
    ) -> None:
        url = url or os.environ.get("CORTEX_API_URL")
        token = token or os.environ.get("CORTEX_API_TOKEN")
        if not (url and token):
            raise ConfigError("Pass `url` and `token`, or set CORTEX_API_URL and CORTEX_API_TOKEN.")
        self._transport = transport = HttpTransport(url, token, retry_for_seconds)
        self.sessions, self.batches, self.fleet = (
            Sessions(transport),
            Batches(transport),
            Fleet(transport),
        )
        self.agents, self.ants = Agents(transport), Ants(transport)
        self.schedules, self.reports = Schedules(transport), Reports(transport)
        self.delta, self.blueprints = Deltas(transport), Blueprints(transport)
        self.memory = Memory(transport)

    async def run(
        self, /, request: str, idempotency_key: str | None = None, **fields: Any
    ) -> Session:
        """Submit `request` and wait until the session finishes or needs human input."""
        with convert_validation_errors():
            submission = Submission(request=request, **fields)
        session = await self.sessions.submit(submission, idempotency_key)
        reconnect_timeout = ReconnectTimeout(self._transport, session.session_id)
        while not (session.status.finished or session.status is SessionStatus.WAITING):
            try:
                session = await self.sessions.get(session.session_id, wait=2)
                reconnect_timeout.reset_timer()
            except Unavailable as error:
                await reconnect_timeout.wait_or_raise(error)
        return session

    async def aclose(self) -> None:
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
