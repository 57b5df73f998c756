"""Sends typed requests to the API, and converts its error responses to `CortexError`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError

from cortex_api.statuses import ERRORS_BY_STATUS, ErrorBody
from cortex_worker.base.errors import ConfigError, CortexError, Unavailable
from cortex_worker.models.events import EVENT, Event

_MAX_ATTEMPTS = 4
RETRY_FOR_SECONDS = 900


def build_path(*parts: str) -> str:
    return "".join(f"/{quote(part, safe='').replace('.', '%2E')}" for part in parts)


class HttpTransport:
    def __init__(self, url: str, token: str, retry_for_seconds: float) -> None:
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("The API token has an invalid character, such as a curly quote.")
        self.root_url, self.retry_for_seconds = url.rstrip("/"), retry_for_seconds
        self.http = httpx2.AsyncClient(
            base_url=f"{self.root_url}/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx2.Timeout(600, connect=15),
        )

    async def get[Model: BaseModel](
        self, response_type: type[Model], url: str, filters: BaseModel | None = None, **params: Any
    ) -> Model:
        params |= filters.model_dump(mode="json", exclude_defaults=True) if filters else {}
        return await self._request_model(response_type, "GET", url, params=params)

    async def fetch_bytes(self, url: str) -> bytes:
        async with self.open("GET", url) as response:
            return await response.aread()

    async def send[Model: BaseModel](
        self,
        response_type: type[Model],
        url: str,
        body: BaseModel | bytes | None = None,
        idempotency_key: str | None = None,
        method: str = "POST",
        params: BaseModel | None = None,
    ) -> Model:
        headers = {b"Content-Type": b"application/json"}
        headers |= {b"Idempotency-Key": idempotency_key.encode()} if idempotency_key else {}
        content = (
            body.model_dump_json(exclude_defaults=True) if isinstance(body, BaseModel) else body
        )
        query = params.model_dump(mode="json", exclude_defaults=True) if params else None
        return await self._request_model(
            response_type, method, url, content=content, params=query, headers=headers
        )

    async def _request_model[Model: BaseModel](
        self, response_type: type[Model], method: str, url: str, **options: Any
    ) -> Model:
        async with self.open(method, url, **options) as response:
            content = await response.aread()
        try:
            return response_type.model_validate_json(content)
        except ValidationError:
            raise self._build_protocol_error() from None

    def parse_event(self, data: str) -> Event | None:
        """Parse an event. Return None for an event type that only a newer server defines."""
        try:
            return EVENT.validate_json(data)
        except ValidationError as error:
            if error.errors()[0]["type"] == "union_tag_invalid":
                return None
            raise self._build_protocol_error() from None

    def _build_protocol_error(self) -> CortexError:
        return CortexError(f"{self.http.base_url} did not answer as a Cortex API.")

    @asynccontextmanager
    async def open(self, method: str, url: str, **options: Any) -> AsyncIterator[httpx2.Response]:
        """Send a request and yield its streaming response.

        A request that is rejected with HTTP 429 had no effect, so it is retried.
        """
        try:
            for remaining_attempts in reversed(range(_MAX_ATTEMPTS)):
                async with self.http.stream(method, url, **options) as response:
                    if response.status_code != 429 or not remaining_attempts:
                        await raise_for_error(response)
                        yield response
                        return
                await asyncio.sleep(_parse_retry_after(response))
        except httpx2.TransportError as error:
            raise Unavailable(f"Cannot reach the API at {self.http.base_url}: {error}") from error


class ReconnectTimeout:
    """Raises `Unavailable` once the API has been unreachable for `retry_for_seconds`.

    Until then, a wait for a session survives a restart of the API.
    """

    def __init__(self, transport: HttpTransport, session_id: str) -> None:
        self._transport, self._session_id = transport, session_id
        self._unavailable_since: float | None = None

    def reset_timer(self) -> None:
        self._unavailable_since = None

    async def wait_or_raise(self, error: Exception) -> None:
        self._unavailable_since = self._unavailable_since or time.monotonic()
        if time.monotonic() - self._unavailable_since >= (
            seconds := self._transport.retry_for_seconds
        ):
            raise Unavailable(
                f"The API at {self._transport.root_url} has been unavailable for {seconds:g} s "
                f"({error}). Session {self._session_id} is not cancelled; fetch it again later."
            ) from error
        await asyncio.sleep(0.5)


class ResourceClient:
    """Base class of each resource's async client."""

    def __init__(self, transport: HttpTransport) -> None:
        self._transport, self._get, self._send = transport, transport.get, transport.send


def _parse_retry_after(response: httpx2.Response) -> int:
    with suppress(ValueError):
        return min(int(response.headers.get("retry-after", "")), 61)
    return 1


async def raise_for_error(response: httpx2.Response) -> None:
    if response.is_success:
        return
    status = response.status_code
    error_class = Unavailable if status in (502, 504) else ERRORS_BY_STATUS.get(status, CortexError)
    try:
        error_info = ErrorBody.model_validate_json(await response.aread()).error
    except ValidationError:
        raise error_class(f"{response.url} answered HTTP {status}.") from None
    raise error_class(error_info.message, code=error_info.code)
