"""Prints a session's answer, summary, questions and tasks."""

import json
import sys

import click
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from cortex_api.cli.output.progress import STATE_SYMBOLS
from cortex_api.cli.output.tables import create_console, format_cost
from cortex_api.cli.output.terminal import format_json, sanitize_text, truncate_line
from cortex_worker.models.questions import Question
from cortex_worker.models.sessions import Session
from cortex_worker.models.states import StepKind
lazy from cortex_api.cli.output.markdown import Markdown

_MAX_STYLED_CHARS = 100_000  # Styling a longer text would take many seconds.


def print_answer(text: str) -> None:
    if not sys.stdout.isatty():
        print(text)
    elif len(text) > _MAX_STYLED_CHARS:
        print(sanitize_text(text))
    else:
        # Sanitize again after rendering, because Markdown decodes entities and `%1B` in links.
        segments = (terminal := create_console()).render(Markdown(sanitize_text(text)))
        terminal.print(
            Segments(segment._replace(text=sanitize_text(segment.text)) for segment in segments),
            end="",
        )


def print_outcome(session: Session, as_json: bool) -> None:
    """Print the answer to standard output, and the summary and questions to standard error."""
    if as_json:
        click.echo(format_json(session))
    elif session.response is not None:
        print_answer(session.response)
    click.echo(sanitize_text(_format_session_summary(session)), err=True)
    for question in session.clarifications:
        command = f"cortex sessions answer {session.session_id} ANSWER"
        if len(session.clarifications) > 1:
            command += f" --question {question.clarification_id}"
        click.echo(f"{format_question(question)}\nTo answer: {command}", err=True)


def _format_session_summary(session: Session) -> str:
    completion, usage = session.task_completion, session.token_usage
    details = [f"{completion.completed_tasks} of {completion.total_tasks} tasks"]
    if session.duration_seconds is not None:
        details.append(f"{session.duration_seconds:.1f} s")
    if usage.total_tokens:
        details.append(f"{usage.total_tokens:,} tokens")
        details.append(format_cost(usage.cost_usd))
    if session.validation_report:
        details.append(f"score {session.validation_report.composite_score:g}")
    errors = [session.error, *(session.memory.errors if session.memory else ())]
    return "\n".join([f"{session.status}: {', '.join(details)}", *map(str, filter(None, errors))])


def format_question(question: Question) -> str:
    asker = "The agent" if question.task_id == StepKind.PLAN.step_name else question.task_id
    lines = [f"{asker} asks: {question.question}"]
    if question.arguments is not None:
        lines.append(json.dumps(question.arguments, indent=2, ensure_ascii=False))
    if question.form:
        fields = json.dumps(question.form.get("properties"), indent=2, ensure_ascii=False)
        lines.append(f"Answer with these fields, as JSON, or with 'decline': {fields}")
    lines += (f"  {number}. {option}" for number, option in enumerate(question.options, 1))
    return sanitize_text("\n".join(lines))


def print_tasks(session: Session) -> None:
    table = Table("wave", "task", "type", "status", "attempts", "error", box=None, pad_edge=False)
    for task in sorted(session.tasks, key=lambda task: task.wave):
        status = Text(task.status, STATE_SYMBOLS[task.status][1])
        error = Text(sanitize_text(task.error.message) if task.error else "")
        table.add_row(str(task.wave), task.id, task.type, status, str(task.attempts), error)
    click.echo(f"{sanitize_text(session.user_id)} asked: {truncate_line(session.request, 500)}\n")
    if session.tasks:
        create_console().print(table, "")
