"""Address validation of webhook targets. No test in this module opens a connection."""

from ipaddress import ip_address, ip_network

import pytest

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.models.sessions import Submission
from cortex_worker.models.webhooks import is_address_allowed, parse_host, require_allowed_host


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
        *("0.0.0.0", "224.0.0.1", "::", "::1", "fe80::1", "fd00::1", "fec0::1"),
        *("::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_non_public_address_is_rejected(address):
    assert not is_address_allowed(ip_address(address), [])


def test_public_addresses_and_allowed_networks_are_accepted():
    allowed_networks = [ip_network("10.0.0.0/16")]

    assert all(
        is_address_allowed(ip_address(address), allowed_networks)
        for address in ("1.2.3.4", "2600::1", "10.0.0.1")
    )
    assert not is_address_allowed(ip_address("10.1.0.1"), allowed_networks)


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "127.1", "LOCALHOST", "a@[::1]"])
def test_alternative_loopback_notations_are_rejected(host):
    url = Submission(request="Go.", webhook_url=f"http://{host}/").webhook_url
    with pytest.raises(InvalidRequest):
        require_allowed_host(parse_host(url), [])
