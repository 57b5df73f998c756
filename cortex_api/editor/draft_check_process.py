"""The subprocess that tests a draft. Reads JSON from standard input and prints checks as JSON."""

import asyncio
import json
import os
import sys
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cortex_api.editor.validation import expand_config_variables
from cortex_api.editor.values import KeyPath, format_key_path, get_value, parse_values
from cortex_worker.admin import diagnostics
from cortex_worker.admin.diagnostics import Check, check_agent, check_installation
from cortex_worker.base.errors import CortexError, format_validation_error
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.settings import Settings
from cortex_worker.config.team import RawConfig, build_team_config, validate_config_data
from cortex_worker.config.yaml_file import parse_yaml
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, Prompt, Role
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.runtime import Runtime
from cortex_worker.worker.resources import open_resources

_TEST_PROMPT = Prompt([{"role": "user", "content": "Reply with the word: ready"}], max_tokens=32)
_MAX_LISTED_TOOLS = 12


async def _check_whole_config(text: str, path: Path) -> list[Check]:
    node, data = parse_yaml(text, path, os.environ)
    config = build_team_config(RawConfig(data, path, node))
    runtime = Runtime.load(Settings.load(), config)
    async with open_resources(runtime.config, runtime.redact, LocalPubSub("")) as resources:
        checks = (await check_agent(resources)).checks
    # An embedded engine would create its database, which locks keys of the draft.
    if runtime.fleet:
        async with runtime.open_engine() as engine:
            checks += [check async for check in check_installation(engine)]
    return checks


def _build_minimal_config(values: Any, key_path: KeyPath, path: Path) -> CortexConfig:
    """Build a config with only the section at `key_path`, so that other errors do not block it."""
    section = expand_config_variables(get_value(values, key_path), os.environ)
    base_config: dict[str, Any] = {"agent": {"name": "Trial", "description": ""}}
    if key_path[0] == "tool_servers":
        base_config["llm_access"] = {"default": {"provider": "local", "model": "unused"}}
        return validate_config_data(base_config | {"tool_servers": {key_path[1]: section}}, path)
    model = section | {"fallbacks": []} if isinstance(section, dict) else section
    return validate_config_data(base_config | {"llm_access": {"default": model}}, path)


async def _check_model(config: CortexConfig) -> Check:
    async with aclosing(Gateway(config, LocalPubSub(""))) as gateway:
        await gateway.prepare_transports()
        started_at = time.monotonic()
        reply = await gateway.send_prompt(Caller("trial", Role.TASK, None), _TEST_PROMPT)
    detail = f"answered in {time.monotonic() - started_at:.2f} s"
    return Check(subject=reply.spend.model, ok=True, detail=detail)


async def _check_tool_server(config: CortexConfig) -> Check:
    (name,), tools = config.tool_servers, await diagnostics.describe_tools(config, str)
    if tools and tools[0].error:
        return Check(subject=name, ok=False, detail=tools[0].error)
    names = [str(tool.tool) for tool in tools[:_MAX_LISTED_TOOLS]] + ["…"] * (
        len(tools) > _MAX_LISTED_TOOLS
    )
    count_text = "1 tool" if len(tools) == 1 else f"{len(tools)} tools"
    return Check(
        subject=name, ok=True, detail=": ".join(filter(None, (count_text, ", ".join(names))))
    )


async def _run_checks(text: str, path: Path, key_path: KeyPath) -> list[Check]:
    try:
        if not key_path:
            return await _check_whole_config(text, path)
        config = _build_minimal_config(parse_values(text), key_path, path)
        return [await (_check_tool_server if config.tool_servers else _check_model)(config)]
    except (CortexError, ValidationError) as error:
        detail = (
            format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        )
        return [Check(subject=format_key_path(key_path[-1:]) or "config", ok=False, detail=detail)]


def main() -> None:
    request = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # Redirect standard output, because user code may print.
        checks = asyncio.run(
            _run_checks(request["text"], Path(request["path"]), tuple(request["where"]))
        )
        json.dump([check.model_dump() for check in checks], output)


if __name__ == "__main__":
    main()
