"""Shows a session's events on standard error: a live view on a terminal, lines in a pipe."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from cortex_api.cli.output.terminal import sanitize_text, truncate_line
from cortex_worker.models import events
from cortex_worker.models.plan import ValidatedTask
from cortex_worker.models.sessions import Session, Task
from cortex_worker.models.states import StepState

STATE_SYMBOLS = {
    StepState.PENDING: ("·", "dim"),
    StepState.RUNNING: ("▶", "cyan"),
    StepState.WAITING: ("?", "yellow"),
    StepState.COMPLETED: ("✓", "green"),
    StepState.FAILED: ("✗", "red"),
    StepState.TIMED_OUT: ("✗", "red"),
    StepState.SKIPPED: ("-", "yellow"),
    StepState.CANCELLED: ("-", "yellow"),
}
_ROWS_PER_WAVE = 8


def describe_event(event: events.Event) -> str | None:
    match event:
        case events.TaskBlueprintEvent():
            return f"plan: {' -> '.join('[' + ', '.join(wave) + ']' for wave in event.waves)}"
        case events.NoticeEvent(task_id=str()):
            return f"{event.task_id}: {event.message}"
        case events.SessionStartEvent() | events.SessionEndEvent() | events.ErrorEvent():
            return None  # `print_outcome` reports these in full.
        case events.StatusEvent():
            return event.message
        case events.ClarificationEvent():
            return f"{event.task_id}: waits for an answer"
    return None


class LineProgressView:
    def show_event(self, event: events.Event) -> None:
        if line := describe_event(event):
            print(truncate_line(line, 1000), file=sys.stderr, flush=True)

    @contextmanager
    def open_display(self) -> Iterator[None]:
        yield

    suspend_display = open_display


class LiveProgressView:
    def __init__(self, session: Session) -> None:
        self._status, self._preview = "Queued.", ""
        self._states = {task.id: task.status for task in session.tasks}
        self._details: dict[str, str] = {}
        self._group_by_wave(session.tasks)
        self._spinner = Spinner("dots")
        self._is_finished = False
        self._live = Live(
            get_renderable=self._render_view, console=Console(stderr=True), transient=True
        )

    def _group_by_wave(self, tasks: Iterable[ValidatedTask | Task]) -> None:
        waves = defaultdict(list)
        for task in tasks:
            waves[task.wave].append(task.id)
            self._states.setdefault(task.id, StepState.PENDING)
            self._details[task.id] = task.instruction
        self._waves = dict(sorted(waves.items()))

    def _add_for_each_task(self, task_id: str) -> None:
        """Add `task_id` to its parent's wave, because the plan does not list `for_each` tasks."""
        if task_id not in self._states:
            self._details[task_id] = ""
            for task_ids in self._waves.values():
                if task_id.partition("[")[0] in task_ids:
                    task_ids.append(task_id)

    def show_event(self, event: events.Event) -> None:
        match event:
            case events.TaskBlueprintEvent():
                self._group_by_wave(event.tasks)
            case events.TaskStartEvent():
                self._add_for_each_task(event.task_id)
                self._states[event.task_id], self._status = StepState.RUNNING, "Working."
            case events.TaskToolCallEvent():
                self._details[event.task_id] = f"called {event.tool}"
            case events.TaskCompleteEvent():
                self._states[event.task_id] = event.status
                if event.error:
                    self._details[event.task_id] = event.error.message
            case events.ClarificationEvent():
                self._states[event.task_id] = StepState.WAITING
            case events.NoticeEvent(task_id=str(task_id)):
                self._details[task_id] = event.message
            case events.NoticeEvent():
                self._status = event.message
            case events.ResultEvent(partial=True):
                self._preview = ((self._preview if event.offset else "") + event.content)[-400:]

    def _render_view(self) -> RenderableType:
        table = Table.grid(padding=(0, 1))
        for _ in range(3):
            table.add_column(no_wrap=True)
        width = max(20, Console(stderr=True).width - 14 - max(map(len, self._states), default=0))
        for wave_number, task_ids in self._waves.items():
            label = Text(f"wave {wave_number}", "bold")
            # A large wave hides its pending and completed tasks, and shows counts instead.
            collapsed_states = (StepState.PENDING, StepState.COMPLETED)
            is_collapsed = len(task_ids) > _ROWS_PER_WAVE
            visible_ids = [
                task_id
                for task_id in task_ids
                if not is_collapsed or self._states[task_id] not in collapsed_states
            ]
            if is_collapsed:
                counts = Counter(self._states[task_id] for task_id in task_ids)
                summary = ", ".join(f"{count} {state}" for state, count in counts.items())
                table.add_row(label, f"{len(task_ids)} tasks", summary)
            for index, task_id in enumerate(visible_ids[:_ROWS_PER_WAVE]):
                symbol, style = STATE_SYMBOLS[self._states[task_id]]
                detail = Text(truncate_line(self._details[task_id], width), "dim")
                table.add_row(
                    "" if index or is_collapsed else label,
                    Text(f"{symbol} {task_id}", style),
                    detail,
                )
        if self._is_finished:
            return table
        self._spinner.update(text=Text(truncate_line(self._status, 400)))
        return Group(
            table, self._spinner, Text(sanitize_text(" ".join(self._preview.split())), "dim")
        )

    @contextmanager
    def open_display(self) -> Iterator[None]:
        with self._live:
            yield
        self._is_finished = True
        self._live.console.print(self._render_view())

    @contextmanager
    def suspend_display(self) -> Iterator[None]:
        self._live.stop()
        try:
            yield
        finally:
            self._live.start()
