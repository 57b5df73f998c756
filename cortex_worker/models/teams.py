"""Agents and ants.

An ant is one task of its parent agent, with its own description and tool subset.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints

from cortex_worker.base.text import Label, Name
from cortex_worker.models.common import Paging, UserScope

MAX_DESCRIPTION_CHARS, MAX_TOOLS = 20_000, 100


class AntSpec(BaseModel, frozen=True, extra="forbid"):
    name: Name
    description: Annotated[
        str,
        StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_DESCRIPTION_CHARS),
    ]
    tools: tuple[Label, ...] = Field(default=(), max_length=MAX_TOOLS)  # NAME or SERVER/NAME.
    agent: Label | None = None  # The parent agent. Defaults to the lead agent.
    # One of the parent's task types. Defaults to the first that a model runs.
    type: Name | None = None


class Hatching(AntSpec, frozen=True):
    user_id: Label | None = None


class Ant(AntSpec, frozen=True):
    user_id: str
    status: Literal["idle", "working", "stopped"]
    # The session whose task hatched the ant. Deleting it deletes the ant.
    hatched_by: str | None
    created_at: datetime
    stopped_at: datetime | None


class AntStatus(Ant, frozen=True):
    sessions: dict[str, int]  # Session counts by status.


class AgentCard(BaseModel, frozen=True):
    name: str
    description: str
    routes: bool  # Whether it routes each request to another agent.
    execution_mode: str
    task_types: list[str]
    handoffs: tuple[str, ...]


class AntFilter(Paging, UserScope, frozen=True):
    pass
