"""Batch requests, responses and stored records, and the rendering of batch items."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, ValidationError

from cortex_worker.base.errors import ErrorInfo, InvalidRequest, format_validation_error
from cortex_worker.base.templates import (
    count_placeholders,
    fill_placeholders,
    normalize_name,
    require_known_placeholders,
)
from cortex_worker.base.text import MAX_REQUEST_CHARS, Label, count_bytes
from cortex_worker.models.budgets import Budget
from cortex_worker.models.common import Metadata, NonBlankText, Paging, build_view
from cortex_worker.models.identity import Principal
from cortex_worker.models.sessions import Resumption, SubmitOptions
from cortex_worker.models.states import BatchStatus, SessionStatus, check_transition
from cortex_worker.models.webhooks import Webhook

MAX_ITEMS = 500_000
PREVIEW_ITEM_COUNT = 10
MAX_BATCH_BYTES = 256 * 2**20
MAX_COPIED_BYTES = 4 * 2**30
Cell = Annotated[str, Field(max_length=MAX_REQUEST_CHARS)]


class Item(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """A `request`, or the `fields` from which the batch's template renders one."""

    request: NonBlankText | None = None
    fields: dict[Label, Cell] | None = None
    custom_id: Label | None = None
    metadata: Metadata | None = None


class BatchOptions(BaseModel, frozen=True, extra="forbid"):
    plan_once: bool = False
    report: NonBlankText | None = None  # The instruction for a report over all results.
    # Do not pause automatically, even if nearly every item fails.
    keep_going: bool = False
    session_budget: Budget = Budget()


class FileOptions(BaseModel, frozen=True, extra="forbid"):
    id_column: Label | None = None
    sheet: Label | None = None
    encoding: Label | None = None
    # What to do with a row of totals. If None, such a row is an error.
    total_rows: Literal["skip", "keep"] | None = None


class BatchSubmitOptions(SubmitOptions, BatchOptions, frozen=True):
    """A batch's options. `budget` and `webhook_url` apply to the batch as a whole."""

    template: NonBlankText | None = None


class BatchSubmission(BatchSubmitOptions, frozen=True):
    items: list[Item] = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)

    @property
    def order(self) -> BatchSubmitOptions:
        return build_view(BatchSubmitOptions, self)


class Upload(FileOptions, frozen=True):
    """The batch options that can be sent in the query string of a file upload."""

    agent: Label | None = None
    template: NonBlankText | None = None
    plan_once: bool = False
    report: NonBlankText | None = None
    keep_going: bool = False
    user_id: Label | None = None
    priority: int = 0
    budget_tokens: int | None = None
    budget_usd: float | None = None
    webhook_url: str | None = None

    @property
    def order(self) -> BatchSubmitOptions:
        try:
            return build_view(
                BatchSubmitOptions,
                self,
                budget={"tokens": self.budget_tokens, "usd": self.budget_usd},
            )
        except ValidationError as error:
            raise InvalidRequest(format_validation_error(error)) from None


def render_items(
    items: Sequence[Item],
    options: BatchSubmitOptions,
    format_location: Callable[[int], str] = lambda index: f"items.{index}",
    shared_values: Mapping[str, str] = {},
) -> list[Item]:
    """Return `items` with `request` and `custom_id` set.

    `shared_values` has placeholder values for every item. `format_location` converts an item's
    index to its location in error messages.
    """
    placeholder_counts = count_placeholders(options.template or "")
    item_placeholders = [name for name in placeholder_counts if name not in shared_values]
    if options.plan_once and not options.template:
        raise InvalidRequest("`plan_once` requires a `template`.")
    if (
        count_bytes(options.model_dump_json(include={"plan", "metadata"})) * len(items)
        > MAX_COPIED_BYTES
    ):
        limit_text = f"the limit of {MAX_COPIED_BYTES:,} bytes in total"
        raise InvalidRequest(
            f"Copying `plan` and `metadata` to each item would exceed {limit_text}."
        )

    def render_item(index: int, item: Item) -> Item:
        values = {normalize_name(name): text for name, text in (item.fields or {}).items()} | dict(
            shared_values
        )
        if options.plan_once or item.request is None:
            if not item_placeholders:
                raise InvalidRequest(
                    "the item needs a `request`, or a template with a {column} placeholder"
                )
            require_known_placeholders(placeholder_counts, values)
            if not any(values[name].strip() for name in item_placeholders):
                raise InvalidRequest(f"{{{item_placeholders[0]}}} is empty")
            if (
                sum(len(values[name]) * use_count for name, use_count in placeholder_counts.items())
                > MAX_REQUEST_CHARS
            ):
                raise InvalidRequest(
                    f"the request is over the limit of {MAX_REQUEST_CHARS:,} characters"
                )
        return Item(
            request=item.request or fill_placeholders(options.template or "", values),
            fields={name: values[name] for name in placeholder_counts}
            if options.plan_once
            else None,
            custom_id=item.custom_id or str(index + 1),
            metadata=item.metadata,
        )

    rendered_items: list[Item] = []
    first_index_by_id: dict[str | None, int] = {}
    total_chars = 0
    for index, item in enumerate(items):
        try:
            rendered_items.append(item := render_item(index, item))
        except (InvalidRequest, ValidationError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise InvalidRequest(f"{format_location(index)}: {cause}") from None
        if (first_index := first_index_by_id.setdefault(item.custom_id, index)) != index:
            raise InvalidRequest(
                f"{format_location(index)}: duplicate custom_id '{item.custom_id}' "
                f"(first used at {format_location(first_index)})"
            )
        if (total_chars := total_chars + len(item.request or "")) > MAX_BATCH_BYTES:
            limit_text = f"the limit of {MAX_BATCH_BYTES:,} characters in total"
            raise InvalidRequest(f"{format_location(index)}: the requests exceed {limit_text}")
    return rendered_items


@dataclass(slots=True, kw_only=True)
class BatchRecord:
    id: str
    owner: str
    user_id: str
    principal: Principal
    order: BatchSubmitOptions  # The options that it was submitted with.
    budget: Budget
    webhook: Webhook | None
    total: int
    idempotency_key: str | None
    fingerprint: str
    schedule: str | None
    scheduled_for: float | None
    status: BatchStatus
    error: ErrorInfo | None = None
    plan_session_id: str | None = None
    report_session_id: str | None = None
    looked_at: float = 0  # When the reconciler last checked the batch.
    # Only items that finished after this time can pause or unpause it.
    judged_since: float = 0
    # Items that started before this time cannot pause it again.
    recovered_at: float = 0
    # While paused automatically: when the next probe item starts.
    probe_at: float | None = None
    # A retry is reopening the unsuccessful items that finished before this time.
    retry_before: float | None = None
    # If False, it reopens only items that did not cause their own failure.
    retry_all: bool = False
    created_at: float = 0
    finished_at: float | None = None

    def set_status(self, status: BatchStatus) -> None:
        if status is not self.status:
            self.status = check_transition(self.status, status)


class Result(BaseModel, frozen=True):
    custom_id: str | None
    session_id: str
    status: SessionStatus
    request: str
    response: str | None
    error: ErrorInfo | None
    validation_score: float | None
    total_tokens: int
    cost_usd: float | None
    duration_seconds: float | None
    metadata: dict[str, JsonValue]


class ItemFilter(Paging, frozen=True):
    status: SessionStatus | None = None


class Preview(BaseModel, frozen=True):
    """The items that a file would produce. Every row has been validated."""

    total: int
    items: list[Item]  # The first `PREVIEW_ITEM_COUNT` items, rendered.
    guessed_encoding: str | None


class Batch(BaseModel, frozen=True):
    batch_id: str
    user_id: str
    principal: Principal
    status: BatchStatus
    error: ErrorInfo | None  # Why it is paused, or did not complete.
    probe_at: datetime | None
    template: str | None
    total: int
    counts: dict[SessionStatus, int]  # Omits statuses with a count of zero.
    total_tokens: int
    cost_usd: float | None
    budget: Budget
    report: Result | None
    schedule: str | None
    scheduled_for: datetime | None
    metadata: dict[str, JsonValue]
    fingerprint: str  # A hash of the items and options.
    created_at: datetime
    finished_at: datetime | None

    @property
    def finished_item_count(self) -> int:
        return sum(count for status, count in self.counts.items() if status.finished)


class BatchRetry(Resumption, frozen=True):
    include_unknown_outcomes: bool = False  # Repeats tool calls that may have had their effect.


class ResumedBatch(Batch, frozen=True):
    """A batch after `resume` or `retry`, with the items skipped for `tool_outcome_unknown`."""

    skipped_count: int = 0
    skipped_session_ids: list[str] = []
    warning: str | None = None  # Set if `skipped_count` is positive.


def describe_skipped_items(skipped_count: int, retry_instruction: str) -> str:
    subject = "1 item was" if skipped_count == 1 else f"{skipped_count:,} items were"
    return (
        f"{subject} not retried, because a tool call may already have had its effect "
        f"(tool_outcome_unknown). Check in the tool's own system. To repeat such calls, "
        f"{retry_instruction}"
    )


class BatchFilter(Paging, frozen=True):
    status: BatchStatus | None = None
    user_id: Label | None = None
    schedule: Label | None = None
    unfinished: bool = False


StatusCounts = Counter[SessionStatus]
