"""Builds a validated plan from a request, including the intent gate's replies and questions."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from pydantic import BaseModel, JsonValue

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.prompting import (
    ThreadTurns,
    ask_until_valid,
    build_strict_schema,
    parse_json_reply,
    render_history,
    render_messages,
    render_prompt,
)
from cortex_worker.agents.tasks.handoffs import build_handoff_tools
from cortex_worker.agents.tool_catalogue import rank_tools, summarize_description
from cortex_worker.base.errors import CortexError, InvalidPlan
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.task_types import TaskType
from cortex_worker.llm.request import Message, Prompt, Role
from cortex_worker.models.learning import LearnedType, resolve_learned_types
from cortex_worker.models.plan import ExecutionPlan, Plan, PlanMetadata, PlanTask
from cortex_worker.models.states import Purpose

_TOOL_LINE_BYTES = 200
_TOOL_LIST_SIZE_DIVISOR = 4


async def render_tool_overview(ctx: StepContext, max_prompt_bytes: int) -> str:
    """Render the planner's tool list.

    Above the limit, list the tools that best match the request.
    """
    resources, scout_config = ctx.resources, ctx.resources.config.agent.capability_scout
    types_by_server = defaultdict(list)
    for task_type in resources.config.task_types if scout_config.enabled else ():
        for server in resources.config.get_server_names(task_type) if task_type.is_react else ():
            types_by_server[server].append(task_type.name)
    if not types_by_server:
        return ""
    listed_tools = tools = await resources.catalogue.list_tools(
        resources.tools, types_by_server, scout_config.timeout_seconds
    )
    if len(tools) > (
        max_tools := min(
            scout_config.max_tools, max_prompt_bytes // _TOOL_LIST_SIZE_DIVISOR // _TOOL_LINE_BYTES
        )
    ):
        listed_tools = [
            tools[index] for index in rank_tools(tools, ctx.claimed_step.request)[:max_tools]
        ]
    tools_by_server = defaultdict(list)
    for tool in listed_tools:
        tools_by_server[tool.server].append(
            (summarize_description(tool.name), summarize_description(tool.description))
        )
    return render_prompt(
        "scout",
        types_by_server=types_by_server,
        servers=resources.config.tool_servers,
        tools_by_server=tools_by_server,
        tool_counts=Counter(tool.server for tool in tools),
    )


MAX_OPTIONS = 10


def is_intent_gate_active(ctx: StepContext) -> bool:
    claimed_step = ctx.claimed_step
    is_unattended = claimed_step.batch_id or claimed_step.schedule or not ctx.is_interactive
    return ctx.resources.config.agent.intent_gate.enabled and not is_unattended


def get_intent_gate_fields(ctx: StepContext, question_count: int) -> list[str]:
    """Return the fields that the planner may set instead of `tasks`, given `question_count`."""
    if not is_intent_gate_active(ctx):
        return []
    can_ask = question_count < ctx.resources.config.agent.intent_gate.max_questions
    # A request that has files or needed a clarification requires tasks, not a direct reply.
    can_reply = not (question_count or ctx.claimed_step.settings.has_files)
    return ["reply"] * can_reply + ["question", "options"] * can_ask


def request_clarification(ctx: StepContext, key: str, question: str, options: list[str]) -> str:
    """Return the question and its answer, to append to the request.

    Raises HumanInputRequired until the question is answered.
    """
    # After a resume the planner may ask a different question, which must not reuse the old id.
    question_key = f"{ctx.step.round}/{key}"
    pending_question = ctx.build_question(
        question_key, question=question, options=options[:MAX_OPTIONS]
    )
    return "\n\n" + render_prompt(
        "clarified", question=question, answer=ctx.require_answer(pending_question)
    )


_STRING_SCHEMA: JsonValue = {"type": "string"}
_STRING_LIST_SCHEMA: JsonValue = {"type": "array", "items": _STRING_SCHEMA}
_FIELD_SCHEMAS = {
    "criteria": _STRING_LIST_SCHEMA,
    "reply": _STRING_SCHEMA,
    "question": _STRING_SCHEMA,
    "options": _STRING_LIST_SCHEMA,
}
_MAX_NUMBERED_TASKS = 12  # The schema grows with the square of this, and providers limit its size.
_EXTRA_TASK_ALLOWANCE = 4  # A corrected plan may need more tasks than the rejected plan.


def build_plan_schema(types: Sequence[str], fields: Collection[str] = ()) -> dict[str, JsonValue]:
    return _build_root_schema(
        {"type": "array", "items": _build_task_schema(_STRING_SCHEMA, types, _STRING_LIST_SCHEMA)},
        fields,
    )


def build_numbered_retry(
    types: Sequence[str], fields: Collection[str], retry_prompt: Prompt, rejected_text: str
) -> Prompt:
    """Constrain the retry of a short plan to the ids t1, t2, etc., with no forward dependencies.

    Small models declare dependencies on tasks that they never define, even after a correction.
    """
    # `rejected_text` may be truncated, so it is not parsed.
    task_count = rejected_text.count('"instruction"') + _EXTRA_TASK_ALLOWANCE
    if task_count > _MAX_NUMBERED_TASKS:
        return retry_prompt
    task_ids = [f"t{number}" for number in range(1, task_count + 1)]
    task_schemas = [
        _build_task_schema(
            _build_enum_schema([task_id]), types, _build_enum_list_schema(task_ids[:index])
        )
        for index, task_id in enumerate(task_ids)
    ]
    *earlier_messages, last_message = retry_prompt.messages
    return retry_prompt._replace(
        messages=[
            *earlier_messages,
            last_message | {"content": f"{last_message['content']} {render_prompt('numbered')}"},
        ],
        schema=_build_root_schema(
            {"type": "array", "items": {"anyOf": task_schemas}, "maxItems": task_count}, fields
        ),
    )


def _build_root_schema(tasks_schema: JsonValue, fields: Collection[str]) -> dict[str, JsonValue]:
    return build_strict_schema(
        tasks=tasks_schema, **{field: _FIELD_SCHEMAS[field] for field in fields}
    )


def _build_task_schema(
    id_schema: JsonValue, types: Sequence[str], depends_on_schema: JsonValue
) -> JsonValue:
    return build_strict_schema(
        id=id_schema,
        type=_build_enum_schema(types),
        instruction=_STRING_SCHEMA,
        depends_on=depends_on_schema,
    )


def _build_enum_schema(names: Sequence[str]) -> JsonValue:
    return {"type": "string", "enum": [*names]}


def _build_enum_list_schema(names: Sequence[str]) -> JsonValue:
    return {
        "type": "array",
        "items": _build_enum_schema(names) if names else _STRING_SCHEMA,
        "maxItems": len(names),
    }


MAX_CRITERIA = 10


class _PlannerReply(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    tasks: tuple[PlanTask, ...] = ()
    criteria: list[str] | None = None
    reply: str | None = None
    question: str | None = None
    options: list[str] | None = None


async def create_plan(
    ctx: StepContext, history: ThreadTurns, learned_types: Mapping[str, LearnedType]
) -> ExecutionPlan:
    config, claimed_step, max_prompt_bytes = (
        ctx.resources.config,
        ctx.claimed_step,
        ctx.resources.gateway.get_max_prompt_bytes(Role.PLANNER),
    )
    build_messages = partial(
        render_messages,
        "planner",
        agent=config.agent,
        types=[
            *config.task_types,
            *(
                _describe_learned_type(config, learned_type)
                for learned_type in learned_types.values()
            ),
        ],
        tools=await render_tool_overview(ctx, max_prompt_bytes),
        handoffs=build_handoff_tools(ctx),
        max_criteria=MAX_CRITERIA,
        is_template=claimed_step.settings.purpose is Purpose.PLAN,
        files=await ctx.store.read_input_files(),
        history=render_history(ctx.memory, history, max_prompt_bytes),
    )
    needs_criteria, clarifications = (
        config.agent.acceptance.enabled and claimed_step.state.validated,
        "",
    )
    for question_count in itertools.count():
        key, fields = (
            f"plan/{question_count}",
            ["criteria"] * needs_criteria + get_intent_gate_fields(ctx, question_count),
        )
        messages = build_messages(request=claimed_step.request + clarifications, fields=fields)
        result = await _call_planner(ctx, key, messages, fields, learned_types)
        if isinstance(result, ExecutionPlan):
            updates = {"clarified": clarifications, "is_gated": is_intent_gate_active(ctx)}
            return result.model_copy(update={"brief": result.brief.model_copy(update=updates)})
        clarifications += request_clarification(
            ctx, key, str(result.question), result.options or []
        )
    raise AssertionError


def _describe_learned_type(config: CortexConfig, learned_type: LearnedType) -> TaskType:
    description = render_prompt("learned", base=learned_type.base, tools=learned_type.tool_names)
    updates = {"name": learned_type.name, "description": description}
    return config.task_types_by_name[learned_type.base].model_copy(update=updates)


async def _call_planner(
    ctx: StepContext,
    key: str,
    messages: list[Message],
    fields: list[str],
    learned_types: Mapping[str, LearnedType],
) -> ExecutionPlan | _PlannerReply:
    """Return a plan, or the planner's reply if it asks a question."""

    def parse_reply(text: str) -> ExecutionPlan | _PlannerReply:
        reply = parse_json_reply(_PlannerReply, text, *{"reply", "question"} & set(fields))
        if not reply.tasks and reply.question and "question" in fields:
            return reply
        if not reply.tasks and reply.reply and "reply" in fields and not reply.question:
            return ExecutionPlan(tasks=(), brief=PlanMetadata(reply=reply.reply))
        tasks = resolve_learned_types(
            Plan(tasks=reply.tasks), learned_types, ctx.resources.config.check_plan
        ).tasks
        criteria = tuple(filter(None, reply.criteria or ())) if "criteria" in fields else ()
        if "criteria" in fields and not 0 < len(criteria) <= MAX_CRITERIA:
            raise InvalidPlan(f'"criteria" must have from 1 to {MAX_CRITERIA} entries.')
        return ExecutionPlan(tasks=tasks, brief=PlanMetadata(criteria=criteria))

    types = [*ctx.resources.config.task_types_by_name, *learned_types]
    prompt = Prompt(messages, schema=build_plan_schema(types, fields))
    try:
        return await ask_until_valid(
            ctx,
            key,
            Role.PLANNER,
            prompt,
            parse_reply,
            adjust_retry=partial(build_numbered_retry, types, fields),
        )
    except CortexError as error:
        if isinstance(error, InvalidPlan) or error.code.startswith("output_"):
            raise InvalidPlan(f"The planner returned no valid plan. {error}") from error
        raise
