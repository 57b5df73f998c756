from click.testing import CliRunner

from cortex_api.cli.commands.editor import config_ui
from cortex_worker.config.loader import load_config
from tests.editor.conftest import BASE_YAML, CONFIG_PATH, open_editor
from tests.teams.conftest import write_agent


def get_warnings(editor):
    errors = (error for error in editor.state["faults"] if error["where"][0] != "llm_access")
    return {".".join(map(str, error["where"])): error["message"] for error in errors}


def test_lead_agent_config_is_validated_against_its_team():
    write_agent("writer")
    editor = open_editor(
        f"{BASE_YAML}agents: agents\ntask_types: [{{name: draft, agent: writer}}]\n"
    )
    assert not get_warnings(editor)
    editor.edit_value("agent.handoffs", ["writter"])
    assert "'writer'" in get_warnings(editor)["agent.handoffs"]
    (
        editor.edit_value("agent.handoffs", ["writer"]),
        editor.edit_value("task_types.0.agent", "nobody"),
    )
    assert list(get_warnings(editor)) == ["task_types.0.agent"]
    editor.edit_value("task_types.0.agent", "writer"), editor.save_config()
    assert load_config(CONFIG_PATH).agent.handoffs == ("writer",)
    write_agent("writer", colour="blue"), editor.call_route("draft")
    assert "AGENTS.md:2: colour: " in get_warnings(editor)["agents"]


def test_editor_rejects_an_agents_md_file():
    result = CliRunner().invoke(config_ui, ["--config", str(write_agent("writer"))])
    assert "The editor edits only YAML" in str(result.exception)
