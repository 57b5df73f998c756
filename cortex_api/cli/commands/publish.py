"""`cortex publish`."""

import re
import shlex
from pathlib import Path

import click
from jinja2 import Environment, PackageLoader
lazy from wheel.wheelfile import WheelFile

from cortex_api.cli.backend import get_local_actor, load_runtime, load_server_runtime
from cortex_api.cli.commands.serve import serve_api
from cortex_api.cli.files import open_atomic_output, translate_file_errors
from cortex_api.cli.options import config_option, host_option, model_option, port_option
from cortex_api.cli.packaging import build_requirements, collect_agent_files
from cortex_api.cli.process import install_stop_signals, run_async
from cortex_api.cli.server import (
    LOOPBACK_HOSTS,
    get_anonymous_actor,
    get_or_create_tokens,
    open_listener,
    print_console_link,
    serve_http,
)
from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import is_object_reference
lazy from cortex_api.protocols.mcp import create_mcp_http_app, create_mcp_server
lazy from cortex_worker.admin.tokens import Authenticator
lazy from cortex_worker.runtime import Runtime

_TEMPLATES = Environment(
    loader=PackageLoader("cortex_api.cli"), trim_blocks=True, keep_trailing_newline=True
)
_include_option = click.option(
    "--include", multiple=True, metavar="GLOB", help="Files to add to the config, skills and *.py."
)


@click.group()
def publish() -> None:
    """Publish the agent as an MCP server, a web console, a Docker image or a wheel."""


@publish.command()
@click.option(
    "--transport",
    type=click.Choice(["http", "sse", "stdio"]),
    default="http",
    help="http and sse each serve both /mcp and /sse.",
)
@click.option("--stdio", "transport", flag_value="stdio", help="The same as --transport stdio.")
@host_option
@port_option(8080)
@click.option("--no-auth", is_flag=True, help="Disable authentication. Loopback only.")
@model_option
@config_option
def mcp(
    transport: str, host: str, port: int, no_auth: bool, model: str | None, path: Path | None
) -> None:
    """Serve the agent as one MCP tool. Without a fleet, also run an embedded worker."""
    if no_auth and host not in LOOPBACK_HOSTS:
        raise ConfigError("--no-auth is only for a loopback address, such as 127.0.0.1.")
    runtime = load_runtime(path, model, is_server=True)
    owner = f"mcp:{runtime.config.agent.principal_id}"

    async def main() -> None:
        if transport == "stdio":  # Each client starts its own process.
            async with runtime.open_serving_engine(not runtime.fleet, owner=None) as engine:
                await create_mcp_server(engine, get_local_actor()).run_stdio_async()
            return
        stop, _ = install_stop_signals()
        listener = open_listener(host, port)
        async with runtime.open_serving_engine(not runtime.fleet, owner=owner) as engine:
            authenticator = (
                None if no_auth else Authenticator(engine, get_or_create_tokens(runtime))
            )
            async with create_mcp_http_app(
                create_mcp_server(engine, get_local_actor()), host, authenticator
            ) as app:
                await serve_http(app, listener, stop, "The MCP server", "/mcp")

    run_async(main())


@publish.command()
@click.option("--host", help="[default: the config's ui.host]")
@click.option("--port", type=click.IntRange(0, 65_535), help="[default: the config's ui.port]")
@model_option
@config_option
def ui(host: str | None, port: int | None, model: str | None, path: Path | None) -> None:
    """Serve the console and the API. Without a fleet, also run an embedded worker."""
    runtime = load_server_runtime(path, model)
    if not (settings := runtime.config.ui).enabled:
        raise ConfigError("The console is disabled by `ui.enabled: false` in the config.")
    host, port = host or settings.host, settings.port if port is None else port
    anonymous_actor, listener = get_anonymous_actor(runtime, host), open_listener(host, port)

    async def main() -> None:
        stop, _ = install_stop_signals()
        async with runtime.open_serving_engine(with_worker=not runtime.fleet) as engine:
            tokens = get_or_create_tokens(runtime)
            print_console_link(runtime, listener, tokens, "chat")
            await serve_api(engine, tokens, listener, stop, anonymous_actor)

    run_async(main())


def _build_copy_arguments(file_names: list[str]) -> list[list[str]]:
    """Return the arguments of each COPY instruction.

    The files of one directory share an instruction, because an image's layer count is limited.
    """
    sources_by_target: dict[str, list[str]] = {}
    for name in file_names:
        destination = name[: name.rfind("/") + 1] or name
        sources_by_target.setdefault(f"/agent/{destination}", []).append(name)
    return [[*sources, target] for target, sources in sources_by_target.items()]


def _build_package_name(runtime: Runtime) -> str:
    return f"{runtime.config.agent.slug.strip('_')}_agent"


@publish.command()
@click.option("--tag", help="Image tag for the printed `docker build` command.")
@click.option(
    "--base-image", default="cortex-worker", show_default=True, help="Built from docker/Dockerfile."
)
@click.option("--with-ui", is_flag=True, help="Run `publish ui` instead of `dev`.")
@_include_option
@config_option
def docker(
    tag: str | None, base_image: str, with_ui: bool, include: tuple[str, ...], path: Path | None
) -> None:
    """Write Dockerfile.cortex next to the config, to build an image that contains the agent."""
    runtime = load_runtime(path)
    config, file_names = collect_agent_files(runtime, path, include)
    target = runtime.config.directory / "Dockerfile.cortex"
    with open_atomic_output(target) as file:
        file.write(
            _TEMPLATES.get_template("Dockerfile.jinja").render(
                base=base_image,
                config=config,
                copies=_build_copy_arguments(file_names),
                ui_port=with_ui and runtime.config.ui.port,
            )
        )
    build_command = (
        "docker",
        "build",
        "-f",
        target,
        "-t",
        tag or _build_package_name(runtime),
        target.parent,
    )
    click.echo(shlex.join(map(str, build_command)))


@publish.command()
@click.option("--output-dir", type=click.Path(path_type=Path), default="dist", show_default=True)
@click.option("--version", "release", default="0.1.0", show_default=True)
@click.option("--requires", multiple=True, metavar="PACKAGE", help="A pip requirement specifier.")
@_include_option
@config_option
def package(
    output_dir: Path,
    release: str,
    requires: tuple[str, ...],
    include: tuple[str, ...],
    path: Path | None,
) -> None:
    """Build a wheel whose console script runs `cortex` with this agent's config."""
    if not re.fullmatch(r"\d+(\.\d+)*", release):
        raise ConfigError(f"--version takes numbers and dots, as in 1.2.0, not '{release}'.")
    runtime = load_runtime(path)
    (config, file_names), name = (
        collect_agent_files(runtime, path, include),
        _build_package_name(runtime),
    )
    command, dist_info = name.replace("_", "-"), f"{name}-{release}.dist-info"
    target = output_dir / f"{name}-{release}-py3-none-any.whl"
    requirement_lines = "".join(
        f"Requires-Dist: {entry}\n" for entry in build_requirements(requires)
    )
    with translate_file_errors():
        output_dir.mkdir(parents=True, exist_ok=True)
        with WheelFile(str(target), "w") as wheel:
            for entry in file_names:
                wheel.write(str(runtime.config.directory / entry), f"{name}/agent/{entry}")
            main_source = _TEMPLATES.get_template("main.py.jinja").render(
                config=config, is_code=is_object_reference(config), command=command
            )
            wheel.writestr(f"{name}/__init__.py", main_source)
            wheel.writestr(
                f"{dist_info}/entry_points.txt", f"[console_scripts]\n{command} = {name}:main\n"
            )
            wheel.writestr(
                f"{dist_info}/METADATA",
                f"Metadata-Version: 2.1\nName: {command}\nVersion: {release}\n{requirement_lines}",
            )
            wheel.writestr(
                f"{dist_info}/WHEEL",
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            )
    click.echo(target)
