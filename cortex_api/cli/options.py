"""Options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel, ValidationError

from cortex_worker.base.errors import InvalidRequest, format_field_path, format_validation_error


def combine_options[Command: Callable[..., Any]](
    *options: Callable[[Any], Any],
) -> Callable[[Command], Command]:
    def apply_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def port_option[Command: Callable[..., Any]](default: int) -> Callable[[Command], Command]:
    port_type = click.IntRange(0, 65_535)
    return click.option("--port", type=port_type, default=default, show_default=True)


host_option = click.option("--host", default="127.0.0.1", show_default=True)
config_option = click.option(
    "--config",
    "--app",
    "path",
    type=click.Path(path_type=Path),
    help="A cortex.yaml, or a builder as module:agent.  [default: $CORTEX_CONFIG, ./cortex.yaml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
common_options = combine_options(config_option, json_option)
model_option = click.option(
    "--model", metavar="PROVIDER/NAME", help="Use this as the default model. Embedded only."
)
user_option = click.option("--user", "user_id", help="Such as ana or system:nightly.")
cursor_option = click.option("--cursor", help="Pagination cursor from the previous page.")
paging_options = combine_options(
    click.option("--limit", default=20, show_default=True), cursor_option
)
budget_options = combine_options(
    click.option("--budget-tokens", type=int, help="Token limit for starting model calls."),
    click.option("--budget-usd", type=float, help="Cost limit in USD for starting model calls."),
)
agent_option = click.option("--agent", help="Name of a team agent.  [default: the team's lead]")
run_options = combine_options(
    agent_option,
    click.option("--priority", type=int, help="From -10 to 10, higher first."),
    budget_options,
    click.option("--webhook-url", help="URL to notify when the work finishes."),
    click.option("--label", multiple=True, metavar="KEY=VALUE", help="An entry for `metadata`."),
)


def parse_options[Model: BaseModel](
    model_class: type[Model], options: dict[str, Any], **overrides: Any
) -> Model:
    """Build a `model_class` from the entries of `options` and `overrides` that match its fields."""
    values = {
        name: value for name, value in (options | overrides).items() if value not in (None, ())
    }
    values["budget"] = {unit: values.get(f"budget_{unit}") for unit in ("tokens", "usd")}
    for label in values.get("label", ()):
        key, separator, value = label.partition("=")
        if not (key and separator):
            raise InvalidRequest(f"--label takes KEY=VALUE, not '{label}'.")
        values.setdefault("metadata", {})[key] = value
    try:
        return model_class(
            **{name: values[name] for name in model_class.model_fields if name in values}
        )
    except ValidationError as error:
        raise InvalidRequest(format_validation_error(error, _format_option)) from None


def _format_option(field_path: Sequence[str | int]) -> str:
    """Return the option that sets a field, with its value, or else the field's dotted path."""
    context = click.get_current_context()
    parameter_names = {"_".join(map(str, field_path[:length])) for length in (1, 2)}
    for parameter in context.command.params:
        if isinstance(parameter, click.Option) and parameter.name in parameter_names:
            option, value = max(parameter.opts, key=len), context.params[parameter.name]
            # A URL may contain a secret.
            is_printable = isinstance(value, str | int | float) and "://" not in str(value)
            return f"{option} {repr(value)[:100]}" if is_printable else option
    return format_field_path(field_path)


def normalize_timestamp(text: str | None) -> str | None:
    """Expand a date without a time to midnight UTC, and return any other `text` unchanged."""
    return f"{text}T00:00:00Z" if text and len(text) == len("2027-03-14") else text
