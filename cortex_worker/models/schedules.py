"""Schedules and their ticks: requests, responses and stored records."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, model_validator

from cortex_worker.base.cron import validate_cron, validate_timezone
from cortex_worker.base.errors import ErrorInfo, InvalidRequest
from cortex_worker.base.templates import list_placeholders, require_known_placeholders
from cortex_worker.models.batches import MAX_ITEMS, BatchOptions, Item
from cortex_worker.models.budgets import Budget
from cortex_worker.models.common import MAX_PAGE_SIZE, NonBlankText, Time
from cortex_worker.models.plan import ExecutionPlan
from cortex_worker.models.sessions import RunOptions
from cortex_worker.models.webhooks import WebhookUrl

MAX_SCHEDULES = 10_000
MAX_DUE_TIMES = 1000  # Per backfill or look-ahead request.
DUE_TIME_NAMES = ("scheduled_for", "date", "yesterday")

ScheduleName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]{0,63}$")]
Cron = Annotated[str, Field(max_length=500), AfterValidator(validate_cron)]
TimezoneName = Annotated[str, Field(max_length=100), AfterValidator(validate_timezone)]
Overlap = Literal["skip", "queue", "allow", "replace"]
CatchUp = Literal["latest", "all", "none"]


class ScheduleOptions(RunOptions, frozen=True):
    """A schedule's options other than `batch`. `budget` and `webhook_url` apply to each run."""

    cron: Cron
    request: NonBlankText | None = None
    timezone: TimezoneName = "UTC"
    overlap: Overlap = "skip"
    catch_up: CatchUp = "latest"
    pin_plan: bool = False
    """Reuse the plan of a completed run in later runs, which then skip the planner."""

    def build_placeholder_values(self, due_at: float) -> dict[str, str]:
        """Return the values of the request's placeholders for `due_at`, in `timezone`."""
        local_time = datetime.fromtimestamp(due_at, ZoneInfo(self.timezone))
        values = (
            local_time.isoformat(timespec="seconds"),
            local_time.date(),
            local_time.date() - timedelta(days=1),
        )
        return dict(zip(DUE_TIME_NAMES, map(str, values), strict=True))

    @model_validator(mode="after")
    def _validate_request(self) -> Self:
        # Only subclasses have `batch`. A batch's request is validated with its items.
        if getattr(self, "batch", True) is None:
            if self.request is None:
                raise ValueError("`request` is required")
            try:
                require_known_placeholders(list_placeholders(self.request), DUE_TIME_NAMES)
            except InvalidRequest as error:
                raise ValueError(f"in `request`, {error}") from None
        return self

    @model_validator(mode="after")
    def _validate_pin_plan(self) -> Self:
        batch = getattr(self, "batch", None)
        if self.pin_plan and self.plan:
            raise ValueError("`pin_plan` cannot be combined with `plan`")
        if self.pin_plan and batch and not batch.plan_once:
            raise ValueError("`pin_plan` requires `batch.plan_once` for a batch")
        return self


class PinnedPlan(BaseModel, frozen=True):
    plan: ExecutionPlan  # Still contains the request's placeholders.
    run_id: str  # The session or batch that completed with this plan.


class ScheduledBatch(BatchOptions, frozen=True):
    """The batch that each run starts. The schedule's `request` is its template."""

    items: list[Item] = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)


class ScheduleSpec(ScheduleOptions, frozen=True):
    batch: ScheduledBatch | None = None


class ScheduleChange(BaseModel, frozen=True, extra="forbid"):
    """A partial update. Omitted fields are unchanged."""

    cron: Cron | None = None
    request: NonBlankText | None = None
    timezone: TimezoneName | None = None
    overlap: Overlap | None = None
    catch_up: CatchUp | None = None
    budget: Budget | None = None  # Replaces the entire previous budget.
    webhook_url: Literal[""] | WebhookUrl | None = None  # "" removes the webhook.

    def build_updated_spec(
        self, current_options: ScheduleOptions, batch: ScheduledBatch | None
    ) -> ScheduleSpec:
        fields = dict(current_options) | self.model_dump(exclude_none=True)
        return ScheduleSpec(**fields | {"webhook_url": fields["webhook_url"] or None}, batch=batch)


class TickState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    RAN = "ran"
    SKIPPED = "skipped"
    MISSED = "missed"
    FAILED = "failed"  # The run failed to start.


class Tick(BaseModel, frozen=True):
    schedule: str
    scheduled_for: datetime
    status: str  # The status of its session or batch, or the reason that it has none.
    error: ErrorInfo | None
    session_id: str | None
    batch_id: str | None


class Schedule(BaseModel, frozen=True):
    name: str
    cron: str
    in_words: str  # An English description of `cron`.
    timezone: str
    request: str | None
    agent: str | None = None
    overlap: str
    catch_up: str
    budget: Budget
    webhook_host: str | None  # The rest of the URL may contain a secret.
    starts_a_batch: bool
    pin_plan: bool
    pin: PinnedPlan | None
    paused: bool
    in_config: bool
    next_at: datetime
    last_tick: Tick | None


class ScheduleNameInput(BaseModel, frozen=True):
    name: ScheduleName


class TickFilter(BaseModel, frozen=True, extra="forbid"):
    cursor: FiniteFloat | None = None
    limit: int = Field(default=50, ge=1, le=MAX_PAGE_SIZE)


class DueTimeFilter(BaseModel, frozen=True, extra="forbid"):
    after: Time | None = None
    count: int = Field(default=5, ge=1, le=MAX_DUE_TIMES)


class CronPreviewRequest(DueTimeFilter, frozen=True):
    cron: Cron
    timezone: TimezoneName = "UTC"


class CronPreview(BaseModel, frozen=True):
    in_words: str
    due_times: list[datetime]


class Backfill(BaseModel, frozen=True, extra="forbid"):
    """A time range that includes both `start` and `end`."""

    start: Time
    end: Time


@dataclass(slots=True, kw_only=True)
class ScheduleRecord:
    name: str
    timing: ScheduleOptions  # All of its options. The field has the name of its column.
    starts_a_batch: bool
    in_config: bool
    paused: bool = field(default=False, compare=False)
    next_at: float = field(default=0, compare=False)
    pin: PinnedPlan | None = field(default=None, compare=False)


@dataclass(slots=True, kw_only=True)
class TickRecord:
    schedule: str
    scheduled_for: float
    state: TickState = TickState.WAITING
    # A catch-up, backfilled or triggered tick. It is queued, and never causes another to be
    # skipped.
    extra: bool = False
    error: ErrorInfo | None = None
    session_id: str | None = None
    batch_id: str | None = None


class SubmissionOrigin(NamedTuple):
    """The fields that identify a duplicate submission, and the tick that it belongs to."""

    idempotency_key: str | None = None
    fingerprint: str | None = None
    schedule: str | None = None
    scheduled_for: float | None = None

    @classmethod
    def from_tick(cls, tick: TickRecord) -> SubmissionOrigin:
        """Return the origin for the run of `tick`.

        The key contains a tab, which no caller's key can. The fingerprint is constant, so editing
        the schedule causes no second run.
        """
        return cls(f"\t{tick.scheduled_for!r}", "tick", tick.schedule, tick.scheduled_for)
