"""Browser tests: ordinary edits leak no API key and grant no access."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from cortex_api.editor.values import get_value, parse_values
from cortex_worker.config.loader import load_config
from harness.fleet import run_cortex, write_config
from harness.model import ScriptedModel
from tests.editor.conftest import BASE_YAML, CONFIG_PATH, ENV_PATH
from tests.editor.test_pages import click_button, fill_field, get_control, serve_editor
from tests.editor.test_secrets import read_env_file


def save_config(page):
    page.get_by_role("link", name="Review and save").click()
    click_button(page, "Save")
    expect(page.get_by_role("heading", name="Saved cortex.yaml")).to_be_visible()
    return parse_values(CONFIG_PATH.read_text())


def test_each_local_model_receives_only_its_own_key(page, model, tmp_path):
    validator = ScriptedModel()
    models = {"providers": {"judge": validator.config}, "roles": {"validation": "judge"}}
    write_config(tmp_path, model, llm_access=models)
    with closing(validator.server), serve_editor("config-ui") as (_, link):
        page.goto(link.replace("settings", "settings/llm_access"))
        for index, key in enumerate(("first-key", "second-key")):
            fill_field(get_control(page, "API key").nth(index), key)
            expect(page.get_by_text("Will be saved to .env")).to_have_count(index + 1)
        save_config(page)
        run = run_cortex(".", "run", "--json", "Report.")

    assert json.loads(run.stdout)["status"] == "completed", run.stderr
    assert {call.headers["Authorization"] for call in model.calls} == {"Bearer first-key"}
    assert {call.headers["Authorization"] for call in validator.calls} == {"Bearer second-key"}


@pytest.mark.parametrize("action", ["remove", "clear", "restore default"])
def test_a_task_type_without_its_last_tool_server_gets_none(page, action):
    CONFIG_PATH.write_text(
        f"{BASE_YAML}tool_servers: {{kit: {{command: x}}, admin: {{command: y}}}}\n"
        "task_types:\n  - name: a\n    tool_servers:\n      - kit\n"
    )
    with serve_editor("config-ui") as (_, link):
        page.goto(link.replace("settings", "settings/task_types"))
        if action == "clear":
            get_control(page, "Tool servers 1").select_option("")
        else:
            click_button(page, "Remove Tool servers 1")
        expect(page.get_by_text("None.", exact=True)).to_be_visible()
        if action == "restore default":
            click_button(page, "Use the default for Tool servers")
        save_config(page)

    expected = None if action == "restore default" else ()
    assert load_config(CONFIG_PATH).task_types[0].tool_servers == expected


def test_emptied_list_with_a_nonempty_default_is_saved_as_empty(page):
    label_by_path = {
        ("tool_servers", "kit", "permissions", "allow"): "Allow",
        ("file_input", "allowed_mime_types"): "Allowed MIME types",
    }
    CONFIG_PATH.write_text(
        f"{BASE_YAML}tool_servers: {{kit: {{command: x, permissions: {{allow: [read]}}}}}}\n"
        "file_input: {allowed_mime_types: [text/csv]}\n"
    )
    with serve_editor("config-ui") as (_, link):
        page.goto(link)
        for path, label in label_by_path.items():
            page.locator(f"nav a[href$='/{path[0]}']").click()
            if "permissions" in path:
                page.locator("summary:visible", has_text="Permissions").click()
            fill_field(get_control(page, f"{label} 1"), "")
            expect(get_control(page, f"Use the default for {label}")).to_be_visible()
        values = save_config(page)

    assert [get_value(values, path) for path in label_by_path] == [[], []]


@pytest.mark.parametrize("prefix", ["", "env "])
def test_assignments_before_a_command_become_its_environment(page, prefix):
    CONFIG_PATH.write_text(BASE_YAML)
    command = "DB_PASSWORD='two words' MODE=fast TOKEN=$OURS npx server --api-key hunter2"
    with serve_editor("config-ui") as (_, link):
        page.goto(link.replace("settings", "settings/tool_servers"))
        get_control(page, "Name").fill("kit")
        get_control(page, "Command or address").fill(prefix + command)
        page.keyboard.press("Enter")
        expect(get_control(page, "Command")).to_have_value("npx")
        values = save_config(page)

    assert values["tool_servers"]["kit"] == {
        "command": "npx",
        "args": ["server", "--api-key", "${KIT_ARGS_SECRET}"],
        "env": {"DB_PASSWORD": "${KIT_DB_PASSWORD}", "MODE": "fast", "TOKEN": "${OURS}"},
    }
    assert read_env_file() == {"KIT_DB_PASSWORD": "two words", "KIT_ARGS_SECRET": "hunter2"}
    assert ENV_PATH.stat().st_mode & 0o777 == 0o600
