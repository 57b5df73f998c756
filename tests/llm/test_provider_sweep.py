"""Which secret is sent to which host, for every provider that litellm supports.

Only requests to the loopback server are sent. All others get a mock response in-process.
"""

import asyncio
import json
import re
import socket
from contextlib import aclosing, closing
from copy import deepcopy
from types import SimpleNamespace

import aiohttp
import google.auth
import httpx
import httpx2
import pytest
from aiohttp import web
from botocore.httpsession import URLLib3Session
from yarl import URL

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import (
    LITELLM_PROVIDERS,
    PROVIDERS,
    get_provider,
    matches_host,
    resolve_api_key,
)
from cortex_worker.llm.request import ModelCallFailed
from cortex_worker.llm.transports.embeddings import LitellmEmbeddingTransport
from cortex_worker.llm.transports.images import ImageTransport
from cortex_worker.llm.transports.litellm import (
    LitellmTransport,
    _import_litellm,
    create_litellm_client,
)
from harness.web import WebServer
from tests.llm import mock_responses
from tests.llm.test_litellm import TOOLS_BODY

# These log in interactively, or load a model into the process. `custom` is Cortex's own name.
EXCLUDED_PROVIDERS = {"chatgpt", "github_copilot", "vllm", "petals", "custom"}
BODY = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 9, "input": ["Hello."]}
# Read by litellm or by the OpenAI SDK, and never by Cortex.
FALLBACK_VARIABLES = {
    "ANTHROPIC_AUTH_TOKEN",
    "AZURE_OPENAI_API_KEY",
    "GOOGLE_API_KEY",
    "MISTRAL_AZURE_API_KEY",
    "OPENAI_ADMIN_KEY",
    "PALM_API_KEY",
}
OPENAI_ACCOUNT_VARIABLES = {"OPENAI_ORGANIZATION", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"}
KEY_VARIABLES = {name for provider in LITELLM_PROVIDERS.values() for name in provider.key_variables}
SECRET_VARIABLES = KEY_VARIABLES | FALLBACK_VARIABLES | OPENAI_ACCOUNT_VARIABLES
SECRET_VARIABLES -= {"AWS_ACCESS_KEY_ID"}  # An identifier, which each signature includes.
URL_VARIABLES = {name for provider in LITELLM_PROVIDERS.values() for name in provider.url_variables}
ERROR_BODY = {"error": {"message": "Unavailable."}}


def make_marker(variable):
    return f"marker-{variable}-marker"


def list_providers():
    names = {provider.value for provider in _import_litellm().provider_list} | {"grok", "local"}
    return sorted(names - EXCLUDED_PROVIDERS)


def stub_google_credentials(monkeypatch):
    """Stub the token lookup, which would query the metadata server or a token endpoint."""
    token = make_marker("GOOGLE_APPLICATION_CREDENTIALS"), "project"

    async def get_token(*_, **__):
        return token

    vertex = _import_litellm().llms.vertex_ai.vertex_llm_base.VertexBase
    monkeypatch.setattr(vertex, "get_access_token", lambda *_, **__: token)
    monkeypatch.setattr(vertex, "get_access_token_async", get_token)
    monkeypatch.setattr(google.auth, "default", lambda *_, **__: pytest.fail("Not stubbed."))


def disable_background_lookups(monkeypatch):
    """Disable litellm's Ollama metadata queries, whose threads could outlive the interception."""

    def reject_submission(*_):
        # The real thread pool also raises when it is full.
        raise RuntimeError("Disabled.")

    threads = _import_litellm().litellm_core_utils.model_cost_table._LateAnswerThreads
    monkeypatch.setattr(threads, "submit", reject_submission)


def intercept_other_hosts(monkeypatch, server_url, record_request):
    server_address = (server_url.host, server_url.port)

    def intercept_client(library, client_class):
        get_transport = client_class._transport_for_url

        def build_response(request):
            record_request(request.url, request.headers, request.content)
            return library.Response(503, json=ERROR_BODY)

        def choose_transport(client, url):
            is_server = (url.host, url.port) == server_address
            return (
                get_transport(client, url) if is_server else library.MockTransport(build_response)
            )

        monkeypatch.setattr(client_class, "_transport_for_url", choose_transport)

    for library in (httpx, httpx2):
        intercept_client(library, library.Client)
        intercept_client(library, library.AsyncClient)

    def intercept_boto(_, request):
        record_request(request.url, request.headers, request.body)
        raise RuntimeError("Intercepted.")

    monkeypatch.setattr(URLLib3Session, "send", intercept_boto)

    def restrict_to_server(owner, name, get_address):
        original = getattr(owner, name)

        def call_restricted(*arguments, **options):
            if get_address(*arguments) != server_address:
                pytest.fail(f"A request was not intercepted: {arguments}")
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call_restricted)

    restrict_to_server(socket, "getaddrinfo", lambda host, port, *_: (host, port))
    restrict_to_server(socket.socket, "connect", lambda _, address: address)
    restrict_to_server(
        aiohttp.ClientSession, "_request", lambda _, __, url: (URL(url).host, URL(url).port)
    )


@pytest.fixture
async def network(monkeypatch):
    requests = []

    def record_request(url, headers, content):
        secrets = set(re.findall(r"marker-(\w+)-marker", f"{url} {dict(headers)} {content}"))
        url = URL(str(url))
        requests.append(SimpleNamespace(url=url, headers=headers, secrets=secrets, body=content))

    async def handle_request(request):
        record_request(request.url, request.headers, await request.read())
        if location := request.headers.get("X-Redirect-To"):
            raise web.HTTPTemporaryRedirect(location)
        return web.json_response(ERROR_BODY, status=503)

    async def send_requests(
        provider,
        transports=(LitellmTransport, LitellmEmbeddingTransport, ImageTransport),
        body=BODY,
        **model_settings,
    ):
        """Return the requests that were made, and the ConfigErrors that prevented others."""
        config = ModelConfig(provider=provider, **{"model": "m"} | model_settings)
        requests.clear()
        # Cached clients keep stale environment variables.
        litellm.in_memory_llm_clients_cache.flush_cache()
        errors = []
        for transport_class in transports:
            fields = {
                key: value
                for key, value in body.items()
                if transport_class is LitellmEmbeddingTransport or key != "input"
            }
            try:
                transport = transport_class(config, resolve_api_key(config), http)
                async with (
                    asyncio.timeout(30),
                    aclosing(transport.send(deepcopy(fields), dict(config.headers))) as replies,
                ):
                    await anext(replies)
            except ConfigError as error:
                errors.append(str(error))
            except ModelCallFailed:
                pass
        secrets = {secret for request in requests for secret in request.secrets}
        return SimpleNamespace(requests=list(requests), errors=errors, secrets=secrets)

    litellm = _import_litellm()
    for name in URL_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in mock_responses.AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in SECRET_VARIABLES | {"NAMED_KEY"}:
        monkeypatch.setenv(name, make_marker(name))
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {make_marker('OPENAI_ORG_ID')}")
    stub_google_credentials(monkeypatch)
    disable_background_lookups(monkeypatch)
    with closing(WebServer(handle_request)) as server, monkeypatch.context() as interception:
        intercept_other_hosts(interception, URL(server.url), record_request)
        async with create_litellm_client() as http:
            yield SimpleNamespace(send_requests=send_requests, url=f"{server.url}/v1")


def get_sweep_provider(name):
    return get_provider(ModelConfig.model_construct(provider=name))


def get_own_variables(name):
    variables = set(get_sweep_provider(name).key_variables)
    return variables | {"AZURE_OPENAI_API_KEY"} if name.startswith("azure") else variables


async def test_default_host_gets_only_its_own_providers_key(network):
    leaks, blocked, unlisted = {}, set(), set()
    for name in list_providers():
        provider, result = get_sweep_provider(name), await network.send_requests(name)
        for request in result.requests:
            allowed = (
                get_own_variables(name) if matches_host(request.url.host, provider.hosts) else set()
            )
            if request.url.host == "api.openai.com" and allowed:
                allowed |= OPENAI_ACCOUNT_VARIABLES
            if secrets := request.secrets - allowed:
                leaks[name, request.url.host] = secrets
        if any("was not sent" in error for error in result.errors):
            blocked.add(name)
        if result.requests and name not in PROVIDERS | LITELLM_PROVIDERS:
            unlisted.add(name)

    assert (leaks, unlisted) == ({}, set())
    # litellm addresses these to api.openai.com. Any other name has wrong `hosts` in providers.toml.
    assert blocked == {"ai21", "cometapi", "local"}


@pytest.mark.parametrize("setting", ["base_url", "url_variables"])
async def test_foreign_host_gets_only_a_self_hosted_providers_key(network, monkeypatch, setting):
    model_settings = {"base_url": network.url} if setting == "base_url" else {}
    for name in () if model_settings else URL_VARIABLES:
        monkeypatch.setenv(name, network.url)
    leaks, received = {}, {}
    for name in list_providers():
        result = await network.send_requests(name, **model_settings)
        requests = [
            request for request in result.requests if request.url.port == URL(network.url).port
        ]
        received[name] = {secret for request in requests for secret in request.secrets}
        allowed = get_own_variables(name) if get_sweep_provider(name).is_self_hosted else set()
        if secrets := received[name] - allowed:
            leaks[name] = secrets

    assert leaks == {}
    assert received["hosted_vllm"] == {"HOSTED_VLLM_API_KEY"}


@pytest.mark.parametrize("has_base_url", [False, True])
async def test_unset_key_variable_has_no_fallback(network, monkeypatch, has_base_url):
    leaks = {}
    for name in list_providers():
        provider = get_sweep_provider(name)
        with monkeypatch.context() as patch:
            for variable in get_own_variables(name) & SECRET_VARIABLES:
                patch.delenv(variable)
            if provider.auth in ("key", "optional_key"):
                patch.setattr(_import_litellm(), "api_key", make_marker("HOST_PROGRAM_KEY"))
            result = await network.send_requests(
                name, base_url=network.url if has_base_url else None
            )
        if secrets := result.secrets - get_own_variables(name):
            leaks[name] = secrets
        if provider.needs_key:
            assert not result.requests and provider.key_variables[0] in result.errors[0]

    assert leaks == {}


async def test_named_variable_is_the_only_secret_sent_and_nothing_is_retried(network):
    secrets, retried = {}, []
    for name in list_providers():
        result = await network.send_requests(
            name, base_url=network.url, api_key_env_var="NAMED_KEY"
        )
        requests = [
            request for request in result.requests if request.url.port == URL(network.url).port
        ]
        secrets[name] = {secret for request in requests for secret in request.secrets}
        if len({(request.url, request.body) for request in requests}) < len(requests):
            retried.append(name)

    assert {
        name: sent_secrets for name, sent_secrets in secrets.items() if sent_secrets - {"NAMED_KEY"}
    } == {}
    assert all(secrets[name] for name in PROVIDERS.keys() & secrets.keys())
    assert retried == []


@pytest.mark.parametrize(
    ("provider", "variable", "expected"),
    [
        ("openai", "OPENAI_API_KEY", {"OPENAI_ORGANIZATION", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"}),
        ("anthropic_compatible", "ANTHROPIC_API_KEY", set()),
        ("vertex_ai_beta", "GOOGLE_APPLICATION_CREDENTIALS", set()),
    ],
)
async def test_vendor_key_goes_to_a_foreign_host_when_named(network, provider, variable, expected):
    result = await network.send_requests(provider, base_url=network.url, api_key_env_var=variable)
    assert result.secrets == expected | {variable}


async def test_configured_headers_replace_those_from_the_environment(network, monkeypatch):
    monkeypatch.delenv("LITELLM_PROXY_API_KEY")
    headers = {"OpenAI-Organization": "ours", "Authorization": "Basic b3Vycw=="}
    result = await network.send_requests("litellm_proxy", base_url=network.url, headers=headers)
    keyless_result = await network.send_requests("litellm_proxy", base_url=network.url)

    assert len(result.requests) == len(keyless_result.requests) == 3
    assert all(
        {name: request.headers[name] for name in headers} == headers for request in result.requests
    )
    assert not any("Authorization" in request.headers for request in keyless_result.requests)


async def test_openai_custom_authorization_does_not_replace_another_key(network, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: {make_marker('OPENAI_API_KEY')}")
    assert (await network.send_requests("deepinfra")).secrets == {"DEEPINFRA_API_KEY"}


async def test_key_does_not_follow_a_redirect_to_another_host(network):
    model_settings = {
        "api_key_env_var": "NAMED_KEY",
        "headers": {"X-Redirect-To": "http://other.invalid/"},
    }
    result = await network.send_requests(
        "anthropic", [LitellmTransport], base_url=network.url, **model_settings
    )

    assert [request.url.host for request in result.requests] == ["127.0.0.1"]
    assert "other.invalid" in result.errors[0]


async def test_key_does_not_go_to_a_host_programs_api_base(network, monkeypatch):
    monkeypatch.setattr(_import_litellm(), "api_base", network.url)
    result = await network.send_requests("anthropic", [LitellmTransport])
    assert not result.requests and "127.0.0.1" in result.errors[0]


async def test_every_responses_request_is_stateless_and_not_strict(network):
    catalogue = _import_litellm().model_cost
    models = {(name, "responses/m") for name in list_providers()}
    for model, entry in catalogue.items():
        name = entry.get("litellm_provider", "").removesuffix("_converse")
        is_bridged = entry.get("mode") == "responses" or re.search(r"gpt-(5\.[4-9]|6)", model)
        if is_bridged and name in LITELLM_PROVIDERS.keys() - EXCLUDED_PROVIDERS:
            models.add((name, model.removeprefix(f"{name}/")))
    bodies = {}
    for name, model in sorted(models):
        model_settings = {"model": model, "base_url": network.url, "api_key_env_var": "NAMED_KEY"}
        for request in (
            await network.send_requests(name, [LitellmTransport], TOOLS_BODY, **model_settings)
        ).requests:
            if request.url.path.endswith("/responses"):
                bodies[name, model] = json.loads(request.body)

    assert {"openai", "azure", "xai"} <= {name for name, _ in bodies}
    assert [key for key, body in bodies.items() if body.get("store") is not False] == []
    tools = {key: body["tools"] for key, body in bodies.items() if body.get("tools")}
    assert tools and [key for key, [tool] in tools.items() if tool["strict"] is not False] == []
