"""The request types, transport interface and errors of model calls.

Messages are in OpenAI's chat format.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from pydantic import JsonValue

from cortex_worker.base.errors import CortexError
from cortex_worker.http_client.retry_after import parse_retry_after
from cortex_worker.models.budgets import Amount, Budget, Spend
from cortex_worker.models.calls import Reply
from cortex_worker.models.files import File

Message = dict[str, Any]
JsonObject = dict[str, Any]  # A request body, a completion or a stream chunk.
# Finish reasons that report a provider failure during generation.
ABORTED_FINISH_REASONS = (
    "error",
    "ERROR",
    "network_error",
    "abort",
    "insufficient_system_resource",
)
_RETRYABLE_STATUSES = (408, 409, 424, 425, 429)  # Bedrock returns 424 for a model error.
# Gemini reports its retry delay in the error body.
_RETRY_DELAY = re.compile(r"""retryDelay\W+(\d+(?:\.\d+)?)s""")


class Role(StrEnum):
    ROUTER = "router"
    PLANNER = "planner"
    TASK = "task"
    GATE = "gate"
    CONDENSE = "condense"
    COMPACTION = "compaction"
    STEERING = "steering"
    SYNTHESIS = "synthesis"
    VALIDATION = "validation"
    IMAGE = "image"
    MEMORY = "memory"
    EMBEDDING = "embedding"


type MaxCostEstimator = Callable[[bool], Amount]  # Its argument is whether a price is required.


class CallJournal:
    """Accounts for each request that one call makes. This base class stores nothing."""

    def reserve_budget(
        self, estimate_max_cost: MaxCostEstimator
    ) -> AbstractAsyncContextManager[None]:
        """Return a context that is entered before each request, and exits once it is charged."""
        return nullcontext()

    def get_incomplete_reply(self, provider: str) -> Reply | None:
        """Return the latest refused or truncated reply from `provider` for this call."""
        return None

    async def record_reply(self, provider: str, reply: Reply) -> None:
        """Store and charge `reply` before returning."""

    async def charge_unanswered(self, spend: Spend) -> None:
        """Charge a billable request that produced no reply."""


class Caller(NamedTuple):
    session_id: str
    role: Role
    task_id: str | None
    is_batch: bool = False  # Whether the session is a batch item.
    # Entered while the call waits for a rate limit, so that the wait counts against no timeout.
    pause_deadline: Callable[[], AbstractContextManager[None]] = nullcontext
    # Awaited after any wait for a rate limit, immediately before the request is sent.
    confirm_request: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
    journal: CallJournal = CallJournal()
    budgets: Sequence[Budget] = ()

    @property
    def headers(self) -> dict[str, str]:
        task_header = {"X-Cortex-Task": self.task_id} if self.task_id else {}
        return {"X-Cortex-Session": self.session_id, "X-Cortex-Role": str(self.role), **task_header}


class Prompt(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[JsonObject] = ()
    schema: Mapping[str, JsonValue] | None = None
    # Receives each chunk's offset and text.
    on_text: Callable[[int, str], None] | None = None
    max_tokens: int | None = None  # A fixed limit, which overrides the model's.
    images: Sequence[File] = ()  # Attached to the first user message.
    is_cacheable: bool = False  # This prompt is likely to be a prefix of the next prompt.


class Transport(ABC):
    # The token count beyond which the server silently truncates a prompt.
    server_context_window: int | None = None

    async def prepare(self) -> None:  # noqa: B027 - Most transports load nothing.
        """Load dependencies. Raise ConfigError if the transport can never send a request."""

    @abstractmethod
    def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        """Send exactly one request. Yield the completion, or its chunks if `body` streams."""


class ModelCallFailed(Exception):
    """A failed model request. `status` is None for a connection error or a malformed reply."""

    def __init__(
        self, detail: str, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        normalized_headers = {name.lower(): value for name, value in (headers or {}).items()}
        if delay_match := _RETRY_DELAY.search(detail):
            normalized_headers.setdefault("retry-after", delay_match[1])
        self.retry_after = parse_retry_after(normalized_headers)

    @property
    def is_retryable(self) -> bool:
        return self.status is None or self.status in _RETRYABLE_STATUSES or self.status >= 500


class ContextExceeded(CortexError):
    code = "context_exceeded"

    def __init__(self, message: str, prompt_bytes: int | None = None) -> None:
        super().__init__(message)
        self.prompt_bytes = prompt_bytes  # The size of the rejected prompt.
