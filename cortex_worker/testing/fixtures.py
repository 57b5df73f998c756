"""Fixtures that pytest loads automatically, as a plugin."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from cortex_worker.testing import MockLLMClient
lazy from cortex_worker.config.loader import ConfigSource
lazy from cortex_worker.library.framework import CortexFramework


@pytest.fixture
def mock_llm() -> MockLLMClient:
    return MockLLMClient()


@pytest.fixture
def cortex_framework(
    mock_llm: MockLLMClient, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[[ConfigSource], CortexFramework]]:
    """Start a framework from a config file or builder, with `mock_llm` and temporary storage."""
    monkeypatch.setenv("CORTEX_STORAGE_PATH", str(tmp_path / "cortex_storage"))
    with ExitStack() as stack:
        yield lambda config: stack.enter_context(CortexFramework(config=config, llm=mock_llm))
