import httpx
import pytest

from cortex_api.http.app import create_app
from cortex_worker.admin import tokens
from cortex_worker.models.identity import SYSTEM_ACTOR, Grant, Scope

SERVICE_TOKENS = {"writer": frozenset({Scope.READ, Scope.WRITE}), "reader": frozenset({Scope.READ})}


def build_bearer_headers(token):
    return {"Authorization": f"Bearer {token}"}


def get_status_and_error_code(response):
    return response.status_code, response.json()["error"]["code"]


class ApiClient(httpx.AsyncClient):
    """An in-process API client that authenticates as a service unless headers override it."""

    def __init__(self, agent):
        self.agent, transport = agent, httpx.ASGITransport(create_app(agent.engine, SERVICE_TOKENS))
        super().__init__(
            transport=transport, base_url="http://api", headers=build_bearer_headers("writer")
        )

    async def create_user_headers(self, user_id, scopes=("read", "write"), **limits):
        grant = Grant(user_id=user_id, scopes=scopes, **limits)
        return build_bearer_headers(
            (await tokens.create_token(self.agent.engine.db, SYSTEM_ACTOR, grant))[0]
        )


@pytest.fixture
async def api(start_agent):
    async with ApiClient(await start_agent()) as client:
        yield client
