"""The `task_types` section: the task types that a plan may use."""

from typing import Any, Literal, Self

from jinja2 import TemplateSyntaxError
from pydantic import Field, JsonValue, model_validator

from cortex_worker.base.json_schema import find_schema_error
from cortex_worker.base.templates import check_templates
from cortex_worker.base.text import Label, Name
from cortex_worker.config.section import (
    FunctionReference,
    PositiveCount,
    Seconds,
    Section,
    build_field_error,
)
from cortex_worker.models.plan import DEFAULT_QUEUE

OutputFormat = Literal["text", "md", "json", "html", "csv", "code", "file"]


class Retry(Section):
    max_attempts: PositiveCount = 3
    backoff_initial_ms: int = Field(default=500, ge=0)
    """The delay before the first retry. It doubles after each attempt, up to 30 s."""


class React(Section):
    max_iterations: PositiveCount = 10
    """Maximum model turns in one attempt."""


class TaskType(Section):
    name: Name
    description: str = ""
    """What tasks of this type do. The planner selects task types by name and description."""
    capability_hint: str = "auto"
    """Selects the task's tools: `auto` for all tool servers, `llm_synthesis` for none, a built-in
    capability, or a hint in a server's `capability_hints`."""
    output_format: OutputFormat = "text"
    depends_on: tuple[Name, ...] = ()
    """Prerequisite task types. A task of this type must depend, directly or indirectly, on a task
    of each listed type."""
    mandatory: bool = True
    """If false, a failure skips no dependant, and the session can still complete."""
    timeout_seconds: Seconds | None = None
    """Timeout for one attempt. The default is `agent.time.default_task_timeout_seconds`."""
    tool_servers: tuple[Name, ...] | None = None
    """The task's tool servers. If unset, `capability_hint` selects them."""
    llm_provider: Name | None = None
    """The task's model, as a name in `llm_access.providers`. Overrides the default model."""
    queue: Name = DEFAULT_QUEUE
    """The Celery queue, which determines the workers that run the task."""
    retry: Retry = Retry()
    react: React = React()
    output_schema: dict[str, JsonValue] | None = None
    """A JSON Schema that each output must match."""
    validation_notes: str | None = None
    """Requirements that a model checks each output against."""
    human_in_loop: bool = False
    """Gives the task's model the tool `ask_user`, to ask a person a question."""
    blueprint: bool | None = None
    """Whether lessons are added to the task's prompt. The default is `blueprint.enabled`."""
    handler: FunctionReference | None = None
    """A Python function, as `module:function`, that runs instead of a model."""
    tool: str | None = None
    """The name of a tool that is called once, instead of a model."""
    agent: Label | None = None
    """Another agent of the team, which runs the task as a child session."""
    arguments: dict[str, JsonValue] = {}
    """The arguments for `tool`. Strings are Jinja templates."""
    tools: tuple[FunctionReference, ...] = ()
    """Typed Python functions that the task's model may call, each as `module:function`."""
    for_each: Name | None = None
    """A task type whose output is a JSON list. This task runs once for each item of that list."""
    owner: Label | None = None
    """The user who performs an `external` task and reports on it. The default is the session's
    user."""
    due_seconds: Seconds = 86_400
    """An `external` task becomes overdue after this many seconds."""

    @model_validator(mode="before")
    @classmethod
    def _add_for_each_dependency(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and (source_type := raw_value.get("for_each")) is not None:
            dependencies = raw_value.get("depends_on") or ()
            if isinstance(dependencies, list | tuple) and source_type not in dependencies:
                return raw_value | {"depends_on": [*dependencies, source_type]}
        return raw_value

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.handler and self.tool:
            raise build_field_error("set `handler` or `tool`, not both", "tool")
        if self.agent and (self.handler or self.tool):
            raise build_field_error("`agent` cannot be combined with `handler` or `tool`", "agent")
        inapplicable_keys = (
            {"handler", "tool", "agent"} if self.is_external else {"owner", "due_seconds"}
        )
        for key in inapplicable_keys & self.model_fields_set:
            preposition = "with" if self.is_external else "without"
            raise build_field_error(
                f"`{key}` has no effect {preposition} `capability_hint: external`", key
            )
        if self.tools and (self.handler or self.agent or self.is_external):
            raise build_field_error(
                "`tools` cannot be combined with `handler`, `agent` or `capability_hint: external`",
                "tools",
            )
        if self.blueprint and not self.is_react:
            raise build_field_error(
                "`blueprint` requires a task type that runs a model", "blueprint"
            )
        if self.arguments and not self.tool:
            raise build_field_error("`arguments` requires `tool`", "arguments")
        if self.output_schema is not None:
            if schema_error := find_schema_error(self.output_schema):
                raise build_field_error(f"not a JSON Schema: {schema_error}", "output_schema")
            if self.output_format not in ("text", "json"):
                raise build_field_error(
                    "`output_schema` requires `output_format: json`", "output_format"
                )
        try:
            check_templates(self.arguments)
        except TemplateSyntaxError as error:
            raise build_field_error(f"invalid template: {error.message}", "arguments") from None
        return self

    def copy_for_ant(self, has_parent_task: bool) -> Self:
        """Copy this type without `for_each`.

        With `has_parent_task`, also remove the output constraints, which apply to the parent task's
        output and not to the ant's.
        """
        unconstrained_output = {
            "output_format": "text",
            "output_schema": None,
            "validation_notes": None,
        }
        return self.model_copy(
            update={"for_each": None} | (unconstrained_output if has_parent_task else {})
        )

    @property
    def format(self) -> OutputFormat:
        return "json" if self.output_schema is not None else self.output_format

    @property
    def is_external(self) -> bool:
        return self.capability_hint == "external"

    @property
    def is_react(self) -> bool:
        return not (self.handler or self.tool or self.agent or self.is_external)

    @property
    def needs_model(self) -> bool:
        return bool(self.validation_notes) or self.is_react
