"""All console tests share one fleet. Most sign in as a new user, who has no data yet."""

import re
import secrets
from contextlib import ExitStack, closing, contextmanager

import pytest

from cortex_worker.models.identity import hash_token
from harness.fleet import (
    API_TOKEN,
    CORTEX_EXECUTABLE,
    Fleet,
    FleetApiClient,
    build_clean_environment,
    write_config,
)
from harness.model import ScriptedModel, build_task
from harness.servers import ManagedProcess, RedisServer, execute_sql
from harness.tools import ScriptedToolServer
from harness.waiting import wait_until
from tests.conftest import call_or_skip

PASSWORD = "the pässword of ana"
CONFIG = {
    "task_types": [
        {"name": "work", "human_in_loop": True, "retry": {"backoff_initial_ms": 1}},
        {"name": "write", "capability_hint": "document_generation"},
        {"name": "sign", "capability_hint": "external", "owner": "legal"},
        {"name": "list", "output_format": "json"},
        {"name": "each", "for_each": "list"},
    ],
    "llm_access": {"default": {"prices": {"input": 1000, "output": 1000}}},  # $0.10 a call.
    "tool_servers": {"kit": {"permissions": {"ask": ["send"]}}},
    "schedules": {"fixed": {"cron": "0 0 1 1 *", "request": "Go."}},
    "webhooks": {"allowed_networks": ["127.0.0.1/32"]},
    "file_input": {"max_size_mb": 1},
    "ui": {"auth": {"mode": "basic", "users": {"ana": {"password_env_var": "ANAS"}}}},
}
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="package")
def site(postgres, tmp_path_factory):
    with ExitStack() as stack:

        def register_cleanup(resource):
            return stack.enter_context(closing(resource))

        directory, model, tools = (
            tmp_path_factory.mktemp("console"),
            ScriptedModel(),
            ScriptedToolServer(),
        )
        register_cleanup(model.server), register_cleanup(tools.server)
        write_config(directory, model, tools, **CONFIG)
        redis = register_cleanup(call_or_skip(RedisServer))
        fleet = register_cleanup(
            Fleet(directory, postgres.create_database(template="template1"), redis.url)
        )
        fleet.variables |= {"ANAS": PASSWORD, "CORTEX_WEBHOOK_SECRET": f"whsec_{'A' * 44}"}
        fleet.model, fleet.tools = model, tools
        assert fleet.spawn_process("migrate").wait(60) == 0
        fleet.spawn_process("worker")
        fleet.start_api()
        yield fleet


@pytest.fixture(autouse=True)
def _reset_mocks(request):
    if "site" in request.fixturenames:
        site = request.getfixturevalue("site")
        site.model.plan = [build_task("a"), build_task("b"), build_task("c", "a", "b")]
        for mock in (site.model, site.tools):
            mock.clear_responses()
            mock.calls.clear()


class ConsoleUser:
    """A browser page and an API client, both authenticated with `token`."""

    def __init__(self, site, page, token):
        self.page, self.api, self._url = (
            page,
            FleetApiClient(site.url, token),
            f"{site.url}/console/",
        )
        self._token_query = f"?token={token}"

    def open_route(self, route):
        self.page.goto(f"{self._url}#/{route}{self._token_query}")
        self._token_query = ""
        return self.page

    def submit_plan(self, *tasks, request="Report.", **fields):
        return self.api.submit_session(request, plan={"tasks": tasks}, **fields)


def create_token(site, user_id, scopes='["read", "write"]'):
    """Insert a token as `cortex token create` does, without that command's one-second startup."""
    token = f"cortex_{secrets.token_hex(24)}"
    values = f"'{hash_token(token)}', '{token[-12:]}', '{user_id}', '{scopes}', 0"
    statement = f"INSERT INTO tokens (digest, id, user_id, scopes, created_at) VALUES ({values})"
    execute_sql(site.variables["CORTEX_DATABASE_URL"], statement)
    return token


@pytest.fixture
def user(site, page):
    console_user = ConsoleUser(
        site, page, create_token(site, name := f"user-{secrets.token_hex(4)}")
    )
    console_user.name = name
    with console_user.api:
        yield console_user


@pytest.fixture
def operator(site, page):
    console_user = ConsoleUser(site, page, API_TOKEN)
    with console_user.api:
        yield console_user


def get_button(container, name):
    return container.get_by_role("button", name=name, exact=True)


def download_file(page, trigger):
    with page.expect_download() as download_info:
        trigger.click()
    return download_info.value.suggested_filename, download_info.value.path().read_bytes()


@contextmanager
def serve_console(directory, *arguments):
    """Run a command that serves the console in embedded mode, and yield the link that it prints."""
    process = ManagedProcess(
        [CORTEX_EXECUTABLE, *arguments],
        directory / "log",
        cwd=directory,
        env=build_clean_environment(),
    )
    try:
        wait_until(lambda: "The API is at" in process.log_path.read_text(), 60)
        yield re.search(r"The console: (\S+)", process.log_path.read_text())[1]
    finally:
        process.kill_group()
