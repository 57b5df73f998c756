"""Reads a litellm stream, with a fast path for chunks that only continue the text.

A provider's parser creates each chunk, and litellm's wrapper then takes several times as long to
rebuild it. The wrapper still receives the first chunk of a text, all other chunk types and every
error.
"""

from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from cortex_worker.base.internals import require_attributes
from cortex_worker.llm.request import JsonObject

# Anthropic's parser yields this chunk for each line without data. Gemini's parser yields None.
_EMPTY_CHUNK = {
    "text": "",
    "is_finished": False,
    "finish_reason": "",
    "usage": None,
    "index": 0,
    "tool_use": None,
}


def require_stream_attributes(wrapper_class: Any) -> None:
    """Check an instance, because the constructor sets most attributes that `ChunkReader` uses."""
    logging = SimpleNamespace(model_call_details={})
    require_attributes(
        wrapper_class(completion_stream=None, model="", logging_obj=logging),
        "_upstream_iterator",
        "chunks",
        "received_finish_reason",
        "intermittent_finish_reason",
    )


def _extract_plain_text(chunk: Any) -> str | None:
    choices: list[Any] = getattr(chunk, "choices", [])
    if len(choices) != 1 or choices[0].finish_reason or getattr(chunk, "usage", None):
        return None
    fields = {name: value for name, value in choices[0].delta or () if value and name != "role"}
    text = fields.pop("content", None)
    return text if isinstance(text, str) and not fields else None


class _Lookahead:
    """Reads from the parser ahead of the wrapper, and passes unconsumed chunks to the wrapper."""

    def __init__(self, parser: AsyncIterator[Any]) -> None:
        self._parser = parser
        self._pending_chunks: list[Any] = []

    async def read_text(self, previous_text: str) -> str | None:
        try:
            while (chunk := await anext(self._parser)) in (None, _EMPTY_CHUNK):
                pass
        except Exception as error:  # noqa: BLE001 (Re-raised inside the wrapper.)
            chunk = error
        # The wrapper also receives repeated text, because it detects a model that is stuck in a
        # loop.
        if (text := _extract_plain_text(chunk)) and text != previous_text:
            return text
        self._pending_chunks.append(chunk)
        return None

    async def __anext__(self) -> Any:
        chunk = self._pending_chunks.pop() if self._pending_chunks else await anext(self._parser)
        if isinstance(chunk, Exception):
            raise chunk
        return chunk


class ChunkReader:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._lookahead: _Lookahead | None = None
        self._last_text: str | None = None

    async def read_chunk(self) -> JsonObject | None:
        wrapper = self._wrapper
        if (
            self._lookahead
            and self._last_text
            and (text := await self._lookahead.read_text(self._last_text))
        ):
            self._last_text = text
            # The wrapper counts the tokens of its stored chunks if the provider reports no usage.
            wrapper.chunks[-1].choices[0].delta.content += text
            return {"choices": [{"delta": {"content": text}}]}
        if (chunk := await anext(wrapper, None)) is None:
            return None
        is_text_open = wrapper.chunks and wrapper.chunks[-1] is chunk and not self.is_finished
        self._last_text = _extract_plain_text(chunk) if is_text_open else None
        if self._lookahead is None and wrapper._upstream_iterator:
            self._lookahead = wrapper._upstream_iterator = _Lookahead(wrapper._upstream_iterator)
        chunk_data: JsonObject = chunk.model_dump(warnings=False)
        return chunk_data

    @property
    def is_finished(self) -> bool:
        """Whether the provider sent a finish reason.

        For a truncated stream, litellm adds "stop".
        """
        return bool(
            self._wrapper.received_finish_reason or self._wrapper.intermittent_finish_reason
        )
