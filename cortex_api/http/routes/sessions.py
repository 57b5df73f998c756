"""/v1/sessions"""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Query, Response

from cortex_api.http.event_stream import EventStream
from cortex_api.http.routes import IdempotencyKey, ServicesDependency
from cortex_worker.base.text import Label
from cortex_worker.models.audit import ReplayEntry
from cortex_worker.models.common import Page
from cortex_worker.models.reports import TaskDetail
from cortex_worker.models.sessions import (
    MAX_WAIT_SECONDS,
    ClarificationAnswer,
    Resumption,
    Session,
    SessionFilter,
    SessionSummary,
    Submission,
    Task,
    TaskReport,
)

router = APIRouter(prefix="/sessions", tags=["sessions"])


@router.post("", status_code=202, name="submit")
async def submit_session(
    services: ServicesDependency, submission: Submission, idempotency_key: IdempotencyKey = None
) -> Session:
    """Create a session. Repeating an `Idempotency-Key` returns the same session."""
    return await services.sessions.submit(submission, idempotency_key)


@router.get("")
async def list_sessions(
    services: ServicesDependency, filters: Annotated[SessionFilter, Query()]
) -> Page[SessionSummary]:
    """List sessions, newest first, without task outputs."""
    return await services.sessions.find(filters)


@router.get("/{session_id}")
async def get_session(
    services: ServicesDependency,
    session_id: Label,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
) -> Session:
    """Return the session. With `wait`, block until it finishes or `wait` seconds have elapsed."""
    return await services.sessions.get(session_id, wait)


@router.get("/{session_id}/summary")
async def get_summary(services: ServicesDependency, session_id: Label) -> SessionSummary:
    """Return the session without task outputs."""
    return await services.sessions.summary(session_id)


@router.get("/{session_id}/tasks/{task_id}")
async def get_task(services: ServicesDependency, session_id: Label, task_id: Label) -> TaskDetail:
    """Return the task with its output, calls and cost.

    `task_id` may also be `@plan`, `@synthesis` or `@validation`.
    """
    return await services.sessions.task(session_id, task_id)


@router.get("/{session_id}/events", response_class=EventStream, status_code=200)
async def follow_events(
    services: ServicesDependency,
    session_id: Label,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> Response:
    """Stream the session's events from the start, or after `Last-Event-ID`.

    The stream ends after a finished session's last event.
    """
    return EventStream(await services.sessions.open_event_stream(session_id, last_event_id))


@router.get("/{session_id}/files/{path:path}", response_class=Response, name="download")
async def download_file(services: ServicesDependency, session_id: Label, path: str) -> Response:
    """Download one of the session's `files`.

    Browsers save it and never render it in this origin.
    """
    file = await services.sessions.file(session_id, path)
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
    }
    return Response(file.content, headers=headers, media_type=file.media_type)


@router.get("/{session_id}/replay", name="replay")
async def get_replay(services: ServicesDependency, session_id: Label) -> Page[ReplayEntry]:
    """List the session's audit entries, events, and model and tool calls in chronological order."""
    return await services.reports.replay(session_id)


@router.post("/{session_id}/cancel", name="cancel")
async def cancel_session(services: ServicesDependency, session_id: Label) -> Session:
    """Cancel the session, and abort its in-flight calls. A finished session is unchanged."""
    return await services.sessions.cancel(session_id)


@router.post("/{session_id}/resume", name="resume")
async def resume_session(
    services: ServicesDependency, session_id: Label, resumption: Resumption = Resumption()
) -> Session:
    """Run only the steps that did not complete, and then synthesis and validation."""
    return await services.sessions.resume(session_id, resumption)


@router.post("/{session_id}/answers", name="answer")
async def answer_question(
    services: ServicesDependency, session_id: Label, answer: ClarificationAnswer
) -> Session:
    """Answer one of the session's `clarifications`."""
    return await services.sessions.answer(session_id, answer)


@router.post("/{session_id}/tasks/{task_id}/reports")
async def report_on_task(
    services: ServicesDependency, session_id: Label, task_id: Label, report: TaskReport
) -> Task:
    """Report the status of an external task."""
    return await services.sessions.report(session_id, task_id, report)
