import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.fleet import build_clean_environment, write_config

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
USER_EXTRAS = EXTRAS.keys() - {"all", "dev"}


def list_imported_packages():
    for path in ROOT.glob("cortex_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_imported_package_is_a_declared_dependency():
    lines = [*PROJECT["dependencies"], *(line for extra in USER_EXTRAS for line in EXTRAS[extra])]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    # Only pytest itself imports the plugin that imports pytest.
    exempt = {"cortex_worker", "cortex_api", "pytest", *sys.stdlib_module_names}
    distributions = packages_distributions()
    packages = set(list_imported_packages()) - exempt

    assert "yarl" in packages
    assert not [
        package
        for package in packages
        if declared.isdisjoint(map(canonicalize_name, distributions[package]))
    ]


def test_the_extra_all_includes_every_other_extra():
    [requirement] = map(Requirement, EXTRAS["all"])

    assert requirement.extras == USER_EXTRAS


@pytest.mark.parametrize(
    ("module", "owner", "attribute"),
    [
        ("celery.worker.consumer", "Consumer", "call_soon_ack"),
        ("kombu.transport.virtual", "QoS", "restore_at_shutdown"),
        ("mcp.client.streamable_http", "StreamableHTTPTransport", "_consume_modern_cancellation"),
        ("uvicorn.protocols.http.httptools_impl", "HttpToolsProtocol", "on_headers_complete"),
    ],
)
def test_start_up_fails_if_a_replaced_attribute_is_missing(
    tmp_path, model, tools, module, owner, attribute
):
    write_config(tmp_path, model, tools)
    program = (
        f"from {module} import {owner}; del {owner}.{attribute}; "
        "from cortex_api.cli import cortex; cortex(['dev', '--port', '0'])"
    )
    process = subprocess.run(
        [sys.executable, "-c", program],
        env=build_clean_environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert process.returncode == 2
    assert f"{owner} has no attribute {attribute}" in process.stderr
    assert "Traceback" not in process.stderr
