"""Limits the size of a request's URL and headers, which uvicorn's httptools parser does not."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cortex_worker.base.internals import require_attributes

require_attributes(
    HttpToolsProtocol, "on_message_begin", "on_headers_complete", "send_400_response"
)

MAX_URL_BYTES = 65_535  # The parser's built-in limit.
MAX_HEADER_BYTES = 2**20


class HeaderLimitProtocol(HttpToolsProtocol):
    _header_bytes: int | None = None  # None unless headers are being read.

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(
                    f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes."
                )

    def send_400_response(self, msg: str) -> None:
        if len(getattr(self, "url", b"")) > MAX_URL_BYTES:
            msg = f"The URL is over the limit of {MAX_URL_BYTES:,} bytes."
        super().send_400_response(msg)
