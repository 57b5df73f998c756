import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment
from harness.servers import ManagedProcess, find_program, find_unused_port
from tests.conftest import call_or_skip

ROOT = Path(__file__).parents[2]


def run_program(name, *arguments, **options):
    virtualenv_path = Path(sys.executable).with_name(name)
    path = virtualenv_path if virtualenv_path.exists() else call_or_skip(lambda: find_program(name))
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, **options)


def is_url_healthy(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **options).is_success


class LocalContainers(ExitStack):
    """Runs each container's command as a local process, on loopback and on unused ports."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.ports = (
            directory,
            {port: find_unused_port() for port in (8080, 8081, 5555)},
        )

    def localize_argument(self, argument):
        for container_port, local_port in self.ports.items():
            argument = (
                argument.replace(str(container_port), str(local_port))
                if argument.endswith(str(container_port)) or f":{container_port}/" in argument
                else argument
            )
        return argument.replace("0.0.0.0", "127.0.0.1")

    def start_container(self, args, variables):
        command, log_path = (
            [CORTEX_EXECUTABLE, *map(self.localize_argument, args)],
            self.directory / f"{args[0]}.log",
        )
        process = ManagedProcess(
            command, log_path, cwd=self.directory, env=build_clean_environment(**variables)
        )
        self.callback(process.kill_group)
        return process


@pytest.fixture
def containers(tmp_path):
    with LocalContainers(tmp_path) as local_containers:
        yield local_containers
