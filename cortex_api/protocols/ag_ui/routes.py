"""The AG-UI route. A run either submits a new session or resumes one with answers."""

from ag_ui.core import DataSource, ResumeEntry, RunAgentInput, TextPart, UserMessage
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Request, Response

from cortex_api.http.auth import AG_UI_PATH
from cortex_api.http.event_stream import EventStream
from cortex_api.http.routes import ServicesDependency
from cortex_api.protocols.ag_ui.run import AgUiRun
from cortex_api.protocols.turns import Turn, get_addressed_agent
from cortex_worker.base.errors import InvalidRequest, convert_validation_errors
from cortex_worker.base.text import LABEL, to_json
from cortex_worker.models.files import build_file_name
from cortex_worker.models.identity import hash_token
from cortex_worker.models.questions import APPROVE, DENY, parse_session_id
from cortex_worker.models.sessions import ClarificationAnswer, SessionSummary, Submission
from cortex_worker.services import Services

_MESSAGE_ID_KEY = "ag_ui_message_id"


async def start_turn(services: Services, run_input: RunAgentInput, agent: str | None) -> Turn:
    message = next(
        (
            candidate
            for candidate in reversed(run_input.messages)
            if isinstance(candidate, UserMessage)
        ),
        None,
    )
    if run_input.resume:
        turn = await _resume_session(services, run_input.thread_id, run_input.resume)
        is_new_message = (
            message and turn.session.metadata.get(_MESSAGE_ID_KEY, message.id) != message.id
        )
        if not (is_new_message and _has_cancelled_entry(run_input.resume)):
            return turn
    if message is None:
        raise InvalidRequest("messages: there is no user message.")
    idempotency_key = hash_token(
        to_json(["ag-ui", agent, run_input.thread_id, run_input.run_id, message.id])
    )
    return Turn(
        services,
        await services.sessions.submit(
            _build_submission(run_input, message, agent), idempotency_key
        ),
        0,
    )


def _build_submission(
    run_input: RunAgentInput, message: UserMessage, agent: str | None
) -> Submission:
    content, texts, files = message.content, [], []
    parts = [TextPart(text=content)] if isinstance(content, str) else content
    for index, part in enumerate(parts):
        if isinstance(part, TextPart):
            texts.append(part.text)
        elif isinstance(part.source, DataSource):
            name = _get_field(part.metadata, "filename") or build_file_name(
                index, part.source.mime_type
            )
            files.append({"name": name, "content": part.source.value})
        else:
            raise InvalidRequest("Send a file's bytes, not its URL.")
    texts += [
        f"{context_entry.description}: {context_entry.value}"
        for context_entry in run_input.context or ()
    ]
    return Submission.model_validate(
        {
            "request": "\n\n".join(texts),
            "agent": agent,
            "thread_id": run_input.thread_id,
            "files": files,
            "user_id": _get_field(run_input.forwarded_props, "user_id"),
            "metadata": {_MESSAGE_ID_KEY: message.id},
        }
    )


async def _resume_session(services: Services, thread_id: str, entries: list[ResumeEntry]) -> Turn:
    session_id = LABEL.validate_python(parse_session_id(entries[0].interrupt_id))
    session: SessionSummary = await services.sessions.summary(session_id)
    if session.thread_id != thread_id:
        raise InvalidRequest("resume: the interrupt belongs to another thread.")
    last_event_id = session.last_event_id
    if _has_cancelled_entry(entries):
        return Turn(services, await services.sessions.cancel(session_id), last_event_id)
    approval_ids = {
        question.clarification_id
        for question in session.clarifications
        if question.kind == "approval"
    }
    for entry in entries:
        answer = ClarificationAnswer(
            clarification_id=entry.interrupt_id,
            answer=_format_answer(entry.payload, entry.interrupt_id in approval_ids),
        )
        idempotency_key = hash_token(to_json([entry.interrupt_id, entry.payload]))
        session = await services.sessions.answer_question_once(session_id, answer, idempotency_key)
    return Turn(services, session, last_event_id)


def _has_cancelled_entry(entries: list[ResumeEntry]) -> bool:
    return any(entry.status == "cancelled" for entry in entries)


def _format_answer(payload: object, is_approval: bool) -> str:
    if payload is None:
        raise InvalidRequest("resume: an interrupt that is resolved needs a `payload`.")
    if is_approval and payload in ({"approved": True}, {"approved": False}):
        return APPROVE if _get_field(payload, "approved") else DENY
    return payload if isinstance(payload, str) else to_json(payload)


def _get_field(container: object, name: str) -> object:
    return container.get(name) if isinstance(container, dict) else None


router = APIRouter()


@router.post(AG_UI_PATH)
@router.post(f"{AG_UI_PATH}/{{agent}}", name="run")
async def run_agent(services: ServicesDependency, request: Request) -> Response:
    agent = get_addressed_agent(request).agent.name if request.path_params else None
    with convert_validation_errors():
        run_input = RunAgentInput.model_validate_json(await request.body())
        turn = await start_turn(services, run_input, agent)
    return EventStream(
        AgUiRun(services, run_input, turn).stream_event_batches(), EventEncoder().encode
    )
