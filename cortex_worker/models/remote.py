"""Tasks of remote agents, independent of the A2A SDK's types."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from cortex_worker.models.files import File
from cortex_worker.models.questions import Question


class RemoteTaskState(BaseModel, frozen=True):
    state: Literal["working", "asking", "completed", "failed", "cancelled"]
    task_id: str = ""  # Empty if the agent replied directly or rejected the request.
    context_id: str = ""
    answer: str = ""
    why: str = ""  # The reason that the remote task did not complete.
    question: Question | None = None
    files: list[File] = []

    @property
    def is_open(self) -> bool:
        return self.state in ("working", "asking")


class RemoteMessage(NamedTuple):
    """A request to a remote agent, or the answer to the question in `reply_to`."""

    id: str
    text: str
    chain: tuple[str, ...]
    is_interactive: bool
    files: Sequence[File] = ()
    reply_to: RemoteTaskState | None = None


class OpenRemoteTask(NamedTuple):
    """A remote task that must be cancelled if the step that awaits it finishes first."""

    session_id: str
    step: str
    agent: str
    task_id: str
