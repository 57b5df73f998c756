"""The variables that a config can use: from the environment, from .env, and not yet saved."""

import errno
import io
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal

from dotenv.main import resolve_variables
from dotenv.parser import parse_stream

from cortex_api.editor.values import (
    KeyPath,
    get_children,
    get_value,
    is_env_var_field,
    iter_strings,
)
from cortex_api.editor.yaml_patch import detect_newline
from cortex_worker.base.atomic_write import replace_atomically
from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.config.installation import History, Webhooks
from cortex_worker.config.models import ModelConfig
from cortex_worker.config.yaml_file import VARIABLE_REFERENCE
from cortex_worker.llm.providers import get_key_variable, get_provider


def replace_file(path: Path, content: bytes, private: bool = False) -> None:
    try:
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path, private) as temporary_path:
            temporary_path.write_bytes(content)
    except OSError as error:
        raise Conflict(f"{path} was not saved: {error.strerror}.", code="not_saved") from None


VariableSource = Literal["environment", "new", "file", "unset"]
ENV_FILE = Path(".env")  # In the working directory, where every command loads it from.
ENCRYPTION_KEY_PATH = ("history", "encryption_key_env_var")
_BOM = "\ufeff"


class Variables:
    def __init__(self, inherited: Mapping[str, str]) -> None:
        self._inherited = inherited
        self.new: dict[str, str] = {}
        self.read_env_file()

    def read_env_file(self) -> None:
        try:
            self._text = ENV_FILE.read_bytes().decode() if ENV_FILE.is_file() else ""
        except OSError, ValueError:
            raise Conflict(f"{ENV_FILE}:1: it must be readable UTF-8 text.") from None
        bindings = parse_stream(io.StringIO(self._text.removeprefix(_BOM), newline=None))
        stored = resolve_variables(
            ((binding.key, binding.value) for binding in bindings if binding.key), False
        )
        self._stored = {name: value for name, value in stored.items() if value is not None}

    @property
    def current(self) -> dict[str, str]:
        return {**self._stored, **self._inherited}

    @property
    def all(self) -> dict[str, str]:
        """The variables that a command will see after the new ones are saved."""
        return {**self._stored, **self.new, **self._inherited}

    def get_source(self, name: str) -> VariableSource:
        if name in self._inherited:
            return "environment"
        return "new" if name in self.new else "file" if self._stored.get(name) else "unset"

    def set(self, name: str, value: str) -> None:
        if name in self._inherited:
            raise InvalidRequest(f"{name} is set in the environment, which overrides {ENV_FILE}.")
        # dotenv expands references even inside quotes.
        if re.search(r"\$\{[^}]*\}|\0", value):
            raise InvalidRequest(f"{ENV_FILE} cannot store a value with `${{…}}` or a NUL in it.")
        self.new[name] = value

    def store_unique(self, value: str, name: str) -> str:
        """Store `value` and return its variable's name.

        That is `name`, with a numeric suffix if `name` already has a different value.
        """
        names = (name if number == 1 else f"{name}_{number}" for number in count(1))
        name = next(candidate for candidate in names if self.all.get(candidate, value) == value)
        if name not in self.all:
            self.set(name, value)
        return name

    def save_env_file(self, names: Collection[str]) -> None:
        """Write the variables `names` to .env, leaving every other line unchanged."""
        body, newline = self._text.removeprefix(_BOM), detect_newline(self._text)
        lines, unwritten_names = [], dict.fromkeys(names)
        for binding in parse_stream(io.StringIO(body, newline="")):
            line = binding.original.string
            if binding.key and binding.key in names:
                prefix = re.findall(r"\A\s*(?:export\s+)?", line)[0]
                comment = re.search(r"""\s+#[^'"\r\n]*(?=[\r\n]*\Z)""", line)
                line = (
                    f"{prefix}{self._format_line(binding.key)}"
                    f"{comment[0] if comment else ''}{newline}"
                )
                unwritten_names.pop(binding.key, None)
            lines.append(line)
        if lines and not lines[-1].endswith(("\r", "\n")):
            lines.append(newline)
        lines += (self._format_line(name) + newline for name in unwritten_names)
        bom = _BOM * self._text.startswith(_BOM)
        replace_file(ENV_FILE, (bom + "".join(lines)).encode(), private=True)
        self.new = {}
        self.read_env_file()

    def _format_line(self, name: str) -> str:
        """Return the `NAME=value` line for `name`.

        The value is unquoted if possible, because `docker run --env-file` treats quotes as part of
        it.
        """
        value = self.new[name]
        if re.fullmatch(r"[\w.,:/+=@%-]+", value, re.ASCII):
            return f"{name}={value}"
        escaped = value.replace("\\", "\\\\").replace("'", "\\'")
        return f"{name}='{escaped}'"


def is_env_file_unignored() -> bool:
    command = ["git", "check-ignore", "--quiet", str(ENV_FILE)]
    return (
        bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 1
    )


def find_references(text: object) -> list[str]:
    return [name for escaped, name, _ in VARIABLE_REFERENCE.findall(str(text)) if not escaped]


def get_key_variables(values: Any) -> dict[KeyPath, str]:
    """Map the key path of each `…_env_var` field to its variable's name, including defaults."""
    key_variables: dict[KeyPath, str] = {
        ENCRYPTION_KEY_PATH: History().encryption_key_env_var,
        ("webhooks", "secret_env_var"): Webhooks().secret_env_var,
    }
    for key_path in _iter_model_paths(values):
        if default_variable := get_provider_key_variable(values, key_path):
            key_variables[(*key_path, "api_key_env_var")] = default_variable
    key_variables |= {
        key_path: text for key_path, text in iter_strings(values) if is_env_var_field(key_path)
    }
    return {
        key_path: name
        for key_path, name in key_variables.items()
        if name.isascii() and name.isidentifier()
    }


def get_provider_key_variable(values: Any, model_path: KeyPath) -> str | None:
    provider = str(get_value(values, (*model_path, "provider")) or "").lower()
    base_url = str(get_value(values, (*model_path, "base_url")) or "")
    config = ModelConfig.model_construct(provider=provider, model="", base_url=base_url)
    if not provider or get_provider(config).auth in ("aws", "oauth"):  # These need no API key.
        return None
    return get_key_variable(config, {})


def _iter_model_paths(values: Any) -> Iterator[KeyPath]:
    yield "llm_access", "default"
    for name in get_children(get_value(values, ("llm_access", "providers"))):
        yield "llm_access", "providers", name


def find_used_variables(values: Any) -> list[str]:
    referenced_names = (name for _, text in iter_strings(values) for name in find_references(text))
    return sorted({*get_key_variables(values).values(), *referenced_names})
