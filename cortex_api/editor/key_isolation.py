"""Keeps a key that is entered for one host out of every variable that another host receives."""

import re
from collections.abc import Mapping
from typing import Any

from cortex_api.editor.validation import ConfigIssue
from cortex_api.editor.values import KeyPath, format_key_path, get_value
from cortex_api.editor.variables import get_key_variables, get_provider_key_variable

MODEL_KEY_FIELD = "api_key_env_var"
# Suffix of generated variable names, so that they never equal a vendor's default.
MODEL_KEY_SUFFIX = "_MODEL_API_KEY"
_AUTHORITY = re.compile(r"[^/]*//(?:[^/]*@)?([^/?#]*)")


def get_host(values: Any, key_field: KeyPath) -> str | None:
    """Return the host and port that receive the key, or the provider name if there is no URL."""
    section = key_field[:-2] if key_field[-2:-1] == ("auth",) else key_field[:-1]
    for name in ("base_url", "url", "provider"):
        if text := str(get_value(values, (*section, name)) or "").lower():
            return match[1] if (match := _AUTHORITY.match(text)) else text
    return None


def find_other_recipient(values: Any, key_field: KeyPath, variable: str | None) -> KeyPath | None:
    """Return another `…_env_var` field that sends `variable` to a different host, if any."""
    host = get_host(values, key_field)
    for other_field, name in get_key_variables(values).items():
        if host and name == variable and get_host(values, other_field) not in (None, host):
            return other_field
    return None


def has_vendor_host(values: Any, model_path: KeyPath) -> bool:
    provider = str(get_value(values, (*model_path, "provider"))).lower()
    return provider != "local" and not get_value(values, (*model_path, "base_url"))


def get_default_variable(values: Any, model_path: KeyPath) -> str | None:
    """Return the provider's default variable, if the key of `model_path` may be stored in it."""
    variable = (
        get_provider_key_variable(values, model_path)
        if has_vendor_host(values, model_path)
        else None
    )
    return (
        None if find_other_recipient(values, (*model_path, MODEL_KEY_FIELD), variable) else variable
    )


def needs_new_variable(values: Any, key_field: KeyPath) -> bool:
    """Return whether a key entered at `key_field` must not be stored in its current variable."""
    if key_field[-1] == MODEL_KEY_FIELD and not get_value(values, key_field):
        return get_default_variable(values, key_field[:-1]) is None
    variable = get_key_variables(values).get(key_field)
    return variable is None or find_other_recipient(values, key_field, variable) is not None


def is_key_of_previous_host(before: Any, after: Any, model_path: KeyPath) -> bool:
    """Return whether an edit would send another host's key to the model's vendor."""
    key_field = (*model_path, MODEL_KEY_FIELD)
    variable = str(get_value(after, key_field))
    return (
        MODEL_KEY_SUFFIX in variable
        and variable == get_value(before, key_field)
        and has_vendor_host(after, model_path)
        and get_host(before, key_field) != get_host(after, key_field)
    )


def find_shared_default_keys(values: Any, variables: Mapping[str, str]) -> list[ConfigIssue]:
    """Return a warning for each model that gets another host's key from a default variable."""
    return [
        ConfigIssue(
            key_field,
            f"{variable} is sent to this model's host and to that of "
            f"`{format_key_path(other_field[:-1])}`. "
            "Paste each model's key, to give it a variable of its own.",
            blocks=False,
        )
        for key_field, variable in get_key_variables(values).items()
        if variables.get(variable)
        and not get_value(values, key_field)
        and (other_field := find_other_recipient(values, key_field, variable))
    ]
