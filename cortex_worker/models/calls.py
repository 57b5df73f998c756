"""Model calls and tool calls, and their entries in a step's journal."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from cortex_worker.base.errors import AttemptFailed
from cortex_worker.models.budgets import Spend

# Provider-specific finish reasons for an incomplete reply, such as `malformed_tool_use`.
INCOMPLETE_FINISH_REASON = re.compile(
    "length|max_tokens|filter|repetition|malformed|(too_many|unexpected)_tool|missing_thought",
    re.IGNORECASE,
)
UNANSWERED = "unanswered"  # The finish reason of an entry that records only a request's cost.


class ToolRequest(BaseModel, frozen=True):
    """A tool call requested by a model.

    `arguments` is raw model output, and may be invalid JSON.
    """

    id: str
    name: str
    arguments: str
    echo: dict[str, JsonValue] = {}  # Provider-specific fields to send back on the next turn.


class Reply(BaseModel, frozen=True):
    kind: Literal["model"] = "model"
    text: str
    tool_calls: list[ToolRequest]
    finish_reason: str
    spend: Spend
    # Reasoning and its signatures, which some providers require back on the next turn.
    echo: dict[str, JsonValue] = {}
    # The limit at which the reply was truncated, if it was.
    max_tokens: int | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def is_refusal(self) -> bool:
        return self.finish_reason == "content_filter"

    def require_complete(self) -> None:
        if self.is_truncated:
            limit = f" ({self.max_tokens:,})" if self.max_tokens else ""
            reason = (
                f"The reply was truncated at the highest allowed max_tokens{limit}. "
                "It must use fewer tokens without omitting any requested data."
            )
            raise AttemptFailed(reason, code="output_truncated")
        if self.is_refusal:
            reason = "The provider's content filter stopped the answer."
            raise AttemptFailed(reason, code="output_filtered")
        if INCOMPLETE_FINISH_REASON.search(self.finish_reason):
            reason = f"The provider ended the answer early ({self.finish_reason})."
            raise AttemptFailed(reason, code="output_truncated")
        if not self.text.strip() and not self.tool_calls:
            raise AttemptFailed("The answer was empty.", code="output_empty")


class ToolResult(BaseModel, frozen=True):
    kind: Literal["tool"] = "tool"
    text: str
    is_error: bool = False
    # Images, audio and binary resources as the server sent them; `text` mentions each.
    attachments: list[JsonValue] = []
    tool: str = ""
    arguments: dict[str, JsonValue] = {}


class Form(BaseModel, frozen=True):
    message: str
    fields: dict[str, JsonValue]  # A JSON Schema.


class InputNeeded(BaseModel, frozen=True):
    """A tool's response that it must be called again with answers to `forms`."""

    kind: Literal["input_needed"] = "input_needed"
    forms: dict[str, Form]
    state: str | None


class JournalNote(BaseModel, frozen=True):
    kind: Literal["started", "unsent", "rejected", "answer", "decision"]
    text: str = ""
    reason: str | None = None  # Why an output was rejected.


JournalEntry = Annotated[
    Reply | ToolResult | InputNeeded | JournalNote, Field(discriminator="kind")
]
