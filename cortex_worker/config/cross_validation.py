"""Validates the constraints that span several sections of a config."""

from typing import TYPE_CHECKING

from cortex_worker.base.errors import InvalidPlan
from cortex_worker.base.text import suggest_name
from cortex_worker.config.capabilities import BUILTIN_CAPABILITIES
from cortex_worker.config.section import build_field_error
from cortex_worker.config.task_types import TaskType
from cortex_worker.models.plan import compute_waves

if TYPE_CHECKING:
    from cortex_worker.config.schema import CortexConfig


def validate_sections(config: CortexConfig) -> None:
    if not config.llm_access.default and config.agent.execution_mode == "planned":
        raise build_field_error("planning requires a model: set `llm_access.default`", "llm_access")
    if config.agent.acceptance.enabled and (
        config.agent.execution_mode == "static" or not config.validation.enabled
    ):
        raise build_field_error(
            "`agent.acceptance.enabled` requires `validation.enabled: true` "
            "and an `agent.execution_mode` other than `static`",
            "agent",
            "acceptance",
        )
    if config.memory.enabled and config.memory.capture and not config.llm_access.default:
        raise build_field_error(
            "`memory.capture` requires a model: set `llm_access.default`", "memory", "enabled"
        )
    is_planned_and_validated = (
        config.agent.execution_mode == "planned" and config.validation.enabled
    )
    if config.learning.enabled and not is_planned_and_validated:
        raise build_field_error(
            "`learning.enabled` requires `validation.enabled: true` "
            "and an `agent.execution_mode` other than `static`",
            "learning",
            "enabled",
        )
    for index, task_type in enumerate(config.task_types):
        _validate_task_type(config, task_type, "task_types", index)
    try:
        compute_waves(
            {name: task_type.depends_on for name, task_type in config.task_types_by_name.items()}
        )
        _ = config.static_plan
    except InvalidPlan as error:
        raise build_field_error(str(error), "task_types") from None


def _validate_task_type(config: CortexConfig, task_type: TaskType, *key_path: str | int) -> None:
    if config.task_types_by_name[task_type.name] is not task_type:
        raise build_field_error(
            f"another task type is also named '{task_type.name}'", *key_path, "name"
        )
    for key, defined_names in (
        ("depends_on", config.task_types_by_name),
        ("tool_servers", config.tool_servers),
    ):
        for name in getattr(task_type, key) or ():
            if name not in defined_names:
                raise build_field_error(
                    f"'{name}' is not defined; {suggest_name(name, defined_names)}", *key_path, key
                )
    if task_type.needs_model and not config.llm_access.default:
        raise build_field_error(
            "this task type requires a model: set `llm_access.default`", *key_path
        )
    if task_type.llm_provider:
        config.llm_access.require_provider(task_type.llm_provider, *key_path, "llm_provider")
    hint = task_type.capability_hint
    source_type = config.task_types_by_name[task_type.for_each] if task_type.for_each else None
    if source_type and not (
        source_type.handler
        or source_type.tool
        or source_type.for_each
        or source_type.format == "json"
    ):
        raise build_field_error(
            f"'{source_type.name}' must have `output_format: json`", *key_path, "for_each"
        )
    is_sandbox_enabled = config.code_sandbox.enabled
    requirements = {
        "code_exec": (is_sandbox_enabled, "`code_sandbox.enabled`"),
        "bash": (
            is_sandbox_enabled or config.workspace_bash.enabled,
            "`code_sandbox.enabled` or `workspace_bash.enabled`",
        ),
        "image_generation": ("image" in config.llm_access.roles, "`llm_access.roles.image`"),
    }
    if capability := config.get_builtin_capability(task_type):
        is_met, requirement = requirements.get(capability, (True, ""))
        if not is_met:
            raise build_field_error(
                f"'{hint}' requires {requirement}", *key_path, "capability_hint"
            )
    elif not config.get_server_names(task_type):
        if task_type.tool and not task_type.tools:
            raise build_field_error(
                f"no tool server is available for the tool '{task_type.tool}'", *key_path, "tool"
            )
        if hint not in ("auto", "llm_synthesis", "external", *BUILTIN_CAPABILITIES):
            message = f"no tool server lists '{hint}' in its `capability_hints`"
            raise build_field_error(message, *key_path, "capability_hint")
