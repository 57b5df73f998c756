"""Builds the API app with the protocols that the config enables, importing only their SDKs."""

from collections.abc import Mapping

from fastapi import FastAPI

from cortex_api.http.app import create_app
from cortex_worker.config.functions import require_extra
from cortex_worker.engine import Engine
from cortex_worker.models.identity import Actor, Scope
lazy from cortex_api.protocols.a2a.routes import router as a2a
lazy from cortex_api.protocols.ag_ui.routes import router as ag_ui


def create_full_app(
    engine: Engine, tokens: Mapping[str, frozenset[Scope]], anonymous_actor: Actor | None = None
) -> FastAPI:
    app, config = create_app(engine, tokens, anonymous_actor), engine.config
    if any(agent_config.agent.a2a for agent_config in config.agent_configs):
        require_extra("a2a", "a2a")

        app.include_router(a2a, include_in_schema=False)
    if config.api.ag_ui:
        require_extra("ag-ui", "ag_ui")

        app.include_router(ag_ui, include_in_schema=False)
    return app
