"""Hosts a framework's engine on its own thread, from startup to shutdown."""

import asyncio
import concurrent.futures.thread  # noqa: F401 - It must register its exit hook before ours.
import inspect
import threading
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, Self

from cortex_worker.base.loop_thread import LoopThread
from cortex_worker.config.functions import EventLoop, run_on_loop
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.db.schema import require_current_schema
from cortex_worker.models.events import Event
from cortex_worker.models.identity import Actor
from cortex_worker.models.sessions import Session
from cortex_worker.runtime import INTERRUPT_GRACE_SECONDS, Runtime, WorkerOptions
from cortex_worker.services import Services
from cortex_worker.sessions.admission import admit_sessions


class SessionResult(Session, frozen=True):
    """A session whose `error` is a message, and None only if it is `completed`."""

    error: str | None  # type: ignore[assignment]
    error_code: str | None

    @classmethod
    def from_session(cls, session: Session) -> Self:
        error = session.error
        error_fields = {"error": error and error.message, "error_code": error and error.code}
        return cls.model_validate(dict(session) | error_fields)


Listener = Callable[[Event], Any]
# Keeps each engine alive until shutdown, even if its framework is unreferenced. Garbage collection
# would finalize it in arbitrary order while its sessions run.
_OPEN_HOSTS: set[EngineHost] = set()


class EngineHost:
    """An engine and its thread. Every attribute except `thread` is used only on that thread."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.thread, self.exit_stack = runtime, LoopThread(), AsyncExitStack()
        self.options = WorkerOptions(grace_seconds=INTERRUPT_GRACE_SECONDS)
        self.session_waiters: set[asyncio.Task[Any] | None] = set()

    async def open(self) -> None:
        async with AsyncExitStack() as exit_stack:
            self.engine = await exit_stack.enter_async_context(self.runtime.open_engine())
            await require_current_schema(self.engine.db)
            if not self.runtime.fleet:
                await exit_stack.enter_async_context(
                    self.runtime.run_embedded_worker(self.engine, self.options)
                )
            self.services, self.exit_stack = (
                Services(self.engine, Actor("library")),
                exit_stack.pop_all(),
            )
        _OPEN_HOSTS.add(self)

    async def close(self) -> None:
        for waiter in filter(None, self.session_waiters):
            waiter.cancel()
        _OPEN_HOSTS.discard(self)
        await self.exit_stack.aclose()

    async def run_to_completion(
        self,
        start_session: Callable[[Services], Coroutine[Any, Any, Session]],
        listener: Listener | None,
        loop: EventLoop | None,
        resume_session_id: str | None,
    ) -> SessionResult:
        self.session_waiters.add(asyncio.current_task())
        session_id = None
        try:
            previous_session = (
                await self.services.sessions.require_session(resume_session_id)
                if resume_session_id
                else None
            )
            session = await start_session(self.services)
            # The event stream stops at an end event, so skip the one that precedes a resume.
            after_event_id = (
                previous_session.event_count
                if previous_session and session.last_event_id > previous_session.event_count
                else 0
            )
            session_id, sessions = session.session_id, self.services.sessions
            if loop:
                self.options.caller_loops[session_id] = loop
            # Otherwise admission waits up to a second for the fleet's maintenance.
            await admit_sessions(self.engine)
            if listener:
                async with aclosing(sessions.events(session_id, after_event_id)) as events:
                    async for event in events:
                        if inspect.iscoroutine(listener_result := listener(event)):
                            await run_on_loop(loop, listener_result)
            while not (
                session := await retry_while_unavailable(partial(sessions.get, session_id, 60))
            ).status.finished:
                pass
            return SessionResult.from_session(session)
        finally:
            self.session_waiters.discard(asyncio.current_task())
            self.options.caller_loops.pop(session_id or "", None)


def _close_embedded_engines() -> None:
    """Close embedded engines while the thread pools that SQLite needs still accept work.

    An `atexit` hook would run too late.
    """
    for engine_host in list(_OPEN_HOSTS):
        if engine_host.thread.is_alive and not engine_host.runtime.fleet:
            engine_host.thread.run_coroutine(engine_host.close())


threading._register_atexit(_close_embedded_engines)  # type: ignore[attr-defined]
