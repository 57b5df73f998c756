import pytest

from cortex_worker import CortexBuilder


@pytest.fixture
def agent(model, tools):
    builder = CortexBuilder("Coded", "Made in code.").llm(**model.config)
    return builder.tool_server("kit", **tools.config).validation(enabled=False)
