"""Selects the files and requirements of an agent's Docker image or wheel."""

import json
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import click
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import is_object_reference
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.skills import Skill
from cortex_worker.config.team import AGENT_FILE_NAMES
from cortex_worker.runtime import Runtime

DISTRIBUTION_NAME = "cortex-worker"


def build_requirements(specifiers: Sequence[str]) -> list[str]:
    """Return `specifiers`, plus this installation of Cortex Worker unless they include it."""
    try:
        parsed_requirements = [Requirement(requirement.strip()) for requirement in specifiers]
    except InvalidRequirement as error:
        raise ConfigError(f"--requires: {error}") from None
    if any(
        canonicalize_name(requirement.name) == DISTRIBUTION_NAME
        for requirement in parsed_requirements
    ):
        return [*map(str, parsed_requirements)]
    if not (own_requirement := _get_own_requirement()):
        click.echo(
            f"{DISTRIBUTION_NAME} was installed from a local path, so the wheel cannot fetch it. "
            f"Install it with the wheel, or use --requires '{DISTRIBUTION_NAME} @ git+https://…'.",
            err=True,
        )
    return [*filter(None, [own_requirement]), *map(str, parsed_requirements)]


def _get_own_requirement() -> str | None:
    """Return a requirement for this installation's origin, or None if that is a local path.

    The bare name is used only if the package came from an index, because an index may have an
    unrelated package of that name.
    """
    installed = distribution(DISTRIBUTION_NAME)
    if not (direct_url_json := installed.read_text("direct_url.json")):
        return f"{DISTRIBUTION_NAME}~={installed.version}"
    origin = json.loads(direct_url_json)  # PEP 610 format, which has no password.
    if (url := origin["url"]).startswith("file:"):
        return None
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{DISTRIBUTION_NAME} @ {url}{fragment}"


def collect_agent_files(
    runtime: Runtime, path: Path | None, include: tuple[str, ...]
) -> tuple[str, list[str]]:
    """Return the config's file name and the relative paths of the files to publish.

    Files are selected by an allowlist, so that no API key is published by accident.
    """
    source, config_directory = path or runtime.settings.config, runtime.config.directory
    files = {
        file
        for pattern in ("*.py", *include)
        for file in config_directory.glob(pattern)
        if file.is_file()
    }
    for agent in runtime.config.agent_configs:
        files.update(
            file
            for skill in agent.agent.skills
            for file in _list_skill_files(skill, config_directory)
        )
    for member in (
        config for config in runtime.config.team.values() if config.directory != config_directory
    ):
        files.update(_list_member_files(member, config_directory))
    names = sorted(
        {
            *(str(file.relative_to(config_directory)) for file in files),
            *[source.name] * (not is_object_reference(source)),
        }
    )
    click.echo(f"With: {', '.join(names)}", err=True)
    return source.name, names


def _list_member_files(member: CortexConfig, config_directory: Path) -> list[Path]:
    if not member.directory.is_relative_to(config_directory):
        raise ConfigError(
            f"The agent '{member.agent.name}' would not be found once it is published. "
            f"Move its directory into {config_directory}."
        )
    definition_files = (
        file for file in member.directory.iterdir() if file.name.lower() in AGENT_FILE_NAMES
    )
    return [*definition_files, *member.directory.glob("*.py"), *member.directory.glob("tools/*.py")]


def _list_skill_files(skill: Skill, config_directory: Path) -> list[Path]:
    is_inside = all(
        directory.is_relative_to(config_directory)
        for directory in (skill.directory, skill.directory.resolve())
    )
    if not is_inside or skill.reference.startswith(("/", "~")):
        raise ConfigError(
            f"The skill '{skill.reference}' would not be found once it is published. "
            f"Copy it to {config_directory / 'skills'}, and refer to it by name only."
        )
    return [skill.directory / path for path in skill.files]
