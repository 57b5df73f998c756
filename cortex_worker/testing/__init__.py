"""Helpers for testing an agent without an API key."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

lazy from cortex_worker.config.builder import CortexBuilder
lazy from cortex_worker.config.schema import CortexConfig

_DEFAULT_REPLIES = {
    "validation": {"intent_match": 1, "completeness": 1, "coherence": 1, "unmet": []},
    "gate": {"passed": True, "reason": ""},
    "memory": {"facts": []},
}


class ToolUse:
    """A scripted reply that calls a tool."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self.name, self.arguments = name, arguments


class ModelCall(NamedTuple):
    session_id: str
    role: str
    task: str | None
    messages: list[dict[str, Any]]
    tools: list[str]

    @property
    def text(self) -> str:
        return "\n".join(str(message["content"] or "") for message in self.messages)


class MockLLMClient:
    """A scripted model that records its `calls`.

    `responses` is looked up by task id, then by role, then under "default". A response is a string,
    a dict to send as JSON, a ToolUse, an exception, or a function of the ModelCall. A list supplies
    one response per call of a session, and its last element repeats. By default, the planner plans
    one task of each type, and validation passes.
    """

    def __init__(self, responses: Mapping[str, Any] | None = None) -> None:
        self.responses = {"default": "Mock response", **(responses or {})}
        self.calls: list[ModelCall] = []
        self._call_counts: Counter[tuple[str, str]] = Counter()

    def __call__(self, request: dict[str, Any]) -> Any:
        headers, tools = request["extra_headers"], request.get("tools", ())
        caller = (
            headers["X-Cortex-Session"],
            headers["X-Cortex-Role"],
            headers.get("X-Cortex-Task"),
        )
        call = ModelCall(*caller, request["messages"], [tool["function"]["name"] for tool in tools])
        self.calls.append(call)
        match reply := self._get_reply(call):
            case Exception():
                raise reply
            case ToolUse():
                function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
                message = {"tool_calls": [{"id": f"call{len(self.calls)}", "function": function}]}
                return {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
        return reply if isinstance(reply, str) else json.dumps(reply)

    def _get_reply(self, call: ModelCall) -> Any:
        # Only the role "task" is looked up by task id, not the task's auxiliary calls.
        task = (call.role == "task" and call.task) or ""
        key = next(
            (
                candidate
                for candidate in (task, task.partition("[")[0], call.role)
                if candidate in self.responses
            ),
            None,
        )
        if key is None and call.role == "planner":
            return _build_default_plan(call.messages[0]["content"])
        reply = (
            self.responses[key]
            if key
            else _DEFAULT_REPLIES.get(call.role, self.responses["default"])
        )
        if isinstance(reply, list):
            self._call_counts[counter_key := (call.session_id, task or call.role)] += 1
            reply = reply[min(self._call_counts[counter_key], len(reply)) - 1]
        return reply(call) if callable(reply) else reply


def _build_default_plan(prompt: str) -> dict[str, Any]:
    """Plan one task of each type that the planner's `prompt` lists."""
    tasks = []
    for name, description in re.findall(
        r"^- ([\w.-]+): (.*)", prompt.partition("\nTask types:\n")[2], re.MULTILINE
    ):
        prerequisites = description.partition("Must depend on a task of each type: ")[
            2
        ].removesuffix(".")
        tasks.append(
            {
                "id": name,
                "type": name,
                "depends_on": prerequisites.split(", ") if prerequisites else [],
            }
        )
    return {"tasks": tasks, "criteria": ["It answers the request."]}


def make_test_config(
    agent_name: str = "TestAgent",
    task_types: Iterable[str | dict[str, Any]] = ("answer",),
    llm: MockLLMClient | None = None,
    **sections: Any,
) -> CortexConfig:
    """Return a config with a scripted model, and storage in a new temporary directory."""
    agent = CortexBuilder(agent_name, "An agent under test.")
    agent.llm("custom", "mock", function=llm or MockLLMClient())
    agent.storage(tempfile.mkdtemp(prefix="cortex-test-"))
    for task_type in task_types:
        agent.task(**{"name": task_type} if isinstance(task_type, str) else task_type)
    return agent.configure(**sections).build()
