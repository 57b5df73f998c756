"""Moves secrets from a config's text into variables, or redacts them."""

import re
from collections.abc import Callable, Collection
from itertools import count
from typing import Any

from cortex_api.editor.key_isolation import MODEL_KEY_FIELD, MODEL_KEY_SUFFIX, get_default_variable
from cortex_api.editor.secret_detection import find_known_secrets, find_secret_span
from cortex_api.editor.values import KeyPath, get_value, is_env_var_field, iter_leaves, parse_values
from cortex_api.editor.variables import Variables, find_used_variables
from cortex_api.editor.yaml_patch import patch_yaml
from cortex_worker.config.redaction import REDACTED_PLACEHOLDER, SECRET_NAME_PATTERN
from cortex_worker.config.yaml_file import VARIABLE_REFERENCE
from cortex_worker.llm.providers import LITELLM_PROVIDERS, PROVIDERS

_PLACEHOLDER = "${CORTEX_HIDDEN}"
_GENERIC_SEGMENTS = (
    "llm_access",
    "providers",
    "tool_servers",
    "task_types",
    "headers",
    "env",
    "auth",
)


def extract_secrets(text: str, variables: Variables) -> str:
    """Replace each secret in `text` with a reference to a variable that is to be saved in .env."""
    known_secrets = find_known_secrets(variables.all)

    def replace_with_reference(values: Any, key_path: KeyPath, secret: str) -> str:
        if reference := VARIABLE_REFERENCE.fullmatch(secret):
            _, name, default = reference.groups()
            return (
                f"${{{name if variables.all.get(name) else variables.store_unique(default, name)}}}"
            )
        name = known_secrets.get(secret) or store_secret(variables, values, key_path, secret)
        return name if is_env_var_field(key_path) else f"${{{name}}}"

    return _replace_secrets(text, known_secrets, replace_with_reference)


def redact_secrets(text: str, variables: Variables) -> str:
    replaced_text = _replace_secrets(
        text, find_known_secrets(variables.all), lambda *_: _PLACEHOLDER
    )
    return replaced_text.replace(_PLACEHOLDER, REDACTED_PLACEHOLDER)


def _replace_secrets(
    text: str, known_secrets: Collection[str], get_replacement: Callable[[Any, KeyPath, str], str]
) -> str:
    values = parse_values(text)
    for key_path, _ in list(iter_leaves(values)):
        # Read the value again, because changing an anchor also changes its aliases.
        while _is_text(leaf := get_value(values, key_path)) and (
            span := find_secret_span(values, key_path, old_value := str(leaf), known_secrets)
        ):
            new_value = get_replacement(values, key_path, old_value[slice(*span)])
            if not is_env_var_field(key_path):
                new_value = old_value[: span[0]] + new_value + old_value[span[1] :]
            text = patch_yaml(text, key_path, new_value)
            values = parse_values(text)
    return text


def _is_text(leaf: object) -> bool:
    """Return whether `leaf` is a string or a long integer, since a password may be all digits."""
    return isinstance(leaf, str) or (isinstance(leaf, int) and len(str(leaf)) > len("False"))


def store_secret(variables: Variables, values: Any, key_path: KeyPath, secret: str) -> str:
    """Store `secret` in `variables` and return its variable's name.

    No other field or provider reads that variable for a different secret.
    """
    is_model_key = key_path[0] == "llm_access" and key_path[-1] in (MODEL_KEY_FIELD, "api_key")
    if is_model_key and (default := get_default_variable(values, key_path[:-1])):
        return variables.store_unique(secret, default)
    stem = build_variable_name((*key_path[:-1], MODEL_KEY_SUFFIX) if is_model_key else key_path)
    providers = (LITELLM_PROVIDERS | PROVIDERS).values()
    reserved = {name for provider in providers for name in provider.key_variables}
    # A variable that is unset here may be set where the config runs.
    reserved |= {name for name in find_used_variables(values) if name not in variables.all}
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    unreserved = (name for name in names if name not in reserved)
    name = next(name for name in unreserved if variables.all.get(name, secret) == secret)
    return variables.store_unique(secret, name)


def build_variable_name(key_path: KeyPath) -> str:
    segments = (
        segment
        for segment in key_path
        if isinstance(segment, str) and segment not in _GENERIC_SEGMENTS
    )
    name = (
        re.sub(r"[^A-Z0-9]+", "_", "_".join(segments).upper()).removesuffix("_ENV_VAR").strip("_")
    )
    # Log redaction selects variables by name, so the name must match SECRET_NAME.
    name = name if SECRET_NAME_PATTERN.search(name) else f"{name}_SECRET"
    return f"_{name}" if name[0].isdigit() or name.startswith("CORTEX_") else name
