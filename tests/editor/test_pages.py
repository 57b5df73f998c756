"""Browser tests of `cortex setup` and `cortex config-ui`, run as subprocesses."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import expect

from cortex_worker.config.loader import load_config
from cortex_worker.config.schema import CortexConfig
from harness.browser import PHONE_VIEWPORT
from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment, run_cortex
from harness.model import build_task
from harness.servers import ManagedProcess
from tests.editor.conftest import BASE_YAML, CONFIG_PATH, ENV_PATH

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def serve_editor(command):
    arguments = [CORTEX_EXECUTABLE, command, "--port", 0, "--no-browser"]
    process = ManagedProcess(
        arguments, env=build_clean_environment(), stdout=subprocess.PIPE, text=True
    )
    try:
        with process.stdout:
            yield process, process.stdout.readline().strip()
    finally:
        process.kill_group()


def get_control(page, name):
    return page.get_by_label(name, exact=True)


def fill_field(field, text):
    field.fill(text)
    field.blur()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def continue_to_step(page, title):
    click_button(page, "Continue")
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def test_wizard_creates_a_runnable_config(page, model, tools):
    with serve_editor("setup") as (process, link):
        page.goto(link)
        get_control(page, "Name").fill("")
        click_button(page, "Continue")
        expect(get_control(page, "Name")).to_be_focused()
        expect(get_control(page, "Name")).to_have_accessible_description(
            re.compile("This is required")
        )
        page.keyboard.type("Night shift")
        page.keyboard.press("Tab")
        get_control(page, "Description").fill(MARKUP)
        continue_to_step(page, "Choose a model")

        get_control(page, "Provider").select_option("local")
        expect(get_control(page, "Model")).to_have_value("")
        fill_field(get_control(page, "Model"), "stand-in")
        fill_field(get_control(page, "Base URL"), model.server.url)
        fill_field(get_control(page, "API key"), "the-models-key")
        expect(page.get_by_text("Will be saved to .env")).to_be_visible()
        click_button(page, "Try the model")
        expect(page.locator(".check-results")).to_contain_text("local/stand-in: answered in")
        continue_to_step(page, "Connect tool servers")

        get_control(page, "Name").fill("kit")
        get_control(page, "Command or address").fill(f"{tools.config['url']}?token=the-tools-key")
        page.keyboard.press("Enter")
        expect(get_control(page, "URL")).to_have_value(re.compile(r"token=\$\{KIT_URL_SECRET\}$"))
        click_button(page, "Try the server")
        expect(page.locator(".check-results")).to_contain_text("2 tools: read, send")
        continue_to_step(page, "Define task types")

        fill_field(page.get_by_role("form", name="Add task type").get_by_label("Name"), "compare")
        page.locator("section", has=page.get_by_role("heading", name="compare")).get_by_label(
            "Add to Depends on"
        ).select_option("research")
        continue_to_step(page, "Configure storage")

        get_control(page, "Encryption enabled").check()
        click_button(page, "Generate a key")
        continue_to_step(page, "Review and save")

        expect(page.locator(".file").first).to_contain_text(f"description: {MARKUP}")
        assert not CONFIG_PATH.exists() and not re.search("the-(models|tools)-key", page.content())
        click_button(page, "Save")
        click_button(page, "Close the editor")
        assert process.wait(20) == 0

    model.plan = [
        build_task("a", type="research", instruction="Call read."),
        build_task("b", "a", type="compare"),
    ]
    result = run_cortex(".", "run", "--json", "Report.")

    assert json.loads(result.stdout)["status"] == "completed", result.stderr
    assert model.calls[-1].headers["Authorization"] == "Bearer the-models-key"
    assert tools.get_calls("read") and "-key" not in CONFIG_PATH.read_text()
    assert "CORTEX_ENCRYPTION_KEY=" in ENV_PATH.read_text() and Path("cortex.schema.json").exists()


def test_existing_agent_config_is_edited_in_a_phone_viewport(browser):
    CONFIG_PATH.write_text(text := BASE_YAML + "\nvalidation:\n  treshold: 0.8\n")
    Path("cortex_storage").mkdir()
    Path("cortex_storage/cortex.db").touch()
    with (
        serve_editor("config-ui") as (process, link),
        browser.open_page(viewport=PHONE_VIEWPORT) as page,
    ):
        page.goto(link)
        expect(get_control(page, "Name")).to_be_disabled()
        assert "token" not in page.url
        assert {
            connection.laddr.ip for connection in psutil.Process(process.pid).net_connections()
        } == {"127.0.0.1"}
        with browser.open_page() as other_page:
            other_page.goto(link)
            expect(other_page.get_by_text("This link has been used")).to_be_visible()

        get_control(page, "Section").select_option("validation")
        expect(page.get_by_text("did you mean 'threshold'?")).to_be_visible()
        click_button(page, "Remove treshold")
        fill_field(get_control(page, "Threshold"), "0.2")
        expect(get_control(page, "Threshold")).to_have_attribute("aria-invalid", "true")
        fill_field(get_control(page, "Threshold"), "0.9")
        expect(page.get_by_text("Unsaved changes")).to_be_visible()
        page.reload()
        expect(get_control(page, "Threshold")).to_have_value("0.9")

        page.get_by_role("link", name="Review and save").click()
        expect(page.locator(".diff-line.success")).to_contain_text(["threshold: 0.9"])
        CONFIG_PATH.write_text(f"# Theirs.\n{text}")
        click_button(page, "Save")
        expect(page.locator(".notice.info")).to_contain_text("changed on disk")
        click_button(page, "Save")
        expect(page.get_by_role("heading", name="Saved cortex.yaml")).to_be_visible()
        assert CONFIG_PATH.read_text() == f"# Theirs.\n{BASE_YAML}\nvalidation:\n  threshold: 0.9\n"
        assert load_config(CONFIG_PATH).validation.threshold == 0.9


def test_lists_maps_and_json_are_edited_by_keyboard(page):
    servers = "tool_servers:\n  git:\n    command: x\n    args:\n      - a\n      - 3.10  # Ours.\n"
    CONFIG_PATH.write_text(f"{BASE_YAML}{servers}task_types: [{{name: a}}]\n")
    with serve_editor("config-ui") as (_, link):
        page.goto(link.replace("settings", "settings/tool_servers"))
        expect(get_control(page, "Arguments 2")).to_have_value("3.10")
        get_control(page, "Remove Arguments 1").press("Enter")
        expect(get_control(page, "Arguments 1")).to_have_value("3.10")
        get_control(page, "Add to Arguments").press_sequentially("--quiet\n")
        expect(get_control(page, "Arguments 2")).to_be_focused()
        page.get_by_role("form", name="Add: Environment").get_by_label("Name").fill("MODE")
        page.keyboard.press("Tab")
        page.keyboard.type("007\n")
        expect(get_control(page, "MODE")).to_have_value("007")

        for section_title in ("More settings", "Permissions"):
            page.locator("summary:visible", has_text=section_title).press("Enter")
        click_button(page, "Change")
        click_button(page, "Remove Allow 1")
        expect(get_control(page, "Allow 1")).to_have_count(0)

        page.get_by_role("link", name="Task types").press("Enter")
        page.locator("summary:visible", has_text="More settings").press("Enter")
        fill_field(get_control(page, "Output schema"), "{type: object}")
        expect(page.get_by_text("Invalid JSON")).to_be_visible()
        fill_field(get_control(page, "Output schema"), '{"type": "object"}')
        page.get_by_role("link", name="Review and save").press("Enter")
        click_button(page, "Save")
        expect(page.get_by_role("heading", name="Saved cortex.yaml")).to_be_focused()

    assert CONFIG_PATH.read_text() == BASE_YAML + servers.replace("      - a\n", "") + (
        "      - --quiet\n    env:\n      MODE: '007'\n    permissions:\n      allow: []\n"
        "task_types: [{name: a, output_schema: {type: object}}]\n"
    )


def test_every_key_of_the_schema_has_a_field_even_one_that_is_added_later(page):
    CONFIG_PATH.write_text(
        f"{BASE_YAML}tool_servers: {{kit: {{command: x}}}}\ntask_types: [{{name: a}}]\n"
        "remote_agents: {far: {url: 'https://example.com', description: Far.}}\n"
        "schedules: {daily: {cron: 0 7 * * *, request: Go., plan: {tasks: [{id: a}]}}}\n"
        "ui: {auth: {mode: basic, users: {ana: {password_env_var: ANAS}}}}\n"
    )
    schema = CortexConfig.model_json_schema()
    schema["properties"]["later"] = {"type": "object", "properties": {"dial": {"type": "integer"}}}
    definitions = (*schema["$defs"].values(), schema["properties"]["later"])
    missing_keys = {key for part in definitions for key in part.get("properties", ())}
    form = {"schema": schema, "models": {}, "hints": []}
    page.route("**/api/form", lambda route: route.fulfill(json=form))
    with serve_editor("config-ui") as (_, link):
        page.goto(link)
        for section in schema["properties"]:
            (item := page.locator(f"nav a[href$='/{section}']")).dispatch_event("click")
            expect(item).to_have_attribute("aria-current", "page")
            field_paths = page.locator(".field-errors").evaluate_all(
                "all => all.map(e => e.dataset.path)"
            )
            missing_keys -= {part for field_path in field_paths for part in json.loads(field_path)}

    assert not missing_keys


def test_invalid_yaml_file_is_reported_with_its_line_number():
    CONFIG_PATH.write_text("agent:\n\tname: x\n")
    result = run_cortex(".", "config-ui", "--no-browser", "--port", "0")

    assert (result.returncode, result.stdout) == (2, "") and result.stderr.startswith(
        "cortex.yaml:2: "
    )
