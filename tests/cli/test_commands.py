import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.fleet import (
    API_TOKEN,
    CORTEX_EXECUTABLE,
    FleetApiClient,
    build_clean_environment,
    run_cortex,
    write_config,
)
from harness.model import HttpErrorReply, build_task
from harness.servers import ManagedProcess, find_unused_port
from harness.waiting import wait_until

ROOT = Path(__file__).parents[2]


def test_help_imports_no_slow_modules():
    script = "import sys, cortex_api.cli as c; c.cortex.main(['--help'], standalone_mode=False)"
    output = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"])

    assert b"dry-run" in output and not {b"pydantic", b"rich", b"asyncio"} & set(output.split())


@pytest.mark.parametrize(
    ("arguments", "variables", "excluded_modules"),
    [
        (
            ["sessions", "list"],
            {"CORTEX_API_URL": "http://127.0.0.1:1", "CORTEX_API_TOKEN": API_TOKEN},
            {"celery", "sqlalchemy", "aiohttp"},
        ),
        (["run", "Go."], {}, {"a2a", "docx", "litellm", "mcp", "psycopg", "redis", "uvicorn"}),
    ],
)
def test_command_leaves_unused_lazy_imports_unresolved(
    tmp_path, model, arguments, variables, excluded_modules
):
    write_config(tmp_path, model)
    script = "import atexit, sys, cortex_api.cli as c; atexit.register(lambda: print(*sys.modules))"
    process = subprocess.run(
        [sys.executable, "-c", f"{script}; c.cortex()", *arguments],
        env=build_clean_environment(**variables),
        capture_output=True,
        text=True,
    )
    loaded_modules = set(process.stdout.split())

    assert "cortex_api.cli.backend" in loaded_modules
    assert not excluded_modules & loaded_modules


def test_init_then_run_list_and_show(tmp_path, model):
    model.plan = [build_task("a", type="research")]
    arguments = ("init", "--model", "local/some:tag", "--base-url", model.server.url)
    assert run_cortex(tmp_path, *arguments).returncode == 0
    assert run_cortex(tmp_path, *arguments).returncode == 2
    result = run_cortex(tmp_path, "run", "--user", "system:nightly", "Report \x1b[2J[bold]now.")
    list_output = run_cortex(tmp_path, "sessions", "list").stdout
    session_id = re.search(r"\w{32}", list_output)[0]

    assert (result.returncode, result.stdout) == (0, "The answer.\n")
    assert "a: completed" in result.stderr and "WARNING" not in result.stderr
    assert (
        "system:nightly" in list_output and "[bold]now" in list_output and "\x1b" not in list_output
    )
    assert re.search(
        r"a +research +completed", run_cortex(tmp_path, "sessions", "show", session_id).stdout
    )
    assert "properties" in json.loads((tmp_path / "cortex.schema.json").read_text())


def test_concurrent_runs_in_a_new_directory_all_succeed(tmp_path, model):
    write_config(tmp_path, model)
    model.latency = lambda: 0.3
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda n: run_cortex(tmp_path, "run", "--json", f"Job {n}."), range(3))
        )

    assert [json.loads(run.stdout)["status"] for run in runs] == ["completed"] * 3
    assert len(model.calls) == 3 * 6


def test_a_partial_answer_is_printed_and_exits_1(tmp_path, model):
    write_config(tmp_path, model)
    model.set_response("a", HttpErrorReply(400))
    result = run_cortex(tmp_path, "run", "Go.")

    assert (result.returncode, result.stdout) == (1, "The answer.\n")
    assert "tasks_incomplete" in result.stderr


FLEET_VARIABLES = {
    "CORTEX_DATABASE_URL": "postgres://127.0.0.1:1/x",
    "CORTEX_REDIS_URL": "redis://127.0.0.1:1",
}


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_status", "expected_message"),
    [
        ("run Go --config none.yaml", {}, 2, "none.yaml:1: No such file"),
        ("run Go --model openai/gpt-5.5", {}, 2, "Set OPENAI_API_KEY to your openai API key."),
        ("run Go --model gpt", {}, 2, "PROVIDER/NAME"),
        ("run Go --model local/x", FLEET_VARIABLES, 2, "only to embedded"),
        ("run Go", {"CORTEX_REDIS_URL": "redis://h"}, 2, "CORTEX_DATABASE_URL is not set"),
        ("run Go", {"CORTEX_DATABASE_URL": "mysql://u:pw@h"}, 2, "CORTEX_DATABASE_URL: "),
        ("run Go", FLEET_VARIABLES, 1, "database is unavailable"),
        ("run Go", {"CORTEX_API_URL": "http://127.0.0.1:1"}, 2, "Set CORTEX_API_TOKEN"),
        ("worker", {}, 2, "cortex dev"),
        ("api", FLEET_VARIABLES, 2, "CORTEX_API_TOKENS"),
        ("migrate", FLEET_VARIABLES, 1, "is unavailable"),
        ("sessions show nothing", {}, 1, "no session nothing"),
    ],
)
def test_cli_error_prints_a_single_line_message(
    tmp_path, model, arguments, variables, expected_status, expected_message
):
    write_config(tmp_path, model)
    result = run_cortex(tmp_path, *arguments.split(), **variables)

    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (
        expected_status,
        "",
        1,
    ), result.stderr
    assert expected_message in result.stderr


def test_dry_run_reports_missing_tools_and_handlers_without_model_calls(tmp_path, model, tools):
    write_config(tmp_path, model, tools, work={"tool": "reed"})
    wrong_tool = run_cortex(tmp_path, "dry-run", "Go.")
    write_config(tmp_path, model, tools, work={"handler": "nowhere:f"})
    wrong_handler = run_cortex(tmp_path, "dry-run", "Go.")
    overrides = {"tool_servers": {"spare": tools.config}, "work": {"tool_servers": ["kit"]}}
    write_config(tmp_path, model, tools, **overrides)
    valid = run_cortex(tmp_path, "dry-run", "--json", "Go.")

    assert wrong_tool.returncode == 2 and "did you mean 'read'" in wrong_tool.stderr
    assert wrong_handler.returncode == 2 and "No module named 'nowhere'" in wrong_handler.stderr
    assert (json.loads(valid.stdout)["waves"], model.calls) == ([["work"]], [])
    assert "2 tools, for work" in valid.stdout and "2 tools, for no task type" in valid.stdout


def test_dev_prints_a_token_that_the_cli_can_use_from_any_directory(tmp_path, model):
    write_config(tmp_path, model)
    url = f"http://127.0.0.1:{(port := find_unused_port())}"
    dev_process = ManagedProcess(
        [CORTEX_EXECUTABLE, "dev", "--port", port], tmp_path / "log", env=build_clean_environment()
    )
    try:
        with FleetApiClient(url) as api:
            wait_until(api.is_ready, 60)
        token = re.search(r"CORTEX_API_TOKEN=(\S+)", dev_process.log_path.read_text())[1]
        result = run_cortex("/", "run", "Go.", CORTEX_API_URL=url, CORTEX_API_TOKEN=token)
        rejected = run_cortex(
            "/", "sessions", "list", CORTEX_API_URL=url, CORTEX_API_TOKEN=API_TOKEN
        )
        dev_process.terminate()

        assert (result.returncode, result.stdout, rejected.returncode) == (0, "The answer.\n", 2)
        assert dev_process.wait(30) == 0 and "Traceback" not in dev_process.log_path.read_text()
    finally:
        dev_process.kill_group()


def test_fleet_runs_a_request_after_two_concurrent_migrations(fleet, postgres, tmp_path):
    fleet.variables["CORTEX_DATABASE_URL"] = postgres.create_database().replace(
        "postgresql", "postgres"
    )
    assert "cortex migrate" in run_cortex(tmp_path, "worker", **fleet.variables).stderr
    assert [
        process.wait(60)
        for process in [fleet.spawn_process("migrate"), fleet.spawn_process("migrate")]
    ] == [
        0,
        0,
    ]
    run = fleet.spawn_process("run", "Go.")
    wait_until(lambda: "No worker is running" in run.log_path.read_text(), 60)
    fleet.add_worker()

    assert run.wait(60) == 0 and "\nThe answer.\n" in run.log_path.read_text()
