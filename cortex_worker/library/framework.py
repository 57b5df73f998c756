"""CortexFramework. Its engine has a dedicated thread and event loop, separate from the host's."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from cortex_worker.base.errors import Conflict, NotFound, convert_validation_errors
from cortex_worker.config.functions import run_on_loop
from cortex_worker.config.loader import ConfigSource
from cortex_worker.config.settings import Settings
from cortex_worker.library.engine_host import EngineHost, Listener, SessionResult
from cortex_worker.library.memory import UserMemory
from cortex_worker.models.files import File
from cortex_worker.models.identity import Actor, Principal
from cortex_worker.models.questions import parse_session_id
from cortex_worker.models.sessions import (
    ClarificationAnswer,
    IdempotencyKeyInput,
    Resumption,
    Session,
    SessionSummary,
    Submission,
)
from cortex_worker.models.states import InteractionMode
from cortex_worker.runtime import Runtime
from cortex_worker.services import Services

UserId = str | int | UUID  # The id types that a host application's tables may use.


class CortexFramework:
    """Runs sessions in this process, or on the fleet if its two URLs are set.

    `llm` is for tests. It replaces every model, and makes sessions run in this process.
    """

    def __init__(
        self,
        config_path: str | Path | None = None,
        *,
        config: ConfigSource | None = None,
        llm: Callable[..., Any] | None = None,
    ) -> None:
        self.source, self._llm = config or config_path, llm
        self._engine_host: EngineHost | None = None
        self._lock = threading.Lock()

    def _ensure_started(self) -> EngineHost:
        with self._lock:
            if not (self._engine_host and self._engine_host.thread.is_alive):
                runtime = Runtime.load(Settings.load(), self.source)
                engine_host = EngineHost(
                    runtime.copy_with_mock_model(self._llm) if self._llm else runtime
                )
                try:
                    engine_host.thread.run_coroutine(engine_host.open())
                except BaseException:
                    engine_host.thread.close()
                    raise
                self._engine_host = engine_host
            return self._engine_host

    async def _run_on_engine[T](self, call: Callable[[EngineHost], Coroutine[Any, Any, T]]) -> T:
        engine_host = self._engine_host
        if not (engine_host and engine_host.thread.is_alive):
            engine_host = await asyncio.to_thread(self._ensure_started)
        return await run_on_loop(engine_host.thread.loop, call(engine_host))

    async def initialize(self) -> Self:
        """Validate the config and API keys now, instead of on the first call."""
        await asyncio.to_thread(self._ensure_started)
        return self

    async def shutdown(self) -> None:
        await asyncio.to_thread(self.shutdown_sync)

    def shutdown_sync(self) -> None:
        """Stop the engine.

        In-flight calls get a few seconds; interrupted sessions are resumable.
        """
        with self._lock:
            engine_host, self._engine_host = self._engine_host, None
        if engine_host and engine_host.thread.is_alive:
            engine_host.thread.run_coroutine(engine_host.close())
            engine_host.thread.close()

    async def run_session(
        self,
        user_id: UserId,
        request: str = "",
        event_queue: asyncio.Queue[Any] | None = None,
        principal: Principal | None = None,
        resume_session_id: str | None = None,
        files: Iterable[File | str | Path] = (),
        **options: Any,
    ) -> SessionResult:
        """Run a session until it reaches any final status. Cancelling this call leaves it running.

        `options` are `idempotency_key` and the other fields of `POST /v1/sessions`.
        """
        listener = None if event_queue is None else event_queue.put
        loop = asyncio.get_running_loop()
        start_session = _build_session_starter(
            user_id, request, listener, resume_session_id, files, principal=principal, **options
        )
        return await self._run_on_engine(
            lambda engine_host: engine_host.run_to_completion(
                start_session, listener, loop, resume_session_id
            )
        )

    def run_session_sync(
        self,
        user_id: UserId,
        request: str = "",
        on_event: Listener | None = None,
        resume_session_id: str | None = None,
        files: Iterable[File | str | Path] = (),
        **options: Any,
    ) -> SessionResult:
        """Run a session and block.

        This also works inside a running event loop, as in a notebook.
        """
        engine_host = self._ensure_started()
        listener = (lambda event: asyncio.to_thread(on_event, event)) if on_event else None
        start_session = _build_session_starter(
            user_id, request, listener, resume_session_id, files, **options
        )
        return engine_host.thread.run_coroutine(
            engine_host.run_to_completion(start_session, listener, None, resume_session_id)
        )

    def resolve_task_clarification(
        self, clarification_id: str, answer: str, user_id: UserId | None = None
    ) -> bool:
        """Answer a question. Return False if it is not open, or does not belong to `user_id`."""
        engine_host = self._ensure_started()
        with convert_validation_errors():
            clarification_answer = ClarificationAnswer(
                clarification_id=clarification_id, answer=answer
            )
        services = Services(
            engine_host.engine,
            Actor("library", None if user_id is None else _normalize_user_id(user_id)),
        )
        try:
            engine_host.thread.run_coroutine(
                services.sessions.answer(parse_session_id(clarification_id), clarification_answer)
            )
        except Conflict, NotFound:
            return False
        return True

    async def get_resumable_sessions(self, user_id: UserId) -> list[SessionSummary]:
        """Return the sessions that ended incomplete or whose process has exited, newest first."""
        normalized_user_id = _normalize_user_id(user_id)
        return await self._run_on_engine(
            lambda engine_host: engine_host.services.sessions.list_resumable(normalized_user_id)
        )

    def memory(self, user_id: UserId) -> UserMemory:
        return UserMemory(_normalize_user_id(user_id), self._run_on_engine)

    async def cancel_session(self, session_id: str) -> None:
        await self._run_on_engine(
            lambda engine_host: engine_host.services.sessions.cancel(session_id)
        )

    async def read_file(self, session_id: str, path: str) -> bytes:
        return (
            await self._run_on_engine(
                lambda engine_host: engine_host.services.sessions.file(session_id, path)
            )
        ).content

    def read_file_sync(self, session_id: str, path: str) -> bytes:
        return self._ensure_started().thread.run_coroutine(self.read_file(session_id, path))

    async def __aenter__(self) -> Self:
        return await self.initialize()

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def __enter__(self) -> Self:
        self._ensure_started()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown_sync()


def _normalize_user_id(user_id: UserId) -> str:
    return str(user_id) if isinstance(user_id, int | UUID) else user_id


def _build_session_starter(
    user_id: UserId,
    request: str,
    listener: Listener | None,
    resume_session_id: str | None,
    files: Iterable[File | str | Path],
    idempotency_key: str | None = None,
    **options: Any,
) -> Callable[[Services], Coroutine[Any, Any, Session]]:
    normalized_user_id = _normalize_user_id(user_id)
    if resume_session_id:
        with convert_validation_errors():
            resumption = Resumption(budget=options.get("budget", {}))
        return lambda services: services.sessions.resume_user_session(
            normalized_user_id, resume_session_id, resumption
        )
    if listener is None:  # Without a listener, no question could be delivered.
        options.setdefault("interaction_mode", InteractionMode.RPC)
    with convert_validation_errors():
        input_files = [file if isinstance(file, File) else File.from_path(file) for file in files]
        submission = Submission(
            user_id=normalized_user_id, request=request, files=input_files, **options
        )
        validated_key = IdempotencyKeyInput(key=idempotency_key).key
    return lambda services: services.sessions.submit(submission, validated_key)
