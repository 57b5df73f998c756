"""Reports over many sessions: spending, activity, and work that needs human attention."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.base.text import Label, to_json
from cortex_worker.models.audit import ReplayEntry
from cortex_worker.models.budgets import TokenUsage
from cortex_worker.models.common import Paging, Time
from cortex_worker.models.identity import Scope
from cortex_worker.models.sessions import Task
from cortex_worker.models.states import SessionStatus

Dimension = Literal["user", "model", "schedule", "batch", "day"]
ReportName = Literal["open", "blocked", "overdue", "failed"]
MAX_GROUPS = 10_000  # In a page of stats, or in a summary.


class StatsFilter(BaseModel, frozen=True, extra="forbid"):
    by: list[Dimension] = Field(default=["day", "user", "model", "schedule"], max_length=5)
    user_id: Label | None = None
    since: date = date.min
    until: date = date.max
    limit: int = Field(default=MAX_GROUPS, ge=1, le=MAX_GROUPS)
    cursor: str | None = Field(default=None, max_length=8000)


class Spending(BaseModel, frozen=True):
    group: dict[str, str]
    calls: int
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cost_usd: float | None  # None if any call had no known price.


class ReportFilter(BaseModel, frozen=True, extra="forbid"):
    user_id: Label | None = None
    since: Time | None = None
    label: list[Annotated[str, Field(pattern="^[^=]+=", max_length=1000)]] = Field(
        [], max_length=20
    )

    @property
    def start_timestamp(self) -> float:
        return self.since.timestamp() if self.since else 0

    def matches_labels(self, metadata: Mapping[str, JsonValue]) -> bool:
        pairs = (label_filter.split("=", 1) for label_filter in self.label)
        return all(
            key in metadata and get_label_value(metadata, key) == value for key, value in pairs
        )


class SummaryFilter(ReportFilter, frozen=True):
    by: Label | None = None  # A key of `metadata`.


class WorkFilter(ReportFilter, Paging, frozen=True):
    pass


def get_label_value(metadata: Mapping[str, JsonValue], key: str | None) -> str | None:
    value = metadata.get(key) if key else None
    return value if value is None or isinstance(value, str) else to_json(value)


class Summary(BaseModel, frozen=True):
    label: str | None
    total: int
    counts: dict[SessionStatus, int]


class WorkItem(BaseModel, frozen=True):
    """A waiting task, an unsuccessful session, a paused batch or a tick that did not run."""

    session_id: str | None = None
    task_id: str | None = None
    clarification_id: str | None = None
    batch_id: str | None = None
    schedule: str | None = None
    user_id: str
    status: str
    what: str  # A description of the item.
    # Fields of a task's question, as in a session's `clarifications`. `inputs` is its `arguments`.
    kind: str | None = None
    options: list[str] = []
    tool: str | None = None
    form: dict[str, JsonValue] | None = None
    inputs: dict[str, JsonValue] | None = None
    error: ErrorInfo | None = None
    owner: str | None = None
    progress: int | None = None
    note: str | None = None
    since: datetime | None
    due_at: datetime | None = None
    metadata: dict[str, JsonValue] = {}

    def is_in_report(self, report: ReportName) -> bool:
        if report == "overdue":
            return self.due_at is not None and self.due_at < datetime.now(UTC)
        return report != "blocked" or self.status in ("blocked", "paused")


MAX_PERIODS = 1000
TITLE_CHARS = 200


class Caller(BaseModel, frozen=True):
    """The authenticated identity of a request, and the agent that the API serves."""

    user_id: str | None  # None if the caller may act for any user.
    scopes: list[Scope]
    is_operator: bool
    agent_name: str
    agent_description: str
    max_file_bytes: int


class TaskDetail(Task, frozen=True):
    output: str | None
    calls: list[ReplayEntry]
    token_usage: TokenUsage


class ThreadFilter(Paging, frozen=True):
    user_id: Label | None = None


class Thread(BaseModel, frozen=True):
    thread_id: str
    user_id: str
    title: str  # The start of its first request.
    turns: int
    status: SessionStatus  # The status of the last turn.
    last_at: datetime  # When the last turn was submitted.


class ActivityFilter(BaseModel, frozen=True, extra="forbid"):
    user_id: Label | None = None
    since: Time | None = None
    # The period length in seconds.
    step: int = Field(default=3600, ge=1, le=366 * 86_400)

    @property
    def start_timestamp(self) -> int:
        return int((self.since or datetime.now(UTC) - timedelta(days=1)).timestamp())

    @model_validator(mode="after")
    def _validate_period_count(self) -> Self:
        if (datetime.now(UTC).timestamp() - self.start_timestamp) / self.step > MAX_PERIODS:
            raise ValueError(
                f"`since` and `step` give more than the limit of {MAX_PERIODS:,} steps"
            )
        return self


class Activity(BaseModel, frozen=True):
    """Counts of the sessions that finished in one period."""

    start: datetime
    counts: dict[SessionStatus, int]
