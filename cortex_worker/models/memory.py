"""Memory facts. A fact's text is immutable: a new value supersedes the old fact."""

import datetime as dt
import re
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from cortex_worker.base.bm25 import MAX_TEXT_CHARS
from cortex_worker.base.errors import ErrorInfo
from cortex_worker.models.common import MAX_PAGE_SIZE, Paging, Time, UserScope
from cortex_worker.models.identity import DEFAULT_USER

MAX_FACT_CHARS = 500
MAX_CAPTURED_FACTS = 20
MAX_NAME_CHARS = 100


class FactScope(StrEnum):
    USER = "user"  # About the user, for all their agents.
    AGENT = "agent"  # One agent's notes on its work for the user.
    THREAD = "thread"  # For one conversation.
    ENTITY = "entity"  # About a named person or thing.
    TEMPORAL = "temporal"  # Something that happened on a date.

    def is_available_to(self, user_id: str, thread_id: str | None) -> bool:
        """Return whether a session may use this scope.

        All callers that specify no user share `DEFAULT_USER`, so only a thread distinguishes them.
        """
        return thread_id is not None if self is FactScope.THREAD else user_id != DEFAULT_USER

    def build_partition(self, agent: str, thread_id: str | None) -> str:
        """Return the partition (column `place`).

        A session sees only the facts in its partitions.
        """
        qualifiers = {FactScope.AGENT: agent, FactScope.THREAD: thread_id}
        return f"{self}:{qualifiers[self]}" if self in qualifiers else str(self)


def _normalize_whitespace(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def _convert_to_snake_case(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.casefold())


def _normalize_entity(entity: str | None) -> str | None:
    """Map "user" and empty values to None. A model uses both, which would duplicate facts."""
    return None if str(entity).casefold() in ("", "user", "the user") else entity


_Line = Annotated[str, Field(max_length=MAX_FACT_CHARS), AfterValidator(_normalize_whitespace)]
# The length is checked after case folding, which expands "ß" to "ss".
Key = Annotated[
    _Line, AfterValidator(_convert_to_snake_case), Field(min_length=1, max_length=MAX_NAME_CHARS)
]
Entity = Annotated[_Line, Field(max_length=MAX_NAME_CHARS)]


class Statement(BaseModel, frozen=True):
    """The content of a fact. All of it is encrypted if a key is configured."""

    scope: FactScope
    entity: Annotated[Entity | None, AfterValidator(_normalize_entity)] = None
    key: Key
    text: Annotated[_Line, Field(min_length=1)]
    date: Annotated[dt.date | None, BeforeValidator(lambda value: value or None)] = None

    @property
    def topic(self) -> str:
        return build_topic(self.key, self.entity)

    @property
    def replacement_key(self) -> tuple[FactScope, str, dt.date | None]:
        """A statement replaces one with the same key. Temporal facts on different dates coexist."""
        return self.scope, self.topic, self.date if self.scope is FactScope.TEMPORAL else None

    @property
    def search_text(self) -> str:
        """The text that is indexed for search."""
        return f"{self.entity or ''} {self.key.replace('_', ' ')}: {self.text}".strip()


def build_topic(key: str, entity: str | None) -> str:
    return f"{(entity or '').casefold()}\n{key}"


class Fact(Statement, frozen=True):
    id: str
    first_id: str  # The id of the fact's first version, shared by all its versions.
    user_id: str
    agent: str
    thread_id: str | None
    session_id: str  # The session that last stated the fact.
    since: dt.datetime
    until: dt.datetime | None  # When another value replaced it.


class Change(BaseModel, frozen=True):
    before: Fact | None
    after: Fact


class EraseResult(BaseModel, frozen=True):
    erased: int


class MemorySettings(BaseModel, frozen=True):
    capture: bool
    in_batches: bool
    in_schedules: bool

    def should_recall(self, batch_id: str | None, schedule: str | None) -> bool:
        return self.in_batches if batch_id else self.in_schedules or not schedule


class MemoryStepOutput(BaseModel, frozen=True):
    """The output of recall or capture. It has only ids, so an erased fact leaves no copy."""

    facts: list[str] = []
    error: ErrorInfo | None = None


class SessionMemory(BaseModel, frozen=True):
    recalled: list[str]
    captured: list[str]
    errors: list[ErrorInfo]


class FactFilter(Paging, UserScope, frozen=True):
    scope: FactScope | None = None
    history: bool = False  # Include superseded values.


class FactSearch(UserScope, frozen=True):
    query: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)]
    limit: int = Field(default=20, ge=1, le=MAX_PAGE_SIZE)


class TimelineFilter(Paging, UserScope, frozen=True):
    key: Key
    entity: Entity | None = None


class ChangeFilter(Paging, UserScope, frozen=True):
    since: Time
