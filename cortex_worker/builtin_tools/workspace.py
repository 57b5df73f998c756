"""Tools for a persistent directory. Reads are sandboxed too, so no symlink can escape it."""

import os
from pathlib import Path
from urllib.parse import quote

from cortex_worker.builtin_tools import sandbox
from cortex_worker.builtin_tools.context import ToolContext, create_builtin_tool
from cortex_worker.config.schema import CortexConfig
from cortex_worker.models.calls import ToolResult
from cortex_worker.models.events import WorkspaceEvent
from cortex_worker.models.identity import DEFAULT_USER, hash_token
from cortex_worker.tools.spec import Tool

_PATH_CHECK = (
    'p=$(realpath -m -- "$1"); case $p in /workspace|/workspace/*) ;; '
    '*) echo "The path is outside the workspace." >&2; exit 1;; esac; '
)
_SCRIPTS = {
    "list": f'{_PATH_CHECK} ls -Ap -- "$p" >&2',
    "read": f'{_PATH_CHECK} cat -- "$p" >&2',
    "write": f'{_PATH_CHECK} mkdir -p -- "$(dirname -- "$p")" && cat > "$p" && echo Written. >&2',
    "run": 'bash -c "$1" >&2',
}


def get_workspace_directory(config: CortexConfig, directory_name: str) -> Path:
    pattern = (
        config.workspace_bash.default_workspace or config.storage.base_path / "workspaces/{user}"
    )
    return Path(str(pattern).replace("{user}", directory_name))


async def _resolve_owner(tool_context: ToolContext) -> str:
    """Return the directory name that replaces `{user}`.

    All callers who name no user have the id `default`, so they are separated by thread, or else
    by root session. No user id can produce these names, because `@` is percent-encoded in one.
    """
    claimed_step = tool_context.claimed_step
    if claimed_step.user_id != DEFAULT_USER:
        return quote(claimed_step.user_id, safe="").replace(".", "%2E")
    if thread_id := await tool_context.store.read_root_thread_id():
        return f"@thread-{hash_token(thread_id)[:32]}"
    return f"@session-{claimed_step.root_session_id}"


def _build_mount_arguments(config: CortexConfig, directory: Path, is_writable: bool) -> list[str]:
    """Mount `directory`, and mask any .env file, storage directory or database inside it."""
    bind_option = "--bind" if is_writable else "--ro-bind"
    mounts = [bind_option, str(directory), "/workspace", "--chdir", "/workspace"]
    env_files = (Path(".env"), config.directory / ".env", config.root_directory / ".env")
    database_files = [
        Path(f"{config.sqlite.path}{suffix}") for suffix in ("", "-wal") if config.sqlite.path
    ]
    for private_path in {
        path.resolve() for path in (*env_files, config.storage.base_path, *database_files)
    }:
        if private_path.exists() and private_path.is_relative_to(directory):
            sandbox_path = str("/workspace" / private_path.relative_to(directory))
            mounts += (
                ["--tmpfs", sandbox_path]
                if private_path.is_dir()
                else ["--ro-bind", os.devnull, sandbox_path]
            )
    return mounts


def build_workspace_tools(tool_context: ToolContext) -> list[Tool]:
    config, step = tool_context.config, tool_context.claimed_step.step

    async def run_action(action: str, target: str, content: str = "") -> ToolResult:
        directory = get_workspace_directory(config, await _resolve_owner(tool_context))
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        mounts = _build_mount_arguments(
            config, directory.resolve(), is_writable=action in ("write", "run")
        )
        if len(target) > 30_000:
            raise ValueError(
                f"The command or path has {len(target):,} characters; the limit is 30,000. "
                "Write a long command to a file and run that file."
            )
        command = ["sh", "-c", _SCRIPTS[action], "sh", target]
        sandbox_result = await sandbox.run_command(
            config.code_sandbox, mounts, command, content.encode()
        )
        event_fields = {
            "action": action,
            "target": target[:1000],
            "is_error": sandbox_result.error is not None,
        }
        await tool_context.store.publish_event(
            WorkspaceEvent(session_id=step.session_id, task_id=step.name, **event_fields)
        )
        return sandbox_result.to_tool_result()

    async def workspace_list(path: str = ".") -> ToolResult:
        """List a folder of the workspace."""
        return await run_action("list", path)

    async def workspace_read(path: str) -> ToolResult:
        """Read a text file of the workspace."""
        return await run_action("read", path)

    async def workspace_write(path: str, content: str) -> ToolResult:
        """Write a whole file of the workspace. The user is asked first."""
        return await run_action("write", path, content)

    async def workspace_run(command: str) -> ToolResult:
        """Run a bash command in the workspace. The user is asked first."""
        return await run_action("run", command)

    if not config.workspace_bash.enabled:
        return []
    read_tools = [
        create_builtin_tool(function, True) for function in (workspace_list, workspace_read)
    ]
    return [
        *read_tools,
        create_builtin_tool(workspace_write, True, "ask"),
        create_builtin_tool(workspace_run, False, "ask"),
    ]
