"""Watches a session until it finishes: shows progress, prompts for answers, prints the result."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, redirect_stdout
from pathlib import Path

import click

from cortex_api.cli.backend import Backend
from cortex_api.cli.files import translate_file_errors
from cortex_api.cli.output.progress import LineProgressView, LiveProgressView
from cortex_api.cli.output.sessions import format_question, print_outcome
from cortex_api.cli.output.terminal import sanitize_text, truncate_line
from cortex_api.cli.process import EXIT_INCOMPLETE, install_stop_signals, run_until_stopped
from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.models.events import ClarificationEvent, NoticeEvent
from cortex_worker.models.questions import Question
from cortex_worker.models.sessions import ClarificationAnswer, Session
from cortex_worker.models.states import SessionStatus


def is_stdin_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


async def prompt_for_answer(backend: Backend, session_id: str, question: Question) -> None:
    click.echo(format_question(question), err=True)
    while True:
        line = await read_line("> ")
        if not line:  # Treat Ctrl-D like Ctrl-C.
            signal.raise_signal(signal.SIGINT)
            await asyncio.Future()
        if not (text := line.strip()):
            continue
        options_by_number = {
            str(number): option for number, option in enumerate(question.options, 1)
        }
        text = text if text in question.options else options_by_number.get(text, text)
        try:
            answer = ClarificationAnswer(clarification_id=question.clarification_id, answer=text)
            await backend.services.sessions.answer(session_id, answer)
        except (InvalidRequest, Conflict) as error:
            click.echo(sanitize_text(str(error)), err=True)
            if isinstance(error, InvalidRequest):
                continue
        return


async def read_line(prompt: str) -> str:
    """Read a line without blocking the event loop, so other tasks and Ctrl-C keep working."""
    click.echo(prompt, nl=False, err=True)
    # Piped input is buffered ahead, and the event loop cannot poll a regular file.
    if not sys.stdin.isatty():
        return await asyncio.to_thread(sys.stdin.readline)
    loop, input_ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, input_ready.set)
    try:
        await input_ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline()


async def run_session_to_completion(
    backend: Backend,
    start_session: Callable[[], Awaitable[Session]],
    as_json: bool,
    output_directory: Path | None = None,
) -> int:
    """Submit or reopen a session with `start_session`, watch it, and return the exit code."""
    stop, force_stop = install_stop_signals()
    with redirect_stdout(sys.stderr):  # Keeps handlers' output out of the result.
        async with backend.run_embedded_worker(force_stop):
            session = await start_session()
            click.echo(f"session {session.session_id}", err=True)
            if not session.status.finished:
                await backend.warn_if_no_workers()
                await run_until_stopped(stop, watch_session(backend, session))
            if stop.is_set() and backend.embedded:
                click.echo("Waiting for in-flight calls. Interrupt again to abort them.", err=True)
    session = await backend.services.sessions.get(session.session_id)
    print_outcome(session, as_json)
    if output_directory:
        await save_files(backend, session, output_directory)
    elif file_list := ", ".join(file_info.path for file_info in session.made_files):
        save_command = f"cortex sessions files {session.session_id} --output FOLDER"
        click.echo(
            f"Files: {truncate_line(file_list, 300)}\nTo save them: {save_command}", err=True
        )
    if not session.status.finished and not session.clarifications:
        advice, command = (
            ("To finish it", "resume") if backend.embedded else ("It is still running", "show")
        )
        click.echo(f"{advice}: cortex sessions {command} {session.session_id}", err=True)
    return 0 if session.status is SessionStatus.COMPLETED else EXIT_INCOMPLETE


async def save_files(backend: Backend, session: Session, output_directory: Path) -> None:
    for file_info in session.made_files:
        file = await backend.services.sessions.file(session.session_id, file_info.path)
        target = output_directory / file_info.path
        with translate_file_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.content)
        click.echo(sanitize_text(f"Saved {target}"), err=True)


async def watch_session(backend: Backend, session: Session) -> None:
    """Show the session's events and prompt for answers to its questions.

    If standard input is not a terminal, return as soon as the session is `waiting`.
    """
    session_id, is_interactive = session.session_id, is_stdin_interactive()
    view = LiveProgressView(session) if sys.stderr.isatty() else LineProgressView()
    if is_interactive:
        for question in session.clarifications:
            await prompt_for_answer(backend, session_id, question)
    elif session.status is SessionStatus.WAITING:
        return
    with view.open_display():
        async with aclosing(
            backend.services.sessions.events(session_id, session.last_event_id)
        ) as events:
            async for event in events:
                view.show_event(event)
                if is_interactive and isinstance(event, ClarificationEvent):
                    with view.suspend_display():
                        await prompt_for_answer(backend, session_id, event)
                elif (
                    not is_interactive
                    and isinstance(event, NoticeEvent)
                    and event.code == "waiting"
                ):
                    return
