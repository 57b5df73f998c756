"""The in-memory draft of cortex.yaml. Its text never contains a secret."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, Field, JsonValue, StrictInt, StrictStr

from cortex_api.editor.immutable_keys import Locks, compute_locks
from cortex_api.editor.key_isolation import (
    MODEL_KEY_FIELD,
    find_shared_default_keys,
    is_key_of_previous_host,
    needs_new_variable,
)
from cortex_api.editor.secret_detection import has_secret_in_key
from cortex_api.editor.secret_extraction import extract_secrets, store_secret
from cortex_api.editor.validation import ConfigIssue, find_config_issues
from cortex_api.editor.values import (
    KeyPath,
    copy_with_value,
    format_key_path,
    get_children,
    get_value,
    is_env_var_field,
    parse_values,
    to_json_value,
)
from cortex_api.editor.variables import (
    ENCRYPTION_KEY_PATH,
    ENV_FILE,
    Variables,
    find_used_variables,
    get_key_variables,
    replace_file,
)
from cortex_api.editor.yaml_patch import patch_yaml
from cortex_worker.base.errors import Conflict, InvalidRequest, TooLarge
from cortex_worker.config.redaction import Redactor, build_redactor, find_secrets
from cortex_worker.config.yaml_file import MAX_BYTES, parse_yaml, read_file
from cortex_worker.db.columns import Cipher

_PathSegment = (
    Annotated[StrictInt, Field(ge=0)] | Annotated[StrictStr, Field(min_length=1, max_length=200)]
)
ValidatedKeyPath = Annotated[tuple[_PathSegment, ...], Field(max_length=32)]


class DraftEdit(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    where: ValidatedKeyPath = Field(min_length=1)
    value: JsonValue  # Null removes the key, and any parent sections that become empty.
    # Number of parent levels, from the root, that are kept even if empty.
    keep: int = Field(default=0, ge=0)


class _DefaultKey(NamedTuple):
    """A model's unsaved key, which was stored in its provider's default variable."""

    provider: str
    variable: str
    value: str


class Draft:
    text: str
    saved_text: str  # The text on disk, including any secrets.
    _content: bytes
    _encoding: str
    _base_text: str  # The text before any edit.

    def __init__(self, path: Path, starter_text: str, environment: Mapping[str, str]) -> None:
        """Load `path`, or `starter_text` if it is missing. Raise ConfigError for invalid YAML."""
        self.path, self._starter_text, self.variables = path, starter_text, Variables(environment)
        # Incremented on each change, so that only the displayed version can be saved.
        self.version = 0
        self.notice = ""
        # Each edit with its `_get_edit_context` result from before it was applied.
        self._edits: list[tuple[DraftEdit, Any]] = []
        self._default_keys: dict[KeyPath, _DefaultKey] = {}  # By model, oldest first.
        self._reset_to_content(self._read_content())
        if self.saved_text and self.text != self.saved_text:
            self.notice = f"{path.name} contains a secret. Saving will move it to {ENV_FILE}."

    @property
    def values(self) -> dict[str, Any]:
        return parse_values(self.text)

    @property
    def issues(self) -> list[ConfigIssue]:
        values, variables = self.values, self.variables.all
        return find_config_issues(values, self.path, variables) + find_shared_default_keys(
            values, variables
        )

    @property
    def locks(self) -> Locks:
        return compute_locks(
            parse_values(self.saved_text) if self.saved_text else {},
            self.path,
            self.variables.current,
        )

    @property
    def new_variables(self) -> list[str]:
        return [name for name in find_used_variables(self.values) if name in self.variables.new]

    @property
    def is_changed(self) -> bool:
        return self.text != self.saved_text or bool(self.new_variables)

    @property
    def redact(self) -> Redactor:
        variables = self.variables.all
        keys = (variables.get(name, "") for name in get_key_variables(self.values).values())
        return build_redactor([*find_secrets(variables), *keys])

    def reload_if_changed(self) -> None:
        """Reload the file if it changed on disk, and replay the edits that do not conflict."""
        self.variables.read_env_file()
        if (content := self._read_content()) == self._content:
            return
        if not content:  # The file was deleted, so the draft is the only copy.
            self._content, self.saved_text, self._starter_text = content, "", self._base_text
            self.version += 1
            return
        edits = self._edits
        self._reset_to_content(content)
        conflicting_paths = {
            format_key_path(edit.where): None
            for edit, original_context in edits
            if not self._replay_edit(edit, original_context)
        }
        self.notice = f"{self.path.name} changed on disk, and was reloaded."
        if conflicting_paths:
            path_list = ", ".join(f"`{key_path}`" for key_path in conflicting_paths)
            self.notice += f" It conflicts with your changes to {path_list}, so those were dropped."
        elif edits:
            self.notice += " Your changes have been kept."

    def apply_edit(self, edit: DraftEdit) -> None:
        key_path, before = edit.where, self.values
        if isinstance(key_path[0], int):
            raise InvalidRequest("The top level of the config is a mapping, not a list.")
        if edit.value is not None and has_secret_in_key(copy_with_value({}, key_path, edit.value)):
            raise InvalidRequest(
                "That name looks like a secret. Enter the name and value separately."
            )
        text = patch_yaml(self.text, key_path, edit.value)
        for depth in range(len(key_path) - 1, edit.keep, -1):
            if edit.value is None and get_value(parse_values(text), key_path[:depth]) in ({}, []):
                text = patch_yaml(text, key_path[:depth], None)
        if len(text.encode(self._encoding)) > MAX_BYTES:
            raise TooLarge(f"The file would be over the limit of {MAX_BYTES:,} bytes.")
        text = extract_secrets(text, self.variables)
        after = parse_values(text)
        self._require_unlocked(after)
        is_undone = after == parse_values(self._base_text)
        # Reverting to the base text also restores comments that the edits removed.
        self.text = self._base_text if is_undone else text
        self._edits.append((edit, _get_edit_context(before, edit.where)))
        self.version += 1
        if key_path[0] == "llm_access" and key_path[-1] in ("base_url", "provider"):
            self._reassign_key(before, key_path[:-1])

    def _reassign_key(self, before: Any, model_path: KeyPath) -> None:
        """Reassign the API key of the model at `model_path` after its host changes.

        This is needed because the form asks for a model's key before its `base_url`.
        """
        key_field = (*model_path, MODEL_KEY_FIELD)
        if is_key_of_previous_host(before, self.values, model_path):
            self.apply_edit(DraftEdit(where=key_field, value=None))
        key, section = (
            self._default_keys.get(model_path),
            get_children(get_value(self.values, model_path)),
        )
        if not key or section.get(MODEL_KEY_FIELD) or not section.get("base_url"):
            return
        if section.get("provider") == key.provider:
            del self._default_keys[model_path]
            self.variables.new.pop(key.variable, None)
            # `key` may have overwritten one of these.
            for other_key in self._default_keys.values():
                self.variables.new[other_key.variable] = other_key.value
            self.set_key(key_field, key.value)

    def set_variable(self, name: str, value: str) -> None:
        if name not in find_used_variables(self.values):
            raise InvalidRequest(f"The config does not use a variable named {name}.")
        self._require_unlocked(self.values, name)
        if name == get_key_variables(self.values).get(ENCRYPTION_KEY_PATH):
            Cipher([key.strip() for key in value.split(",")])
        self.variables.set(name, value)
        self.version += 1

    def set_key(self, key_path: KeyPath, value: str) -> None:
        """Store the key for the `…_env_var` at `key_path` in a variable that no other host gets."""
        if not is_env_var_field(key_path):
            raise InvalidRequest(f"`{format_key_path(key_path)}` does not name a variable.")
        values = self.values
        if needs_new_variable(values, key_path):
            self.apply_edit(
                DraftEdit(
                    where=key_path, value=store_secret(self.variables, values, key_path, value)
                )
            )
            return
        self.set_variable(variable := get_key_variables(values)[key_path], value)
        if key_path[-1] == MODEL_KEY_FIELD and not get_value(values, key_path):
            model_path = key_path[:-1]
            self._default_keys.pop(model_path, None)
            provider = get_value(values, (*model_path, "provider"))
            self._default_keys[model_path] = _DefaultKey(provider, variable, value)

    def discard(self) -> None:
        self.variables.new, self._default_keys = {}, {}
        self._reset_to_content(self._content)

    def save(self) -> None:
        if issues := [issue for issue in self.issues if issue.blocks]:
            raise InvalidRequest(f"`{format_key_path(issues[0].where)}`: {issues[0].message}")
        # Sessions may have been stored since the edits.
        self._require_unlocked(self.values, *self.new_variables)
        # Save .env first, so that the config never references a missing variable.
        if names := self.new_variables:
            self.variables.save_env_file(names)
        self._default_keys = {}
        content = self.text.encode(self._encoding)
        if content != self._content:
            replace_file(self.path, content)
        self._reset_to_content(content)

    def _read_content(self) -> bytes:
        return read_file(self.path) if self.path.exists() else b""

    def _reset_to_content(self, content: bytes) -> None:
        if content:
            parse_yaml(content, self.path, None)
        encoding = yaml.reader.Reader(content).encoding or "utf-8"
        saved_text = content.decode(encoding)
        self.text = self._base_text = extract_secrets(
            saved_text or self._starter_text, self.variables
        )
        self._content, self._encoding, self.saved_text, self._edits = (
            content,
            encoding,
            saved_text,
            [],
        )
        self.version += 1

    def _replay_edit(self, edit: DraftEdit, original_context: Any) -> bool:
        if _get_edit_context(self.values, edit.where) != original_context:
            return bool(to_json_value(get_value(self.values, edit.where)) == edit.value)
        try:
            self.apply_edit(edit)
        except InvalidRequest, Conflict:
            return False
        return True

    def _require_unlocked(self, values: Any, *variables: str) -> None:
        locks, base_values = self.locks, parse_values(self._base_text)
        for key_path, reason in locks.keys.items():
            if get_value(values, key_path) != get_value(base_values, key_path):
                raise Conflict(f"`{format_key_path(key_path)}` is locked. {reason}", code="locked")
        for name in locks.variables.keys() & set(variables):
            raise Conflict(f"{name} is locked. {locks.variables[name]}", code="locked")


def _get_edit_context(values: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path` and the names of the list items along the path.

    The names detect when an index refers to a different item after a reload.
    """
    item_paths = (
        key_path[: depth + 1] for depth, segment in enumerate(key_path) if isinstance(segment, int)
    )
    return to_json_value(
        [
            get_value(values, key_path),
            *(get_value(values, (*item_path, "name")) for item_path in item_paths),
        ]
    )
