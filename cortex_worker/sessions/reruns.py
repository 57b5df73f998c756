"""Propagates outputs that a resume recovered to the tasks that completed without them.

A task is rerun only if it did nothing but call a model. Any other keeps its output and gets the
error `stale_input`: even an idempotent tool has a second effect when its arguments differ.
"""

from collections.abc import Iterable

from cortex_worker.agents.tasks.fan_out import add_item_steps, get_item_steps, parse_items
from cortex_worker.base.errors import CortexError, ErrorInfo
from cortex_worker.base.text import to_json
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Connection
from cortex_worker.models.calls import JournalEntry, JournalNote, Reply
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import Step
from cortex_worker.models.states import StepState
from cortex_worker.sessions.queries import journal, outputs


def find_newer_input(
    locked: LockedSession, inputs: Iterable[Step], since: float | None
) -> Step | None:
    """Return one of `inputs` that completed after the time `since`."""
    if since is None:
        return None
    completed = (step for step in inputs if step.state is StepState.COMPLETED)
    # A future timestamp, imported from a host with a skewed clock, would cause endless reruns.
    return next((step for step in completed if since < (step.finished_at or 0) <= locked.now), None)


def find_stale_tasks(locked: LockedSession) -> list[tuple[Step, Step]]:
    """Return each stale task that is not yet marked, paired with an input newer than its output."""
    stale = []
    for task in locked.tasks:
        if task.state is not StepState.COMPLETED or task.error:
            continue
        dependencies = [locked.steps[name] for name in task.depends_on]
        inputs = dependencies if task.width is None else get_item_steps(locked, task)
        if newer_input := find_newer_input(locked, inputs, task.finished_at):
            stale.append((task, newer_input))
    return stale


def has_only_model_calls(entries: Iterable[JournalEntry]) -> bool:
    """Return whether a journal has no tool call, handoff or answer from a person."""
    return all(
        isinstance(entry, Reply)
        or (isinstance(entry, JournalNote) and entry.kind in ("rejected", "decision"))
        for entry in entries
    )


def mark_stale(locked: LockedSession, task: Step, newer_input: Step) -> None:
    """Set the `stale_input` error on a completed task, which keeps its output."""
    if task.state is not StepState.COMPLETED or task.error:
        return
    message = (
        f"Task '{task.name}' completed before a resume produced the current output of "
        f"'{newer_input.name}'. It was not rerun, because that could repeat a side effect."
    )
    task.error = ErrorInfo(code="stale_input", message=message)
    locked.changed_steps[task.name] = task
    locked.events.append(task.build_notice(task.error.code, message))


async def reopen_stale_tasks(tx: Connection, config: CortexConfig, locked: LockedSession) -> None:
    """Reopen one level of the task graph. The next becomes stale when these tasks complete."""
    for parent in (task for task in locked.tasks if task.width is not None):
        await _refresh_items(tx, config, locked, parent)
    for task, newer_input in find_stale_tasks(locked):
        if task.width is not None:  # It only concatenates its items' outputs.
            locked.set_step_state(task, StepState.PENDING)
        elif await _is_safe_to_rerun(tx, config, task):
            await _reset_task(tx, locked, task)
        else:
            mark_stale(locked, task, newer_input)


async def _refresh_items(
    tx: Connection, config: CortexConfig, locked: LockedSession, parent: Step
) -> None:
    """Update the items of `parent` if its `for_each` list has changed since it fanned out."""
    task_type = config.task_types_by_name.get(parent.type)
    dependencies = (locked.steps[name] for name in parent.depends_on)
    sources = [step for step in dependencies if task_type and step.type == task_type.for_each]
    newer_source = find_newer_input(locked, sources, parent.started_at)
    item_steps = get_item_steps(locked, parent)
    if not newer_source or not all(source.state.finished for source in sources):
        return
    source_names = [source.name for source in sources]
    try:
        stored_sources = await outputs.fetch_named_steps(tx, parent.session_id, source_names)
        items = [item for source in stored_sources for item in parse_items(source)]
    except CortexError:
        mark_stale(locked, parent, newer_source)
        return
    pairs = zip(item_steps, map(to_json, items), strict=False)
    changes = [(step, item) for step, item in pairs if step.item != item]
    # All or nothing: after a partial update, a value that changed index would be processed twice.
    if not (
        len(item_steps) <= len(items) <= config.agent.concurrency.max_items_per_task
        and all([await _is_safe_to_rerun(tx, config, step) for step, _ in changes])
    ):
        mark_stale(locked, parent, newer_source)
        return
    for step, item in changes:
        step.item = item
        await journal.save_item(tx, step)
        await _reset_task(tx, locked, step)
    if len(items) > len(item_steps):
        add_item_steps(items, source_names, locked, parent)
    elif not changes:
        return
    if parent.state is StepState.COMPLETED:
        locked.set_step_state(parent, StepState.PENDING)


async def _is_safe_to_rerun(tx: Connection, config: CortexConfig, task: Step) -> bool:
    """A handler's side effects are not journalled, so one that completed is never rerun."""
    task_type = config.task_types_by_name.get(task.type)
    is_model_task = task_type is not None and task_type.is_react
    if task.state.occupies_slot or (task.state is StepState.COMPLETED and not is_model_task):
        return False
    return has_only_model_calls((await journal.fetch_entries(tx, task)).values())


async def _reset_task(tx: Connection, locked: LockedSession, task: Step) -> None:
    await journal.supersede_journal(tx, task)
    if task.state is not StepState.PENDING:
        task.failures = 0
        locked.set_step_state(task, StepState.PENDING)
