"""Streams a session's events as server-sent events (SSE).

FastAPI's SSE support passes each event through three tasks, which is too slow for 1,000 clients.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Send

from cortex_worker.models.events import Event

PING_SECONDS = 15  # Proxies close idle connections.


def _format_event(event: Event) -> str:
    id_line = f"id: {event.id}\n" if event.id else ""
    return f"data: {event.model_dump_json()}\n{id_line}\n"


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(
        self,
        event_batches: AsyncGenerator[Iterable[Any]],
        format_event: Callable[[Any], str] = _format_event,
    ) -> None:
        super().__init__((), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._event_batches, self._format_event = event_batches, format_event

    async def stream_response(self, send: Send) -> None:
        async def write_chunk(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def send_pings() -> None:
            # The client disconnected. Writing the next event fails too.
            with suppress(OSError):
                while True:
                    await asyncio.sleep(PING_SECONDS)
                    await write_chunk(": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ping_task = asyncio.create_task(send_pings())
        try:
            async with aclosing(self._event_batches) as event_batches:
                async for events in event_batches:
                    await write_chunk("".join(map(self._format_event, events)))
        finally:
            ping_task.cancel()
        await send({"type": "http.response.body"})
