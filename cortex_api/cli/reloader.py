"""`cortex dev --watch`: restarts the process after an edit that passes a dry run."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from watchfiles import Change, DefaultFilter, awatch

from cortex_api.cli.process import INITIAL_ENVIRONMENT
from cortex_api.cli.server import INHERITED_SOCKET_VARIABLE
from cortex_worker.config.skills import SKILL_FILE
from cortex_worker.models.identity import Scope
from cortex_worker.runtime import Runtime

log = logging.getLogger(__name__)
_CORTEX_COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from cortex_api.cli import cortex; cortex(prog_name='cortex')",
]


async def wait_for_valid_edit(runtime: Runtime, path: Path | None, model: str | None) -> bool:
    """Wait for a file change that passes `cortex dry-run`.

    Each dry run is a new process, because only that reimports the handlers.
    """
    config, default_filter = runtime.config, DefaultFilter()
    skill_directories = [
        skill.directory.resolve()
        for agent_config in config.agent_configs
        for skill in agent_config.agent.skills
    ]

    def is_relevant_change(change: Change, file_path: str) -> bool:
        is_storage_file = Path(file_path).is_relative_to(config.storage.base_path)
        is_source_file = file_path.endswith(
            (".py", ".yaml", ".yml", ".env", SKILL_FILE, "AGENTS.md")
        ) or any(map(Path(file_path).resolve().is_relative_to, skill_directories))
        return default_filter(change, file_path) and is_source_file and not is_storage_file

    options = (("--config", path), ("--model", model))
    dry_run_command = [
        *_CORTEX_COMMAND,
        "dry-run",
        *(f"{option}={value}" for option, value in options if value),
    ]
    log.info("Watching %s", config.directory)
    async for _ in awatch(
        config.directory,
        *filter(None, [config.agents]),
        *skill_directories,
        watch_filter=is_relevant_change,
        ignore_permission_denied=True,
    ):
        process = await asyncio.create_subprocess_exec(
            *dry_run_command,
            env=INITIAL_ENVIRONMENT,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        _, stderr = await process.communicate()
        if process.returncode == 0:
            break
        log.error("Keeping the last good config. %s", stderr.decode(errors="replace").strip())
    return True


def restart_process(listener: socket.socket, tokens: Mapping[str, frozenset[Scope]]) -> NoReturn:
    """Re-execute the process with the same `tokens` and `listener`.

    Requests wait in the socket's backlog during the restart.
    """
    log.info("Reloading")
    listener.set_inheritable(True)
    serialized_tokens = ";".join(f"{token}:{','.join(scopes)}" for token, scopes in tokens.items())
    environment = INITIAL_ENVIRONMENT | {
        INHERITED_SOCKET_VARIABLE: str(listener.fileno()),
        "CORTEX_API_TOKENS": serialized_tokens,
    }
    os.execve(sys.executable, [*_CORTEX_COMMAND, *sys.argv[1:]], environment)
