"""A low-overhead TCP server for peers without an API: one request line, one response line."""

import asyncio
import json
import os

import calls


async def serve_sessions(run_session):
    async def handle_connection(reader, writer):
        try:
            if request := await reader.readline():
                writer.write(
                    json.dumps(await run_session(request.decode().strip())).encode() + b"\n"
                )
        finally:
            writer.close()

    async with calls.open_clients():
        server = await asyncio.start_server(handle_connection, "127.0.0.1", int(os.environ["PORT"]))
        await server.serve_forever()
