import base64
import ssl
from contextlib import closing

import pytest
import trustme
from aiohttp import web

from cortex_worker.base.errors import ConfigError, CortexError
from harness.tools import ScriptedToolServer

BASIC_AUTH_HEADER = "Basic " + base64.b64encode(b"ana:right").decode()


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        ({"type": "bearer", "token_env_var": "S"}, "Authorization", "Bearer right"),
        ({"type": "api_key", "key_env_var": "S", "header": "X-Key"}, "X-Key", "right"),
        (
            {"type": "basic", "username": "ana", "password_env_var": "S"},
            "Authorization",
            BASIC_AUTH_HEADER,
        ),
    ],
)
async def test_secret_is_sent_and_a_wrong_secret_is_not_retryable(
    open_pool, tools, monkeypatch, auth, header, value
):
    async def check_credentials(request):
        return None if request.headers.get(header) == value else web.Response(status=401)

    tools.intercept, config = check_credentials, tools.config | {"auth": auth}
    with pytest.raises(ConfigError, match="Set S to the secret for tool server 'kit'"):
        await open_pool(config)
    monkeypatch.setenv("S", "wrong")
    with pytest.raises(CortexError, match="HTTP 401") as raised:
        await (await open_pool(config)).list_tool_names()
    assert raised.value.code == "tool_server_refused"
    monkeypatch.setenv("S", "right")
    assert not (await (await open_pool(config)).call_tool_by_name("read")).is_error


async def test_oauth2_fetches_a_new_token_when_the_old_one_is_rejected(
    open_pool, tools, monkeypatch
):
    url, issued_tokens = tools.server.url, []

    async def handle_oauth_request(request):
        if "oauth-protected-resource" in request.path:
            return web.json_response({"resource": f"{url}/mcp", "authorization_servers": [url]})
        if "oauth-authorization-server" in request.path:
            endpoints = {"token_endpoint": f"{url}/token", "authorization_endpoint": f"{url}/a"}
            return web.json_response({"issuer": url, "response_types_supported": []} | endpoints)
        if request.path == "/token":
            assert request.headers["Authorization"] == BASIC_AUTH_HEADER
            assert (await request.post())["grant_type"] == "client_credentials"
            issued_tokens.append(f"token{len(issued_tokens)}")
            return web.json_response({"access_token": issued_tokens[-1], "token_type": "Bearer"})
        if issued_tokens and request.headers.get("Authorization") == f"Bearer {issued_tokens[-1]}":
            return None
        return web.Response(
            status=401, headers={"WWW-Authenticate": 'Bearer error="invalid_token"'}
        )

    monkeypatch.setenv("S", "right")
    tools.intercept = handle_oauth_request
    auth = {"type": "oauth2", "client_id": "ana", "client_secret_env_var": "S", "issuer": url}
    pool = await open_pool(tools.config | {"auth": auth})
    await pool.call_tool_by_name("send")
    issued_tokens.append("revoked")
    await pool.call_tool_by_name("send")

    assert (len(issued_tokens), len(tools.calls)) == (3, 2)


async def test_tls_verifies_the_server_and_presents_a_client_certificate(open_pool, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    tools = ScriptedToolServer(context)

    with closing(tools.server):
        with pytest.raises(CortexError, match="certificate") as raised:
            await (await open_pool(tools.config)).list_tool_names()
        assert raised.value.code == "tool_server_refused"
        tls = {"ca_file": "ca.pem", "cert_file": "me.pem"}
        assert not (
            await (await open_pool(tools.config | {"tls": tls})).call_tool_by_name("read")
        ).is_error
