"""Loads `agent.skills`: directories of instructions and files, in the agentskills.io format."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
)

from cortex_worker.base.errors import ConfigError
from cortex_worker.base.text import replace_lone_surrogates, suggest_name
from cortex_worker.config import yaml_file
from cortex_worker.config.section import build_field_error

READ_SKILL, SKILL_FILE = "read_skill", "SKILL.md"
MAX_FILES, MAX_BYTES = 1000, 20 * 2**20
_IGNORED_DIRECTORIES = ("__pycache__", "node_modules")


class _FrontMatter(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """A lenient parser, as the format requires: other products add keys and exceed its limits."""

    name: str = Field(min_length=1)
    description: str = Field(min_length=1, max_length=4000)
    compatibility: str | None = None
    allowed_tools: str | list[str] | None = Field(default=None, alias="allowed-tools")


@dataclass(frozen=True)
class Skill:
    reference: str  # The name or path as written in the config.
    directory: Path
    front_matter: _FrontMatter
    body: str
    # Relative to `directory`. No other file is ever read or published.
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def description(self) -> str:
        return replace_lone_surrogates(" ".join(self.front_matter.description.split()))

    def read_file(self, path: str) -> bytes:
        """Return the content of the file at `path`, or raise ValueError.

        The file is validated again, because it may have changed since start-up.
        """
        if path not in self.files:
            raise ValueError(f"The skill has no file '{path}'; {suggest_name(path, self.files)}")
        file = self.directory / path
        if not _is_skill_file(file, self.directory) or file.stat().st_size > MAX_BYTES:
            raise ValueError(f"The file '{path}' is no longer part of the skill.")
        try:
            return file.read_bytes()
        except OSError as error:
            raise ValueError(f"The file '{path}' cannot be read: {error.strerror}.") from None

    def compute_digest(self) -> str:
        file_digests = (
            hashlib.sha256(self.read_file(path)).hexdigest() + path for path in self.files
        )
        return hashlib.sha256("".join(file_digests).encode()).hexdigest()


def _load_skill(reference: object, info: ValidationInfo) -> Skill:
    if isinstance(reference, Skill):
        return reference
    if not isinstance(reference, str | int | Path) or not str(reference):
        raise build_field_error("expected a skill's name or its path")
    context = info.context or {}
    config_directory = context.get("folder") or Path.cwd()
    try:
        directory = _find_skill_directory(
            str(reference), config_directory, context.get("root") or config_directory
        )
        if config_directory.resolve().is_relative_to(directory.resolve()):
            raise build_field_error(
                "a skill's directory must not contain the config, because tasks can read all of it"
            )
        front_matter, body = yaml_file.read_markdown_model(directory / SKILL_FILE, _FrontMatter)
        return Skill(str(reference), directory, front_matter, body, _list_files(directory))
    except (ConfigError, OSError) as error:
        raise build_field_error(str(error)) from None


def _find_skill_directory(reference: str, config_directory: Path, root_directory: Path) -> Path:
    if "/" in reference or reference.startswith((".", "~")):
        path = Path(os.path.normpath(config_directory / os.path.expanduser(reference)))  # noqa: PTH111
        directory = path.parent if path.name == SKILL_FILE else path
        if not (directory / SKILL_FILE).is_file():
            raise build_field_error(f"there is no {directory / SKILL_FILE}")
        return directory
    parent_directories = (
        directory
        for directory in config_directory.parents
        if directory.is_relative_to(root_directory)
    )
    search_directories = [
        directory / "skills" for directory in (config_directory, *parent_directories)
    ]
    for search_directory in search_directories:
        if (search_directory / reference / SKILL_FILE).is_file():
            return search_directory / reference
    known_names = sorted(
        {
            file.parent.name
            for search_directory in search_directories
            for file in search_directory.glob(f"*/{SKILL_FILE}")
        }
    )
    hint = f"; {suggest_name(reference, known_names)}" if known_names else ""
    raise build_field_error(f"there is no skills/{reference}/{SKILL_FILE}{hint}")


def _list_files(directory: Path) -> tuple[str, ...]:
    files = list(islice(_walk_files(directory), MAX_FILES + 1))
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise build_field_error(
            f"{directory} is over the limit of {MAX_FILES:,} files and {MAX_BYTES >> 20} MiB"
        )
    if directory / SKILL_FILE not in files:
        raise build_field_error(
            f"{directory / SKILL_FILE} is a symlink to a file outside its directory. "
            "Symlink the directory instead"
        )
    return tuple(
        sorted(replace_lone_surrogates(file.relative_to(directory).as_posix()) for file in files)
    )


def _walk_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = filter(_is_visible, subdirectories)
        files = (Path(parent, name) for name in filter(_is_visible, names))
        yield from (file for file in files if _is_skill_file(file, directory))


def _is_skill_file(file: Path, directory: Path) -> bool:
    """Return whether `file` is a visible file in `directory`, after resolving symlinks."""
    if not file.is_file():
        return False
    file, directory = file.resolve(), directory.resolve()
    return file.is_relative_to(directory) and all(
        map(_is_visible, file.relative_to(directory).parts)
    )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _IGNORED_DIRECTORIES


def _validate_unique_names(skills: tuple[Skill, ...]) -> tuple[Skill, ...]:
    names = [skill.name for skill in skills]
    for index, name in enumerate(names):
        if names.index(name) < index:
            raise build_field_error(f"another skill is also named '{name}'", index)
    return skills


_SkillReference = Annotated[
    Skill,
    PlainValidator(_load_skill),
    PlainSerializer(lambda skill: skill.reference, return_type=str),
    WithJsonSchema({"type": "string"}),
]
Skills = Annotated[
    tuple[_SkillReference, ...], Field(max_length=200), AfterValidator(_validate_unique_names)
]
