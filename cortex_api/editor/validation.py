"""Validates a draft config, and reports each issue with its key path and a field-level message."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from cortex_api.editor.values import KeyPath, iter_strings
from cortex_api.editor.variables import ENCRYPTION_KEY_PATH, get_key_variables
from cortex_worker.base.errors import ConfigError
from cortex_worker.base.templates import map_strings
from cortex_worker.base.text import Name
from cortex_worker.config.models import DEFAULT_MODEL_NAME
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.section import EnvVarName, Url
from cortex_worker.config.team import (
    ConfigKeyError,
    RawConfig,
    build_team_config,
    validate_config_data,
)
from cortex_worker.config.yaml_file import expand_variables, iter_validation_errors
from cortex_worker.llm.providers import find_endpoint_error, get_key_variable, get_provider
from cortex_worker.models.schedules import ScheduleName

_FORMAT_MESSAGES: dict[Any, str] = {
    Url: "Enter a URL that starts with http:// or https://",
    EnvVarName: "Enter the name of a variable, such as MY_API_KEY",
    Name: "Use up to 64 letters, digits, `_`, `.` and `-`, with no spaces",
    ScheduleName: "Use up to 64 letters, digits, `_` and `-`, with no spaces",
}
_MESSAGE_REWRITES = {
    "this key is required|String should have at least 1 character": "This is required",
    r"Input should be a valid integer.*": "Enter an integer",
    r"Input should be a valid number.*": "Enter a number, such as 0.5 or 1200",
    r"Input should be (.*)": r"It must be \1",
    r"Tuple should have at least (\d+) item.*": r"Add at least \1",
    r"Value error, (.*)": r"\1",
} | {
    re.escape(
        f"String should match pattern '{TypeAdapter(string_type).json_schema()['pattern']}'"
    ): replacement
    for string_type, replacement in _FORMAT_MESSAGES.items()
}


class ConfigIssue(NamedTuple):
    where: KeyPath
    message: str
    blocks: bool = True  # Whether the issue prevents saving.


def expand_config_variables(values: Any, variables: Mapping[str, str]) -> Any:
    """Expand variable references in `values`, except in strings that use an unset variable."""
    return map_strings(
        values,
        lambda text: (
            text if _find_unset_variable(text, variables) else expand_variables(text, variables)
        ),
    )


def _find_unset_variable(text: str, variables: Mapping[str, str]) -> str | None:
    try:
        expand_variables(text, variables)
    except KeyError as error:
        return str(error.args[0])
    return None


def find_config_issues(values: Any, path: Path, variables: Mapping[str, str]) -> list[ConfigIssue]:
    """Return the errors and warnings for the config `values`.

    An unset variable is only a warning, because it may be set where the config runs.
    """
    unset_variables = {
        key_path: name
        for key_path, text in iter_strings(values)
        if (name := _find_unset_variable(text, variables))
    }
    issues = [
        ConfigIssue(
            key_path,
            f"{name} is not set here. The config loads only where it is set.",
            blocks=False,
        )
        for key_path, name in unset_variables.items()
    ]
    try:
        raw_config = RawConfig(expand_config_variables(values, variables), path)
        issues += _find_missing_keys(validate_config_data(raw_config.data, path), values, variables)
        issues += _find_team_issues(raw_config)
    except ValidationError as error:
        issues += (
            ConfigIssue(
                tuple(segment for segment in key_path if segment != "[key]"),
                _rewrite_message(message),
            )
            for key_path, message in iter_validation_errors(error)
            if key_path not in unset_variables or message.startswith("unknown key")
        )
    return issues


def _find_team_issues(lead: RawConfig) -> list[ConfigIssue]:
    """Return team errors as warnings, because the fix may belong in another file."""
    try:
        build_team_config(lead)
    except ConfigError as error:
        if isinstance(error, ConfigKeyError) and error.path == lead.path:
            return [ConfigIssue(error.key_path, _rewrite_message(error.reason), blocks=False)]
        return [ConfigIssue(("agents",), str(error), blocks=False)]
    return []


def _find_missing_keys(
    config: CortexConfig, values: Any, variables: Mapping[str, str]
) -> list[ConfigIssue]:
    required_paths = {
        key_path
        for key_path, _ in iter_strings(values)
        if key_path[0] in ("llm_access", "tool_servers")
    }
    if config.history.encryption_enabled:
        required_paths.add(ENCRYPTION_KEY_PATH)
    key_variables, issues = get_key_variables(values), []
    for name, model in config.llm_access.models.items():
        model_path = (
            ("llm_access", DEFAULT_MODEL_NAME)
            if name == DEFAULT_MODEL_NAME
            else ("llm_access", "providers", name)
        )
        if error := find_endpoint_error(model, variables):
            issues.append(ConfigIssue((*model_path, error.field), error.message, blocks=False))
        if get_provider(model).needs_key and (variable := get_key_variable(model, variables)):
            key_variables[(*model_path, "api_key_env_var")] = variable
            required_paths.add((*model_path, "api_key_env_var"))
    return issues + [
        ConfigIssue(key_path, f"Work cannot run until {name} is set.", blocks=False)
        for key_path, name in key_variables.items()
        if key_path in required_paths and not variables.get(name)
    ]


def _rewrite_message(message: str) -> str:
    for pattern, replacement in _MESSAGE_REWRITES.items():
        if match := re.fullmatch(pattern, message, re.DOTALL):
            message = match.expand(replacement)
    return message[0].upper() + message[1:] + "." * (not message.endswith((".", "?", "/")))
