"""Requests to URLs that users and models supply. The address must be public or allowed."""

import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from ipaddress import ip_address

import aiohttp
from standardwebhooks import Webhook

from cortex_worker.models.webhooks import Delivery, Network, is_address_allowed

MAX_PAGE_BYTES = 20 * 2**20
_REQUEST_ERRORS = (aiohttp.ClientError, OSError, ValueError)


def _create_client(
    allowed_networks: Sequence[Network], timeout_seconds: float
) -> aiohttp.ClientSession:
    """Create a client that ignores proxies, since a proxy would bypass the address check."""

    def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        """Check the address of every connection, after DNS resolution and redirects."""
        family, socket_type, protocol, _, (host, *_) = address
        if not is_address_allowed(ip_address(host), allowed_networks):
            raise PermissionError(0, "the address is not public and not in `allowed_networks`")
        return socket.socket(family, socket_type, protocol)

    connector = aiohttp.TCPConnector(socket_factory=open_socket)
    return aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(timeout_seconds)
    )


def _describe_error(error: Exception) -> str:
    """Describe `error` without its full text, which may contain a secret from the URL."""
    return getattr(error, "strerror", None) or type(error).__name__


async def post_webhook(
    delivery: Delivery, secret: str, allowed_networks: Sequence[Network], timeout_seconds: float
) -> int | str:
    """Sign and post `delivery`. Return the response status, or a description of the error."""
    now = datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(delivery.id, now, delivery.body),
    }
    try:
        async with (
            _create_client(allowed_networks, timeout_seconds) as client,
            client.post(
                delivery.webhook.url, data=delivery.body, headers=headers, allow_redirects=False
            ) as response,
        ):
            return response.status
    except _REQUEST_ERRORS as error:
        return _describe_error(error)


async def fetch_page(
    url: str, allowed_networks: Sequence[Network]
) -> tuple[bytes, str, str | None]:
    """Return the body, media type and charset of `url`. Raise ValueError on failure."""
    content = bytearray()
    try:
        async with _create_client(allowed_networks, 30) as client, client.get(url) as response:
            while len(content) <= MAX_PAGE_BYTES and (chunk := await response.content.readany()):
                content += chunk
    except _REQUEST_ERRORS as error:
        raise ValueError(f"The page could not be fetched: {_describe_error(error)}") from None
    if not response.ok:
        raise ValueError(f"The server returned HTTP status {response.status}.")
    if len(content) > MAX_PAGE_BYTES:
        raise ValueError(f"The page is over the limit of {MAX_PAGE_BYTES:,} bytes.")
    return bytes(content), response.content_type, response.charset
