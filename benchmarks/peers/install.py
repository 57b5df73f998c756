"""Installs each system into its own environment, at pinned versions."""

import subprocess
from pathlib import Path

from harness.servers import find_program

CONSTRAINTS_PATH = Path(__file__).with_name("constraints.txt")
PROJECT_ROOT = Path(__file__).parents[2]
SHARED_PACKAGES = ("openai[aiohttp]", "litellm", "mcp", "uvloop")


def install_conda_package(directory, package, version, command):
    prefix = directory / f"{package}-{version}"
    if not (prefix / "bin" / command).exists():
        create_command = [
            find_program("micromamba"),
            "create",
            "-qy",
            "-p",
            prefix,
            "--override-channels",
        ]
        subprocess.run(
            [*create_command, "-c", "conda-forge", f"{package}={version}"], check=True, stdout=2
        )
    return prefix / "bin" / command


def install_peer(directory, *packages):
    """Install `packages` in an environment named after the first; return its Python's path."""
    return _install_environment(
        directory, packages[0], "-c", CONSTRAINTS_PATH, *packages, *SHARED_PACKAGES
    )


def install_cortex(directory):
    """Install this checkout on the peers' Python build; return the path of `cortex`."""
    pip_arguments = ("-c", PROJECT_ROOT / "constraints.txt", "-e", PROJECT_ROOT)
    return _install_environment(directory, "cortex-worker", *pip_arguments).with_name("cortex")


def _install_environment(directory, name, *pip_arguments):
    uv, environment = install_conda_package(directory, "uv", "0.12.21", "uv"), directory / name
    if not environment.exists():
        python = install_conda_package(directory, "python", "3.15.1", "python")
        subprocess.run([uv, "venv", "-q", "-p", python, environment], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", environment, *pip_arguments], check=True)
    return environment / "bin/python"
