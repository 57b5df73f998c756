"""Classifies an SDK error by its underlying causes, which may be deeply nested."""

import ssl
from collections.abc import Iterator

import httpx2
from mcp.client.oauth import OAuthError, OAuthUnavailableError


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
            continue
        if isinstance(error, Exception):
            yield error
        error = error.__cause__ or error.__context__


def is_credential_error(error: BaseException) -> bool:
    """Return whether a certificate or secret was rejected, which a retry cannot fix."""
    return any(
        isinstance(cause, ssl.SSLCertVerificationError | OAuthError)
        and not isinstance(cause, OAuthUnavailableError)
        for cause in iterate_causes(error)
    )


def is_unsent(error: BaseException) -> bool:
    """Return whether the request was never sent. Valid only for httpx2's default transport."""
    unsent_error_types = httpx2.ConnectError | httpx2.ConnectTimeout | OAuthError
    return any(isinstance(cause, unsent_error_types) for cause in iterate_causes(error))
