import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from aiohttp import web

from harness.fleet import (
    API_TOKEN,
    CORTEX_EXECUTABLE,
    build_clean_environment,
    run_cortex,
    write_config,
)
from harness.model import HttpErrorReply, build_task
from harness.servers import ManagedProcess, find_program, find_unused_port
from harness.waiting import wait_until, wait_until_async
from harness.web import BlockedResponse
from tests.conftest import call_or_skip, embedded_only
from tests.test_docs import ROOT, use_model

CLIENT_SCRIPT = ROOT / "tests/tools/call_agent.mjs"


@pytest.fixture
def child(tmp_path, model):
    """A function that starts an agent named Child in its own directory.

    Its address is in `.url`.
    """
    directory, port, processes = tmp_path / "child", find_unused_port(), []
    directory.mkdir()

    def start_child(**overrides):
        write_config(directory, model, **{"agent": {"name": "Child"}} | overrides)
        environment = build_clean_environment(CORTEX_API_TOKENS=f"{API_TOKEN}:read,write")
        processes.append(
            ManagedProcess(
                [CORTEX_EXECUTABLE, "publish", "mcp", "--port", port],
                directory / "log",
                cwd=directory,
                env=environment,
            )
        )
        wait_until(lambda: "server is at" in (directory / "log").read_text(), 60)

    start_child.url, start_child.directory = f"http://127.0.0.1:{port}", directory
    start_child.server = {
        "url": f"{start_child.url}/mcp",
        "headers": {"Authorization": f"Bearer {API_TOKEN}"},
    }
    start_child.list_sessions = lambda: json.loads(
        run_cortex(directory, "sessions", "list", "--json").stdout
    )["data"]
    yield start_child
    for process in processes:
        process.kill_group()


def test_official_typescript_client_calls_the_agent_over_each_transport(child, model):
    node = call_or_skip(lambda: find_program("node"))
    child(work={"output_format": "file"})
    model.plan = [build_task("a")]
    for transport, target in (
        ("http", f"{child.url}/mcp"),
        ("sse", f"{child.url}/sse"),
        ("stdio", CORTEX_EXECUTABLE),
    ):
        result = subprocess.run(
            [node, CLIENT_SCRIPT, transport, target, API_TOKEN],
            cwd=child.directory,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        text, file = report["result"]["content"]

        assert (report["tools"], text["text"], report["result"]["isError"]) == (
            ["child"],
            "The answer.",
            False,
        )
        assert "a: completed" in report["progress"] and file["resource"]["uri"].endswith(
            "a/work.txt"
        )
    for method, path in (("POST", "/mcp"), ("GET", "/sse"), ("POST", "/messages/")):
        assert httpx.request(method, child.url + path, trust_env=False).status_code == 401
    ping = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping", "params": {"_": "語" * 10**6}})
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= child.server["headers"]
    assert httpx.post(
        child.server["url"], content=ping, headers=headers, trust_env=False
    ).is_success
    assert (
        run_cortex(child.directory, "publish", "mcp", "--no-auth", "--host", "0.0.0.0").returncode
        == 2
    )


def build_caller_config(server, tool="child"):
    task_type = {
        "name": "work",
        "tool": tool,
        "arguments": {"request": "{{ request }}"},
        "retry": {"max_attempts": 1},
    }
    return {
        "tool_servers": {"other": server},
        "task_types": [task_type | {"tool_servers": ["other"]}],
    }


@embedded_only
async def test_delegation_chain_reaches_the_child_and_its_failure_fails_the_parent(
    start_agent, child, model, tools
):
    child()
    parent = await start_agent(**build_caller_config(child.server))
    completed = await parent.run_session(tasks=[build_task("ask")], user_id="ana")
    model.set_response("a", HttpErrorReply(400))
    failed = await parent.run_session(tasks=[build_task("ask")], user_id="ana")
    session = child.list_sessions()[-1]

    assert (
        completed.node_outputs == {"ask": "The answer."}
        and "tasks_incomplete" in failed.error.message
    )
    assert (session["user_id"], session["principal"]["principal_id"]) == ("ana", "agent:tester")
    assert session["principal"]["delegation_chain"] == ["ana"]


@embedded_only
async def test_resumed_parent_reuses_its_child_session(start_agent, child, model):
    child()
    hold = model.queue_responses("c", BlockedResponse())
    parent = await start_agent(**build_caller_config(child.server))
    session_id = await parent.submit_session(tasks=[build_task("ask")])
    await wait_until_async(lambda: hold.blocked_count)
    await parent.services.sessions.cancel(session_id)
    await wait_until_async(lambda: not hold.blocked_count)
    await parent.services.sessions.resume(session_id)

    assert (await parent.wait_for_session(session_id)).status == "completed"
    assert (
        len(child.list_sessions())
        == len(model.get_calls("planner"))
        == len(model.get_calls("a"))
        == 1
    )


@embedded_only
async def test_reconnecting_parent_does_not_repeat_a_call_with_an_unknown_outcome(
    start_agent, child, model, tools
):
    child(tool_servers={"kit": tools.config})
    model.plan = [build_task("a") | {"instruction": "Call send."}, build_task("b")]
    tools.set_response("send", lambda _: web.Response(status=503))
    hold = model.queue_responses("b", BlockedResponse())
    parent = await start_agent(**build_caller_config(child.server))
    session_id = await parent.submit_session(tasks=[build_task("ask")])
    await wait_until_async(lambda: hold.blocked_count and tools.calls)
    await wait_until_async(lambda: child.list_sessions()[0]["task_completion"]["failed_tasks"])
    await parent.services.sessions.cancel(session_id)
    await wait_until_async(lambda: not hold.blocked_count)
    await parent.services.sessions.resume(session_id)

    assert "tool_outcome_unknown" in (await parent.wait_for_session(session_id)).error.message
    assert len(tools.calls) == 1


def test_delegation_cycle_is_rejected(child, model):
    child(**build_caller_config(child.server), agent={"name": "Child", "execution_mode": "static"})
    write_config(
        child.directory.parent,
        model,
        **build_caller_config(child.server),
        agent={"execution_mode": "static"},
    )
    result = run_cortex(child.directory.parent, "run", "Go.")

    assert (
        result.returncode == 1
        and "default > agent:tester > agent:child > agent:child" in result.stderr
    )
    assert len(child.list_sessions()) == 1


def test_the_three_agents_example(tmp_path, model, monkeypatch):
    shutil.copytree(
        ROOT / "examples/three-agents", "agents", ignore=shutil.ignore_patterns("cortex_storage")
    )
    for path in Path("agents").glob("*/cortex.yaml"):
        use_model(path, model)
    monkeypatch.setenv("PATH", str(CORTEX_EXECUTABLE.parent), prepend=":")
    result = run_cortex(tmp_path, "run", "--config", "agents/editor/cortex.yaml", "Why?")

    assert result.returncode == 0, result.stderr
    assert [call.task for call in model.get_calls("task")] == ["search", "check"]
