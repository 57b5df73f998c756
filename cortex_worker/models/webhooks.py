"""Webhook payloads, and the check for allowed destination addresses."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, HttpUrl, JsonValue
from pydantic_core import to_json

from cortex_worker.base.errors import ErrorInfo, InvalidRequest
from cortex_worker.base.ids import generate_id

Network = IPv4Network | IPv6Network
# Parsed as in browsers, which normalizes every notation of an IP address.
WebhookUrl = Annotated[str, AfterValidator(lambda url: str(HttpUrl(url)))]
_NAT64 = IPv6Network("64:ff9b::/96")


class Webhook(BaseModel, frozen=True):
    url: str
    # The user whose secret signs it, instead of the operator's secret.
    signer: str | None = None


class Delivery(NamedTuple):
    id: str
    subject: str
    user_id: str
    webhook: Webhook
    body: str
    attempts: int = 0


class WebhookPayload(BaseModel, frozen=True):
    """The `data` of a webhook. It omits the response to stay small; the receiver can fetch it."""

    session_id: str | None = None
    batch_id: str | None = None
    schedule: str | None
    scheduled_for: datetime | None
    user_id: str
    status: str
    error: ErrorInfo | None
    counts: dict[str, int] | None = None
    metadata: dict[str, JsonValue]

    def build_delivery(self, subject_type: str, webhook: Webhook) -> Delivery:
        body = {
            "type": f"{subject_type}.{self.status}",
            "timestamp": datetime.now(UTC),
            "data": self,
        }
        subject = self.session_id or self.batch_id or f"schedule:{self.schedule}"
        return Delivery(
            f"msg_{generate_id()}", subject, self.user_id, webhook, to_json(body).decode()
        )


def is_address_allowed(
    address: IPv4Address | IPv6Address, allowed_networks: Sequence[Network]
) -> bool:
    if isinstance(address, IPv6Address):
        nat64_address = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or nat64_address or address
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    is_special = address.is_multicast or address.is_reserved or is_site_local
    return (address.is_global and not is_special) or any(
        address in network for network in allowed_networks
    )


def require_allowed_host(host: str, allowed_networks: Sequence[Network]) -> None:
    """Raise InvalidRequest if `host` is a disallowed IP address.

    A DNS name passes, because its addresses are checked at connection time.
    """
    with suppress(ValueError):
        if not is_address_allowed(
            ip_address("127.0.0.1" if host == "localhost" else host), allowed_networks
        ):
            raise InvalidRequest(
                f"Webhooks are not sent to {host}, which is not a public address. "
                "The operator can allow it in `webhooks.allowed_networks`.",
                code="webhook_refused",
            )


def parse_host(url: str) -> str:
    return urlsplit(url).hostname or ""
