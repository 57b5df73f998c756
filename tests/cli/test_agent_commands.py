import json
import subprocess
import sys
import zipfile

import pytest
import yaml

from cortex_api.cli.packaging import build_requirements
from harness.fleet import (
    CORTEX_EXECUTABLE,
    FleetApiClient,
    build_clean_environment,
    run_cortex,
    write_config,
)
from harness.model import build_task, build_tool_call
from harness.servers import ManagedProcess, find_unused_port
from harness.waiting import wait_until
from tests.builtin_tools.test_skills import write_skill


def test_chat_turns_share_one_thread(tmp_path, model):
    write_config(tmp_path, model)
    model.queue_responses("synthesis", "First.", "Second.")
    result = subprocess.run(
        [CORTEX_EXECUTABLE, "chat"],
        input="Hello\n\nAgain\n",
        env=build_clean_environment(),
        capture_output=True,
        text=True,
    )

    assert (result.returncode, result.stdout) == (0, "First.\nSecond.\n")
    assert "User: Hello\nYou: First." in model.get_calls("planner")[1].text


def test_run_reads_input_files_and_saves_output_files(tmp_path, model):
    write_config(tmp_path, model, work={"capability_hint": "document_generation"})
    (tmp_path / "in.txt").write_bytes("Grüße\r\n".encode("utf-16"))
    model.queue_responses("a", build_tool_call("create_document", name="r.md", content="Hi"))

    assert run_cortex(tmp_path, "run", "--file", "in.txt", "-o", "out", "Go.").returncode == 0
    assert "Grüße" in model.get_calls("a")[0].text and (tmp_path / "out/a/r.md").read_text() == "Hi"
    assert (
        run_cortex(tmp_path, "run", "--file", "none.txt", "Go.").stderr
        == "none.txt: No such file or directory.\n"
    )


def test_inspection_commands_print_no_secret(tmp_path, model, tools):
    hosted_provider = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
    server_config = {
        "headers": {"Authorization": "Bearer ${HIDDEN}"},
        "permissions": {"ask": ["send"]},
    }
    write_config(
        tmp_path,
        model,
        tools,
        tool_servers={"kit": server_config},
        llm_access={"providers": {"big": hosted_provider}},
    )

    def get_cli_output(*arguments):
        result = run_cortex(tmp_path, *arguments, HIDDEN="PRIVATE")
        assert result.returncode == 0 and "PRIVATE" not in result.stdout, result.stderr
        return result.stdout

    assert yaml.safe_load(get_cli_output("config", "show"))["validation"]["threshold"] == 0.75
    assert json.loads(get_cli_output("spec"))["task_types"][0][
        "name"
    ] == "work" and "127.0.0.1" not in get_cli_output("spec")
    assert "ANTHROPIC_API_KEY (not set)" in get_cli_output("providers")
    assert json.loads(get_cli_output("providers", "--json"))["data"][1]["input_price"] == 3
    assert get_cli_output("mcps").splitlines()[2].split() == ["kit", "send", "ask", "no"]
    assert (
        get_cli_output("--help").split("Start here:")[1].split("Work:")[0].strip().count("\n") == 4
    )
    assert "_CORTEX_COMPLETE" in get_cli_output("completion", "bash")
    completion_result = run_cortex(
        tmp_path, _CORTEX_COMPLETE="bash_complete", COMP_WORDS="cortex sch", COMP_CWORD="1"
    )
    assert completion_result.stdout.split() == ["plain,schedules"]


GIT_ORIGIN = {"url": "https://example.com/c.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "extra_requirements", "expected"),
    [
        (None, ["rich"], ["cortex-worker~=1.2.3", "rich"]),
        (GIT_ORIGIN, [], ["cortex-worker @ git+https://example.com/c.git@abc"]),
        (GIT_ORIGIN, ["Cortex_Worker[web]"], ["Cortex_Worker[web]"]),
        ({"url": "file:///src", "dir_info": {}}, [], []),
    ],
)
def test_package_requires_cortex_from_its_install_origin(
    tmp_path, monkeypatch, origin, extra_requirements, expected
):
    (dist_info := tmp_path / "cortex_worker-1.2.3.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: cortex-worker\nVersion: 1.2.3\n")
    if origin:
        (dist_info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)

    assert build_requirements(extra_requirements) == expected


def test_published_package_runs_in_another_directory_and_excludes_env_files(tmp_path, model):
    write_config(tmp_path, model, work={"handler": "own:work"}, agent={"skills": ["audit"]})
    (tmp_path / "own.py").write_text("def work(ctx):\n    return 'Mine.'\n")
    for directory in (tmp_path, write_skill("audit", "Count twice.", {"a.md": "A."}).parent):
        (directory / ".env").write_text("SOME_KEY=PRIVATE")
    wheel = (
        tmp_path
        / run_cortex(tmp_path, "publish", "package", "--requires", "rich>=1").stdout.strip()
    )
    assert run_cortex(tmp_path, "publish", "docker", "--with-ui").returncode == 0
    install_command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--target",
        "site",
        wheel,
    ]
    subprocess.run(install_command, check=True)
    (other_directory := tmp_path / "elsewhere").mkdir()
    environment = build_clean_environment(PYTHONPATH=str(tmp_path / "site"))
    command = [tmp_path / "site/bin/tester-agent", "run", "--json", "Go."]
    session = json.loads(
        subprocess.check_output(command, cwd=other_directory, env=environment, input=b"")
    )

    assert "Requires-Dist: rich>=1\n" in next(tmp_path.glob("site/*/METADATA")).read_text()
    assert session["node_outputs"]["a"] == "Mine." and (other_directory / "cortex_storage").is_dir()
    assert (
        ".env"
        not in f"{zipfile.ZipFile(wheel).namelist()}{(tmp_path / 'Dockerfile.cortex').read_text()}"
    )
    skill_copy_line = 'COPY ["skills/audit/SKILL.md", "skills/audit/a.md", "/agent/skills/audit/"]'
    for line in (
        'COPY ["own.py", "/agent/own.py"]',
        skill_copy_line,
        "EXPOSE 8090",
        'CMD ["publish", "ui", ',
    ):
        assert line in (tmp_path / "Dockerfile.cortex").read_text()


def test_dev_watch_reloads_valid_edits_and_ignores_invalid_ones(tmp_path, model):
    write_config(tmp_path, model, work={"handler": "own:work"}, agent={"skills": ["audit"]})
    skill = write_skill("audit", "Count twice.")
    handler_path, port = tmp_path / "own.py", find_unused_port()
    handler_path.write_text("def work(ctx):\n    return 'old'\n")
    dev_process = ManagedProcess(
        [CORTEX_EXECUTABLE, "dev", "--watch", "--port", port],
        tmp_path / "log",
        env=build_clean_environment(),
    )
    try:
        wait_until(lambda: "Watching" in dev_process.log_path.read_text(), 60)
        token = dev_process.log_path.read_text().split("CORTEX_API_TOKEN=")[1].split()[0]
        with FleetApiClient(f"http://127.0.0.1:{port}", token) as api:

            def run_handler_task():
                return api.wait_for_session(api.submit_session(plan={"tasks": [build_task("a")]}))[
                    "node_outputs"
                ]["a"]

            assert run_handler_task() == "old"
            handler_path.write_text("def work(ctx:\n")
            wait_until(
                lambda: "Keeping the last good config" in dev_process.log_path.read_text(), 60
            )
            skill.write_text("No front matter.")
            wait_until(lambda: "SKILL.md:1: " in dev_process.log_path.read_text(), 60)
            assert run_handler_task() == "old"
            handler_path.write_text("def work(ctx):\n    return 'newer'\n")
            write_skill("audit", "Count again.")
            wait_until(lambda: "Reloading" in dev_process.log_path.read_text(), 60)
            assert run_handler_task() == "newer"
        dev_process.terminate()
        assert dev_process.wait(60) == 0
    finally:
        dev_process.kill_group()
