"""An aiohttp server on its own thread, and scripted responses that a test can block."""

import asyncio
import inspect
import threading

from aiohttp import web

from harness.servers import find_unused_port


class WebServer:
    def __init__(self, handler, tls=None):
        self._handler, self._tls, self.port = handler, tls, find_unused_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def start(self):
        async def start_site():
            app = web.Application(client_max_size=2**30)
            app.router.add_route("*", "/{path:.*}", self._handler)
            runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
            await runner.setup()
            site = web.TCPSite(runner, "127.0.0.1", self.port, ssl_context=self._tls, backlog=4096)
            await site.start()
            return runner

        self._runner = self._run_coroutine(start_site())

    def stop(self):
        self._run_coroutine(self._runner.cleanup())

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class BlockedResponse:
    """Blocks each call until `release` is called, and then returns `response`.

    `call_count` is the total number of calls, and `blocked_count` is the number that are blocked
    now.
    """

    def __init__(self, response="held"):
        self.response, self.is_released = response, False
        self.call_count = self.blocked_count = 0

    def release(self):
        self.is_released = True

    async def __call__(self, _):
        self.call_count += 1
        self.blocked_count += 1
        try:
            while not self.is_released:
                await asyncio.sleep(0.01)
        finally:
            self.blocked_count -= 1
        return self.response


class ResponseScript:
    """For each key, a queue of single-use responses, and a fixed response for later calls."""

    def __init__(self):
        self._queued_responses, self._fixed_responses = {}, {}

    def queue_responses(self, key, *responses):
        self._queued_responses.setdefault(key, []).extend(responses)
        return responses[0]

    def set_response(self, key, response):
        self._fixed_responses[key] = response
        return response

    def clear_responses(self):
        self._queued_responses, self._fixed_responses = {}, {}

    async def resolve_response(self, call, keys, default):
        queue = next(
            (self._queued_responses[key] for key in keys if self._queued_responses.get(key)), None
        )
        fixed_responses = (
            self._fixed_responses[key] for key in keys if key in self._fixed_responses
        )
        response = queue.pop(0) if queue else next(fixed_responses, default)
        while callable(response):
            response = response(call)
            response = await response if inspect.isawaitable(response) else response
        return response
