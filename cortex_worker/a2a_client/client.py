"""The client for one remote agent. No request stays open while the agent works."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.utils import errors

from cortex_worker.a2a_client import messages
from cortex_worker.a2a_client.messages import EXTENSION_URI, INTERACTION_MODE, QUESTION_ID
from cortex_worker.base.errors import CortexError, Outage, TooLarge
from cortex_worker.config.tool_servers import RemoteAgent
from cortex_worker.http_client.retry_after import parse_retry_after
from cortex_worker.models.remote import RemoteMessage, RemoteTaskState
from cortex_worker.tools.credentials import Credentials
from cortex_worker.tools.errors import is_credential_error, is_unsent, iterate_causes
from cortex_worker.tools.spec import DELEGATION_CHAIN, UnansweredCall

MAX_REPLY_BYTES = 64_000_000


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        remaining_bytes = MAX_REPLY_BYTES
        async for chunk in self._stream:
            if (remaining_bytes := remaining_bytes - len(chunk)) < 0:
                raise TooLarge(f"A remote agent's reply is over {MAX_REPLY_BYTES:,} bytes.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def limit_response_size(response: httpx2.Response) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _SizeLimitedStream(response.stream)


_RETRYABLE_STATUSES = (408, 429, 503)


class RequestRejected(CortexError):
    """The remote agent rejected the request, and would reject a retry."""


class RemoteAgentClient:
    def __init__(self, name: str, config: RemoteAgent) -> None:
        self.name, self.config = name, config
        self._credentials = Credentials(f"remote agent '{name}'", config)
        self._http = httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity"} | self._credentials.headers,
            event_hooks={"response": [limit_response_size]},
            verify=self._credentials.verify,
            timeout=httpx2.Timeout(config.read_timeout_seconds, connect=10),
            # If a reused connection turned out to be closed, delivery of the request would be
            # unknown.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._client: Client | None = None
        self.is_cortex = False  # Set when the agent card is read.

    async def ensure_client(self) -> Client:
        """Return the SDK client. Fetch the agent card first if no client is cached."""
        if self._client is None:
            async with self._translate_errors(is_repeatable=True):
                self._client = self._create_client(await self._fetch_card())
        return self._client

    async def send_message(self, outgoing_message: RemoteMessage) -> RemoteTaskState:
        """Send a message. Raises UnansweredCall if it may have arrived and cannot be resent."""
        client, configuration = (
            await self.ensure_client(),
            types.SendMessageConfiguration(return_immediately=True),
        )
        request = types.SendMessageRequest(
            message=self._build_message(outgoing_message), configuration=configuration
        )
        try:
            async with self._translate_errors(is_repeatable=self.is_cortex):
                [reply] = [response async for response in client.send_message(request)]
        except RequestRejected as error:
            return RemoteTaskState(state="failed", why=str(error))
        if reply.HasField("task"):
            return messages.parse_task(reply.task, self.is_cortex)
        return messages.parse_reply(reply.message)

    async def fetch_task_state(self, task_id: str) -> RemoteTaskState:
        client, request = (
            await self.ensure_client(),
            types.GetTaskRequest(id=task_id, history_length=0),
        )
        try:
            async with self._translate_errors(is_repeatable=True):
                return messages.parse_task(await client.get_task(request), self.is_cortex)
        except RequestRejected as error:
            return RemoteTaskState(state="failed", task_id=task_id, why=str(error))

    async def cancel_task(self, task_id: str) -> None:
        client = await self.ensure_client()
        async with self._translate_errors(is_repeatable=True):
            await client.cancel_task(types.CancelTaskRequest(id=task_id))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _fetch_card(self) -> types.AgentCard:
        base_url, _, file_name = self.config.url.rpartition("/")
        resolver = (
            A2ACardResolver(self._http, base_url, file_name)
            if file_name.endswith(".json")
            else A2ACardResolver(self._http, self.config.url)
        )
        return await resolver.get_agent_card(http_kwargs={"auth": self._credentials.basic_auth})

    def _create_client(self, card: types.AgentCard) -> Client:
        """Create a client that sends requests and credentials only to the configured origin."""
        jsonrpc_interfaces = [
            interface
            for interface in card.supported_interfaces
            if interface.protocol_binding == "JSONRPC"
        ]
        same_origin_interfaces = [
            interface
            for interface in jsonrpc_interfaces
            if _parse_origin(interface.url) == _parse_origin(self.config.url)
        ]
        if not same_origin_interfaces:
            location_note = f", but at {jsonrpc_interfaces[0].url}" if jsonrpc_interfaces else ""
            raise self._build_refused_error(
                f"its card offers no JSON-RPC at the host of its `url`{location_note}"
            )
        card = types.AgentCard(
            capabilities=card.capabilities,
            supported_interfaces=[
                interface
                for interface in same_origin_interfaces
                if interface.url == same_origin_interfaces[0].url
            ],
        )
        self.is_cortex = any(
            extension.uri == EXTENSION_URI for extension in card.capabilities.extensions
        )
        if auth := self._credentials.build_auth(same_origin_interfaces[0].url):
            self._http.auth = auth
        return ClientFactory(ClientConfig(httpx_client=self._http, streaming=False)).create(card)

    def _build_message(self, outgoing_message: RemoteMessage) -> types.Message:
        parts = [types.Part(text=outgoing_message.text)]
        for file in outgoing_message.files:
            parts += [types.Part(raw=file.content, filename=file.name, media_type=file.media_type)]
        message = types.Message(
            message_id=outgoing_message.id, role=types.Role.ROLE_USER, parts=parts
        )
        if task_state := outgoing_message.reply_to:
            message.task_id, message.context_id = task_state.task_id, task_state.context_id
        if self.is_cortex and task_state and task_state.question:
            message.metadata[QUESTION_ID] = task_state.question.clarification_id
        elif self.is_cortex:  # Only Cortex servers receive the delegation chain.
            message.metadata[DELEGATION_CHAIN] = list(outgoing_message.chain)
            message.metadata[INTERACTION_MODE] = (
                "interactive" if outgoing_message.is_interactive else "rpc"
            )
        return message

    @asynccontextmanager
    async def _translate_errors(self, is_repeatable: bool) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.config.read_timeout_seconds):
                yield
        # The reply was too large, so the request was delivered.
        except TooLarge as error:
            if is_repeatable:
                raise
            raise UnansweredCall(str(error)) from error
        except CortexError:
            raise
        except Exception as error:
            raise self._classify_error(error, is_repeatable) from error

    def _classify_error(self, error: Exception, is_repeatable: bool) -> CortexError:
        causes = list(iterate_causes(error))
        response = next(
            (cause.response for cause in causes if isinstance(cause, httpx2.HTTPStatusError)), None
        )
        status = response.status_code if response else None
        reason = f"HTTP {status}" if status else str(causes[-1]) or type(causes[-1]).__name__
        if isinstance(error, errors.A2AError) and not isinstance(
            error, A2AClientError | errors.InternalError | errors.InvalidAgentResponseError
        ):
            return RequestRejected(f"The remote agent rejected the request: {error}")
        # A proxy can return any other status after it has delivered the request.
        if not (is_repeatable or status in (401, 403) or is_unsent(error)):
            # Later messages then wait for the card while the agent is unavailable.
            self._client = None
            return UnansweredCall(
                f"Remote agent '{self.name}' did not confirm a message: {reason}."
            )
        if is_credential_error(error) or (
            status and status < 500 and status not in _RETRYABLE_STATUSES
        ):
            return self._build_refused_error(f"{reason}. Check its `url`, `auth` and `tls`")
        self._client = None  # The agent may restart with a different card.
        return Outage(
            f"Remote agent '{self.name}' is unavailable: {reason}.",
            code="remote_agent_unavailable",
            retry_timeout_seconds=self.config.retry_for_seconds,
            retry_after=parse_retry_after(response.headers) if response else 0,
        )

    def _build_refused_error(self, reason: str) -> CortexError:
        return CortexError(f"Remote agent '{self.name}': {reason}.", code="remote_agent_refused")


def _parse_origin(url: str) -> tuple[str, str, int | None]:
    parsed = httpx2.URL(url)
    return parsed.scheme, parsed.host, parsed.port
