"""Questions from a task to a person, and the parsing of answers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, JsonValue

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.json_schema import describe_violations
from cortex_worker.base.text import parse_json, to_json

APPROVE, DENY, DECLINE = "approve", "deny", "decline"
_VERDICTS = dict.fromkeys((APPROVE, "yes", "y"), APPROVE) | dict.fromkeys((DENY, "no", "n"), DENY)


class Question(BaseModel, frozen=True):
    clarification_id: str
    task_id: str
    kind: Literal["question", "approval", "form", "external"] = "question"
    question: str
    options: list[str] = []
    tool: str | None = None
    arguments: dict[str, JsonValue] | None = None
    form: dict[str, JsonValue] | None = None  # The JSON Schema of a tool server's form.
    # For an external task: its assignee, its due time and the latest progress report.
    owner: str | None = None
    due_at: datetime | None = None
    progress: int | None = None
    note: str | None = None
    blocked: bool = False

    def normalize_answer(self, answer: str) -> str:
        """Return `answer` normalized for the task. Raise InvalidRequest if it is invalid."""
        normalized = answer.strip().lower()
        if self.kind == "approval":
            if normalized not in _VERDICTS:
                raise InvalidRequest(f"Answer '{APPROVE}' or '{DENY}'.", code="invalid_answer")
            return _VERDICTS[normalized]
        if self.kind == "form":
            return DECLINE if normalized == DECLINE else _parse_form_answer(self.form or {}, answer)
        return answer


def parse_session_id(clarification_id: str) -> str:
    return clarification_id.partition("-")[0]


def _parse_form_answer(form: dict[str, JsonValue], answer: str) -> str:
    """Validate `answer` as a JSON object for `form`. A one-field form also accepts a bare value."""
    try:
        value = parse_json(answer)
    except ValueError:
        value = answer
    fields = form.get("properties")
    candidates = [value]
    if not isinstance(value, dict) and isinstance(fields, dict) and len(fields) == 1:
        candidates = [dict.fromkeys(fields, field_value) for field_value in (value, answer)]
    for candidate in candidates:
        if not (error_text := describe_violations(candidate, {"type": "object", **form})):
            return to_json(candidate)
    raise InvalidRequest(
        f"The answer does not match the form: {error_text} Send a JSON object, or '{DECLINE}'.",
        code="invalid_answer",
    )
