"""Waits for a batch and shows its progress, then prints its summary or writes its results."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, nullcontext, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Self

import click
from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cortex_api.cli.backend import Backend
from cortex_api.cli.files import open_atomic_output, translate_file_errors
from cortex_api.cli.output.sessions import print_answer
from cortex_api.cli.output.tables import format_cost
from cortex_api.cli.output.terminal import format_json, sanitize_text, truncate_line
from cortex_api.cli.process import EXIT_INCOMPLETE, install_stop_signals, run_until_stopped
from cortex_worker.base.errors import InvalidRequest, Unavailable
from cortex_worker.formats.batch_results import build_file_stem, serialize_results, write_report
from cortex_worker.models.batches import Batch, BatchFilter, ResumedBatch, describe_skipped_items
from cortex_worker.models.events import NoticeEvent
from cortex_worker.models.sessions import SessionFilter
from cortex_worker.models.states import BatchStatus, SessionStatus
lazy from cortex_worker.batches.transitions import TRANSIENT_CAUSES

_FORMATS_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", "": "folder"}
_MAX_LISTED_SESSIONS = 10


def format_batch_counts(batch: Batch) -> str:
    counts = [
        f"{batch.counts[status]:,} {status}" for status in SessionStatus if status in batch.counts
    ]
    usage_text = f"; {batch.total_tokens:,} tokens, {format_cost(batch.cost_usd)}"
    return ", ".join(counts) + usage_text * bool(batch.total_tokens)


def format_batch_summary(batch: Batch) -> str:
    lines = [f"{batch.status}: {format_batch_counts(batch)}"]
    if batch.error:
        lines.append(str(batch.error))
    if batch.probe_at:
        lines.append("One item is retried periodically. The batch resumes when one succeeds.")
    return sanitize_text("\n".join(lines))


def print_batch(batch: Batch, as_json: bool) -> None:
    click.echo(format_json(batch) if as_json else format_batch_summary(batch))
    if batch.report and batch.report.response and not as_json:
        click.echo()
        print_answer(batch.report.response)


def warn_of_skipped_items(batch: ResumedBatch) -> None:
    if not batch.skipped_count:
        return
    command = f"run: cortex batch retry {batch.batch_id} --include-unknown-outcomes"
    click.echo(describe_skipped_items(batch.skipped_count, command), err=True)
    for session_id in batch.skipped_session_ids[:_MAX_LISTED_SESSIONS]:
        click.echo(sanitize_text(f"  session {session_id}"), err=True)
    if (unlisted_count := batch.skipped_count - _MAX_LISTED_SESSIONS) > 0:
        click.echo(f"  and {unlisted_count:,} more, which `batch retry --json` lists", err=True)


class ResultDestination(NamedTuple):
    path: Path | None  # None means standard output.
    format: str

    @classmethod
    def from_options(cls, path: Path | None, format: str | None) -> Self:
        """Validate --output and --format before the batch runs, so that a mistake fails early."""
        if path is None:
            if format == "folder":
                raise InvalidRequest("--format folder requires a directory in --output.")
            return cls(None, format or "jsonl")
        format = format or (
            "folder" if path.is_dir() else _FORMATS_BY_SUFFIX.get(path.suffix.lower())
        )
        if not format:
            raise InvalidRequest(
                f"{path}: --output must be a .jsonl or .csv file or a directory, or set --format."
            )
        with translate_file_errors():
            (path if format == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        return cls(path, format)

    async def write_results(self, backend: Backend, batch: Batch) -> None:
        pages = backend.services.batches.results(batch.batch_id)
        if self.path and self.format == "folder":
            item_number = 0
            with translate_file_errors():
                async for results in pages:
                    for result in results:
                        item_number += 1
                        write_report(
                            self.path, build_file_stem(item_number, batch.total, result), result
                        )
                if batch.report:
                    write_report(self.path, "report", batch.report)
            return
        is_terminal = self.path is None and sys.stdout.isatty()
        with open_atomic_output(self.path) as output_file:
            async for text in serialize_results(pages, "csv" if self.format == "csv" else "jsonl"):
                output_file.write(sanitize_text(text) if is_terminal else text)


_PROGRESS_LINE_INTERVAL_SECONDS = 10  # Applies when standard error is not a terminal.
_RATE_WINDOW_SECONDS = 120
_STALL_SECONDS = 2  # Time without a finished item before the cause is queried.


def get_exit_code(batch: Batch) -> int:
    return 0 if batch.status is BatchStatus.COMPLETED else EXIT_INCOMPLETE


async def find_unfinished_batch(
    backend: Backend, user_id: str | None, predicate: Callable[[Batch], bool]
) -> Batch | None:
    cursor = None
    while True:
        filters = BatchFilter(unfinished=True, user_id=user_id, cursor=cursor)
        page = await backend.services.batches.find(filters)
        for batch in page.data:
            if predicate(batch) and batch.status is not BatchStatus.CANCELLING:
                return batch
        if not (cursor := page.next_cursor):
            return None


async def wait_for_batch(backend: Backend, batch_id: str, should_run: bool) -> Batch:
    """Show progress until the batch finishes or needs user action, and return the batch.

    If `should_run` is true and no other process can run the batch, run it in this process.
    """
    if (batch := await backend.services.batches.get(batch_id)).status.finished and not should_run:
        return batch
    stop, force_stop = install_stop_signals()
    await backend.warn_if_no_workers()
    local_backend = await backend.adopt_batch(batch_id)
    if local_backend and not should_run:
        click.echo(
            f"No process is running the batch. Run: cortex batch resume {batch_id}", err=True
        )
    with redirect_stdout(sys.stderr):  # Keeps handlers' output out of the results.
        async with AsyncExitStack() as stack:
            if local_backend and should_run:
                await stack.enter_async_context(local_backend.run_embedded_worker(force_stop))
            if should_run or not local_backend:
                await run_until_stopped(stop, _poll_batch_progress(backend, batch_id))
    return await backend.services.batches.get(batch_id)


def _is_finished_or_blocked(batch: Batch) -> bool:
    if batch.status is BatchStatus.PAUSED:
        is_transient = batch.error is not None and batch.error.code in TRANSIENT_CAUSES
        return not is_transient and SessionStatus.RUNNING not in batch.counts
    return batch.status.finished


class _StallReporter:
    """Reports why a batch is stalled, because its items stay `running` throughout an outage."""

    def __init__(self, backend: Backend) -> None:
        self._sessions = backend.services.sessions
        self._finished_count, self._next_check_at, self._last_cause = -1, 0.0, ""

    async def check_stall(self, batch: Batch) -> None:
        if batch.finished_item_count == self._finished_count:
            if time.monotonic() < self._next_check_at:
                return
            filters = SessionFilter(batch_id=batch.batch_id, status=SessionStatus.RUNNING, limit=1)
            for item in (await self._sessions.find(filters)).data:
                latest_events = self._sessions.events(item.session_id, item.last_event_id - 1)
                async with aclosing(latest_events):
                    event = await anext(latest_events, None)
                if isinstance(event, NoticeEvent) and event.code == "retrying":
                    self.print_cause(event.message.rpartition(" Trying again")[0])
        self._finished_count, self._next_check_at = (
            batch.finished_item_count,
            time.monotonic() + _STALL_SECONDS,
        )

    def print_cause(self, cause: str) -> None:
        if cause != self._last_cause:
            print(f"Trying again after: {truncate_line(cause, 1000)}", file=sys.stderr)
        self._last_cause = cause


async def _poll_batch_progress(backend: Backend, batch_id: str) -> None:
    samples: deque[tuple[float, int]] = deque()
    is_live, printed_at, last_status = sys.stderr.isatty(), 0.0, None
    stall_reporter = _StallReporter(backend)
    with Live(console=Console(stderr=True), transient=True) if is_live else nullcontext() as live:
        while True:
            now = time.monotonic()
            try:
                batch = await backend.services.batches.get(batch_id)
                if _is_finished_or_blocked(batch):
                    return
                samples.append((now, batch.finished_item_count))
                while samples[0][0] < now - _RATE_WINDOW_SECONDS:
                    samples.popleft()
                rate_text, counts = _format_rate(batch, samples), format_batch_counts(batch)
                if live:
                    bar = ProgressBar(batch.total, batch.finished_item_count, width=24)
                    live.update(Group(Columns([bar, rate_text]), Text(counts, "dim")))
                if batch.status is not last_status and batch.status is not BatchStatus.RUNNING:
                    print(format_batch_summary(batch), file=sys.stderr)
                elif not is_live and now > printed_at + _PROGRESS_LINE_INTERVAL_SECONDS:
                    print(f"{rate_text}; {counts}", file=sys.stderr)
                    printed_at = now
                last_status = batch.status
                await stall_reporter.check_stall(batch)
            except Unavailable as error:
                stall_reporter.print_cause(str(error))
            # Counting a large batch is slow, so the polling interval grows with the query time.
            await asyncio.sleep(min(max(0.3, 20 * (time.monotonic() - now)), 3))


def _format_rate(batch: Batch, samples: deque[tuple[float, int]]) -> str:
    (first_time, first_count), (now, finished_count) = samples[0], samples[-1]
    if finished_count <= first_count:
        return f"{finished_count:,} of {batch.total:,}"
    rate = (finished_count - first_count) / (now - first_time)
    remaining_time = timedelta(seconds=round((batch.total - finished_count) / rate))
    return (
        f"{finished_count:,} of {batch.total:,}, {rate * 60:,.0f} a minute, {remaining_time} left"
    )
