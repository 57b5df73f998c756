"""Converts every error to a response with the body {"error": {"code", "message"}}."""

import math
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import MAX_BODY_SIZE_SCOPE_KEY

from cortex_api.statuses import ErrorBody, get_http_status
from cortex_worker.base.errors import (
    CortexError,
    ErrorInfo,
    InvalidPlan,
    InvalidRequest,
    TooLarge,
    TooManyRequests,
    Unavailable,
    format_field_path,
)
from cortex_worker.base.text import replace_lone_surrogates

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def _build_response(status: int, code: str, message: str) -> Response:
    body = ErrorBody(error=ErrorInfo(code=code, message=replace_lone_surrogates(message)))
    return Response(
        body.model_dump_json(), status, _HEADERS_BY_STATUS.get(status), "application/json"
    )


def build_error_response(error: CortexError) -> Response:
    # The driver's message contains host and user names, and the readiness probe needs no token.
    has_driver_message = isinstance(error, Unavailable) and error.__cause__
    message = "The database is unavailable." if has_driver_message else str(error)
    response = _build_response(get_http_status(error), error.code, message)
    if isinstance(error, TooManyRequests):
        response.headers["Retry-After"] = str(max(1, math.ceil(error.retry_after)))
    return response


def build_body_too_large_error(max_body_bytes: int) -> TooLarge:
    return TooLarge(f"The body is over the limit of {max_body_bytes:,} bytes.")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(CortexError)
    async def handle_cortex_error(_: Request, error: CortexError) -> Response:
        return build_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        details = error.errors()[:10]
        is_plan_error = all(detail["loc"][:2] == ("body", "plan") for detail in details)
        message = "; ".join(
            f"{format_field_path(detail['loc'])}: {detail['msg']}" for detail in details
        )
        return build_error_response((InvalidPlan if is_plan_error else InvalidRequest)(message))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        # A chunked body, with no Content-Length.
        if (status := error.status_code) == 413:
            return build_error_response(
                build_body_too_large_error(request.scope[MAX_BODY_SIZE_SCOPE_KEY])
            )
        is_too_deep = isinstance(error.__cause__, RecursionError)
        message = "The body is nested too deeply." if is_too_deep else error.detail
        response = _build_response(status, HTTPStatus(status).name.lower(), message)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, __: Exception) -> Response:
        return build_error_response(
            CortexError("Internal server error. The API's log has the cause.")
        )
