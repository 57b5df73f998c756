"""Password authentication, unauthenticated loopback access, and the console's static files."""

import httpx
import pytest

from cortex_api.http.app import create_app
from cortex_worker.base.errors import ConfigError
from cortex_worker.models.identity import Actor
from tests.api.conftest import (
    SERVICE_TOKENS,
    ApiClient,
    build_bearer_headers,
    get_status_and_error_code,
)
from tests.conftest import embedded_only

pytestmark = embedded_only
PASSWORD = "pässword: of sixteen"
USERS = {"ana": {"password_env_var": "PW"}, "bo": {"password_env_var": "PW", "scopes": ["read"]}}
BASIC_AUTH_CONFIG = {"auth": {"mode": "basic", "users": USERS}}
CROSS_ORIGIN_HEADERS = [
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
    {"Origin": "http://127.0.0.1:9"},
    {"Origin": "null"},
]
SUBMISSION = {"request": "Go."}


def create_client(app, url="http://127.0.0.1:8080", peer="127.0.0.1"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1)), base_url=url)


async def test_password_grants_the_same_access_as_a_user_token(start_agent, monkeypatch):
    monkeypatch.setenv("PW", PASSWORD)
    agent, ana, bo = (
        await start_agent(workers=0, ui=BASIC_AUTH_CONFIG),
        ("ana", PASSWORD),
        ("bo", PASSWORD),
    )
    async with create_client(create_app(agent.engine, SERVICE_TOKENS)) as api:
        same_origin_headers = {"Origin": "http://127.0.0.1:8080"}
        session = (
            await api.post("/v1/sessions", json=SUBMISSION, auth=ana, headers=same_origin_headers)
        ).json()

        assert session["user_id"] == "ana"
        assert (
            get_status_and_error_code(
                await api.get(f"/v1/sessions/{session['session_id']}", auth=bo)
            )[0]
            == 404
        )
        assert (
            get_status_and_error_code(await api.post("/v1/sessions", json=SUBMISSION, auth=bo))[0]
            == 403
        )
        assert get_status_and_error_code(await api.get("/v1/workers", auth=ana))[0] == 403
        assert (await api.get("/v1/workers", headers=build_bearer_headers("reader"))).is_success
        for credentials in (("ana", "wrong"), ("cy", PASSWORD), ("", "")):
            response = await api.get("/v1/me", auth=credentials)
            # After a Basic challenge, a browser would cache the password and attach it to
            # cross-site requests.
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        for malformed_header in (b"Basic", b"Basic ====", b"Basic /w==", b"Basic \xe4"):
            assert (
                get_status_and_error_code(
                    await api.get("/v1/me", headers={b"Authorization": malformed_header})
                )[0]
                == 401
            )
        for headers in CROSS_ORIGIN_HEADERS:
            assert (
                get_status_and_error_code(
                    await api.post("/v1/sessions", json=SUBMISSION, auth=ana, headers=headers)
                )[0]
                == 403
            )
    assert agent.runtime.redact(f"It is {PASSWORD}.") == "It is [redacted]."


@pytest.mark.parametrize(
    ("password", "expected_message"), [("", "Set PW"), ("short", "16 characters")]
)
async def test_missing_or_short_password_fails_startup(
    start_agent, monkeypatch, password, expected_message
):
    monkeypatch.setenv("PW", password)
    with pytest.raises(ConfigError, match=expected_message):
        create_app((await start_agent(workers=0, ui=BASIC_AUTH_CONFIG)).engine, SERVICE_TOKENS)


async def test_auth_mode_none_allows_only_same_origin_loopback_requests(start_agent):
    engine = (await start_agent(workers=0, ui={"auth": {"mode": "none"}})).engine
    app = create_app(engine, SERVICE_TOKENS, Actor("console"))

    async def fetch_status_code(app=app, headers=None, **client_options):
        async with create_client(app, **client_options) as api:
            return (await api.post("/v1/sessions", json=SUBMISSION, headers=headers)).status_code

    assert await fetch_status_code() == await fetch_status_code(url="http://localhost") == 202
    assert await fetch_status_code(url="http://[::1]:1", peer="::1") == 202
    assert [await fetch_status_code(headers=headers) for headers in CROSS_ORIGIN_HEADERS] == [
        403
    ] * len(CROSS_ORIGIN_HEADERS)
    assert (
        await fetch_status_code(url="http://rebound.example")
        == await fetch_status_code(peer="192.0.2.1")
        == 401
    )
    assert (
        await fetch_status_code(headers={"Host": "[oops"})
        == await fetch_status_code(headers=build_bearer_headers("wrong"))
        == 401
    )
    assert await fetch_status_code(headers=build_bearer_headers("reader")) == 403
    # As `cortex api` builds the app.
    assert await fetch_status_code(create_app(engine, SERVICE_TOKENS)) == 401


async def test_only_console_static_files_are_served_without_authentication(start_agent):
    async with ApiClient(await start_agent(workers=0, ui={"title": "Shop"})) as api:
        del api.headers["Authorization"]
        page = await api.get("/", follow_redirects=True)
        policy = page.headers["Content-Security-Policy"]

        assert page.url.path == "/console/" and "<!doctype html>" in page.text
        assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
        assert (await api.get("/console/settings.json")).json() == {
            "title": "Shop",
            "passwords": False,
        }
        for path in ("%2e%2e/serving.py", "%2e%2e/v1/sessions", "%00", "x" * 5000):
            assert get_status_and_error_code(await api.get(f"/console/{path}")) == (
                404,
                "not_found",
            )
        assert get_status_and_error_code(await api.get("/consoles")) == (401, "unauthorized")
    async with ApiClient(await start_agent(workers=0, ui={"enabled": False})) as api:
        assert get_status_and_error_code(await api.get("/console/")) == (404, "not_found")


async def test_failed_logins_are_rate_limited_per_user_name(start_agent, monkeypatch):
    monkeypatch.setenv("PW", PASSWORD)
    agent = await start_agent(workers=0, ui=BASIC_AUTH_CONFIG)
    async with create_client(create_app(agent.engine, SERVICE_TOKENS)) as api:

        async def fetch_status_code(*credentials):
            return (await api.get("/v1/me", auth=credentials)).status_code

        for name in ("ana", "nobody"):
            assert [await fetch_status_code(name, str(attempt)) for attempt in range(11)] == [
                401
            ] * 10 + [429]
        assert (
            await fetch_status_code("ana", PASSWORD),
            await fetch_status_code("bo", PASSWORD),
        ) == (429, 200)
