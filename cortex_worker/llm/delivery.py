"""Tracks whether a model request was sent and its HTTP status, which decide if it is billable.

litellm reports a refused connection, a broken connection and HTTP 500 as the same error, so both
are read from aiohttp's tracing signals, below the transports.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import aiohttp


@dataclass
class Delivery:
    sent_at: float | None = None  # In time.monotonic() seconds.
    is_rejected: bool = False

    @property
    def is_billable(self) -> bool:
        return self.sent_at is not None and not self.is_rejected

    @property
    def elapsed_seconds(self) -> float:
        return 0 if self.sent_at is None else time.monotonic() - self.sent_at


_current_delivery: ContextVar[Delivery | None] = ContextVar("delivery", default=None)


@contextmanager
def track_delivery() -> Iterator[Delivery]:
    with _current_delivery.set(delivery := Delivery()):
        yield delivery


def mark_sent() -> None:
    if delivery := _current_delivery.get():
        delivery.sent_at, delivery.is_rejected = time.monotonic(), False


def mark_rejected() -> None:
    if delivery := _current_delivery.get():
        delivery.is_rejected = True


async def _handle_headers_sent(
    _session: object, _context: object, request: aiohttp.TraceRequestHeadersSentParams
) -> None:
    if request.method == "POST":  # A GET reads metadata, such as Ollama's context length.
        mark_sent()


async def _handle_response_headers(
    _session: object,
    _context: object,
    request: aiohttp.TraceRequestEndParams | aiohttp.TraceRequestRedirectParams,
) -> None:
    if request.method == "POST" and request.response.status >= 300:
        mark_rejected()


def add_delivery_tracing(session: aiohttp.ClientSession) -> aiohttp.ClientSession:
    tracing = aiohttp.TraceConfig()
    tracing.on_request_headers_sent.append(_handle_headers_sent)
    tracing.on_request_redirect.append(_handle_response_headers)
    tracing.on_request_end.append(_handle_response_headers)
    tracing.freeze()
    session.trace_configs.append(tracing)
    return session
