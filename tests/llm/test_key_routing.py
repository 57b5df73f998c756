"""The gateway, the commands and the editor agree on which key a model's host gets."""

import json
from pathlib import Path

import pytest

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.providers import find_endpoint_error, get_key_variable, resolve_api_key
from harness.fleet import run_cortex
from tests.editor.conftest import open_editor

FOREIGN_URL = "http://gateway.invalid/v1"


@pytest.mark.parametrize(
    ("provider", "base_url", "variable"),
    [
        ("openai", None, "OPENAI_API_KEY"),
        ("openai", "https://API.openai.com:443/v1", "OPENAI_API_KEY"),
        ("openai", "https://eu.api.openai.com/v1", "OPENAI_API_KEY"),
        ("anthropic_compatible", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("together_ai", None, "TOGETHERAI_API_KEY"),
        ("hosted_vllm", FOREIGN_URL, "HOSTED_VLLM_API_KEY"),
        ("azure", FOREIGN_URL, "AZURE_API_KEY"),
        ("local", FOREIGN_URL, "LOCAL_LLM_API_KEY"),
    ],
)
def test_own_host_gets_the_default_variable(monkeypatch, provider, base_url, variable):
    monkeypatch.setenv(variable, "the-key")
    model = ModelConfig(provider=provider, model="m", base_url=base_url)
    assert (get_key_variable(model), resolve_api_key(model)) == (variable, "the-key")


@pytest.mark.parametrize(
    "base_url",
    [
        "https://api.openai.com.gateway.invalid/v1",
        "https://api.openai.com@gateway.invalid/v1",
        "https://gateway.invalid/api.openai.com",
    ],
)
def test_url_that_only_contains_the_vendors_host_is_foreign(monkeypatch, base_url):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    with pytest.raises(ConfigError, match=r"gateway\.invalid.*`api_key_env_var`.*OPENAI_API_KEY"):
        resolve_api_key(ModelConfig(provider="openai", model="m", base_url=base_url))


@pytest.mark.parametrize(
    ("provider", "base_url", "environ", "expected"),
    [
        ("openai", None, {"OPENAI_BASE_URL": FOREIGN_URL}, "OPENAI_BASE_URL sends"),
        ("openai", None, {"OPENAI_BASE_URL": "http://[broken"}, "an invalid URL"),
        ("openai", "https://api.openai.com/v1", {"OPENAI_BASE_URL": FOREIGN_URL}, None),
        ("hosted_vllm", None, {}, "Set `base_url` or HOSTED_VLLM_API_BASE."),
        ("hosted_vllm", None, {"HOSTED_VLLM_API_BASE": FOREIGN_URL}, None),
        ("nvidia_nim", FOREIGN_URL, {}, None),
        ("nvidia_nim", FOREIGN_URL, {"NVIDIA_NIM_API_KEY": "k"}, "NVIDIA_NIM_API_KEY"),
        ("bedrock", FOREIGN_URL, {"AWS_ACCESS_KEY_ID": "k"}, None),
        ("bedrock", FOREIGN_URL, {"AWS_BEARER_TOKEN_BEDROCK": "k"}, "AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex_ai", FOREIGN_URL, {}, "name GOOGLE_APPLICATION_CREDENTIALS"),
        ("github_copilot", FOREIGN_URL, {}, "name GITHUB_COPILOT_TOKEN_DIR"),
    ],
)
def test_endpoint_error_names_the_setting_to_change(provider, base_url, environ, expected):
    model = ModelConfig(provider=provider, model="m", base_url=base_url)
    error = find_endpoint_error(model, environ)
    assert expected in error.message if expected else error is None


def test_commands_and_editor_report_the_same_error(tmp_path, model):
    default = {"provider": "openai", "model": "m", "base_url": model.server.url}
    config = {"agent": {"name": "a", "description": "d"}, "llm_access": {"default": default}}
    expected = find_endpoint_error(ModelConfig(**default), {}).message
    editor = open_editor(json.dumps(config), OPENAI_API_KEY="vendor-key")

    [editor_error] = editor.state["faults"]
    assert (editor_error["where"], editor_error["message"]) == (
        ["llm_access", "default", "api_key_env_var"],
        expected,
    )
    for command, exit_code in (("run Go", 2), ("dry-run Go", 2), ("doctor", 1), ("providers", 0)):
        result = run_cortex(tmp_path, *command.split(), OPENAI_API_KEY="vendor-key")
        assert (result.returncode, expected in result.stdout + result.stderr) == (exit_code, True)
    assert not model.calls


def test_editor_does_not_store_a_foreign_hosts_key_in_the_vendors_variable():
    editor = open_editor()
    editor.edit_value("llm_access.default.base_url", FOREIGN_URL)
    editor.edit_value("llm_access.default.api_key_env_var", "sk-proj-4f9Xq2Lm7Rt1Vb8Nc3Zk6Yh0")
    editor.save_config()
    assert Path(".env").read_text().startswith("DEFAULT_MODEL_API_KEY=")


def test_init_names_a_separate_variable_for_a_foreign_host(tmp_path, model):
    result = run_cortex(tmp_path, "init", "--model", "openai/m", "--base-url", model.server.url)
    assert "Set MODEL_API_KEY" in result.stderr

    run_cortex(tmp_path, "run", "Go", MODEL_API_KEY="gateway-key", OPENAI_API_KEY="vendor-key")
    assert {call.headers["Authorization"] for call in model.calls} == {"Bearer gateway-key"}
