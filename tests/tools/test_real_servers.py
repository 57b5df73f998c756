import asyncio
import os
import signal
import subprocess

import psutil
import pytest

from cortex_worker.base.errors import ConfigError, Outage
from cortex_worker.tools.spec import UnansweredCall
from harness.model import build_task, build_tool_call
from harness.waiting import wait_until_async
from tests.conftest import embedded_only
from tests.tools.conftest import STDIO_CONFIG


async def test_git_server_returns_results_and_errors(open_pool, tmp_path):
    git_command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git_command, "init", "-q"], check=True)
    subprocess.run([*git_command, "commit", "-q", "--allow-empty", "-m", "The first"], check=True)
    pool = await open_pool({"command": "mcp-server-git"})

    assert "The first" in (await pool.call_tool_by_name("git_log", repo_path=str(tmp_path))).text
    assert (await pool.call_tool_by_name("git_log", repo_path=str(tmp_path / "missing"))).is_error


async def test_every_result_type_on_every_transport(open_pool, everything_server):
    pool = await open_pool(everything_server.config)
    large_text = "é" * 30_000
    echoes = await asyncio.gather(
        *(pool.call_tool_by_name("echo", message=f"{index}{large_text}") for index in range(20))
    )
    image = await pool.call_tool_by_name("get-tiny-image")

    assert [echo.text for echo in echoes] == [f"Echo: {index}{large_text}" for index in range(20)]
    assert image.attachments[0]["mimeType"] == "image/png" and "[image" in image.text
    assert (await pool.call_tool_by_name("get-structured-content", location="Chicago")).text.count(
        "humid"
    ) == 1
    assert "[link to" in (await pool.call_tool_by_name("get-resource-links", count=2)).text
    assert "[resource " in (await pool.call_tool_by_name("get-resource-reference")).text
    assert (await pool.call_tool_by_name("get-sum", a="one")).is_error


@pytest.mark.parametrize("everything_server", ["streamableHttp", "sse"], indirect=True)
async def test_pool_reconnects_to_a_restarted_server(open_pool, everything_server):
    pool = await open_pool(everything_server.config)
    await pool.call_tool_by_name("echo", message="before")
    everything_server.stop()
    with pytest.raises(Outage):
        await pool.call_tool_by_name("echo", message="meanwhile")
    await asyncio.to_thread(everything_server.start)

    assert (await pool.call_tool_by_name("echo", message="after")).text == "Echo: after"


async def test_crashed_stdio_server_restarts_without_affecting_other_servers(open_pool):
    pool = await open_pool(STDIO_CONFIG, other=STDIO_CONFIG)
    first_pid, other_pid = [
        (await pool.call_tool_by_name("pid", name)).text for name in ("kit", "other")
    ]
    with pytest.raises(UnansweredCall):
        await pool.call_tool_by_name("die")
    second_pid = (await pool.call_tool_by_name("pid")).text

    assert (
        second_pid != first_pid and (await pool.call_tool_by_name("pid", "other")).text == other_pid
    )


async def test_crash_between_calls_does_not_cause_an_unknown_outcome(open_pool):
    pool = await open_pool(STDIO_CONFIG)
    pid = int((await pool.call_tool_by_name("pid")).text)
    os.kill(pid, signal.SIGKILL)
    await wait_until_async(lambda: not pool._servers["kit"]._connections)

    assert (await pool.call_tool_by_name("book")).forms


async def test_timeouts_and_cancellations_leak_no_process_or_descriptor(open_pool):
    test_process = psutil.Process()
    initial_children = set(test_process.children(recursive=True))
    pool = await open_pool(STDIO_CONFIG | {"connection": {"read_timeout_seconds": 0.02}})
    await pool.list_tool_names()
    server_processes, descriptor_count = (
        set(test_process.children(recursive=True)) - initial_children,
        test_process.num_fds(),
    )
    for _ in range(25):
        with pytest.raises(UnansweredCall):
            await pool.call_tool_by_name("hang")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.call_tool_by_name("hang"), 0.005)

    assert (
        len(server_processes) == 2
        and set(test_process.children(recursive=True)) - initial_children == server_processes
    )
    assert test_process.num_fds() <= descriptor_count
    await pool.aclose()
    await wait_until_async(
        lambda: not set(test_process.children(recursive=True)) & server_processes
    )


async def test_stdio_server_gets_its_configured_env_and_no_worker_secret(open_pool, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "hidden")
    pool = await open_pool(STDIO_CONFIG | {"env": {"GIVEN": "yes"}})

    values = [
        (await pool.call_tool_by_name("variable", name=name)).text
        for name in ("GIVEN", "WORKER_SECRET")
    ]
    assert values == ["yes", "unset"]


async def test_server_startup_error_includes_the_cause(open_pool):
    with pytest.raises(ConfigError, match="'no-such-command' was not found"):
        await open_pool({"command": "no-such-command"})
    stderr_text = "Error: No licence\n" + "    at a frame\n" * 20 + "\nNode.js v20"
    broken_config = STDIO_CONFIG | {"args": ["-c", f"exit({stderr_text!r})"]}
    pool = await open_pool(
        broken_config, patient=broken_config | {"connection": {"retry_for_seconds": 120}}
    )
    for name, expected_timeout_seconds in ("kit", 3), ("patient", 120):
        with pytest.raises(Outage, match=r"exited during startup.*No licence \| Node") as raised:
            await pool.list_tool_names(name)
        assert raised.value.retry_timeout_seconds == expected_timeout_seconds


@embedded_only
async def test_elicitation_suspends_the_step_in_the_latest_revision(start_agent, model):
    model.queue_responses("a", build_tool_call("book"))
    agent = await start_agent(tool_servers={"kit": STDIO_CONFIG | {"url": None}})
    session_id = await agent.submit_session(tasks=[build_task("a")])
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")
    question = await agent.answer_question(session_id, "3")
    await agent.wait_for_session(session_id)

    assert question.question == "How many seats?"
    assert model.get_calls("a")[1].results == ["booked 3"]


@embedded_only
async def test_elicitation_inside_an_open_call_is_answered_or_declined(
    start_agent, model, everything_server
):
    model.set_response(
        "a",
        lambda call: "Done." if call.results else build_tool_call("trigger-elicitation-request"),
    )
    agent = await start_agent(tool_servers={"kit": {"url": None} | everything_server.config})
    session_id = await agent.submit_session(tasks=[build_task("a")])
    await agent.answer_question(session_id, '{"name": "Marker"}')
    await agent.wait_for_session(session_id)
    await agent.run_session(tasks=[build_task("a")], interaction_mode="rpc")

    answered_result, declined_result = (
        call.results[0] for call in model.get_calls("a") if call.results
    )
    assert "Marker" in answered_result and "decline" in declined_result


@embedded_only
@pytest.mark.parametrize("everything_server", ["streamableHttp", "stdio"], indirect=True)
async def test_elicitation_is_never_routed_to_another_user(start_agent, model, everything_server):
    model.set_response(
        "a",
        lambda call: "Done." if call.results else build_tool_call("trigger-elicitation-request"),
    )
    agent = await start_agent(tool_servers={"kit": {"url": None} | everything_server.config})
    session_id = await agent.submit_session(tasks=[build_task("a")], user_id="ana")
    await agent.wait_for_question(session_id)
    await agent.run_session(tasks=[build_task("a")], user_id="bo", interaction_mode="rpc")
    await agent.answer_question(session_id, '{"name": "Marker"}')
    await agent.wait_for_session(session_id)

    assert [call.session for call in model.get_calls("a") if "Marker" in call.text] == [session_id]
    assert [event.type for event in await agent.fetch_events(session_id)].count(
        "clarification"
    ) == 1
