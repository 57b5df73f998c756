"""No secret is written to cortex.yaml or sent to the page."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml
from dotenv import dotenv_values

from cortex_api.editor.validation import expand_config_variables
from cortex_api.editor.values import copy_with_value, get_value, parse_values
from tests.editor.conftest import BASE_YAML, CONFIG_PATH, ENV_PATH, expect_rejection, open_editor

SECRET = "q7Zr4Lm9Xw2Pv8Ks5Tn3Hb6Y"
HTTP_SERVER, STDIO_SERVER = {"url": "https://tools.example.com/mcp"}, {"command": "server"}
SERVERS_WITH_SECRETS = [
    HTTP_SERVER | {"headers": {"Authorization": f"Bearer {SECRET}"}},
    HTTP_SERVER | {"headers": {"x-api-key": SECRET}},
    HTTP_SERVER | {"headers": {"X-Anything": f"sk-{SECRET}"}},
    {"url": f"https://ana:{SECRET}@example.com/mcp"},
    {"url": f"https://${{WHO:-ana}}:{SECRET}@example.com/mcp?apiKey={SECRET}2&page=1"},
    {"url": f"https://example.com/s/{SECRET}/mcp"},
    STDIO_SERVER | {"env": {"GITHUB_PAT": SECRET}},
    STDIO_SERVER | {"env": {"DB_PASSWORD": f"it's # a \\n {SECRET}\nof two lines"}},
    STDIO_SERVER | {"env": {"TOKEN": f"${{TOKEN:-{SECRET}}}"}},
    STDIO_SERVER | {"args": ["--token", SECRET]},
    STDIO_SERVER | {"args": [f"--api-key={SECRET}", f"postgresql://ana:{SECRET}@db/sales"]},
    STDIO_SERVER | {"args": ["--header", f"Authorization: Bearer {SECRET}"]},
    STDIO_SERVER | {"env": {"UNREMARKABLE": SECRET}},
    STDIO_SERVER | {"env": {"SECRET_KEY_BASE": f"a {SECRET}", "MYSQL_PWD": f"b {SECRET}"}},
    {"command": f"GITHUB_TOKEN={SECRET} npx server"},
    {"command": f"env A=1 PASSWORD='two words,{SECRET}' npx server --api-key .{SECRET}"},
    {"command": "env", "args": [f"PASSWORD=two words,{SECRET}", f"OTHER={SECRET}", "npx"]},
    {"command": "docker", "args": ["run", f"--env=TOKEN_2=a {SECRET}", "image"]},
    {"command": "sh", "args": ["-c", f'PASSWORD="a \\" {SECRET}" server --token .{SECRET}; true']},
]


def read_env_file():
    return dotenv_values(ENV_PATH, encoding="utf-8-sig")


@pytest.mark.parametrize("source", ["pasted", "in the file"])
@pytest.mark.parametrize("server", SERVERS_WITH_SECRETS, ids=lambda server: str(server)[-60:])
def test_secret_moves_to_the_env_file_and_expanded_config_is_unchanged(server, source):
    if source == "pasted":
        editor = open_editor()
        editor.edit_value("tool_servers.kit", server)
    else:
        editor = open_editor(BASE_YAML + yaml.safe_dump({"tool_servers": {"kit": server}}))
    text = editor.save_config()

    assert SECRET not in text + editor.received_text
    assert expand_config_variables(parse_values(text), read_env_file())["tool_servers"][
        "kit"
    ] == expand_config_variables(server, {})
    assert ENV_PATH.stat().st_mode & 0o777 == 0o600


def test_values_that_only_resemble_secrets_are_not_extracted():
    env = {"MAX_TOKENS": "100000", "KEY_FILE": "/keys/a.pem", "TOKEN": "${TOKEN}", "BYPASS": "yes"}
    env |= {"GOOGLE_APPLICATION_CREDENTIALS": "/keys/a.json", "USE_AUTH": "false"}
    stdio_server = STDIO_SERVER | {
        "env": env,
        "args": ["--no-auth", "--verbose", "--key", "~/.ssh/id"],
    }
    stdio_server["args"] += [
        "--sort=key",
        "name",
        "MODE=fast",
        "-c",
        "KEY_FILE=a server --token $OURS",
    ]
    servers = {"a": stdio_server, "b": {"url": "http://${HOST:-db}:8000/a@b?sort=key"}}
    task_types = [{"name": "t", "tool": "x", "arguments": {"key": "id", "token": "{{ item }}"}}]
    editor = open_editor(
        BASE_YAML + yaml.safe_dump({"tool_servers": servers, "task_types": task_types})
    )

    assert not editor.state["changed"]


def test_key_entered_as_a_variable_name_moves_to_the_env_file():
    editor, path = open_editor(), ("llm_access", "default", "api_key_env_var")
    editor.edit_value(".".join(path), SECRET)

    assert parse_values(editor.save_config()) == copy_with_value(
        parse_values(BASE_YAML), path, "OPENAI_API_KEY"
    )
    assert read_env_file() == {"OPENAI_API_KEY": SECRET} and SECRET not in editor.received_text


def test_variable_name_is_generated_for_a_key_without_one():
    editor = open_editor(BASE_YAML + yaml.safe_dump({"tool_servers": {"kit": HTTP_SERVER}}))
    editor.edit_value("tool_servers.kit.auth.type", "bearer")
    editor.call_route("keys", where=["tool_servers", "kit", "auth", "token_env_var"], value="abc")

    assert "token_env_var: KIT_TOKEN" in editor.save_config() and read_env_file() == {
        "KIT_TOKEN": "abc"
    }


def test_stored_secrets_are_redacted_from_values_errors_and_comments():
    ENV_PATH.write_text(f"OUR_KEY={SECRET}\n")
    editor = open_editor(
        BASE_YAML.replace("Tests.", f"Uses {SECRET}.  # password: hunter2, sk-0{SECRET[::-1]}")
        + "task_types: [{name: a, depends_on: ['${OUR_KEY}']}]\n"
    )
    editor.call_route("review")

    assert get_value(editor.state["values"], ("agent", "description")) == "Uses ${OUR_KEY}."
    assert "'[redacted]' is not defined" in editor.blocking_errors["task_types.0.depends_on"]
    assert not [
        secret for secret in (SECRET, SECRET[::-1], "hunter2") if secret in editor.received_text
    ]


def test_secret_as_a_header_name_is_rejected():
    editor = open_editor(BASE_YAML + yaml.safe_dump({"tool_servers": {"kit": HTTP_SERVER}}))
    for name in (f"Authorization: Bearer {SECRET}", f"sk-{SECRET}"):
        with expect_rejection("looks like a secret"):
            editor.edit_value(f"tool_servers.kit.headers.{name}", "x")

    assert SECRET not in editor.received_text


def test_env_file_preserves_other_lines_and_becomes_owner_only():
    original_text = (
        "\ufeff# Keys\r\nA='1 2'\r\n\r\nexport OPENAI_API_KEY=old # ours\r\nKIT_X_KEY=other"
    )
    ENV_PATH.write_bytes(original_text.encode())
    ENV_PATH.chmod(0o644)
    editor = open_editor()
    editor.call_route("variables", name="OPENAI_API_KEY", value=f" {SECRET}\n")
    editor.edit_value("tool_servers.kit", HTTP_SERVER | {"headers": {"X-Key": "short"}})
    editor.save_config()

    assert (
        ENV_PATH.read_bytes().decode()
        == original_text.replace("old", SECRET) + "\r\nKIT_X_KEY_2=short\r\n"
    )
    assert ENV_PATH.stat().st_mode & 0o777 == 0o600


def test_a_key_that_the_config_no_longer_uses_is_not_written():
    editor = open_editor()
    editor.call_route("variables", name="OPENAI_API_KEY", value=SECRET)
    editor.edit_value("llm_access.default.provider", "mistral")
    editor.save_config()

    assert [*Path().iterdir()] == [CONFIG_PATH]


def test_overridden_unused_locked_or_invalid_variable_is_rejected():
    editor = open_editor(
        BASE_YAML.replace("Tests.", "${A} ${CORTEX_DATABASE_URL}"), OPENAI_API_KEY="given"
    )
    for name, value, expected_message in [
        ("OPENAI_API_KEY", "x", "set in the environment"),
        ("LD_PRELOAD", "x", "does not use"),
        ("CORTEX_DATABASE_URL", "x", "locked"),
        ("A", "a${B}", "cannot store"),
        ("A", "x" * 40_000, "at most 32768"),
        ("CORTEX_ENCRYPTION_KEY", "too short", "32 random bytes"),
    ]:
        with expect_rejection(expected_message):
            editor.call_route("variables", name=name, value=value)


def test_review_warns_if_git_does_not_ignore_the_env_file(tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "config", "core.excludesFile", os.devnull], check=True)
    editor = open_editor()
    editor.call_route("variables", name="OPENAI_API_KEY", value=SECRET)
    assert editor.call_route("review")["review"]["unignored"]

    (tmp_path / ".gitignore").write_text(".env\n")
    assert not editor.call_route("review")["review"]["unignored"]
