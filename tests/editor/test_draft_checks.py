"""Connection checks use the draft's own keys, before anything is saved."""

import os
from pathlib import Path

from cortex_api.editor import draft_checks
from harness.model import HttpErrorReply
from tests.editor.conftest import CONFIG_PATH, expect_rejection, open_editor


def test_rejected_api_key_is_reported_without_revealing_it(model):
    editor, key = open_editor(), "a-key-that-is-wrong"
    editor.edit_value("llm_access.default", model.config | {"api_key_env_var": "OURS"})
    editor.edit_value("validation.threshold", 7)
    editor.call_route("variables", name="OURS", value=key)
    model.queue_responses("task", HttpErrorReply(401, f"{key} is not known"))
    (check,) = editor.call_route("trials", where=["llm_access", "default"])

    assert not check["ok"] and "401" in check["detail"] and key not in editor.received_text
    assert model.calls[0].headers["Authorization"] == f"Bearer {key}"
    assert [*Path().iterdir()] == [CONFIG_PATH] and "OURS" not in os.environ


def test_full_check_matches_worker_startup_and_creates_no_database(model):
    Path("work.py").write_text("print('noise')\ndef do(task): return 1\n")
    editor = open_editor()
    editor.edit_value("llm_access.default", model.config)
    editor.edit_value("task_types", [{"name": "a", "handler": "work:do"}])
    checks = editor.call_route("trials", where=[])

    assert [(check["ok"], check["detail"]) for check in checks] == [
        (True, "local/stand-in"),
        (True, "handler work:do"),
    ]
    assert not model.calls and not editor.call_route("draft")["locks"]
    with expect_rejection("Only a model"):
        editor.call_route("trials", where=["agent"])


def test_full_check_covers_fleet_database_redis_and_queues(model, database_url, redis):
    editor = open_editor(CORTEX_DATABASE_URL=database_url, CORTEX_REDIS_URL=redis.url)
    editor.edit_value("llm_access.default", model.config)
    checks = {check["subject"]: check["ok"] for check in editor.call_route("trials", where=[])}

    assert (checks["database"], checks["Redis"], checks["queue default"]) == (True, True, False)


def test_tool_server_is_not_contacted_when_a_variable_is_unset(tools):
    editor = open_editor()
    editor.edit_value("tool_servers.kit", tools.config | {"headers": {"X-Team": "${TEAM}"}})
    (check,) = editor.call_route("trials", where=["tool_servers", "kit"])

    assert not check["ok"] and "TEAM is not set" in check["detail"] and not tools.sessions


def test_check_times_out_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(draft_checks, "TIME_LIMIT_SECONDS", 0.01)
    editor = open_editor()
    editor.edit_value("tool_servers.mute", {"command": "cat"})

    assert (
        editor.call_route("trials", where=["tool_servers", "mute"])[0]["detail"]
        == "Timed out after 0.01 s."
    )
