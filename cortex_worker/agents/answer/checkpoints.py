"""Checkpoints of the best answer, journalled after each failing score to survive an error."""

import itertools
from collections.abc import Mapping

from cortex_worker.models.answer import Answer
from cortex_worker.models.calls import JournalEntry, JournalNote
from cortex_worker.models.records import Step


def format_checkpoint_key(rewrite_count: int) -> str:
    return f"checkpoint/{rewrite_count}"


def find_latest_checkpoint(step: Step, entries: Mapping[str, JournalEntry]) -> Answer | None:
    """Return the last checkpoint of the validation step's current round."""
    latest = None
    for rewrite_count in itertools.count():
        entry = entries.get(step.journal_prefix + format_checkpoint_key(rewrite_count))
        if not isinstance(entry, JournalNote):
            break
        latest = entry
    return Answer.model_validate_json(latest.text) if latest else None
