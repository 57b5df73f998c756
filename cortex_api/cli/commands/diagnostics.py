"""`cortex dry-run`, `doctor`, `spec`, `providers`, `mcps` and `config`."""

import json
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from cortex_api.cli.backend import load_runtime
from cortex_api.cli.options import (
    agent_option,
    common_options,
    config_option,
    json_option,
    model_option,
)
from cortex_api.cli.output.tables import print_page
from cortex_api.cli.output.terminal import escape_json_controls, format_json, sanitize_text
from cortex_api.cli.process import EXIT_INCOMPLETE, EXIT_USAGE_ERROR, run_async
from cortex_worker.base.errors import ConfigError, convert_validation_errors
from cortex_worker.config.schema import CortexConfig
from cortex_worker.models.common import Page
from cortex_worker.models.sessions import Submission
from cortex_worker.pubsub.base import LocalPubSub
lazy from cortex_worker.admin import diagnostics
lazy from cortex_worker.admin.diagnostics import Check, check_agent, check_installation
lazy from cortex_worker.worker.resources import open_resources


@click.command("dry-run")
@click.argument("request", required=False)
@model_option
@config_option
@json_option
def dry_run(request: str | None, model: str | None, path: Path | None, as_json: bool) -> None:
    """Check the config, keys, handlers and tool servers, and draw the graph. Calls no model."""
    runtime = load_runtime(path, model)
    if request is not None:
        with convert_validation_errors():
            Submission(request=request)
    runtime.validate_config()

    async def main() -> diagnostics.DryRun:
        async with open_resources(runtime.config, runtime.redact, LocalPubSub("")) as resources:
            return await diagnostics.check_agent(resources)

    report = run_async(main())
    click.echo(format_json(report) if as_json else sanitize_text(_format_dry_run(report)))
    if not report.ok:
        failure_lines = (
            f"{check.subject}: {check.detail}" for check in report.checks if not check.ok
        )
        click.echo(sanitize_text("\n".join(failure_lines)), err=True)
        sys.exit(EXIT_USAGE_ERROR)


def _format_dry_run(report: diagnostics.DryRun) -> str:
    lines = ["✓ config"]
    lines += (check.line for check in report.checks)
    if report.routes_to:
        return "\n".join(
            [*lines, f"\nEach request is routed to one of: {', '.join(report.routes_to)}"]
        )
    is_static = report.execution_mode == "static"
    lines.append("\nThe graph:" if is_static else "\nThe planner builds a graph from these types:")
    for wave_number, wave in enumerate(report.waves):
        for index, name in enumerate(wave):
            dependency_text = (
                f"  ← {', '.join(report.depends_on[name])}" if report.depends_on[name] else ""
            )
            lines.append(f"{'' if index else f'wave {wave_number}':8}{name}{dependency_text}")
    return "\n".join(lines)


@click.command()
@common_options
def doctor(path: Path | None, as_json: bool) -> None:
    """Check the database, Redis, workers, queues, keys and tool servers, as a worker would."""
    runtime = load_runtime(path)

    async def main() -> list[Check]:
        async with runtime.open_engine() as engine:
            checks = [check async for check in check_installation(engine)]
            try:
                async with open_resources(
                    runtime.config, runtime.redact, engine.pubsub
                ) as resources:
                    return checks + (await check_agent(resources)).checks
            except ConfigError as error:
                return [*checks, Check(subject="keys and code", ok=False, detail=str(error))]

    checks = [
        check.model_copy(update={"detail": runtime.redact(check.detail)})
        for check in run_async(main())
    ]
    failed_subjects = {check.subject for check in checks if not check.ok}
    checks = [check for check in checks if not (check.ok and check.subject in failed_subjects)]
    lines = "\n".join(check.line for check in checks)
    click.echo(format_json(Page(data=checks)) if as_json else sanitize_text(lines))
    sys.exit(0 if all(check.ok for check in checks) else EXIT_INCOMPLETE)


def _print_document(value: Any, as_json: bool) -> None:
    click.echo(
        escape_json_controls(json.dumps(value, indent=2, ensure_ascii=False))
        if as_json
        else yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    )


@click.command()
@click.option("--format", type=click.Choice(["json", "yaml"]), default="json", show_default=True)
@common_options
def spec(format: str, path: Path | None, as_json: bool) -> None:
    """Print the agent's capability manifest, without URLs, commands or keys."""
    _print_document(
        diagnostics.build_manifest(load_runtime(path).config), as_json or format == "json"
    )


@click.command()
@agent_option
@common_options
def providers(agent: str | None, path: Path | None, as_json: bool) -> None:
    """List the configured models, with their API key variables, prices and context windows."""
    models = diagnostics.describe_models(load_runtime(path).config.require_agent_config(agent))
    print_page(
        Page(data=models),
        as_json,
        lambda model: {
            "name": model.name,
            "model": f"{model.provider}/{model.model}",
            "key": model.key_variable
            and f"{model.key_variable} ({'set' if model.key_is_set else 'not set'})",
            "context": model.context_window,
            "$ a million in": "unknown" if model.input_price is None else f"{model.input_price:g}",
            "out": "unknown" if model.output_price is None else f"{model.output_price:g}",
        },
    )
    for model in models:
        if model.error:
            click.echo(f"{model.name}: {model.error}", err=True)


@click.command()
@agent_option
@common_options
def mcps(agent: str | None, path: Path | None, as_json: bool) -> None:
    """Connect to the tool servers, and list their tools."""
    runtime = load_runtime(path)
    tools = run_async(
        diagnostics.describe_tools(runtime.config.require_agent_config(agent), runtime.redact)
    )
    print_page(
        Page(data=tools),
        as_json,
        lambda tool: {
            "server": tool.server,
            "tool": tool.tool,
            "permission": tool.permission,
            "safe to repeat": tool.tool and ("yes" if tool.repeatable else "no"),
            "about": tool.error or tool.description[:80],
        },
    )
    sys.exit(EXIT_INCOMPLETE if any(tool.error for tool in tools) else 0)


@click.group()
def config() -> None:
    """Inspect cortex.yaml and its schema."""


@config.command()
@agent_option
@common_options
def show(agent: str | None, path: Path | None, as_json: bool) -> None:
    """Print the config with defaults filled in and secrets redacted."""
    runtime = load_runtime(path)
    _print_document(
        diagnostics.dump_redacted_config(
            runtime.config.require_agent_config(agent), runtime.redact
        ),
        as_json,
    )


@config.command()
def schema() -> None:
    """Print the JSON Schema of cortex.yaml."""
    _print_document(CortexConfig.model_json_schema(), True)
