"""`CortexBuilder`: defines the contents of cortex.yaml in Python."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, overload
from urllib.parse import quote

from cortex_worker.config.functions import get_function_name
from cortex_worker.config.functions import idempotent as mark_idempotent
from cortex_worker.config.schema import DEFAULT_TASK_TYPE, CortexConfig
from cortex_worker.config.team import RawConfig, build_team_config


def _merge_deep(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merge_deep(base.get(key), value) for key, value in overrides.items()}
    return overrides


class CortexBuilder:
    """Builds a config. Each method also accepts its section's other cortex.yaml keys."""

    def __init__(self, name: str, description: str = "") -> None:
        self._sections: dict[str, Any] = {"agent": {"name": name, "description": description}}
        self._task_types: list[dict[str, Any]] = []
        self._tools: list[Callable[..., Any]] = []
        self._members: list[CortexBuilder] = []

    def configure(self, **sections: Any) -> Self:
        self._task_types += sections.pop("task_types", ())
        self._sections = _merge_deep(self._sections, sections)
        return self

    def llm(
        self, provider: str, model: str | None = None, api_key_env: str | None = None, **keys: Any
    ) -> Self:
        model_data = {"provider": provider, "model": model, "api_key_env_var": api_key_env, **keys}
        return self.configure(llm_access={"default": model_data})

    def provider(
        self,
        key: str,
        provider: str,
        model: str | None = None,
        api_key_env: str | None = None,
        **keys: Any,
    ) -> Self:
        model_data = {"provider": provider, "model": model, "api_key_env_var": api_key_env, **keys}
        return self.configure(llm_access={"providers": {key: model_data}})

    def storage(self, base_path: object = None, **keys: Any) -> Self:
        return self.configure(storage={"base_path": base_path, **keys})

    def tool_server(self, name: str, **keys: Any) -> Self:
        return self.configure(tool_servers={name: keys})

    def validation(self, **keys: Any) -> Self:
        return self.configure(validation=keys)

    def execution_mode(self, mode: str) -> Self:
        return self.configure(agent={"execution_mode": mode})

    def task(
        self,
        name: str,
        description: str | None = None,
        *,
        capability: str | None = None,
        depends_on: Sequence[str] = (),
        output: str | None = None,
        timeout: float | None = None,
        **keys: Any,
    ) -> Self:
        """Add a task type that runs a model."""
        aliased_keys = {
            "capability_hint": capability,
            "output_format": output,
            "timeout_seconds": timeout,
        }
        identity_keys = {"name": name, "description": description or name.replace("_", " ")}
        return self.configure(
            task_types=[{**identity_keys, "depends_on": depends_on, **aliased_keys, **keys}]
        )

    @overload
    def node[Function: Callable[..., Any]](
        self, function: Function, /, **keys: Any
    ) -> Function: ...
    @overload
    def node[Function: Callable[..., Any]](
        self, /, **keys: Any
    ) -> Callable[[Function], Function]: ...
    def node(self, function: Any = None, /, **keys: Any) -> Any:
        """Register a function as a task, with the options of `task`. The graph is then static."""
        if function is None:
            return lambda function: self.node(function, **keys)
        keys = {
            "name": get_function_name(function),
            "description": inspect.getdoc(function),
            **keys,
        }
        self.task(**keys, handler=function)
        return function

    @overload
    def tool[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...
    @overload
    def tool[Function: Callable[..., Any]](
        self, /, *, idempotent: bool = False
    ) -> Callable[[Function], Function]: ...
    def tool(self, function: Any = None, /, *, idempotent: bool = False) -> Any:
        """Register a typed function as a tool for each model task that does not set `tools`."""
        if function is None:
            return lambda function: self.tool(mark_idempotent(function) if idempotent else function)
        self._tools.append(function)
        return function

    def member(self, agent: CortexBuilder) -> Self:
        """Add `agent` to the team that this agent leads."""
        self._members.append(agent)
        return self

    def build(self) -> CortexConfig:
        return build_team_config(
            self._build_raw_config(), [member._build_raw_config() for member in self._members]
        )

    def _build_raw_config(self) -> RawConfig:
        default_types = [DEFAULT_TASK_TYPE.model_dump(exclude_unset=True)] if self._tools else []
        task_types = [
            self._add_default_tools(task_type) for task_type in self._task_types or default_types
        ]
        implied_agent_keys = (
            {"execution_mode": "static"}
            if any(callable(task_type.get("handler")) for task_type in task_types)
            else {}
        )
        data = _merge_deep(
            {"agent": implied_agent_keys, "task_types": task_types or None}, self._sections
        )
        return RawConfig(data, Path(f"<{quote(str(data['agent']['name']), ' ')}>"))

    def _add_default_tools(self, task_type: dict[str, Any]) -> dict[str, Any]:
        is_toolless = task_type.get("capability_hint") in ("llm_synthesis", "external")
        if is_toolless or task_type.keys() & {"handler", "tool", "agent"}:
            return task_type
        return {"tools": self._tools} | task_type
