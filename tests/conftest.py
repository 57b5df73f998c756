import os
from contextlib import AsyncExitStack, closing

import pytest
from hypothesis import settings

from cortex_worker.db.schema import migrate_database
from harness.browser import Browser
from harness.fleet import Fleet, build_clean_environment, write_config
from harness.model import ScriptedModel
from harness.servers import NotInstalledError, PostgresServer, RedisServer
from harness.tools import ScriptedToolServer
from tests.running_agent import RunningAgent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=12_000, deadline=None, database=None)
settings.load_profile("seeded")


def call_or_skip(factory):
    """Return `factory()`. If a program is missing, skip the test locally and fail it in CI."""
    try:
        return factory()
    except NotInstalledError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path):
    for name in os.environ.keys() - build_clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    model = ScriptedModel()
    yield model
    model.server.close()


@pytest.fixture
def tools():
    tools = ScriptedToolServer()
    yield tools
    tools.server.close()


@pytest.fixture
def redis():
    with closing(call_or_skip(RedisServer)) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with closing(call_or_skip(PostgresServer)) as server:
        migrate_database(server.url("template1"))
        yield server


@pytest.fixture
def database_url(postgres):
    return postgres.create_database(template="template1")


@pytest.fixture(params=["sqlite", "postgresql"])
def urls(request):
    """Run each test twice: embedded on SQLite, and as a fleet on PostgreSQL and Redis."""
    if request.param == "sqlite":
        return {}
    database_url, redis = map(request.getfixturevalue, ("database_url", "redis"))
    return {"database_url": database_url, "redis_url": redis.url}


@pytest.fixture
async def start_agent(tmp_path, model, tools, urls):
    """A function that starts an engine and its worker in this process, with config `overrides`."""
    async with AsyncExitStack() as stack:

        async def start_agent(workers=1, **overrides):
            path = write_config(tmp_path, model, tools, **overrides)
            return await RunningAgent.open(stack, path, urls, workers)

        yield start_agent


embedded_only = pytest.mark.parametrize("urls", ["sqlite"], indirect=True)
fleet_only = pytest.mark.parametrize("urls", ["postgresql"], indirect=True)


@pytest.fixture
def fleet(tmp_path, model, tools, database_url, redis):
    """A fleet with a config file and no running processes."""
    write_config(tmp_path, model, tools)
    with closing(Fleet(tmp_path, database_url, redis.url)) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def browser():
    """A module that uses this fixture cannot contain async tests."""
    with closing(call_or_skip(Browser)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.open_page() as page:
        yield page
