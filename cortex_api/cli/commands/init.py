"""`cortex init`."""

import json
from pathlib import Path

import click
from jinja2 import Environment, PackageLoader

from cortex_api.cli.options import config_option
from cortex_worker.base.errors import ConfigError, convert_validation_errors
from cortex_worker.config.models import ModelConfig, parse_model_name
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.settings import Settings
lazy from cortex_worker.llm.providers import get_key_variable, get_provider

SCHEMA_FILE = "cortex.schema.json"
DEFAULT_MODEL = "anthropic/claude-sonnet-5-5"
CUSTOM_HOST_KEY_VARIABLE = "MODEL_API_KEY"


def render_json_schema() -> str:
    return json.dumps(CortexConfig.model_json_schema(), indent=2)


def render_starter_config(model: ModelConfig) -> str:
    templates = Environment(loader=PackageLoader("cortex_api.cli"), trim_blocks=True)
    text = templates.get_template("starter.yaml.jinja").render(model=model, schema=SCHEMA_FILE)
    return f"{text}\n"


@click.command()
@click.option("--model", metavar="PROVIDER/NAME", default=DEFAULT_MODEL, show_default=True)
@click.option("--base-url", help="The model's base URL, such as that of a `local` model.")
@config_option
def init(model: str, base_url: str | None, path: Path | None) -> None:
    """Write a working cortex.yaml, and its JSON Schema for editors."""
    path = path or Settings.load().config
    with convert_validation_errors():
        model_config = ModelConfig(**parse_model_name(model), base_url=base_url)
    if get_provider(model_config).needs_key and get_key_variable(model_config) is None:
        model_config = model_config.model_copy(update={"api_key_env_var": CUSTOM_HOST_KEY_VARIABLE})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(render_starter_config(model_config))
        path.with_name(SCHEMA_FILE).write_text(render_json_schema(), "utf-8")
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}.") from None
    hint = (
        f"Set {get_key_variable(model_config)}, then try"
        if get_provider(model_config).needs_key
        else "Try"
    )
    click.echo(f'Wrote {path}. {hint}: cortex run "Compare three ways to store energy"', err=True)
