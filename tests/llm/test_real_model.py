"""Opt-in: set REAL_MODEL_URL and REAL_MODEL_NAME, and REAL_MODEL_PROVIDER if it is not `local`."""

import json
import os
import subprocess

import pytest
import yaml

from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment

pytestmark = [
    pytest.mark.skipif("REAL_MODEL_URL" not in os.environ, reason="REAL_MODEL_URL is not set"),
    pytest.mark.timeout(1800),
]


def test_planned_session_calls_a_tool_and_uses_its_result(tmp_path, tools):
    schema = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    tools.tools = [
        {"name": "get_stock", "description": "Get an item's stock", "inputSchema": schema}
    ]
    tools.set_response("get_stock", "There are 4217 in stock.")
    model = {
        "provider": os.environ.get("REAL_MODEL_PROVIDER", "local"),
        "model": os.environ.get("REAL_MODEL_NAME", "default"),
        "base_url": os.environ["REAL_MODEL_URL"],
        "max_tokens": 400,
        "temperature": 0,
    }
    config = {
        "agent": {"name": "Stock", "description": "Answers questions about stock."},
        "llm_access": {"default": model},
        "tool_servers": {"warehouse": tools.config},
        "task_types": [{"name": "look_up", "description": "Get the stock of one item."}],
    }
    (tmp_path / "cortex.yaml").write_text(yaml.safe_dump(config))
    command = [CORTEX_EXECUTABLE, "run", "--json", "How many bolts are in stock?"]
    process = subprocess.run(command, stdout=subprocess.PIPE, env=build_clean_environment())
    session = json.loads(process.stdout)
    print(process.stdout.decode())

    assert tools.calls and session["token_usage"]["by_role"]["planner"] > 0
    assert "4217" in session["response"].replace(",", "")
