"""`cortex sessions` and `cortex tasks`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from cortex_api.cli import options
from cortex_api.cli.backend import Backend, run_with_backend
from cortex_api.cli.options import common_options, model_option, parse_options
from cortex_api.cli.output.session_watch import run_session_to_completion, save_files
from cortex_api.cli.output.sessions import print_outcome, print_tasks
from cortex_api.cli.output.tables import print_page
from cortex_api.cli.output.terminal import format_json, truncate_line
from cortex_worker.base.errors import Conflict, InvalidRequest, convert_validation_errors
from cortex_worker.models.common import Page
from cortex_worker.models.sessions import (
    ClarificationAnswer,
    Resumption,
    Session,
    SessionFilter,
    TaskReport,
)
from cortex_worker.models.states import SessionStatus


@click.group()
def sessions() -> None:
    """List, show, cancel, resume and answer sessions."""


@sessions.command("list")
@click.option("--status", type=click.Choice([str(status) for status in SessionStatus]))
@options.user_option
@click.option("--thread", "thread_id")
@click.option("--batch", "batch_id")
@click.option("--schedule")
@click.option("--parent", "parent_id", help="List the child sessions of this session.")
@click.option("--ant")
@options.paging_options
@common_options
def list_sessions(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List sessions, newest first."""
    filters = parse_options(SessionFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.sessions.find(filters)),
        as_json,
        lambda session: {
            "session": session.session_id,
            "created": session.created_at,
            "status": session.status,
            "user": session.user_id,
            "agent": session.ant or session.agent,
            "request": truncate_line(session.request, 60),
        },
    )


@sessions.command()
@click.argument("session_id")
@common_options
def show(session_id: str, path: Path | None, as_json: bool) -> None:
    """Show a session's tasks and its answer."""
    session = run_with_backend(path, lambda backend: backend.services.sessions.get(session_id))
    if not as_json:
        print_tasks(session)
    print_outcome(session, as_json)


@sessions.command()
@click.argument("session_id")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="Save generated files in this directory.",
)
@common_options
def files(session_id: str, output: Path | None, path: Path | None, as_json: bool) -> None:
    """List a session's files."""

    async def list_files(backend: Backend) -> None:
        session = await backend.services.sessions.get(session_id)
        print_page(
            Page(data=session.files),
            as_json,
            lambda file_info: {
                "file": file_info.path,
                "bytes": file_info.size,
                "type": file_info.media_type,
            },
        )
        if output:
            await save_files(backend, session, output)

    run_with_backend(path, list_files)


@sessions.command()
@click.argument("session_id")
@common_options
def cancel(session_id: str, path: Path | None, as_json: bool) -> None:
    """Cancel a session and abort its in-flight calls."""
    session = run_with_backend(path, lambda backend: backend.services.sessions.cancel(session_id))
    click.echo(format_json(session) if as_json else session.status)


@sessions.command()
@click.argument("session_id")
@options.budget_options
@model_option
@common_options
def resume(
    session_id: str, model: str | None, path: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Run a session's unfinished steps, with live progress. Exits 0 only if it is completed."""

    async def resume_session(backend: Backend) -> int:
        async def reopen_session() -> Session:
            session = await backend.services.sessions.get(session_id)
            if session.status is SessionStatus.COMPLETED:
                return session
            return await backend.services.sessions.resume(
                session_id, parse_options(Resumption, arguments)
            )

        return await run_session_to_completion(backend, reopen_session, as_json)

    sys.exit(run_with_backend(path, resume_session, model))


@sessions.command()
@click.argument("session_id")
@click.argument("text", metavar="ANSWER")
@click.option("--question", help="Question ID, required if several are open.")
@model_option
@common_options
def answer(
    session_id: str,
    text: str,
    question: str | None,
    model: str | None,
    path: Path | None,
    as_json: bool,
) -> None:
    """Answer a session's question.

    If the session's embedded process has exited, this command runs the session to completion.
    """

    async def submit_answer(backend: Backend) -> int:
        services = backend.services
        clarification_id = question or _get_only_question_id(
            await services.sessions.get(session_id)
        )
        with convert_validation_errors():
            clarification_answer = ClarificationAnswer(
                clarification_id=clarification_id, answer=text
            )
        session = await services.sessions.answer(session_id, clarification_answer)
        if backend.embedded:
            # The owning process is alive and continues the session.
            with suppress(Conflict):
                return await run_session_to_completion(
                    backend, lambda: services.sessions.resume(session_id), as_json
                )
        click.echo(format_json(session) if as_json else session.status)
        return 0

    sys.exit(run_with_backend(path, submit_answer, model))


def _get_only_question_id(session: Session) -> str:
    match [question.clarification_id for question in session.clarifications]:
        case [clarification_id]:
            return clarification_id
        case []:
            raise Conflict("The session has no open question.", code="question_closed")
        case clarification_ids:
            raise InvalidRequest(f"Choose one with --question: {', '.join(clarification_ids)}")


@click.group()
def tasks() -> None:
    """Report the status of external tasks. `cortex report open` lists them."""


@tasks.command("report")
@click.argument("session_id")
@click.argument("task_id")
@click.argument("status", type=click.Choice(["progress", "done", "blocked", "failed"]))
@click.option("--evidence", help="For `done`: the task's output.")
@click.option("--message")
@click.option("--progress", type=int, help="Percentage complete.")
@common_options
def report_on_task(
    session_id: str, task_id: str, path: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Report the status of an external task."""
    task_report = parse_options(TaskReport, arguments)

    async def submit_report(backend: Backend) -> None:
        task = await backend.services.sessions.report(session_id, task_id, task_report)
        click.echo(format_json(task) if as_json else f"{task.id}: {task_report.status}")
        if backend.embedded and task_report.status in ("done", "failed"):
            click.echo(
                f"If no process is running the session: cortex sessions resume {session_id}",
                err=True,
            )

    run_with_backend(path, submit_report)
