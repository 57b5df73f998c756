"""Reads agent configs from cortex.yaml or AGENTS.md, and combines them into a team.

The agent of the main config is the lead, and the members inherit from its config.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from cortex_worker.base.errors import ConfigError, InvalidPlan
from cortex_worker.base.text import suggest_name
from cortex_worker.config import yaml_file
from cortex_worker.config.agent import Agent
from cortex_worker.config.models import set_default_model
from cortex_worker.config.schema import DEFAULT_TASK_TYPE, CortexConfig
from cortex_worker.config.task_types import TaskType
from cortex_worker.config.yaml_file import (
    format_key_error,
    iter_validation_errors,
    parse_yaml,
    read_file,
)
from cortex_worker.models.identity import build_agent_id
from cortex_worker.models.plan import compute_waves

KeyPath = tuple[str | int, ...]
# An AGENTS.md may give these keys as comma-separated text.
_LIST_KEYS = ("tools", "skills", "handoffs", "tool_servers")


class ConfigKeyError(ConfigError):
    """A config error at one key of one file."""

    def __init__(self, raw_config: RawConfig, key_path: KeyPath, reason: str) -> None:
        super().__init__(format_key_error(raw_config.node, raw_config.path, key_path, reason))
        self.path, self.key_path, self.reason = raw_config.path, key_path, reason


class RawConfig(NamedTuple):
    """An agent's config data before validation, with its source location."""

    data: dict[str, Any]
    path: Path
    node: yaml.Node | None = None  # Provides the line numbers of the keys.
    model: str | None = None  # The `model` key of an AGENTS.md.

    def validate_config(self, root_directory: Path | None = None) -> CortexConfig:
        try:
            return validate_config_data(self.data, self.path, root_directory)
        except ValidationError as error:
            messages = (
                str(self.build_error(message, *key_path))
                for key_path, message in iter_validation_errors(error)
            )
            raise ConfigError("\n".join(messages)) from None

    def build_error(self, message: str, *key_path: str | int) -> ConfigError:
        """Build an error for `key_path`, which follows the layout of cortex.yaml."""
        if is_markdown(self.path):
            key_path, message = (
                _flatten_key_path(key_path),
                message.replace("llm_access.default`", "model`"),
            )
        return ConfigKeyError(self, key_path, message)

    def apply_model_override(self) -> None:
        if self.model:
            set_default_model(self.data, self.model, str(self.build_error("the value", "model")))


def validate_config_data(
    data: dict[str, Any], path: Path, root_directory: Path | None = None
) -> CortexConfig:
    directory = path.resolve().parent
    return CortexConfig.model_validate(
        data, context={"folder": directory, "root": root_directory or directory}
    )


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md"


def read_agent_config(path: Path) -> RawConfig:
    if is_markdown(path):
        return _read_markdown_config(path)
    node, data = parse_yaml(read_file(path), path, os.environ)
    return RawConfig(data, path, node)


def _read_markdown_config(path: Path) -> RawConfig:
    """Convert an AGENTS.md to cortex.yaml's layout, with one task whose output is the answer."""
    node, front_matter, body = yaml_file.split_front_matter(path, os.environ)
    agent_defaults = {"name": path.resolve().parent.name, "instructions": body}
    agent_keys: dict[str, Any] = agent_defaults | {"execution_mode": "static", "synthesise": False}
    task_keys: dict[str, Any] = {
        "name": DEFAULT_TASK_TYPE.name,
        "description": "Answer the request.",
    }
    model = (
        None
        if (raw_model := front_matter.pop("model", None)) in (None, "inherit")
        else str(raw_model)
    )
    raw_config = RawConfig({"agent": agent_keys, "task_types": [task_keys]}, path, node, model)
    for key, value in front_matter.items():
        if key in _LIST_KEYS and isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if key == "task_types":
            raise raw_config.build_error(
                "an AGENTS.md defines one task type. For several, write a cortex.yaml", key
            )
        if key == "instructions" and body:
            raise raw_config.build_error(
                "the Markdown body already sets `instructions`. Remove the key or the body", key
            )
        if key in Agent.model_fields:
            agent_keys |= {} if value is None else {key: value}
        elif key in TaskType.model_fields and not (key == "tool_servers" and type(value) is dict):
            task_keys[key] = value
        elif key in CortexConfig.model_fields:
            raw_config.data[key] = {"enabled": value} if isinstance(value, bool) else value
        else:
            known_keys = ["model", *Agent.model_fields, *TaskType.model_fields]
            hint = suggest_name(str(key), [*known_keys, *CortexConfig.model_fields])
            raise raw_config.build_error(f"unknown key; {hint}", str(key))
    return raw_config


def _flatten_key_path(key_path: KeyPath) -> KeyPath:
    """Convert `key_path` for an AGENTS.md, where `agent` and task type keys are top-level."""
    match key_path:
        case ("task_types", int(), *rest) | ("agent", *rest):
            return tuple(rest)
    return key_path


MAX_AGENTS = 200
AGENT_FILE_NAMES = ("cortex.yaml", "cortex.yml", "agents.md")
_PER_AGENT_SECTIONS = ("agent", "task_types", "tool_servers")
_LEAD_ONLY_SECTIONS = ("agents", "schedules", "learning", "blueprint", "remote_agents")
_SHARED_SECTIONS = (
    "storage",
    "sqlite",
    "redis",
    "history",
    "budget",
    "webhooks",
    "api",
    "ui",
    "file_input",
)
_SESSION_LIMIT_KEYS = ("max_concurrent_sessions", "max_concurrent_sessions_per_user")
_TEAM_WIDE_KEY_MESSAGE = "this key applies to the whole team; set it in the main config"


def build_team_config(
    raw_config: RawConfig, extra_members: Sequence[RawConfig] = ()
) -> CortexConfig:
    """Return the lead's config, whose team is its `agents` directory plus `extra_members`."""
    lead = raw_config.validate_config()
    members = [*map(read_agent_config, _find_member_files(lead, raw_config)), *extra_members]
    if len(members) > MAX_AGENTS:
        raise raw_config.build_error(f"the team is over the limit of {MAX_AGENTS} agents", "agents")
    agents_by_id = {lead.agent.principal_id: (lead, raw_config)}
    for member in members:
        config = _inherit_from_lead(member, lead).validate_config(lead.directory)
        if (principal_id := config.agent.principal_id) in agents_by_id:
            raise member.build_error(
                f"duplicate agent name '{config.agent.name}' "
                f"(also used in {agents_by_id[principal_id][1].path})",
                "agent",
                "name",
            )
        if config.blueprint_type_names:
            raise member.build_error("only the team's lead can enable `blueprint`", "task_types")
        agents_by_id[principal_id] = config, member
        lead.team[config.agent.name] = config
    for name in lead.remote_agents:
        if existing_agent := agents_by_id.get(build_agent_id(name)):
            raise raw_config.build_error(
                f"duplicate agent name '{name}' (also used in {existing_agent[1].path})",
                "remote_agents",
                name,
            )
    for config, config_source in agents_by_id.values():
        _validate_agent_references(lead, config, config_source)
    try:
        compute_waves(
            {name: _list_stage_agents(lead, config) for name, config in lead.team.items()}
        )
    except InvalidPlan as error:
        raise raw_config.build_error(
            f"the agents' task types delegate to each other. {error}", "agents"
        ) from None
    return lead


def _find_member_files(lead: CortexConfig, raw_config: RawConfig) -> Iterator[Path]:
    if lead.agents is None:
        return
    try:
        files_per_directory = [
            [file for file in sorted(directory.iterdir()) if file.name.lower() in AGENT_FILE_NAMES]
            for directory in sorted(lead.agents.iterdir())
            if directory.is_dir() and not directory.name.startswith(".")
        ]
    except OSError as error:
        raise raw_config.build_error(f"{error.filename}: {error.strerror}", "agents") from None
    if not any(files_per_directory):
        message = f"no subdirectory of {lead.agents} has a cortex.yaml or an AGENTS.md"
        raise raw_config.build_error(message, "agents")
    for config_file, *other_files in filter(None, files_per_directory):
        if other_files:
            raise ConfigError(
                f"{config_file}:1: {other_files[0].name} is in the same directory. "
                "Remove one of the two files."
            )
        yield config_file


def _inherit_from_lead(member: RawConfig, lead: CortexConfig) -> RawConfig:
    data, lead_data = dict(member.data), lead.model_dump(exclude_unset=True)
    for section in data.keys() & {*_SHARED_SECTIONS, *_LEAD_ONLY_SECTIONS}:
        raise member.build_error(_TEAM_WIDE_KEY_MESSAGE, section)
    for section in lead_data.keys() - {
        *_PER_AGENT_SECTIONS,
        *_SHARED_SECTIONS,
        *_LEAD_ONLY_SECTIONS,
    }:
        data[section] = _merge_shallow(lead_data[section], data.get(section))
    data |= {section: getattr(lead, section) for section in _SHARED_SECTIONS}
    if isinstance(agent := data.get("agent"), dict):
        for limit_key in _SESSION_LIMIT_KEYS if isinstance(agent.get("concurrency"), dict) else ():
            if limit_key in agent["concurrency"]:
                raise member.build_error(_TEAM_WIDE_KEY_MESSAGE, "agent", "concurrency", limit_key)
        data["agent"] = agent | {
            key: _merge_shallow(lead_data["agent"].get(key), agent.get(key))
            for key in ("time", "concurrency")
        }
    if isinstance(llm_access := data.get("llm_access"), dict):
        lead_providers = lead_data.get("llm_access", {}).get("providers")
        data["llm_access"] = llm_access | {
            "providers": _merge_shallow(lead_providers, llm_access.get("providers"))
        }
    if inherited_servers := {
        name: lead.tool_servers[name] for name in _find_referenced_servers(data, lead)
    }:
        data["tool_servers"] = _merge_shallow(inherited_servers, data.get("tool_servers"))
    (merged_config := member._replace(data=data)).apply_model_override()
    return merged_config


def _merge_shallow(lead_value: Any, member_value: Any) -> Any:
    """Merge top-level keys only, so that a model never inherits another model's URL or API key."""
    if isinstance(lead_value, dict) and isinstance(member_value, dict):
        return lead_value | member_value
    return lead_value if member_value is None else member_value


def _find_referenced_servers(data: dict[str, Any], lead: CortexConfig) -> Iterator[str]:
    """Yield the lead's tool servers that a task type in `data` names. Only these are inherited."""
    task_types = data.get("task_types")
    for task_type in task_types if isinstance(task_types, list) else ():
        server_names = task_type.get("tool_servers") if isinstance(task_type, dict) else None
        if isinstance(server_names, list | tuple):
            yield from (name for name in lead.tool_servers if name in server_names)


def _list_stage_agents(lead: CortexConfig, config: CortexConfig) -> list[str]:
    return [
        task_type.agent
        for task_type in config.task_types
        if task_type.agent and task_type.agent in lead.team
    ]


def _validate_agent_references(
    lead: CortexConfig, config: CortexConfig, raw_config: RawConfig
) -> None:
    references: list[tuple[str | None, tuple[str | int, ...]]] = [
        *((name, ("agent", "handoffs")) for name in config.agent.handoffs),
        *(
            (task_type.agent, ("task_types", index, "agent"))
            for index, task_type in enumerate(config.task_types)
        ),
    ]
    other_agent_names = [
        name for name in (*lead.team, *lead.remote_agents) if name != config.agent.name
    ]
    for name, key_path in references:
        if name and name not in other_agent_names:
            hint = suggest_name(name, other_agent_names)
            message = f"no other agent of the team is named '{name}'; {hint}"
            raise raw_config.build_error(message, *key_path)
