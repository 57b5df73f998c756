"""The liveness probe.

It runs on the worker's event loop, and fails only if that loop is blocked.
"""

import asyncio
from contextlib import closing, suppress

from cortex_worker.base.errors import ConfigError

_OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n"


async def _handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
        await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 5)
        writer.write(_OK_RESPONSE)


async def serve_probe(host: str, port: int) -> asyncio.Server:
    try:
        return await asyncio.start_server(_handle_connection, host, port)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
