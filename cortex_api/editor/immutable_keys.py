"""Config keys that must not change once work is stored, or that work could not be found or read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from cortex_api.editor.validation import expand_config_variables
from cortex_api.editor.values import KeyPath, get_value
from cortex_api.editor.variables import ENCRYPTION_KEY_PATH, find_references, get_key_variables
from cortex_worker.config.installation import STORAGE_DIRECTORY
from cortex_worker.config.settings import SQLITE_FILE, Settings

_SETTINGS_VARIABLES = [f"CORTEX_{name.upper()}" for name in Settings.model_fields]


class Locks(NamedTuple):
    """The keys and variables that must not change, each with its reason."""

    keys: dict[KeyPath, str]
    variables: dict[str, str]


def compute_locks(values: Any, config_path: Path, variables: Mapping[str, str]) -> Locks:
    """Return the locks for the saved config `values`, which may be invalid in other keys."""
    keys: dict[KeyPath, str] = {}
    expanded_values = expand_config_variables(values, variables)
    is_fleet = bool(variables.get("CORTEX_DATABASE_URL"))
    database = None if is_fleet else _find_sqlite_file(expanded_values, config_path, variables)
    if values and database:
        reason = f"Work is stored in {database}, and would no longer be found."
        key_paths = (("storage", "base_path"), ("sqlite", "path"), ("sqlite", "enabled"))
        keys |= dict.fromkeys(key_paths, reason)
    if values and (database or is_fleet):
        if get_value(values, ("agent", "name")):
            keys["agent", "name"] = "Stored work and the ledger identify the agent by this name."
        if _is_enabled(get_value(expanded_values, ("history", "encryption_enabled"))):
            reason = "Stored work is encrypted with this key, and cannot be read without it."
            keys |= dict.fromkeys((("history", "encryption_enabled"), ENCRYPTION_KEY_PATH), reason)
    key_variables = get_key_variables(values)
    locked_variables = {
        name: reason
        for key_path, reason in keys.items()
        for name in (*find_references(get_value(values, key_path)), key_variables.get(key_path, ""))
        # An encryption key that is missing may be set again.
        if variables.get(name) or name != key_variables.get(key_path, "")
    }
    return Locks(
        keys,
        dict.fromkeys(_SETTINGS_VARIABLES, "It determines where work runs and is stored.")
        | locked_variables,
    )


def _find_sqlite_file(
    expanded_values: Any, config_path: Path, variables: Mapping[str, str]
) -> Path | None:
    if storage_path := variables.get("CORTEX_STORAGE_PATH"):
        file = Path(storage_path, SQLITE_FILE)
    else:
        storage_directory = (
            get_value(expanded_values, ("storage", "base_path")) or STORAGE_DIRECTORY
        )
        sqlite_path = get_value(expanded_values, ("sqlite", "path")) or Path(
            str(storage_directory), SQLITE_FILE
        )
        file = config_path.resolve().parent / Path(str(sqlite_path)).expanduser()
    return file if file.is_file() else None


def _is_enabled(value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False
