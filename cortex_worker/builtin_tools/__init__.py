"""The capabilities that need no tool server. Each provides a few tools, built per task."""

from cortex_worker.builtin_tools import code, file_generation, web, workspace
from cortex_worker.builtin_tools.context import ToolContext
from cortex_worker.builtin_tools.sandbox import require_sandbox
from cortex_worker.config.functions import require_extra
from cortex_worker.tools.spec import Tool


async def require_capability(capability: str) -> None:
    """Raise ConfigError, naming what to install, if this machine cannot provide `capability`."""
    if capability == "web_search":
        require_extra("web", "ddgs", "markdownify")
    elif capability in ("code_exec", "bash"):
        await require_sandbox()


async def build_tools(capability: str, tool_context: ToolContext) -> list[Tool]:
    await require_capability(capability)
    factories = {
        "web_search": [web.build_web_tools],
        "code_exec": [code.build_python_tools],
        "bash": [code.build_bash_tools, workspace.build_workspace_tools],
        "document_generation": [file_generation.build_document_tools],
        "image_generation": [file_generation.build_image_tools],
    }
    return [tool for factory in factories[capability] for tool in factory(tool_context)]
