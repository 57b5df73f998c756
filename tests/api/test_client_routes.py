"""Each HTTP route has one method in the async client and one in the blocking client."""

import inspect
import re
from functools import partial
from typing import get_args

import httpx2
import pytest
from pydantic import BaseModel

from cortex_api import AsyncClient, Client
from cortex_api.http.app import create_app
from cortex_worker import CortexError
from tests.conftest import embedded_only

CONSOLE_ONLY_ROUTES = {("POST", "/v1/markdown")}


@pytest.fixture
def requests(monkeypatch):
    """Record each client request and return HTTP 400, which no client method retries."""
    recorded = []

    def record_request(request):
        recorded.append(request)
        return httpx2.Response(400)

    transport = httpx2.MockTransport(record_request)
    monkeypatch.setattr(httpx2, "AsyncClient", partial(httpx2.AsyncClient, transport=transport))
    return recorded


def list_methods(client):
    return {
        f"{resource_name}.{method_name}": method
        for resource_name, resource in vars(client).items()
        if not resource_name.startswith("_")
        for method_name, method in inspect.getmembers(resource, inspect.ismethod)
        if not method_name.startswith("_")
    }


def build_argument(annotation):
    if literal_values := get_args(annotation):
        return literal_values[0]
    if issubclass(annotation, BaseModel):
        return annotation.model_construct()
    return {str: "x", bytes: b"x"}[annotation]


async def call_method(method):
    """Call `method` with a placeholder for each required parameter, and consume its result."""
    parameters = inspect.signature(method).parameters.values()
    result = method(
        *(
            build_argument(parameter.annotation)
            for parameter in parameters
            if parameter.default is parameter.empty
        )
    )
    if inspect.isawaitable(result):
        await result
    elif inspect.isasyncgen(result):
        await anext(result)
    elif inspect.isgenerator(result):
        next(result)


def match_route(request, routes):
    """Return the first route that matches `request`, as the router does, or None."""
    for verb, template in routes:
        if verb == request.method and re.fullmatch(
            re.sub(r"\{\w+}", "[^/]+", template), request.url.path
        ):
            return verb, template
    return None


async def map_methods_to_routes(client, requests, routes):
    route_by_method = {}
    for name, method in list_methods(client).items():
        requests.clear()
        with pytest.raises(CortexError, match="HTTP 400"):
            await call_method(method)
        [request] = requests
        route_by_method[name] = match_route(request, routes)
        assert route_by_method[name], f"{name} sent {request}, which matches no route"
    return route_by_method


@embedded_only
async def test_each_route_has_one_async_method_and_one_blocking_method(start_agent, requests):
    paths = create_app((await start_agent(workers=0)).engine, {}).openapi()["paths"]
    routes = [(verb.upper(), template) for template, verbs in paths.items() for verb in verbs]

    async with AsyncClient("http://127.0.0.1:1", "token") as client:
        async_routes = await map_methods_to_routes(client, requests, routes)
    with Client("http://127.0.0.1:1", "token") as client:
        blocking_routes = await map_methods_to_routes(client, requests, routes)

    assert sorted(async_routes.values()) == sorted(set(routes) - CONSOLE_ONLY_ROUTES)
    assert blocking_routes == async_routes
