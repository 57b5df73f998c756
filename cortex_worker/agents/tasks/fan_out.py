"""`for_each`: expands a task into one task per list item, then gathers their outputs."""

from collections.abc import Sequence

from pydantic import JsonValue
from pydantic_core import from_json

from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import MAX_OUTPUT_CHARS, to_json
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import Step
from cortex_worker.models.states import StepState


def parse_items(source: Step) -> list[JsonValue]:
    """Parse the output of `source`: a JSON list, or an object that contains exactly one list."""
    try:
        value = from_json(source.output or "", allow_inf_nan=False)
    except ValueError:
        value = None
    lists = [
        candidate
        for candidate in (value.values() if isinstance(value, dict) else [value])
        if isinstance(candidate, list)
    ]
    if len(lists) != 1:
        raise CortexError(
            f"The output of '{source.name}' is not one JSON list.", code="invalid_items"
        )
    return lists[0]


def get_item_steps(locked: LockedSession, parent: Step) -> list[Step]:
    return [locked.steps[name] for name in parent.item_names]


def is_required(locked: LockedSession, task: Step) -> bool:
    """Return whether `task` is mandatory, or is a `for_each` none of whose items completed."""
    if task.mandatory or not task.width:
        return task.mandatory
    return all(item.state is not StepState.COMPLETED for item in get_item_steps(locked, task))


def add_item_steps(
    items: Sequence[JsonValue], sources: Sequence[str], locked: LockedSession, step: Step
) -> None:
    """Add a task for each new item. `step` is claimed again when all its items have ended."""
    # An item's task does not receive the whole list, which would make the cost quadratic.
    dependencies = tuple(name for name in step.depends_on if name not in sources)
    field_names = (
        "session_id",
        "kind",
        "wave",
        "type",
        "instruction",
        "mandatory",
        "queue",
        "only_tools",
    )
    inherited_fields = {field_name: getattr(step, field_name) for field_name in field_names}
    existing_count = step.width or 0
    for index, item in enumerate(items[existing_count:], start=existing_count):
        name, position = f"{step.name}[{index}]", len(locked.steps)
        locked.add_step(
            Step(
                **inherited_fields,
                name=name,
                position=position,
                depends_on=dependencies,
                item=to_json(item),
            )
        )
    step.width = len(items)
    locked.events.append(step.build_notice("fanned_out", f"The task has {step.width:,} items."))


def gather_item_outputs(step: Step, items: Sequence[Step], as_json: bool) -> str:
    """Return the outputs of `items` as a JSON list, in order.

    If `step` is optional, an incomplete item is null, unless all items are incomplete.
    """
    incomplete_items = [item for item in items if item.state is not StepState.COMPLETED]
    if incomplete_items and (step.mandatory or len(incomplete_items) == len(items)):
        cause = incomplete_items[0].error.message if incomplete_items[0].error else ""
        message = (
            f"{len(incomplete_items):,} of {len(items):,} items did not complete. "
            f"{incomplete_items[0].name}: {cause}"
        )
        raise CortexError(message, code="items_incomplete")
    outputs = (item.output if item.state is StepState.COMPLETED else None for item in items)
    parts = (output if as_json and output else to_json(output) for output in outputs)
    if len(output := f"[{', '.join(parts)}]") > MAX_OUTPUT_CHARS:
        message = f"The items' outputs are over the limit of {MAX_OUTPUT_CHARS:,} characters."
        raise CortexError(message, code="output_too_large")
    return output
