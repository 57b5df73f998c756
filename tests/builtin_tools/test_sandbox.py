"""The code sandbox and the workspace tools.

Every file, secret and server that the sandboxed code accesses is created by the test itself.
"""

import psutil
import pytest

from cortex_worker.builtin_tools import sandbox
from cortex_worker.config.capabilities import CodeSandbox
from cortex_worker.models.files import File
from harness.model import ScriptedReply, build_task, build_tool_call
from harness.servers import require_bubblewrap
from harness.waiting import wait_until_async
from tests.conftest import call_or_skip, embedded_only

pytestmark = embedded_only


@pytest.fixture(autouse=True)
def _skip_without_bubblewrap():
    call_or_skip(require_bubblewrap)


async def run_tool_calls(start, model, capability_hint, *calls, files=(), **sandbox_settings):
    model.queue_responses("a", ScriptedReply(calls=list(calls)))
    agent = await start(
        work={"capability_hint": capability_hint},
        code_sandbox={"enabled": True, **sandbox_settings},
    )
    return (
        agent,
        await agent.run_session(tasks=[build_task("a")], files=files),
        model.get_calls("a")[-1].results,
    )


async def test_code_reads_session_files_and_writes_output_files(start_agent, model):
    code = """
import os
os.symlink('/usr/bin/env', 'out/link')
open('out/b.txt', 'w').write(open('in/a.txt').read() * 2)
print(6 * 7)
"""
    input_files = [File(name="a.txt", content=b"ha")]
    agent, session, [result] = await run_tool_calls(
        start_agent, model, "code_exec", ("run_python", {"code": code}), files=input_files
    )

    assert result == "42\nSaved for the user: a/b.txt"
    assert (await agent.services.sessions.file(session.session_id, "a/b.txt")).content == b"haha"


async def test_pth_entries_are_empty_directories_in_the_sandbox(urls, tmp_path, monkeypatch):
    directories = [tmp_path / name for name in ("absolute", "relative")]
    for directory in (site_directory := tmp_path / "site", *directories):
        directory.mkdir()
        (directory / "module.py").touch()
    (site_directory / "a.pth").write_text(f"# Comment\nimport os\n{directories[0]}\n../relative\n")
    monkeypatch.setattr(sandbox.site, "getsitepackages", lambda: [str(site_directory)])
    monkeypatch.setattr(sandbox, "_list_pth_directories", sandbox._list_pth_directories.__wrapped__)
    result = await sandbox.run_command(CodeSandbox(), [], ["find", str(tmp_path), "-mindepth", "1"])

    assert sorted(result.stdout.decode().splitlines()) == [*map(str, directories)]


async def test_sandbox_cannot_access_worker_secrets_files_or_network(
    start_agent, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("SOME_KEY", "PRIVATE")
    (tmp_path / ".env").write_text("PRIVATE")
    commands = [
        "env; cat /proc/*/environ; echo looked",
        f"cat {tmp_path}/.env",
        f"exec 3<>/dev/tcp/127.0.0.1/{model.server.port}",
        "touch /made",
    ]
    *_, results = await run_tool_calls(
        start_agent, model, "bash", *(("run_bash", {"command": command}) for command in commands)
    )

    assert "looked" in results[0] and "PRIVATE" not in "".join(results)
    assert "No such file" in results[1] and "refused" in results[2] and "Read-only" in results[3]


async def test_time_memory_and_output_are_limited_and_no_process_leaks(start_agent, model):
    commands = ["sleep 987 & sleep 987", "python -c 'bytearray(2**29)'", "yes"]
    calls = (("run_bash", {"command": command}) for command in commands)
    agent, session, _ = await run_tool_calls(
        start_agent, model, "bash", *calls, timeout_seconds=3, memory_mb=200
    )
    replay_entries = (await agent.services.reports.replay(session.session_id)).data
    calls_by_command = {
        entry.call.arguments["command"]: entry.call
        for entry in replay_entries
        if entry.call and entry.call.kind == "tool"
    }

    assert all(call.is_error for call in calls_by_command.values())
    assert (
        "after 3 s" in calls_by_command[commands[0]].text
        and "MemoryError" in calls_by_command[commands[1]].text
    )
    assert calls_by_command["yes"].text.endswith("limit of 1,048,576 bytes.")
    await wait_until_async(
        lambda: (
            not [
                process
                for process in psutil.process_iter(["cmdline"])
                if process.info["cmdline"] == ["sleep", "987"]
            ]
        )
    )


async def test_task_fails_if_the_sandbox_is_unavailable(start_agent, model, monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "_is_verified", False)
    monkeypatch.setenv("PATH", str(tmp_path))
    agent = await start_agent(work={"capability_hint": "code_exec"}, code_sandbox={"enabled": True})
    session = await agent.run_session(tasks=[build_task("a")])

    assert session.tasks[0].error.code == "no_sandbox" and model.calls == []


async def test_workspace_changes_require_approval_and_symlinks_cannot_escape(
    start_agent, model, tmp_path
):
    workspace, outside_file = tmp_path / "cortex_storage/workspaces/ana", tmp_path / "outside.txt"
    workspace.mkdir(parents=True)
    outside_file.write_text("PRIVATE")
    (workspace / "link").symlink_to(outside_file)
    model.queue_responses(
        "a",
        *(
            build_tool_call("workspace_read", path=path)
            for path in ("link", "../../../outside.txt")
        ),
        *(
            build_tool_call("workspace_write", path=path, content="new")
            for path in ("link", "sub/f.txt")
        ),
        build_tool_call("workspace_run", command="cat sub/f.txt; cat link; touch ran"),
    )
    agent = await start_agent(work={"capability_hint": "bash"}, workspace_bash={"enabled": True})
    session_id = await agent.submit_session(tasks=[build_task("a")], user_id="ana")
    for _ in range(2):
        assert not (workspace / "sub").exists()
        await agent.answer_question(session_id, "approve")
    assert (await agent.answer_question(session_id, "approve")).tool == "workspace_run"
    await agent.wait_for_session(session_id)
    results = model.get_calls("a")[-1].results

    assert all("outside the workspace" in result for result in results[:3]) and results[
        4
    ].startswith("new")
    assert (
        "PRIVATE" not in "".join(results)
        and outside_file.read_text() == "PRIVATE"
        and (workspace / "ran").exists()
    )
    assert [
        event.action
        for event in await agent.fetch_events(session_id)
        if event.type == "workspace_event"
    ][-2:] == [
        "write",
        "run",
    ]
    model.queue_responses(
        "b", build_tool_call("workspace_list"), build_tool_call("workspace_run", command="touch x")
    )
    await agent.run_session(tasks=[build_task("b")], user_id="..", interaction_mode="rpc")
    listing, run_result = model.get_calls("b")[-1].results
    assert (
        listing == "(empty)"
        and "needs approval" in run_result
        and "run_bash" not in model.calls[0].tools
    )


@pytest.mark.parametrize(
    ("writer", "reader", "is_shared"),
    [
        ({}, {}, False),
        ({"thread_id": "a"}, {"thread_id": "b"}, False),
        ({"thread_id": "a"}, {"thread_id": "a"}, True),
        ({"thread_id": "a"}, {"thread_id": "a", "user_id": "ana"}, False),
        ({"user_id": "ana", "thread_id": "a"}, {"user_id": "ana"}, True),
        ({"user_id": "system:nightly"}, {"user_id": "system:weekly"}, False),
    ],
)
async def test_workspace_is_shared_only_within_a_user_or_an_anonymous_thread(
    start_agent, model, tmp_path, writer, reader, is_shared
):
    (old_directory := tmp_path / "cortex_storage/workspaces/default").mkdir(parents=True)
    (old_directory / "old.txt").touch()
    model.queue_responses(
        "a",
        build_tool_call("workspace_write", path="new.txt", content="x"),
        build_tool_call("workspace_list"),
    )
    model.queue_responses("b", build_tool_call("workspace_list"))
    agent = await start_agent(work={"capability_hint": "bash"}, workspace_bash={"enabled": True})
    session_id = await agent.submit_session(
        tasks=[build_task("a")], interaction_mode="interactive", **writer
    )
    await agent.answer_question(session_id, "approve")
    await agent.wait_for_session(session_id)
    await agent.run_session(tasks=[build_task("b")], **reader)

    assert model.get_calls("a")[-1].results[-1] == "new.txt"
    assert model.get_calls("b")[-1].results == ["new.txt" if is_shared else "(empty)"]
    assert (old_directory / "old.txt").exists()


@pytest.mark.parametrize("thread_id", [None, "a"])
async def test_child_session_shares_its_anonymous_parents_workspace(start_agent, model, thread_id):
    ant = {"name": "lister", "description": "List.", "tools": ["workspace_list"], "request": "Go."}
    model.queue_responses(
        "a",
        build_tool_call("workspace_write", path="new.txt", content="x"),
        build_tool_call("hatch_ant", **ant),
    )
    model.queue_responses("answer", build_tool_call("workspace_list"))
    agent = await start_agent(
        work={"capability_hint": "bash"},
        workspace_bash={"enabled": True},
        ant_colony={"enabled": True},
    )
    session_id = await agent.submit_session(tasks=[build_task("a")], thread_id=thread_id)
    await agent.answer_question(session_id, "approve")
    await agent.wait_for_session(session_id)

    assert model.get_calls("answer")[-1].results == ["new.txt"]


async def test_workspace_hides_the_env_file_and_the_storage_directory(start_agent, model, tmp_path):
    (tmp_path / ".env").write_text("PRIVATE")
    model.queue_responses(
        "a",
        build_tool_call("workspace_read", path=".env"),
        *(build_tool_call("workspace_list", path=path) for path in ("cortex_storage", ".")),
    )
    agent = await start_agent(
        work={"capability_hint": "bash"}, workspace_bash={"enabled": True, "default_workspace": "."}
    )
    await agent.run_session(tasks=[build_task("a")])
    env_content, storage_listing, root_listing = model.get_calls("a")[-1].results

    assert (
        "PRIVATE" not in env_content
        and storage_listing == "(empty)"
        and "cortex.yaml" in root_listing
    )


async def test_process_limit_also_applies_to_root(start_agent, model, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PROCESSES", 20)
    spawn_orphans_command = "sh -c 'for n in $(seq 40); do (sleep 9 &) || exit 1; done; sleep 5'"
    *_, [result] = await run_tool_calls(
        start_agent, model, "bash", ("run_bash", {"command": spawn_orphans_command})
    )

    assert "limit of 20 processes" in result or "fork" in result
