"""Turns errors that a task corrected into lessons, and loads the lessons for a task's user."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cortex_worker.base.text import to_json
from cortex_worker.db.connection import Connection, Database
from cortex_worker.learning.queries import blueprints as blueprint_queries
from cortex_worker.models.calls import JournalEntry, JournalNote, ToolResult
from cortex_worker.models.learning import BlueprintKey, Lesson, merge_lessons
from cortex_worker.models.records import ClaimedStep, SessionRecord, Step
from cortex_worker.sessions.queries import journal

# These limits stop one session with many errors from evicting all existing lessons.
MAX_TASKS_PER_SESSION = MAX_LESSONS_PER_TASK = 3


def _clip_line(text: str, max_chars: int) -> str:
    line = " ".join(text[: max_chars * 4].split())
    return line if len(line) <= max_chars else f"{line[:max_chars]} [cut]"


def _extract_lessons(entries: Sequence[JournalEntry]) -> Iterator[str]:
    """Yield a lesson for each rejected result and each corrected tool call in `entries`.

    A lesson's first line is its topic. A call that succeeded with unchanged arguments yields none.
    """
    failures_by_tool: dict[str, ToolResult] = {}
    for entry in entries:
        if isinstance(entry, JournalNote) and entry.kind == "rejected" and entry.reason:
            yield f"An earlier result was turned down: {_clip_line(entry.reason, 600)}"
        elif isinstance(entry, ToolResult) and entry.is_error:
            failures_by_tool.setdefault(entry.tool, entry)
        elif isinstance(entry, ToolResult):
            failed_call = failures_by_tool.pop(entry.tool, entry)
            if failed_call.arguments != entry.arguments:
                yield (
                    f"The tool {_clip_line(entry.tool, 100)} once failed: "
                    f"{_clip_line(failed_call.text, 250)}\n"
                    f"It had been called with {_clip_line(to_json(failed_call.arguments), 250)}\n"
                    f"It then answered to {_clip_line(to_json(entry.arguments), 250)}"
                )


async def record_lessons(
    tx: Connection, session: SessionRecord, tasks_with_errors: Sequence[Step]
) -> list[str]:
    """Add lessons only to `session.user_id`'s blueprints, and return the changed task types."""
    lessons_by_type: dict[str, list[Lesson]] = defaultdict(list)
    for task in tasks_with_errors[:MAX_TASKS_PER_SESSION]:
        for text in list(_extract_lessons(await journal.fetch_non_reply_entries(tx, task)))[
            :MAX_LESSONS_PER_TASK
        ]:
            lessons_by_type[task.type].append(Lesson(text=text, session_id=session.id))
    latest_versions, changed_types = (
        await blueprint_queries.lock_blueprints(tx, session.user_id) if lessons_by_type else {},
        [],
    )
    for task_type, new_lessons in lessons_by_type.items():
        existing_lessons = (
            latest_versions[task_type].lessons if task_type in latest_versions else []
        )
        if (merged_lessons := merge_lessons(existing_lessons, new_lessons)) != existing_lessons:
            await blueprint_queries.add_version(
                tx,
                BlueprintKey(task_type, session.user_id),
                latest_versions.get(task_type),
                merged_lessons,
                "learned",
            )
            changed_types.append(task_type)
    return changed_types


async def fetch_task_lessons(db: Database, claimed_step: ClaimedStep) -> str:
    """Return the lessons as of the task's first start, so that a replay builds the same prompt."""
    blueprint_key = BlueprintKey(claimed_step.step.type, claimed_step.user_id)
    versions = await blueprint_queries.fetch_effective_versions(
        db, blueprint_key, claimed_step.step.started_at or claimed_step.claimed_at
    )
    return "\n\n".join(lesson.text for version in versions for lesson in version.lessons)
