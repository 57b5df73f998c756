"""Maps HTTP status codes to error classes, for both the server and the client."""

from pydantic import BaseModel

from cortex_worker.base import errors
from cortex_worker.base.errors import CortexError, ErrorInfo

ERRORS_BY_STATUS: dict[int, type[CortexError]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.TooLarge,
    422: errors.InvalidRequest,
    429: errors.TooManyRequests,
    503: errors.Unavailable,
}


class ErrorBody(BaseModel):
    error: ErrorInfo


def get_http_status(error: CortexError) -> int:
    return next(
        (
            status
            for status, error_class in ERRORS_BY_STATUS.items()
            if isinstance(error, error_class)
        ),
        500,
    )
