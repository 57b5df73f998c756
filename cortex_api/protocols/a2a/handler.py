"""Implements the A2A methods. One handler serves one request of one caller."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn
from urllib.parse import quote

from a2a import types
from a2a.helpers import new_data_part
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils import errors
from a2a.utils.task import apply_history_length

from cortex_api.protocols.turns import Turn, format_session_error, get_pending_questions
from cortex_worker.a2a_client.messages import (
    INTERACTION_MODE,
    QUESTION_ID,
    get_message_metadata,
    join_text_parts,
)
from cortex_worker.base.errors import (
    Conflict,
    CortexError,
    InvalidRequest,
    NotFound,
    convert_validation_errors,
)
from cortex_worker.base.text import LABEL
from cortex_worker.config.schema import CortexConfig
from cortex_worker.engine import Engine
from cortex_worker.models.events import ErrorEvent, ResultEvent, SessionEndEvent, StatusEvent
from cortex_worker.models.files import File, build_file_name
from cortex_worker.models.identity import Actor, build_not_found_error, hash_token
from cortex_worker.models.sessions import ClarificationAnswer, SessionSummary, Submission
from cortex_worker.models.states import InteractionMode, SessionStatus
from cortex_worker.services import Services
from cortex_worker.tools.spec import DELEGATION_CHAIN

TaskUpdate = Task | TaskStatusUpdateEvent | TaskArtifactUpdateEvent
MAX_INLINE_BYTES = 10 * 2**20
_TASK_STATES = {
    SessionStatus.QUEUED: TaskState.TASK_STATE_SUBMITTED,
    SessionStatus.RUNNING: TaskState.TASK_STATE_WORKING,
    SessionStatus.WAITING: TaskState.TASK_STATE_WORKING,
    SessionStatus.COMPLETED: TaskState.TASK_STATE_COMPLETED,
    # The partial answer is still returned as an artifact.
    SessionStatus.PARTIAL: TaskState.TASK_STATE_FAILED,
    SessionStatus.FAILED: TaskState.TASK_STATE_FAILED,
    SessionStatus.TIMED_OUT: TaskState.TASK_STATE_FAILED,
    SessionStatus.CANCELLED: TaskState.TASK_STATE_CANCELED,
}


def get_context_id(session: SessionSummary) -> str:
    return session.thread_id or session.session_id


async def build_task(services: Services, session: SessionSummary, api_url: str) -> Task:
    artifacts = [] if session.response is None else [_build_answer_artifact(session.response)]
    if session.status.finished:
        artifacts += await _build_file_artifacts(services, session, api_url)
    return Task(
        id=session.session_id,
        context_id=get_context_id(session),
        status=_build_task_status(session),
        artifacts=artifacts,
        history=[
            _build_message(session, "request", Part(text=session.request), role=Role.ROLE_USER)
        ],
        metadata={"cortex/status": session.status.value},
    )


async def stream_task_updates(
    services: Services, session: SessionSummary, api_url: str
) -> AsyncGenerator[TaskUpdate]:
    """Yield the current task, and then its updates until it finishes or needs input."""
    yield await build_task(services, session, api_url)
    ids: dict[str, Any] = {"task_id": session.session_id, "context_id": get_context_id(session)}
    turn, streamed_length = Turn(services, session, session.last_event_id), 0
    async with aclosing(turn.stream_events()) as events:
        async for event in events:
            if (
                isinstance(event, ResultEvent)
                and event.partial
                and event.offset in (0, streamed_length)
            ):
                streamed_length, chunk = (
                    event.offset + len(event.content),
                    _build_answer_artifact(event.content),
                )
                yield TaskArtifactUpdateEvent(**ids, artifact=chunk, append=event.offset > 0)
            elif isinstance(event, StatusEvent) and not isinstance(
                event, ErrorEvent | SessionEndEvent
            ):
                status_message = _build_message(session, str(event.id), Part(text=event.message))
                status = TaskStatus(
                    state=TaskState.TASK_STATE_WORKING,
                    message=status_message,
                    timestamp=event.timestamp,
                )
                yield TaskStatusUpdateEvent(**ids, status=status)
    task = await build_task(services, turn.session, api_url)
    for artifact in task.artifacts:  # The final answer replaces the streamed draft.
        yield TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
    yield TaskStatusUpdateEvent(**ids, status=task.status, metadata=task.metadata)


def _build_task_status(session: SessionSummary) -> TaskStatus:
    for question in get_pending_questions(session):
        text = question.question + f" ({' / '.join(question.options)})" * bool(question.options)
        details = new_data_part(question.model_dump(mode="json", exclude_none=True))
        question_message = _build_message(
            session, question.clarification_id, Part(text=text), details
        )
        question_message.metadata[QUESTION_ID] = question.clarification_id
        return TaskStatus(state=TaskState.TASK_STATE_INPUT_REQUIRED, message=question_message)
    state, error_message = _TASK_STATES[session.status], None
    # Requeued after an answer.
    if session.started_at and session.status is SessionStatus.QUEUED:
        state = TaskState.TASK_STATE_WORKING
    if cause := format_session_error(session):
        error_message = _build_message(session, "error", Part(text=cause))
    timestamp = session.finished_at or session.started_at or session.created_at
    return TaskStatus(state=state, message=error_message, timestamp=timestamp)


def _build_message(
    session: SessionSummary, name: str, *parts: Part, role: Role = Role.ROLE_AGENT
) -> Message:
    session_id = session.session_id
    return Message(
        message_id=f"{session_id}/{name}",
        task_id=session_id,
        context_id=get_context_id(session),
        role=role,
        parts=parts,
    )


def _build_answer_artifact(text: str) -> Artifact:
    return Artifact(artifact_id="answer", name="answer", parts=[Part(text=text)])


async def _build_file_artifacts(
    services: Services, session: SessionSummary, api_url: str
) -> list[Artifact]:
    """Return the generated files as artifacts: inline up to MAX_INLINE_BYTES, then by URL."""
    artifacts, remaining_bytes, session_id = [], MAX_INLINE_BYTES, session.session_id
    for file_info in session.made_files:
        part = Part(filename=file_info.path.rpartition("/")[2], media_type=file_info.media_type)
        if file_info.size <= remaining_bytes:
            remaining_bytes -= file_info.size
            part.raw = (await services.sessions.file(session_id, file_info.path)).content
        else:
            part.url = f"{api_url}/v1/sessions/{session_id}/files/{quote(file_info.path)}"
        artifacts.append(Artifact(artifact_id=file_info.path, name=part.filename, parts=[part]))
    return artifacts


class A2aRequestHandler(RequestHandler):
    def __init__(self, engine: Engine, actor: Actor, config: CortexConfig, api_url: str) -> None:
        self._agent, self._api_url = config.agent, api_url
        self._member_name = None if config is engine.config else config.agent.name
        self._services = Services(engine, actor)
        # An error that has an HTTP status but no A2A error code.
        self.http_error: CortexError | None = None

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, _: Any) -> types.Task:
        with self._translate_errors():
            session = await self._receive_message(params)
            if not params.configuration.return_immediately:
                turn = Turn(self._services, session, session.last_event_id)
                async for _event in turn.stream_events():
                    pass
                session = turn.session
            return apply_history_length(
                await self._build_session_task(session), params.configuration
            )

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, _: Any
    ) -> AsyncGenerator[TaskUpdate]:
        with self._translate_errors():
            session = await self._receive_message(params)
            async with aclosing(
                stream_task_updates(self._services, session, self._api_url)
            ) as stream:
                async for update in stream:
                    yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, _: Any
    ) -> AsyncGenerator[TaskUpdate]:
        with self._translate_errors():
            if (session := await self._fetch_session(params.id)).status.finished:
                raise errors.UnsupportedOperationError("The task has ended. Use GetTask instead.")
            async with aclosing(
                stream_task_updates(self._services, session, self._api_url)
            ) as stream:
                async for update in stream:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, _: Any) -> types.Task:
        with self._translate_errors():
            return apply_history_length(
                await self._build_session_task(await self._fetch_session(params.id)), params
            )

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, _: Any) -> types.Task:
        with self._translate_errors():
            await self._fetch_session(params.id)
            session = await self._services.sessions.cancel(params.id)
            if session.status is not SessionStatus.CANCELLED:
                raise errors.TaskNotCancelableError(f"The task has ended as {session.status}.")
            return await self._build_session_task(session)

    async def _reject_operation(self, params: Any, context: Any) -> NoReturn:
        raise errors.UnsupportedOperationError

    async def _reject_push_notifications(self, params: Any, context: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_list_tasks = on_get_extended_agent_card = _reject_operation
    on_create_task_push_notification_config = on_get_task_push_notification_config = (
        _reject_push_notifications
    )
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = (
        _reject_push_notifications
    )

    async def _fetch_session(self, task_id: str) -> SessionSummary:
        """Fetch the session `task_id`.

        The lead can access its whole team's sessions, because it may have routed the task to a
        member.
        """
        session = await self._services.sessions.summary(LABEL.validate_python(task_id))
        if self._member_name not in (None, session.agent):
            raise build_not_found_error(f"session {task_id}")
        return session

    async def _build_session_task(self, session: SessionSummary) -> types.Task:
        return await build_task(self._services, session, self._api_url)

    async def _receive_message(self, params: types.SendMessageRequest) -> SessionSummary:
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if any(part.HasField("url") for part in message.parts):
            raise errors.ContentTypeNotSupportedError("Send a file's bytes, not its URL.")
        idempotency_key = hash_token(f"a2a/{self._agent.name}/{message.message_id}")
        return await (self._submit_answer if message.task_id else self._submit_session)(
            message, idempotency_key
        )

    async def _submit_session(self, message: types.Message, idempotency_key: str) -> SessionSummary:
        metadata = get_message_metadata(message)
        submission = Submission(
            agent=self._member_name,
            request=join_text_parts(message.parts),
            # The fallback is deterministic, so a resent message gets the same thread.
            thread_id=message.context_id or idempotency_key[:32],
            files=[
                File(
                    name=part.filename or build_file_name(index, part.media_type), content=part.raw
                )
                for index, part in enumerate(message.parts)
                if part.HasField("raw")
            ],
            interaction_mode=InteractionMode.RPC
            if metadata.get(INTERACTION_MODE) == "rpc"
            else None,
        )
        chain, callee = metadata.get(DELEGATION_CHAIN), self._agent.principal_id
        return await self._services.sessions.submit_delegated_request(
            submission, chain, callee, idempotency_key
        )

    async def _submit_answer(self, message: types.Message, idempotency_key: str) -> SessionSummary:
        session = await self._fetch_session(message.task_id)
        if message.context_id not in ("", get_context_id(session)):
            raise InvalidRequest("The task belongs to another context.")
        if any(part.HasField("raw") for part in message.parts):
            raise InvalidRequest("An answer cannot include files.")
        default_question_id = next(
            (question.clarification_id for question in get_pending_questions(session)), "none"
        )
        answer = ClarificationAnswer(
            clarification_id=get_message_metadata(message).get(QUESTION_ID, default_question_id),
            answer=join_text_parts(message.parts),
        )
        try:
            return await self._services.sessions.answer_question_once(
                session.session_id, answer, idempotency_key
            )
        except Conflict as error:
            advice = "To start another task, send contextId without taskId."
            raise errors.UnsupportedOperationError(f"{error} {advice}") from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with convert_validation_errors():
                yield
        except NotFound as error:
            raise errors.TaskNotFoundError(str(error)) from None
        except Conflict:
            raise errors.InvalidParamsError("This messageId was used by another message.") from None
        except InvalidRequest as error:
            raise errors.InvalidParamsError(f"{error.code}: {error}") from None
        except CortexError as error:
            self.http_error = error
            raise errors.InternalError(error.code) from None
