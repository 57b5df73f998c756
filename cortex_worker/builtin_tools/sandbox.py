"""Runs a command under bubblewrap, and never without it.

System programs and this Python installation are mounted read-only. The command has no access to
the worker's environment variables, files or processes, and by default no network.
"""

import asyncio
import os
import shutil
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.capabilities import CodeSandbox
from cortex_worker.models.calls import ToolResult
from cortex_worker.models.files import MAX_OUTPUT_FILE_BYTES

_POLL_INTERVAL_SECONDS = 0.05


async def wait_until_process_limit_exceeded(max_processes: int, pid: int) -> None:
    while not _exceeds_process_limit(max_processes, pid):
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _exceeds_process_limit(max_processes: int, pid: int) -> bool:
    """Return whether the process tree of `pid` has more than `max_processes` threads.

    Orphaned processes are counted too, because the sandbox's init process adopts them.
    """
    thread_count, pending_pids = 0, [str(pid)]
    while pending_pids and thread_count + len(pending_pids) <= max_processes:
        with suppress(OSError):  # The process has just exited.
            for thread in Path("/proc", pending_pids.pop(), "task").iterdir():
                thread_count += 1
                pending_pids += (thread / "children").read_text().split()
    return thread_count + len(pending_pids) > max_processes


MAX_STDERR_BYTES = 2**20
MAX_PROCESSES = 256
_SYSTEM_PATHS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_NETWORK_PATHS = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs")
_is_verified = False


class SandboxResult(NamedTuple):
    stdout: bytes
    stderr: str
    error: str | None

    def to_tool_result(self, extra_text: str = "") -> ToolResult:
        text = "\n".join(filter(None, (self.stderr.rstrip(), extra_text, self.error)))
        return ToolResult(text=text, is_error=self.error is not None)


@cache
def _list_pth_directories() -> list[str]:
    """Return the paths that `.pth` files add to `sys.path`, as editable installs do.

    Python warns on stderr at start-up about each one that is missing. The sandbox creates them
    as empty directories, because the real ones are the worker's own source trees.
    """
    return [
        os.path.normpath(site_directory / line)
        for site_directory in map(Path, site.getsitepackages())
        for pth_file in site_directory.glob("[!.]*.pth")
        for line in map(str.strip, pth_file.read_text("utf-8-sig", "replace").splitlines())
        if line and not line.startswith(("#", "import ", "import\t"))
    ]


def _build_isolation_arguments(config: CodeSandbox) -> list[str]:
    # Do not mount a whole prefix: a virtual environment may be the project's own directory.
    python_paths = (
        Path(prefix, part)
        for prefix in {sys.prefix, sys.base_prefix}
        for part in ("bin", "lib", "lib64", "pyvenv.cfg")
    )
    read_only_paths = (
        *_SYSTEM_PATHS,
        *map(str, python_paths),
        *_NETWORK_PATHS * config.allow_network,
    )
    memory_bytes = str(config.memory_mb * 2**20)
    search_path = f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin"
    environment = {"PATH": search_path, "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
    return [
        *("--unshare-all", "--unshare-user", "--disable-userns"),
        *["--share-net"] * config.allow_network,
        *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--size", memory_bytes, "--tmpfs", "/tmp"),
        *(argument for directory in _list_pth_directories() for argument in ("--dir", directory)),
        *(
            argument
            for mount_path in read_only_paths
            for argument in ("--ro-bind-try", mount_path, mount_path)
        ),
        *("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--remount-ro", "/dev"),
        *(argument for variable in environment.items() for argument in ("--setenv", *variable)),
    ]


async def run_command(
    config: CodeSandbox, mounts: Sequence[str], command: Sequence[str], stdin: bytes = b""
) -> SandboxResult:
    """Run `command` in the sandbox. `mounts` are additional bubblewrap options."""
    if not (bwrap := shutil.which("bwrap")):
        raise _build_no_sandbox_error("bubblewrap is not installed")
    memory_bytes = config.memory_mb * 2**20
    resource_limits = (
        f"--as={memory_bytes}",
        f"--fsize={memory_bytes}",
        f"--nproc={MAX_PROCESSES}",
        "--core=0",
    )
    process = await asyncio.create_subprocess_exec(
        *(bwrap, *_build_isolation_arguments(config), *mounts, "--remount-ro", "/", "--"),
        *("prlimit", *resource_limits, "--", *command),
        env={},  # Also cleared for bubblewrap, whose environment the command can read.
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    stdout, stderr = bytearray(), bytearray()
    errors: list[str] = []

    def kill_process(reason: str | None) -> None:
        errors.extend(filter(None, [reason]))
        with suppress(ProcessLookupError):
            process.kill()

    async def read_stream(
        stream: asyncio.StreamReader | None, buffer: bytearray, max_bytes: int
    ) -> None:
        while stream and (chunk := await stream.read(2**16)):
            if len(buffer) + len(chunk) > max_bytes:
                kill_process(
                    f"The command was killed: its output exceeded the limit of {max_bytes:,} bytes."
                )
            buffer += chunk[: max_bytes - len(buffer)]

    async def enforce_process_limit() -> None:
        if os.getuid() == 0:
            await wait_until_process_limit_exceeded(MAX_PROCESSES, process.pid)
            kill_process(
                f"The command was killed: it exceeded the limit of {MAX_PROCESSES} processes."
            )

    process_limit_task = asyncio.create_task(enforce_process_limit())
    timer = asyncio.get_running_loop().call_later(
        config.timeout_seconds,
        kill_process,
        f"The command timed out after {config.timeout_seconds:g} s.",
    )
    try:
        assert process.stdin
        process.stdin.write(stdin)
        process.stdin.close()
        await asyncio.gather(
            read_stream(process.stdout, stdout, MAX_OUTPUT_FILE_BYTES),
            read_stream(process.stderr, stderr, MAX_STDERR_BYTES),
        )
        if exit_status := await process.wait():
            errors.append(f"The command exited with status {exit_status}.")
    finally:
        timer.cancel()
        process_limit_task.cancel()
        kill_process(None)
    return SandboxResult(
        bytes(stdout), stderr.decode(errors="replace"), errors[0] if errors else None
    )


def _build_no_sandbox_error(cause: str) -> ConfigError:
    return ConfigError(
        f"Code execution requires a sandbox, which is unavailable: {cause}. The sandbox needs "
        "Linux, bubblewrap 0.8 or newer, and user namespaces, which on Ubuntu require an AppArmor "
        "profile for bwrap.",
        code="no_sandbox",
    )


async def require_sandbox() -> None:
    global _is_verified
    if not _is_verified and (probe_result := await run_command(CodeSandbox(), [], ["true"])).error:
        raise _build_no_sandbox_error(probe_result.stderr.strip())
    _is_verified = True
