"""`cortex setup` and `cortex config-ui`."""

import threading
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cortex_api.cli.commands.init import (
    DEFAULT_MODEL,
    SCHEMA_FILE,
    render_json_schema,
    render_starter_config,
)
from cortex_api.cli.options import combine_options, config_option, port_option
from cortex_api.cli.process import INITIAL_ENVIRONMENT, install_stop_signals, run_async
from cortex_api.cli.server import open_listener, serve_http
from cortex_api.editor.app import create_app
from cortex_api.editor.auth import EditorTokens
from cortex_api.editor.draft import Draft
from cortex_api.editor.variables import replace_file
from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import is_object_reference
from cortex_worker.config.models import ModelConfig, parse_model_name
from cortex_worker.config.settings import Settings
from cortex_worker.config.team import is_markdown


def _build_editor_options[Command: Callable[..., Any]](port: int) -> Callable[[Command], Command]:
    return combine_options(
        port_option(port),
        click.option("--no-browser", is_flag=True, help="Only print the link."),
        config_option,
    )


@click.command()
@_build_editor_options(port=7799)
def setup(port: int, no_browser: bool, path: Path | None) -> None:
    """Configure an agent with a browser wizard. Listens on loopback only."""
    _serve_editor("setup", port, no_browser, path)


@click.command("config-ui")
@_build_editor_options(port=7801)
def config_ui(port: int, no_browser: bool, path: Path | None) -> None:
    """Edit all of cortex.yaml in the browser. Listens on loopback only."""
    _serve_editor("settings", port, no_browser, path)


def _serve_editor(page: str, port: int, no_browser: bool, config_path: Path | None) -> None:
    path = config_path or Settings.load().config
    if is_object_reference(path):
        raise ConfigError(f"'{path}' is an agent defined in Python. The editor edits only YAML.")
    if is_markdown(path):
        raise ConfigError(f"The editor edits only YAML. Open '{path}' in a text editor.")
    draft = Draft(
        path,
        render_starter_config(ModelConfig(**parse_model_name(DEFAULT_MODEL))),
        INITIAL_ENVIRONMENT,
    )
    listener, tokens = open_listener("127.0.0.1", port), EditorTokens()
    link = f"http://127.0.0.1:{listener.getsockname()[1]}/#/{page}?token={tokens.link_token}"

    def handle_save() -> None:
        click.echo(f"Saved {path}.", err=True)
        if f"$schema={SCHEMA_FILE}" in draft.text:
            replace_file(path.with_name(SCHEMA_FILE), render_json_schema().encode())

    async def main() -> None:
        stop, _ = install_stop_signals()
        app = create_app(draft, tokens, handle_save, stop.set)
        click.echo(
            f"Editing {path}. The link signs in one browser. Press Ctrl-C to exit.", err=True
        )
        click.echo(link)
        if not no_browser:  # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
        await serve_http(app, listener, stop, "The editor")

    run_async(main())
    if draft.is_changed:
        click.echo("The draft was not saved.", err=True)
