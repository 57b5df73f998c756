"""Startup fails if the installed litellm lacks a private attribute that Cortex uses."""

import pkgutil
import sys

import pytest

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.transports import litellm

GEMINI_MODULE = "litellm.llms.vertex_ai.gemini.vertex_and_google_ai_studio_gemini"


@pytest.mark.parametrize(
    "path",
    [
        "litellm.main._get_encoding",
        "litellm.utils._build_model_info",
        "litellm.utils.messages_without_foreign_thought_signatures",
        "litellm.CustomStreamWrapper._upstream_iterator",
        "litellm.litellm_core_utils.core_helpers._FINISH_REASON_MAP",
        "litellm.litellm_core_utils.litellm_logging.Logging.dispatch_success_handlers",
        f"{GEMINI_MODULE}._malformed_without_output_error",
        "httpx.AsyncClient._send_single_request",
        "openai._models.FinalRequestOptions.get_max_retries",
    ],
)
async def test_prepare_names_a_missing_attribute(monkeypatch, path):
    litellm._import_litellm()
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    monkeypatch.setattr(litellm, "_import_litellm", litellm._import_litellm.__wrapped__)
    for module in ("litellm_call", "litellm_patches"):
        monkeypatch.setattr(
            f"cortex_worker.llm.transports.{module}",
            sys.modules[f"cortex_worker.llm.transports.{module}"],
        )
        monkeypatch.delitem(sys.modules, f"cortex_worker.llm.transports.{module}")
    transport = litellm.LitellmTransport(ModelConfig(provider="openai", model="m"), "key", None)

    with pytest.raises(ConfigError, match=f"{name}.*pip check"):
        await transport.prepare()
