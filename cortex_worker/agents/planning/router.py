"""Selects the team member whose description best matches a request."""

from pydantic import BaseModel, JsonValue

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.prompting import (
    ThreadTurns,
    ask_until_valid,
    build_strict_schema,
    parse_json_reply,
    render_history,
    render_messages,
)
from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import suggest_name, truncate_with_marker
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.request import Prompt, Role


class _RouterReply(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    agent: str


async def route_request(ctx: StepContext, history: ThreadTurns) -> CortexConfig:
    team, max_prompt_bytes = (
        ctx.resources.config.team,
        ctx.resources.gateway.get_max_prompt_bytes(Role.ROUTER),
    )
    if len(team) == 1:
        return next(iter(team.values()))

    def parse_reply(text: str) -> CortexConfig:
        name = parse_json_reply(_RouterReply, text).agent
        if name not in team:
            raise CortexError(
                f"No agent is named '{name}'; {suggest_name(name, team)}", code="no_route"
            )
        return team[name]

    messages = render_messages(
        "router",
        agent=ctx.resources.config.agent,
        team=[member.agent for member in team.values()],
        history=render_history("", history, max_prompt_bytes),
        files=await ctx.store.read_input_files(),
        request=truncate_with_marker(ctx.claimed_step.request, max_prompt_bytes // 4),
    )
    name_schema: JsonValue = {"type": "string", "enum": list(team)}
    prompt = Prompt(messages, schema=build_strict_schema(agent=name_schema))
    return await ask_until_valid(ctx, "route", Role.ROUTER, prompt, parse_reply)
