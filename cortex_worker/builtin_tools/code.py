"""Runs Python and bash, each call in a new sandbox. Files are copied in and out as tar streams."""

import asyncio
import io
import sys
import tarfile
from pathlib import PurePosixPath

from cortex_worker.builtin_tools import sandbox
from cortex_worker.builtin_tools.context import ToolContext, create_builtin_tool
from cortex_worker.config.skills import Skill
from cortex_worker.models.calls import ToolResult
from cortex_worker.models.files import MAX_FILES, File
from cortex_worker.tools.spec import Tool

_WRAPPER_SCRIPT = 'cd /tmp && tar -xmo && mkdir -p in out && "$@" >&2 </dev/null && tar -cC out .'
_SKILLS_NOTE = " Each skill's files are in skills/NAME/."
_USAGE_NOTE = (
    " Nothing lasts between calls. The session's files are in in/. The user gets those in out/."
)


def build_python_tools(tool_context: ToolContext) -> list[Tool]:
    async def run_python(code: str) -> ToolResult:
        return await _run_script(tool_context, sys.executable, code)

    run_python.__doc__ = (
        f"Run a Python script, and get what it prints.{_build_usage_note(tool_context)}"
    )
    return [create_builtin_tool(run_python, not tool_context.config.code_sandbox.allow_network)]


def build_bash_tools(tool_context: ToolContext) -> list[Tool]:
    async def run_bash(command: str) -> ToolResult:
        return await _run_script(tool_context, "bash", command)

    run_bash.__doc__ = (
        f"Run a bash command, and get what it prints.{_build_usage_note(tool_context)}"
    )
    sandbox_config = tool_context.config.code_sandbox
    return [
        create_builtin_tool(run_bash, not sandbox_config.allow_network)
    ] * sandbox_config.enabled


def _build_usage_note(tool_context: ToolContext) -> str:
    return _USAGE_NOTE + _SKILLS_NOTE * bool(tool_context.config.agent.skills)


async def _run_script(tool_context: ToolContext, interpreter: str, script: str) -> ToolResult:
    input_files = {"script": script.encode()}
    # Copied, not mounted, so that a skill's hidden files stay outside the sandbox.
    for skill in tool_context.config.agent.skills:
        input_files |= await asyncio.to_thread(_read_skill_files, skill)
    for file_info in await tool_context.store.list_files():
        input_files[f"in/{file_info.path}"] = (
            await tool_context.store.read_file(file_info.path)
        ).content
    command = ["sh", "-c", _WRAPPER_SCRIPT, "sh", interpreter, "script"]
    sandbox_result = await sandbox.run_command(
        tool_context.config.code_sandbox, [], command, _pack_files(input_files)
    )
    saved_paths = [
        (await tool_context.store.save_file(file)).path
        for file in ([] if sandbox_result.error else _unpack_files(sandbox_result.stdout))
    ]
    return sandbox_result.to_tool_result(
        f"Saved for the user: {', '.join(saved_paths)}" if saved_paths else ""
    )


def _read_skill_files(skill: Skill) -> dict[str, bytes]:
    return {f"skills/{skill.name}/{path}": skill.read_file(path) for path in skill.files}


def _pack_files(contents: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, content in contents.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _unpack_files(tar_data: bytes) -> list[File]:
    """Extract only regular files, in memory, so that no entry can write to the host filesystem."""
    try:
        with tarfile.open(fileobj=io.BytesIO(tar_data), mode="r:") as archive:
            entries = [entry for entry in archive if entry.isreg() and not entry.issparse()]
            if len(entries) > MAX_FILES:
                raise ValueError(
                    f"The script wrote over {MAX_FILES} files to out/; none was saved."
                )
            return [
                File(name="_".join(PurePosixPath(entry.name).parts), content=file.read())
                for entry in entries
                if (file := archive.extractfile(entry))
            ]
    except tarfile.TarError as error:
        raise ValueError(f"The files in out/ could not be collected: {error}") from None
