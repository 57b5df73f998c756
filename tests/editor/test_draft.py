"""Editing, validation, locking and saving through the editor's routes."""

import base64
import os
from pathlib import Path

import pytest

from cortex_api.editor import draft
from cortex_worker.config.loader import load_config
from harness.fleet import run_cortex
from tests.editor.conftest import (
    BASE_YAML,
    CONFIG_PATH,
    ENV_PATH,
    EditorClient,
    expect_rejection,
    open_editor,
)

ENCRYPTION_KEY = base64.b64encode(bytes(32)).decode()
TASK_TYPES_YAML = "task_types:\n  - name: a\n  - name: b\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_save_preserves_encoding_line_endings_references_mode_and_symlink(encoding):
    text = (BASE_YAML + "redis:\n  port: ${PORT:-6379}").replace("\n", "\r\n")
    CONFIG_PATH.symlink_to(target_path := Path("real.yaml"))
    editor = open_editor(text, encoding)
    target_path.chmod(0o640)
    editor.edit_value("agent.description", "Naïve.")
    hunks = editor.call_route("review")["review"]["hunks"]
    assert target_path.read_bytes() == text.encode(encoding)
    editor.save_config()

    assert [line for line in hunks[0] if line[0] != " "] == [
        ["-", 4, "  description: Tests."],
        ["+", 4, "  description: Naïve."],
    ]
    assert target_path.read_bytes() == text.replace("Tests.", "Naïve.").encode(encoding)
    assert CONFIG_PATH.is_symlink() and target_path.stat().st_mode & 0o777 == 0o640


def test_reverted_edit_leaves_the_draft_unchanged():
    editor = open_editor()
    editor.edit_value("agent.time.answer_timeout_seconds", 5)
    editor.edit_value("agent.name", None)
    editor.edit_value("agent.time.answer_timeout_seconds", None)
    assert "time" not in editor.state["values"]["agent"]

    assert not editor.edit_value("agent.name", "Café")["changed"]


def test_validation_errors_name_their_fields_and_block_saving():
    editor = open_editor(BASE_YAML + "histroy: {}\n")
    assert "did you mean 'history'" in editor.blocking_errors["histroy"]
    editor.edit_value("histroy", None)
    editor.edit_value("llm_access.default.max_tokens", "1,000")
    editor.edit_value("llm_access.default.base_url", "example.com")
    editor.edit_value("tool_servers.my server", {"command": "x"})
    editor.edit_value("storage.base_path", "~nobody-at-all/x")

    assert editor.blocking_errors == {
        "llm_access.default.base_url": "Enter a URL that starts with http:// or https://",
        "llm_access.default.max_tokens": "Enter an integer.",
        "tool_servers.my server": "Use up to 64 letters, digits, `_`, `.` and `-`, with no spaces.",
        "storage.base_path": "Cannot find the home directory for '~nobody-at-all'.",
    }
    with expect_rejection("base_url"):
        editor.save_config()
    assert CONFIG_PATH.read_text() == BASE_YAML + "histroy: {}\n"


def test_unset_variable_is_only_a_warning():
    editor = open_editor()
    errors = editor.edit_value("llm_access.default.base_url", "${GATEWAY}")["faults"]

    assert "GATEWAY is not set" in errors[0]["message"]
    assert "base_url: '${GATEWAY}'" in editor.save_config()


def test_oversized_or_invalid_edit_is_rejected(monkeypatch):
    # Parsing YAML at the real size limit takes seconds.
    monkeypatch.setattr(draft, "MAX_BYTES", 1000)
    editor = open_editor()
    for path, value, expected_message in [
        (["agent", "description"], "x" * 1000, "over the limit"),
        (["agent"] * 40, 1, "at most 32"),
        ([0], 1, "not a list"),
    ]:
        with expect_rejection(expected_message):
            editor.call_route("edits", where=path, value=value)

    assert editor.post("/api/edits?version=1", content=b" " * 2_000_001).status_code == 413


def test_failed_save_keeps_the_original_and_leaves_no_temporary_file(monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    editor = open_editor()
    editor.edit_value("agent.description", "New.")
    with (
        monkeypatch.context() as patch,
        expect_rejection("cortex.yaml was not saved: No space left"),
    ):
        patch.setattr(os, "fsync", raise_disk_full)
        editor.save_config()

    assert ([*Path().iterdir()], CONFIG_PATH.read_text()) == ([CONFIG_PATH], BASE_YAML)
    assert "New." in editor.save_config()


def test_edits_are_reapplied_to_a_changed_file_unless_they_conflict():
    editor = open_editor(BASE_YAML + TASK_TYPES_YAML)
    editor.edit_value("agent.synthesis_guidance", "Be brief.")
    editor.edit_value("agent.description", "Ours.")
    editor.edit_value("task_types.0.description", "Meant for a.")
    editor.call_route("review")
    external_text = BASE_YAML.replace("Tests.", "Theirs.") + TASK_TYPES_YAML.replace(
        "  - name: a\n", ""
    )
    CONFIG_PATH.write_text(external_text)

    with expect_rejection("changed on disk.*`agent.description`, `task_types.0.description`"):
        editor.call_route("save")
    assert CONFIG_PATH.read_text() == external_text
    assert editor.save_config() == external_text.replace(
        "Theirs.", "Theirs.\n  synthesis_guidance: Be brief."
    )


def test_draft_is_preserved_when_the_file_becomes_invalid_or_is_deleted():
    editor = open_editor()
    editor.edit_value("agent.description", "Ours.")
    CONFIG_PATH.write_text("agent: [")
    with expect_rejection("cortex.yaml:1: "):
        editor.save_config()
    CONFIG_PATH.unlink()

    assert editor.save_config() == BASE_YAML.replace("Tests.", "Ours.")


def test_settings_that_would_orphan_stored_data_are_locked():
    ENV_PATH.write_text(f"CORTEX_ENCRYPTION_KEY={ENCRYPTION_KEY}\nDATA=data\n")
    editor = open_editor(
        BASE_YAML + "storage: {base_path: '${DATA}'}\nhistory: {encryption_enabled: yes}\n"
    )
    editor.edit_value("agent.name", "Other")
    assert run_cortex(".", "migrate").returncode == 0

    with expect_rejection("`agent.name` is locked"):
        editor.save_config()
    editor.call_route("discard")
    for dotted_path, value in [
        ("agent.name", "Other"),
        ("agent", None),
        ("storage", {"base_path": "elsewhere"}),
        ("sqlite.path", "other.db"),
        ("sqlite.enabled", False),
        ("history.encryption_enabled", False),
        ("history.encryption_key_env_var", "OTHER"),
    ]:
        with expect_rejection("is locked"):
            editor.edit_value(dotted_path, value)
    for name in ("CORTEX_ENCRYPTION_KEY", "DATA"):
        with expect_rejection(f"{name} is locked"):
            editor.call_route("variables", name=name, value=ENCRYPTION_KEY)
    editor.edit_value("history.retention_days", 30)
    assert "retention_days: 30" in editor.save_config()


def test_fleet_locks_agent_name_but_not_the_unused_storage_directory():
    editor = open_editor(CORTEX_DATABASE_URL="postgresql://unused")

    assert [path for path, _ in editor.state["locks"]] == [["agent", "name"]]


def test_missing_config_file_starts_from_a_valid_template():
    editor = EditorClient().sign_in()
    assert not editor.state["exists"] and not CONFIG_PATH.exists()
    editor.save_config()

    assert load_config(CONFIG_PATH).agent.name == "Café"
