"""An event loop on a dedicated thread, which outlives the event loops of its callers."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any

import uvloop


class LoopThread:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._pid, self._stop_event = os.getpid(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="cortex", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stop_event.wait())

    @property
    def is_alive(self) -> bool:
        """False in a forked process (Gunicorn, Celery), because threads do not survive a fork."""
        return self._pid == os.getpid()

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            coroutine.close()
            raise RuntimeError("A blocking call on the event loop's own thread would deadlock.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Stops the coroutine after a KeyboardInterrupt.

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()
