"""The exception hierarchy. Every error derives from `CortexError` and has a stable code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel, ValidationError

BUDGET_EXCEEDED = "budget_exceeded"


SESSION_TIMEOUT = "session_timeout"
TOOL_OUTCOME_UNKNOWN = "tool_outcome_unknown"
# A handler or a parent session must not suppress errors with these codes.
UNSUPPRESSIBLE_ERROR_CODES = (BUDGET_EXCEEDED, TOOL_OUTCOME_UNKNOWN)


class ErrorInfo(BaseModel, frozen=True):
    """The code and message of an error, as stored and as returned to callers."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class CortexError(Exception):
    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code

    @property
    def problem(self) -> ErrorInfo:
        return ErrorInfo(code=self.code, message=str(self))


class ConfigError(CortexError):
    code = "invalid_config"


class InvalidRequest(CortexError):
    code = "invalid_request"


class InvalidPlan(InvalidRequest):
    code = "invalid_plan"


class TooLarge(InvalidRequest):
    code = "too_large"


class Unauthorized(CortexError):
    code = "unauthorized"


class Forbidden(CortexError):
    code = "forbidden"


class NotFound(CortexError):
    code = "not_found"


class Conflict(CortexError):
    code = "conflict"


class TooManyRequests(CortexError):
    code = "rate_limited"

    def __init__(self, message: str, *, code: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message, code=code)
        self.retry_after = retry_after


class Unavailable(CortexError):
    """The database, Redis or the HTTP API is unreachable."""

    code = "unavailable"


class AttemptFailed(CortexError):
    """A task attempt failed and may be retried. Any other error fails the task immediately."""


class ToolFailed(CortexError):
    """Raised in a handler when a tool call or step that it started failed or was denied."""

    code = "tool_failed"


class TaskIncomplete(CortexError):
    """The task did not complete, but has a partial `output`."""

    code = "unfinished"

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class Outage(CortexError):
    """A model provider or tool server is unavailable or overloaded.

    The step is retried for up to `retry_timeout_seconds`, and no attempt is counted.
    """

    def __init__(
        self, message: str, *, code: str, retry_timeout_seconds: float, retry_after: float = 0
    ) -> None:
        super().__init__(message, code=code)
        self.retry_timeout_seconds = retry_timeout_seconds
        self.retry_after = retry_after


@contextmanager
def convert_validation_errors(error_class: type[CortexError] = InvalidRequest) -> Iterator[None]:
    """Re-raise a pydantic ValidationError from the block as `error_class`."""
    try:
        yield
    except ValidationError as error:
        raise error_class(format_validation_error(error)) from None


def format_field_path(path: Sequence[str | int]) -> str:
    """Join `path` with dots, truncated because an unknown key is caller input of any length."""
    return ".".join(str(part)[:100] for part in path[:20])


def format_validation_error(
    error: ValidationError, format_field: Callable[[Sequence[str | int]], str] = format_field_path
) -> str:
    """Return a message that names up to 10 invalid fields, without their values."""
    messages = (f"{format_field(detail['loc'])}: {detail['msg']}" for detail in error.errors()[:10])
    return "; ".join(
        message.replace(": Value error, ", ": ").removeprefix(": ") for message in messages
    )


WRAPPED_UP = "wrapped_up"
