"""Loads an agent's config from a file or from a Python object."""

import re
from pathlib import Path

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.builder import CortexBuilder
from cortex_worker.config.functions import load_object
from cortex_worker.config.models import set_default_model
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.team import build_team_config, read_agent_config


def load_config(path: Path, model: str | None = None) -> CortexConfig:
    """Load the config at `path`, with its team. `model` overrides `llm_access.default`."""
    raw_config = read_agent_config(path)
    if model:
        set_default_model(raw_config.data, model)
    else:
        raw_config.apply_model_override()
    return build_team_config(raw_config)


ConfigSource = str | Path | CortexBuilder | CortexConfig


def is_object_reference(source: ConfigSource) -> bool:
    """Return whether `source` names a Python object, such as `module:agent`."""
    return isinstance(source, str | Path) and bool(re.fullmatch(r"[\w.]+:\w+", str(source)))


def resolve_config(source: ConfigSource, model: str | None = None) -> CortexConfig:
    if is_object_reference(source):
        loaded_object = load_object(str(source), Path.cwd())
        if not isinstance(loaded_object, CortexBuilder | CortexConfig):
            raise ConfigError(f"'{source}' is not a CortexBuilder or a CortexConfig.")
        source = loaded_object
    if isinstance(source, str | Path):
        return load_config(Path(source), model)
    if model:
        raise ConfigError("--model applies to a cortex.yaml. Change the builder's `llm` instead.")
    return source.build() if isinstance(source, CortexBuilder) else source
