"""The context that a built-in tool receives from the calling task."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.tool_servers import Permission
from cortex_worker.models.events import Event
from cortex_worker.models.files import File, FileInfo
from cortex_worker.models.records import ClaimedStep
from cortex_worker.tools.functions import create_function_tool
from cortex_worker.tools.spec import Tool


class ToolStore(Protocol):
    """The methods of `worker.step_store.StepStore` that a built-in tool may call."""

    async def list_files(self) -> list[FileInfo]: ...
    async def read_file(self, path: str) -> File: ...
    async def save_file(self, file: File) -> FileInfo: ...
    async def publish_event(self, event: Event) -> None: ...
    async def read_root_thread_id(self) -> str | None: ...


class ToolContext(NamedTuple):
    config: CortexConfig
    claimed_step: ClaimedStep
    store: ToolStore
    generate_image: Callable[[str, str], Awaitable[FileInfo]]  # Takes a file stem and a prompt.


def create_builtin_tool(
    function: Callable[..., Any], is_repeatable: bool, permission: Permission = "allow"
) -> Tool:
    """Wrap `function` as a tool. A ValueError is returned to the model as an error result."""
    return create_function_tool(function, "builtin", permission, (ValueError,))._replace(
        is_repeatable=is_repeatable
    )
