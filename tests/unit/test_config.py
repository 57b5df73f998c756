from pathlib import Path

import jsonschema
import pytest
import yaml

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import load_config
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.settings import Settings, resolve_fleet_urls
from harness.fleet import write_config

BASE_YAML = """\
agent:
  name: Café
  description: Tests.
llm_access:
  default:
    provider: local
    model: m
"""
ALIAS_BOMB_YAML = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{anchor}: &{anchor} [{', '.join(['*' + previous_anchor] * 9)}]\n"
    for previous_anchor, anchor in zip("abcdefgh", "bcdefghi", strict=True)
)


def load_config_text(text, model=None, encoding="utf-8"):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/cortex.yaml").write_bytes(text.encode(encoding))
    return load_config(Path("conf/cortex.yaml"), model)


@pytest.mark.parametrize(
    ("extra_yaml", "expected_line", "expected_message"),
    [
        ("    max_token: 5\n", 8, "did you mean 'max_tokens'?"),
        ("    max_tokens: many\n", 8, "valid integer"),
        ("    model: again\n", 8, "duplicate key"),
        ("    base_url: ${NOT_SET_ANYWHERE}\n", 8, "NOT_SET_ANYWHERE is not set"),
        ("    fallbacks: [spare]\n", 8, "no provider is named 'spare'"),
        ("\tmax_tokens: 5\n", 8, "cannot start any token"),
        ("    max_tokens:\xa05\n    temperature: 1\n", 9, "Line 8 has a no-break space"),
        ("validation:\n  threshold: 0.5\n", 9, "0.6"),
        ("validation:\n  weights_coherence: 0.5\n", 8, "add up to 1.3"),
        ("task_types:\n- name: a\n- description: d\n", 10, "name: this key is required"),
        ("task_types:\n- name: a\n- name: a\n", 9, "also named 'a'"),
        ("task_types:\n- name: gather\n- name: b\n  depends_on: [gater]\n", 11, "'gather'?"),
        ("task_types:\n- name: a\n  depends_on: [a]\n", 8, "cycle"),
        ("task_types:\n- name: a\n  output_schema: {type: objet}\n", 10, "not a JSON Schema"),
        ("task_types:\n- name: a\n  tool: t\n", 10, "no tool server"),
        ("task_types:\n- name: a\n  tool: t\n  arguments: {a: '{{ x'}\n", 11, "invalid template"),
        ("task_types:\n- name: a\n  capability_hint: maps\n", 10, "no tool server lists 'maps'"),
        (
            "task_types:\n- name: a\n  capability_hint: bash\n",
            10,
            "requires `code_sandbox.enabled`",
        ),
        ("tool_servers:\n  s:\n    description: d\n", 9, "exactly one of `url` and `command`"),
        ("tool_servers:\n  s:\n    url: http://h\n    auth: {type: basic}\n", 11, "`username`"),
        ("x: !!python/object/apply:os.getcwd []\n", 8, "constructor"),
        (ALIAS_BOMB_YAML, 1, "over the limit of 200,000 values"),
        ("#" * 2_000_001, 1, "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_config_error_includes_the_line_number(extra_yaml, expected_line, expected_message):
    with pytest.raises(ConfigError) as raised:
        load_config_text(BASE_YAML + extra_yaml)
    assert str(raised.value).startswith(
        f"conf/cortex.yaml:{expected_line}: "
    ) and expected_message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_crlf_yield_the_same_config(encoding):
    assert load_config_text(
        BASE_YAML.replace("\n", "\r\n") + "tool_servers:\r\n", encoding=encoding
    ) == load_config_text(BASE_YAML)


def test_provider_name_is_case_insensitive():
    assert load_config_text(BASE_YAML.replace("local", "Local")) == load_config_text(BASE_YAML)


def test_variables_expand_to_strings_and_paths_are_relative_to_the_config_file(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("GIVEN", "a: {b}")
    server_yaml = (
        "tool_servers:\n  s:\n    command: c\n    args: [no, 2027-01-02, 1.10, 007, '$${X}']\n"
    )
    config = load_config_text(
        BASE_YAML + "    max_tokens: ${UNSET:-7}\n    api_version: ${GIVEN}\n" + server_yaml
    )

    assert (config.llm_access.default.max_tokens, config.llm_access.default.api_version) == (
        7,
        "a: {b}",
    )
    assert config.tool_servers["s"].args == ("no", "2027-01-02", "1.10", "007", "${X}")
    assert config.storage.base_path == tmp_path / "conf/cortex_storage"


def test_model_override_with_another_provider_inherits_no_base_url_or_key():
    text = BASE_YAML + "    base_url: http://private\n    api_key_env_var: PRIVATE\n"
    same_provider, other_provider = (
        load_config_text(text, model).llm_access.default for model in ("local/n", "openai/a/b")
    )

    assert (same_provider.model, same_provider.base_url) == ("n", "http://private")
    assert (other_provider.model, other_provider.base_url, other_provider.api_key_env_var) == (
        "a/b",
        None,
        None,
    )


def test_the_json_schema_agrees_with_the_loader():
    schema = CortexConfig.model_json_schema()
    jsonschema.validate(yaml.safe_load(BASE_YAML), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(BASE_YAML + "validaton: {}"), schema)


def test_settings_load_from_dotenv_and_partial_fleet_settings_are_rejected():
    Path(".env").write_bytes(b"\xef\xbb\xbfCORTEX_DATABASE_URL=postgres://h/d\r\nOTHER=1\r\n")
    with pytest.raises(ConfigError, match="CORTEX_REDIS_URL is not set"):
        resolve_fleet_urls(Settings.load(), load_config_text(BASE_YAML))
    fleet = resolve_fleet_urls(
        Settings.load(), load_config_text(BASE_YAML + "redis: {enabled: true, tls_enabled: yes}")
    )
    assert fleet == ("postgres://h/d", "rediss://127.0.0.1:6379/0")


@pytest.mark.parametrize(
    "tokens", ["short:read", "long-enough-to-be-one", "long-enough-to-be-one:all"]
)
def test_invalid_token_list_error_does_not_include_the_token(tokens):
    with pytest.raises(ConfigError) as raised:
        Settings(api_tokens=tokens).parse_service_tokens()
    assert tokens.split(":")[0] not in str(raised.value)


def test_the_default_model_cannot_be_a_fallback_for_images(tmp_path, model):
    llm_access = {
        "providers": {"art": model.config | {"fallbacks": ["default"]}},
        "roles": {"image": "art"},
    }
    with pytest.raises(
        ConfigError, match="the `image` role requires a provider other than `default`"
    ):
        load_config(write_config(tmp_path, model, llm_access=llm_access))
