"""The `custom` provider, which calls the user's function instead of an HTTP endpoint."""

from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from cortex_worker.config.functions import call_function
from cortex_worker.llm.delivery import mark_rejected, mark_sent
from cortex_worker.llm.request import JsonObject, ModelCallFailed, Transport


class CustomTransport(Transport):
    """The function takes a chat request, and returns text or a chat completion."""

    def __init__(self, function: Callable[[JsonObject], Any]) -> None:
        self._function = function

    async def send(self, body: JsonObject, headers: dict[str, str]) -> AsyncGenerator[JsonObject]:
        request = {key: value for key, value in body.items() if not key.startswith("stream")}
        mark_sent()
        try:
            reply = await call_function(
                partial(self._function, request | {"extra_headers": headers})
            )
        except Exception as error:
            is_connection_error = isinstance(error, ConnectionError | TimeoutError)
            status = getattr(error, "status_code", None if is_connection_error else 400)
            if status or isinstance(error, ConnectionRefusedError):
                mark_rejected()
            raise ModelCallFailed(f"{type(error).__name__}: {error}", status) from error
        if isinstance(reply, str):
            reply = {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}
        if not isinstance(reply, dict):
            raise ModelCallFailed(
                f"The function returned a {type(reply).__name__}; expected a str or a dict.", 400
            )
        yield reply
