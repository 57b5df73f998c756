"""A key entered for one host is never stored in a variable that another host receives."""

import yaml

from cortex_api.editor.values import get_value, parse_values
from tests.editor.conftest import BASE_YAML, ENV_PATH, open_editor
from tests.editor.test_secrets import read_env_file

DEFAULT_KEY_PATH = ("llm_access", "default", "api_key_env_var")
OTHER_KEY_PATH = ("llm_access", "providers", "other", "api_key_env_var")
OPENAI_MODEL = {"provider": "openai", "model": "m"}


def build_config(default=OPENAI_MODEL, **providers):
    models = {"llm_access": {"default": dict(default), "providers": providers}}
    return yaml.safe_dump(parse_values(BASE_YAML) | models)


def build_local_model(port):
    return {"provider": "local", "model": "m", "base_url": f"http://127.0.0.1:{port}/v1"}


def test_a_key_entered_before_the_base_url_moves_and_restores_the_vendors_key():
    editor = open_editor(build_config(other=OPENAI_MODEL))
    editor.call_route("keys", where=DEFAULT_KEY_PATH, value="vendor-key")
    editor.call_route("keys", where=OTHER_KEY_PATH, value="proxy-key")
    editor.edit_value("llm_access.providers.other.base_url", "http://127.0.0.1:1/v1")
    values = parse_values(editor.save_config())

    assert read_env_file() == {"OPENAI_API_KEY": "vendor-key", "OTHER_MODEL_API_KEY": "proxy-key"}
    assert (get_value(values, DEFAULT_KEY_PATH), get_value(values, OTHER_KEY_PATH)) == (
        None,
        "OTHER_MODEL_API_KEY",
    )


def test_vendor_key_is_discarded_when_the_provider_changes():
    editor = open_editor()
    editor.call_route("keys", where=DEFAULT_KEY_PATH, value="vendor-key")
    editor.edit_value("llm_access.default.provider", "local")
    editor.edit_value("llm_access.default.base_url", "http://127.0.0.1:1/v1")

    assert "api_key_env_var" not in editor.save_config() and not ENV_PATH.exists()


def test_local_server_key_is_discarded_when_switching_to_a_vendor():
    editor = open_editor(build_config(build_local_model(1)))
    editor.call_route("keys", where=DEFAULT_KEY_PATH, value="server-key")
    editor.edit_value("llm_access.default.provider", "openai")
    editor.edit_value("llm_access.default.base_url", None)

    assert "api_key_env_var" not in editor.save_config() and not ENV_PATH.exists()


def test_a_shared_default_variable_is_reported_and_never_overwritten():
    ENV_PATH.write_text("LOCAL_LLM_API_KEY=first-key\n")
    editor = open_editor(build_config(build_local_model(1), other=build_local_model(2)))
    assert [tuple(error["where"]) for error in editor.state["faults"]] == [
        DEFAULT_KEY_PATH,
        OTHER_KEY_PATH,
    ]

    editor.call_route("keys", where=OTHER_KEY_PATH, value="mistyped")
    editor.call_route("keys", where=OTHER_KEY_PATH, value="second-key")
    editor.save_config()
    assert read_env_file() == {
        "LOCAL_LLM_API_KEY": "first-key",
        "OTHER_MODEL_API_KEY": "second-key",
    }
    assert not editor.state["faults"]


def test_tool_servers_share_a_replaced_key_only_on_one_host():
    ENV_PATH.write_text("SHARED_TOKEN=old\n")
    auth = {"type": "bearer", "token_env_var": "SHARED_TOKEN"}
    urls = {"a": "http://127.0.0.1:1/a", "b": "http://127.0.0.1:1/b", "c": "http://127.0.0.1:2/c"}
    servers = {name: {"url": url, "auth": dict(auth)} for name, url in urls.items()}
    editor = open_editor(BASE_YAML + yaml.safe_dump({"tool_servers": servers}))
    for name in ("c", "a"):
        editor.call_route("keys", where=("tool_servers", name, "auth", "token_env_var"), value=name)

    assert editor.save_config().count("SHARED_TOKEN") == 2
    assert read_env_file() == {"SHARED_TOKEN": "a", "C_TOKEN": "c"}


def test_a_generated_name_is_neither_a_vendors_nor_one_that_another_server_reads():
    editor = open_editor()
    editor.edit_value("tool_servers.first", {"command": "x", "env": {"TOKEN": "${KIT_TOKEN}"}})
    editor.edit_value("tool_servers.kit", {"command": "x", "env": {"TOKEN": "kit-key"}})
    editor.edit_value("tool_servers.gemini", {"command": "x", "env": {"API_KEY": "server-key"}})
    editor.save_config()

    assert read_env_file() == {"KIT_TOKEN_2": "kit-key", "GEMINI_API_KEY_2": "server-key"}
