"""Runs the `sh` and `python` blocks in docs/, loads the `yaml` blocks, and runs the examples."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cortex_worker.config.loader import load_config
from harness.fleet import (
    API_TOKEN,
    CORTEX_EXECUTABLE,
    FleetApiClient,
    build_clean_environment,
    run_cortex,
    write_config,
)
from harness.model import build_task, build_tool_call
from harness.servers import ManagedProcess, find_program, find_unused_port
from harness.waiting import wait_until
from tests.conftest import call_or_skip

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in sorted(ROOT.glob("docs/*.md"))}


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def use_model(path, model):
    config = yaml.safe_load(path.read_text()) | {"llm_access": {"default": model.config}}
    path.write_text(yaml.safe_dump(config))


def run_shell(script, **variables):
    environment = build_clean_environment(**variables)
    environment["PATH"] = f"{CORTEX_EXECUTABLE.parent}:{environment['PATH']}"
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "sh")])
def test_shell_blocks_succeed(page, repository, model):
    call_or_skip(lambda: (find_program("curl"), find_program("jq")))
    write_config(repository, model)
    for path in repository.glob("examples/*/cortex.yaml"):
        use_model(path, model)
    script = "".join(get_code_blocks(page, "sh"))
    if "$API" not in script:
        assert run_shell(script)
        return
    url = f"http://127.0.0.1:{(port := find_unused_port())}"
    environment = build_clean_environment(CORTEX_API_TOKENS=f"{API_TOKEN}:read,write")
    dev_server = ManagedProcess([CORTEX_EXECUTABLE, "dev", "--port", port], env=environment)
    try:
        with FleetApiClient(url) as api:
            wait_until(api.is_ready, 60)
        assert run_shell(script, API=f"{url}/v1", CORTEX_API_TOKEN=API_TOKEN)
    finally:
        dev_server.kill_group()


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "python")])
def test_python_blocks_succeed(page, repository, model):
    """Each block is written to the file named in its first-line comment, or to script.py."""
    write_config(repository, model)
    model.plan = [build_task("a")]
    url = f"http://127.0.0.1:{(port := find_unused_port())}"
    variables = {"CORTEX_API_TOKENS": f"{API_TOKEN}:read,write", "MODEL_URL": model.server.url}
    dev_server = ManagedProcess(
        [CORTEX_EXECUTABLE, "dev", "--port", port], env=build_clean_environment(**variables)
    )
    try:
        with FleetApiClient(url) as api:
            wait_until(api.is_ready, 60)
        for block in get_code_blocks(page, "python"):
            filename = block.split()[1] if re.match(r"# \w+\.py\n", block) else "script.py"
            Path(filename).write_text(block)
            runner = "pytest -q" if filename.startswith("test_") else "python"
            run_shell(
                f"{runner} {filename}", CORTEX_API_URL=url, CORTEX_API_TOKEN=API_TOKEN, **variables
            )
    finally:
        dev_server.kill_group()


@pytest.mark.parametrize("text", [text for page in PAGES for text in get_code_blocks(page, "yaml")])
def test_yaml_block_is_valid_config(text, tmp_path, model):
    assert load_config(write_config(tmp_path, model, **yaml.safe_load(text))).agent.name


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()

    assert {f"docs/{page}" for page in PAGES} == set(re.findall(r"docs/[\w-]+\.md", readme))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    call_or_skip(lambda: find_program("git"))
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("cortex_storage"))
    monkeypatch.setenv("PWD", str(tmp_path))
    commit = "git -c user.name=Tester -c user.email=t@example.com commit -q --allow-empty -m"
    run_shell(f"git init -q; {commit} 'First | step'; {commit} Second")
    return tmp_path


def test_repo_report_example_counts_commits(repository):
    result = run_cortex(repository, "run", "--config", "examples/repo-report/cortex.yaml", ".")

    assert result.returncode == 0, result.stderr
    assert "| Tester | 2 |" in result.stdout and r"- First \| step" in result.stdout


def test_repo_analyst_example_reads_git_log(repository, model):
    path = repository / "examples/repo-analyst/cortex.yaml"
    arguments = ("run", "--config", str(path), "What changed?")
    result_without_key = run_cortex(repository, *arguments)
    use_model(path, model)
    model.plan = [build_task("a", type="read"), build_task("b", "a", type="analyse")]
    model.queue_responses("a", build_tool_call("git_log", repo_path="."))

    assert result_without_key.stderr == "Set ANTHROPIC_API_KEY to your anthropic API key.\n"
    assert run_cortex(repository, *arguments).returncode == 0
    assert "First | step" in model.get_calls("a")[1].results[0]


def test_links_and_repository_paths_exist():
    def get_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / (name or page.name)
            assert target.exists(), (page, name)
            assert not anchor or anchor in get_anchors(target), (page, name, anchor)
        for path in re.findall(
            r"`((?:cortex_api|cortex_worker|tests|docs|harness|scripts)/[\w./]+)`", text
        ):
            assert (ROOT / path).exists(), (page, path)
