"""`cortex stats`, `report`, `ledger` and `replay`."""

from pathlib import Path
from typing import Any, get_args

import click

from cortex_api.cli import options
from cortex_api.cli.backend import Backend, run_with_backend
from cortex_api.cli.options import common_options, normalize_timestamp, parse_options
from cortex_api.cli.output.progress import describe_event
from cortex_api.cli.output.tables import format_cost, print_page
from cortex_worker.base.text import to_json
from cortex_worker.models.audit import AuditEntry, AuditFilter, ReplayEntry
from cortex_worker.models.calls import (
    UNANSWERED,
    InputNeeded,
    JournalEntry,
    JournalNote,
    Reply,
    ToolResult,
)
from cortex_worker.models.common import Page
from cortex_worker.models.events import SessionEndEvent
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.reports import (
    MAX_GROUPS,
    ReportName,
    StatsFilter,
    SummaryFilter,
    WorkFilter,
    WorkItem,
)
from cortex_worker.models.states import SessionStatus


@click.command()
@click.option(
    "--by",
    multiple=True,
    help="Group by any of user, model, schedule, batch, day.  [default: all but batch]",
)
@options.user_option
@click.option("--since", metavar="DATE", help="Days are in UTC.")
@click.option("--until", metavar="DATE")
@click.option("--limit", default=MAX_GROUPS, show_default=True)
@options.cursor_option
@common_options
def stats(by: tuple[str, ...], path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Show model calls, tokens and cost."""
    filters = parse_options(
        StatsFilter, arguments, by=" ".join(by).replace(",", " ").split() or None
    )
    print_page(
        run_with_backend(path, lambda backend: backend.services.reports.stats(filters)),
        as_json,
        lambda spending: {
            **spending.group,
            "calls": spending.calls,
            "tokens in": spending.prompt_tokens,
            "tokens out": spending.completion_tokens,
            "cost": format_cost(spending.cost_usd),
        },
    )


@click.command()
@click.argument("name", type=click.Choice(["summary", *get_args(ReportName)]))
@click.option("--label", multiple=True, metavar="KEY=VALUE", help="Only work with this `metadata`.")
@click.option("--by", metavar="KEY", help="For `summary`: group by the values of this label.")
@options.user_option
@click.option("--since", metavar="TIME", help="A date in UTC, or a time with its offset.")
@options.paging_options
@common_options
def report(
    name: Any, since: str | None, path: Path | None, as_json: bool, **arguments: Any
) -> None:
    """Count sessions by status, or list the work that is open, blocked, overdue or failed."""
    arguments["since"] = normalize_timestamp(since)
    if name != "summary":
        filters = parse_options(WorkFilter, arguments)
        print_page(
            run_with_backend(path, lambda backend: backend.services.reports.work(name, filters)),
            as_json,
            _build_work_row,
        )
        return
    summary_filters = parse_options(SummaryFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.reports.summary(summary_filters)),
        as_json,
        lambda summary: {
            summary_filters.by or "label": summary.label,
            "sessions": summary.total,
            **{str(status): summary.counts.get(status) for status in SessionStatus},
        },
    )


def _build_work_row(work: WorkItem) -> dict[str, object]:
    return {
        "id": work.session_id or work.batch_id or work.schedule,
        "task": work.task_id,
        "status": work.status,
        "owner": work.owner or work.user_id,
        "due": work.due_at,
        "done": work.progress and f"{work.progress}%",
        "summary": work.what[:60],
        "reason": work.error or work.note,
    }


def _format_actor(audit_entry: AuditEntry) -> str:
    chain = (
        (*audit_entry.principal.delegation_chain, audit_entry.principal.principal_id)
        if audit_entry.principal
        else ()
    )
    return audit_entry.actor + f" for {' > '.join(chain)}" * bool(chain)


def _format_detail(audit_entry: AuditEntry) -> str:
    return " ".join(
        f"{key}={value}" for key, value in audit_entry.detail.items() if value is not None
    )


@click.command()
@options.user_option
@click.option("--subject", help="A session's or batch's id, schedule:NAME or token:ID.")
@options.paging_options
@common_options
def ledger(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Show the audit log, newest first."""
    filters = parse_options(AuditFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.reports.ledger(filters)),
        as_json,
        lambda audit_entry: {
            "at": audit_entry.at,
            "actor": _format_actor(audit_entry),
            "action": audit_entry.action,
            "subject": audit_entry.subject,
            "detail": _format_detail(audit_entry),
        },
    )


@click.command()
@click.argument("session_id")
@click.option("--user", "--user-id", "user_id", help="Fail unless this user owns the session.")
@common_options
def replay(session_id: str, user_id: str | None, path: Path | None, as_json: bool) -> None:
    """Show a session as a timeline, with every model and tool call. --json has the full text."""

    async def fetch_timeline(backend: Backend) -> Page[ReplayEntry]:
        if user_id and (await backend.services.sessions.get(session_id)).user_id != user_id:
            raise build_not_found_error(f"session {session_id}")
        return await backend.services.reports.replay(session_id)

    page = run_with_backend(path, fetch_timeline)
    start = page.data[0].at
    print_page(
        page
        if as_json
        else Page(data=[entry for entry in page.data if _format_timeline_entry(entry)]),
        as_json,
        lambda entry: {
            f"from {start:%Y-%m-%d %H:%M:%S} UTC": f"+{(entry.at - start).total_seconds():.3f} s",
            "step": entry.step,
            "what": _format_timeline_entry(entry),
        },
    )


def _format_timeline_entry(timeline_entry: ReplayEntry) -> str | None:
    if audit_entry := timeline_entry.act:
        return f"{audit_entry.action} by {_format_actor(audit_entry)} {_format_detail(audit_entry)}"
    if isinstance(event := timeline_entry.event, SessionEndEvent):
        return event.message
    if timeline_entry.call:
        return _format_journal_entry(timeline_entry.call)
    return describe_event(event) if event else None


def _format_journal_entry(entry: JournalEntry) -> str:
    match entry:
        case Reply(spend=spend):
            annotations = "".join(f" [calls {call.name}]" for call in entry.tool_calls)
            tokens = f"{spend.prompt_tokens:,} + {spend.completion_tokens:,} tokens"
            if entry.finish_reason == UNANSWERED:
                annotations = " [unanswered]"
            return f"{spend.model} as {spend.role}, {tokens}:{annotations} {entry.text}"
        case ToolResult():
            outcome = "failed" if entry.is_error else "gave"
            return f"{entry.tool} {to_json(entry.arguments)[:80]} {outcome}: {entry.text}"
        case InputNeeded():
            return "the tool asked for input"
        case JournalNote():
            return f"{entry.kind}: {entry.text}"
