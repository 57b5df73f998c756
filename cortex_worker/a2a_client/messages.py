"""Parses a remote agent's A2A messages and tasks into a `RemoteTaskState`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from a2a.types import Message, Part, Task, TaskState
from google.protobuf.json_format import MessageToDict

from cortex_worker.base.text import to_json
from cortex_worker.models.files import File, build_file_name
from cortex_worker.models.identity import hash_token
from cortex_worker.models.questions import Question
from cortex_worker.models.remote import RemoteTaskState

# An agent card with this extension declares that messages are deduplicated by id, and that their
# metadata may have the keys below.
EXTENSION_URI = "urn:cortex-worker:a2a:1"
INTERACTION_MODE = "cortex/interaction_mode"
QUESTION_ID = "cortex/clarification_id"


def get_message_metadata(message: Message) -> dict[str, Any]:
    return MessageToDict(message.metadata)


def join_text_parts(parts: Iterable[Part], separator: str = "\n") -> str:
    """Join the text and data `parts`. Structured data is serialized as JSON."""
    return separator.join(
        part.text if part.HasField("text") else to_json(_restore_integers(MessageToDict(part.data)))
        for part in parts
        if part.WhichOneof("content") in ("text", "data")
    )


def _restore_integers(value: object) -> object:
    """Convert integral floats to int. Protobuf has only floats, and an id 7 must not become 7.0."""
    if isinstance(value, dict):
        return {key: _restore_integers(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_restore_integers(element) for element in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


_FAILED_STATES = (
    TaskState.TASK_STATE_FAILED,
    TaskState.TASK_STATE_REJECTED,
    # No user can authenticate to the remote agent from here.
    TaskState.TASK_STATE_AUTH_REQUIRED,
)


def parse_reply(message: Message) -> RemoteTaskState:
    parts = message.parts
    return RemoteTaskState(
        state="completed", answer=_format_parts(parts), files=_extract_files(parts)
    )


def parse_task(task: Task, is_cortex: bool) -> RemoteTaskState:
    state, status_parts = task.status.state, task.status.message.parts
    base_state = RemoteTaskState(state="working", task_id=task.id, context_id=task.context_id)
    answer = "\n\n".join(
        filter(
            None, (_format_parts(artifact.parts, is_streamed=True) for artifact in task.artifacts)
        )
    )
    artifact_parts = [part for artifact in task.artifacts for part in artifact.parts]
    updates: dict[str, object] = {}
    if state == TaskState.TASK_STATE_INPUT_REQUIRED:
        updates = {"state": "asking", "question": _parse_question(task, is_cortex)}
    elif state == TaskState.TASK_STATE_COMPLETED:
        answer = answer or _format_parts(status_parts)
        updates = {
            "state": "completed",
            "answer": answer,
            "files": _extract_files([*artifact_parts, *status_parts]),
        }
    elif state in _FAILED_STATES:
        state_name = TaskState.Name(state).removeprefix("TASK_STATE_").lower()
        reason = f"The remote task ended as {state_name}. {join_text_parts(status_parts)}"
        updates = {
            "state": "failed",
            "why": reason,
            "answer": answer,
            "files": _extract_files(artifact_parts),
        }
    elif state == TaskState.TASK_STATE_CANCELED:
        updates = {
            "state": "cancelled",
            "why": f"The remote task was cancelled. {join_text_parts(status_parts)}",
        }
    return base_state.model_copy(update=updates)


def _parse_question(task: Task, is_cortex: bool) -> Question:
    """Return the task's open question, with an id that is stable while that question is open."""
    status, parts = task.status, task.status.message.parts
    if is_cortex:
        with suppress(ValueError):
            return Question.model_validate_json(join_text_parts(parts[1:]))
    text = join_text_parts(parts) or "The remote agent needs more input."
    question_id = hash_token(
        f"{task.id}/{status.message.message_id or status.timestamp.ToNanoseconds()}/{text}"
    )
    return Question(clarification_id=question_id, task_id=task.id, question=text)


def _format_parts(parts: Iterable[Part], is_streamed: bool = False) -> str:
    """Format `parts` as text. A file's URL is included, not fetched.

    With `is_streamed`, text parts are chunks of one artifact, and are joined without a separator.
    """
    lines = [""]
    for part in parts:
        if is_streamed and part.HasField("text"):
            lines[-1] += part.text
        elif part.HasField("url"):
            lines += [f"{part.filename or 'A file'}: {part.url}", ""]
        else:
            lines += [join_text_parts([part]), ""]
    return "\n".join(filter(None, lines))


def _extract_files(parts: Sequence[Part]) -> list[File]:
    return [
        File(
            name=_sanitize_file_name(part.filename) or build_file_name(index, part.media_type),
            content=part.raw,
        )
        for index, part in enumerate(parts)
        if part.HasField("raw")
    ]


def _sanitize_file_name(raw_name: str) -> str:
    return re.sub(r"[/\\:\x00-\x1f\x7f]", "-", raw_name)[-100:].lstrip(".")
