"""The `cortex` command. A command's module is imported only when it is run."""

import gc
import pkgutil
from typing import Any

import click
from click.shell_completion import CompletionItem

lazy from cortex_api.cli.process import exit_on_error

_SECTIONS = {
    "Start here": {
        "setup": ("editor:setup", "Configure an agent with a browser wizard."),
        "run": ("run:run", "Run one request, with live progress."),
        "chat": ("run:chat", "Start an interactive chat with the agent."),
        "batch": ("batch:batch", "Run a file of requests and export the results."),
        "dev": ("serve:dev", "Serve the API and a worker in one process."),
    },
    "Work": {
        "schedules": ("schedules:schedules", "Run a request or a batch on a cron schedule."),
        "sessions": ("sessions:sessions", "List, show, cancel, resume and answer sessions."),
        "memory": ("memory:memory", "List, search and erase a user's stored facts."),
        "tasks": ("sessions:tasks", "Report the status of external tasks."),
        "report": ("reports:report", "Count sessions, or list blocked, overdue or failed work."),
        "stats": ("reports:stats", "Show model calls, tokens and cost."),
        "replay": ("reports:replay", "Show a session as a timeline, with every call."),
        "ledger": ("reports:ledger", "Show the audit log."),
    },
    "The agent": {
        "init": ("init:init", "Write a working cortex.yaml."),
        "agents": ("agents:agents", "List the team's agents."),
        "ants": ("agents:ants", "Create, list and stop specialist agents (ants)."),
        "dry-run": (
            "diagnostics:dry_run",
            "Check the config, keys and tool servers. Calls no model.",
        ),
        "eval": ("evaluate:evaluate", "Score answers to test cases; compare two configs."),
        "delta": ("delta:delta", "Review, apply and roll back learned task types."),
        "blueprints": ("blueprints:blueprints", "Show, set and roll back a task type's lessons."),
        "config": ("diagnostics:config", "Print the config with its defaults, or its JSON Schema."),
        "config-ui": ("editor:config_ui", "Edit cortex.yaml in the browser."),
        "providers": ("diagnostics:providers", "List the configured models."),
        "mcps": ("diagnostics:mcps", "List the tool servers' tools."),
        "spec": ("diagnostics:spec", "Print the agent's capability manifest."),
        "publish": ("publish:publish", "Publish as an MCP server, Docker image or wheel."),
    },
    "A fleet": {
        "api": ("serve:api", "Serve the HTTP API."),
        "worker": ("serve:worker", "Run a Celery worker."),
        "flower": ("serve:flower", "Serve Flower with authentication."),
        "migrate": ("storage:migrate", "Check the config and upgrade the database."),
        "doctor": ("diagnostics:doctor", "Check an installation and suggest fixes."),
        "token": ("tokens:token", "Create, list and revoke users' API tokens."),
    },
    "Other": {
        "export": ("storage:export", "Write the whole database as JSON Lines."),
        "import": ("storage:import_", "Import an export file into the database."),
        "storage": ("storage:storage", "Back up, restore and prune the database."),
        "completion": ("completion:completion", "Print a shell's completion script."),
    },
}
_COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(
            f"{__name__}.commands.{_COMMANDS[cmd_name][0]}"
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Return completions for `incomplete` without importing the command modules."""
        names = (name for name in _COMMANDS if name.startswith(incomplete))
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=_COMMANDS[name][1]) for name in names), *options]

    def invoke(self, ctx: click.Context) -> Any:
        # Imports and commands create few reference cycles, so collect less often.
        gc.set_threshold(20_000, 10, 10)

        with exit_on_error():
            return super().invoke(ctx)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cortex-worker")
def cortex() -> None:
    """Cortex Worker plans a request as a DAG and runs it on Celery."""
