"""The A2A routes: the JSON-RPC endpoint at /a2a, and the agent card."""

from importlib.metadata import version
from urllib.parse import quote

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from cortex_api.http.auth import A2A_PATH, AGENT_CARD_PATH
from cortex_api.protocols.a2a.handler import A2aRequestHandler
from cortex_api.protocols.turns import get_addressed_agent
from cortex_worker.a2a_client.messages import EXTENSION_URI
from cortex_worker.config.schema import CortexConfig
from cortex_worker.models.identity import Scope, build_not_found_error


def build_agent_card(config: CortexConfig, url: str) -> types.AgentCard:
    name, description = config.agent.name, config.agent.description or config.agent.name
    bearer_scheme = types.HTTPAuthSecurityScheme(scheme="bearer")
    cortex_extension = types.AgentExtension(
        uri=EXTENSION_URI, description="Resending a message with the same ID is idempotent."
    )
    slug = config.agent.slug
    return types.AgentCard(
        name=name,
        description=description,
        version=version("cortex-worker"),
        supported_interfaces=[
            types.AgentInterface(
                url=url, protocol_binding="JSONRPC", protocol_version=protocol_version
            )
            for protocol_version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(
            streaming=True, push_notifications=False, extensions=[cortex_extension]
        ),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer_scheme)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=dict.fromkeys(("text/plain", *config.file_input.allowed_mime_types)),
        default_output_modes=["text/plain"],
        skills=[types.AgentSkill(id=slug, name=name, description=description, tags=[slug])],
    )


router = APIRouter()
_PARSE_ERROR = -32700
_READ_METHODS = ("GetTask", "SubscribeToTask", "tasks/get", "tasks/resubscribe")


@router.get(AGENT_CARD_PATH)
@router.get(f"{A2A_PATH}{AGENT_CARD_PATH}")
@router.get(f"{A2A_PATH}/{{agent}}{AGENT_CARD_PATH}", name="card")
async def get_card(request: Request) -> Response:
    name = request.path_params.get("agent")
    url = f"{_get_api_url(request)}{A2A_PATH}" + (f"/{quote(name)}" if name else "")
    return JSONResponse(agent_card_to_dict(build_agent_card(_get_a2a_agent(request), url)))


@router.post(A2A_PATH)
@router.post(f"{A2A_PATH}/{{agent}}", name="call")
async def handle_rpc(request: Request) -> Response:
    engine, actor = request.app.state.engine, request.state.actor
    try:  # The SDK accepts NaN and unpaired surrogates, and then fails on them.
        body = from_json(await request.body(), allow_inf_nan=False)
    except ValueError as error:
        rpc_error = {"code": _PARSE_ERROR, "message": f"The body is not JSON: {error}"}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": rpc_error})
    method = body.get("method") if isinstance(body, dict) else None
    actor.require_scope(Scope.READ if method in _READ_METHODS else Scope.WRITE)
    handler = A2aRequestHandler(engine, actor, _get_a2a_agent(request), _get_api_url(request))
    response = await JsonRpcDispatcher(handler, enable_v0_3_compat=True).handle_requests(request)
    if handler.http_error:
        raise handler.http_error
    return response


def _get_a2a_agent(request: Request) -> CortexConfig:
    if not (config := get_addressed_agent(request)).agent.a2a:
        raise build_not_found_error("such agent")
    return config


def _get_api_url(request: Request) -> str:
    request_base_url = request.url.replace(path=request.scope.get("root_path", ""), query="")
    return str(request.app.state.engine.config.api.public_url or request_base_url).rstrip("/")
