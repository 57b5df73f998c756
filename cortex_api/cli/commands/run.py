"""`cortex run` and `cortex chat`."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from cortex_api.cli.backend import Backend, run_with_backend
from cortex_api.cli.options import (
    agent_option,
    common_options,
    config_option,
    model_option,
    parse_options,
    run_options,
    user_option,
)
from cortex_api.cli.output.session_watch import (
    is_stdin_interactive,
    read_line,
    run_session_to_completion,
    watch_session,
)
from cortex_api.cli.output.sessions import print_outcome
from cortex_api.cli.process import EXIT_INCOMPLETE, install_stop_signals, run_until_stopped
from cortex_worker.base.errors import convert_validation_errors
from cortex_worker.base.ids import generate_id
from cortex_worker.models.files import File
from cortex_worker.models.sessions import Submission
from cortex_worker.models.states import InteractionMode, SessionStatus


@click.command()
@click.argument("request")
@user_option
@click.option("--thread", "thread_id", help="Send this thread's earlier turns to the model.")
@click.option("--file", "files", multiple=True, type=click.Path(), help="An input file to attach.")
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), help="Directory for generated files."
)
@run_options
@model_option
@common_options
def run(model: str | None, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Run REQUEST, with live progress. Needs no server. Exits 0 only if it is completed."""
    mode = None if is_stdin_interactive() else InteractionMode.RPC
    with convert_validation_errors():
        files = [File.from_path(file_path) for file_path in arguments["files"]]
    submission = parse_options(Submission, arguments, interaction_mode=mode, files=files)

    async def run_request(backend: Backend) -> int:
        return await run_session_to_completion(
            backend,
            partial(backend.services.sessions.submit, submission),
            as_json,
            arguments["output"],
        )

    sys.exit(run_with_backend(path, run_request, model))


@click.command()
@user_option
@agent_option
@click.option("--thread", help="ID of an earlier chat to continue.")
@model_option
@config_option
def chat(thread: str | None, model: str | None, path: Path | None, **arguments: Any) -> None:
    """Chat with the agent, one line per turn. Ctrl-C cancels a turn, and Ctrl-D exits."""
    thread, is_interactive = thread or generate_id(), is_stdin_interactive()
    mode = None if is_interactive else InteractionMode.RPC

    async def run_chat(backend: Backend) -> int:
        sessions, exit_code = backend.services.sessions, 0
        stop, force_stop = install_stop_signals()
        async with backend.run_embedded_worker(force_stop):
            click.echo(f"To resume this chat: cortex chat --thread {shlex.quote(thread)}", err=True)
            while line := await run_until_stopped(
                stop, read_line("\nyou> " if is_interactive else "")
            ):
                if not line.strip():
                    continue
                submission = parse_options(
                    Submission,
                    arguments,
                    request=line.strip(),
                    thread_id=thread,
                    interaction_mode=mode,
                )
                session = await sessions.submit(submission)
                await run_until_stopped(stop, watch_session(backend, session))
                if stop.is_set():
                    await sessions.cancel(session.session_id)
                if is_interactive:
                    stop.clear()
                print_outcome(session := await sessions.get(session.session_id), as_json=False)
                exit_code = (
                    exit_code if session.status is SessionStatus.COMPLETED else EXIT_INCOMPLETE
                )
        return exit_code

    sys.exit(run_with_backend(path, run_chat, model))
