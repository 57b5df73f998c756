"""Reads the inputs of a claimed step, and calls the agent code for its kind."""

from collections.abc import Callable
from functools import partial

from cortex_worker.agents.answer.synthesis import Evidence, join_final_outputs, synthesize_answer
from cortex_worker.agents.answer.validation import validate_answer
from cortex_worker.agents.context import StepContext
from cortex_worker.agents.planning.planner import create_plan
from cortex_worker.agents.planning.router import route_request
from cortex_worker.agents.prompting import ThreadTurns, render_history
from cortex_worker.agents.tasks.inputs import TaskInputs
from cortex_worker.agents.tasks.runner import DEPLOY_TIMEOUT_SECONDS, run_task
from cortex_worker.base.errors import Outage, TooLarge
from cortex_worker.base.text import MAX_OUTPUT_CHARS
from cortex_worker.batches import queries as batch_queries
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.llm.request import Role
from cortex_worker.memory.capture import capture_facts
from cortex_worker.memory.recall import recall_facts, render_recalled_facts
from cortex_worker.models.answer import Answer, Finding, MissingResult
from cortex_worker.models.events import ResultEvent
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import Step
from cortex_worker.models.states import Purpose, SessionStatus, StepKind
from cortex_worker.models.suspensions import SessionMutationRequired
from cortex_worker.schedules import pinned_plans
from cortex_worker.sessions.submit import assign_agent
from cortex_worker.worker.step_kinds import STEP_KINDS
from cortex_worker.worker.step_store import StepStore


class StepHandlers:
    """Each `run_*` method returns the output of the step in `ctx`."""

    def __init__(self, engine: Engine, store: StepStore, ctx: StepContext) -> None:
        self._engine, self._store, self._ctx = engine, store, ctx

    async def run_step(self) -> str:
        ctx, spec = self._ctx, STEP_KINDS[self._ctx.step.kind]
        await self._require_agent()
        if spec.reads_recalled_memory:
            ctx.memory = await render_recalled_facts(self._engine.db, ctx.claimed_step)
        return await spec.handler(self)

    async def _require_agent(self) -> None:
        claimed_step, team = self._ctx.claimed_step, self._engine.config.team
        needs_routing = claimed_step.state.routes and claimed_step.step.kind is StepKind.PLAN
        if (claimed_step.agent and claimed_step.agent not in team) or (needs_routing and not team):
            # During a deploy, another worker may have the agent.
            missing_name = f"agent '{claimed_step.agent}'" if claimed_step.agent else "team"
            message = f"This worker has no {missing_name}."
            raise Outage(
                message, code="unknown_agent", retry_timeout_seconds=DEPLOY_TIMEOUT_SECONDS
            )
        # Stopping an ant does not cancel a session that is resumed later, or submitted during the
        # stop.
        if ant := claimed_step.state.ant:
            await self._store.require_ant_not_stopped(ant.name)

    async def run_recall(self) -> str:
        return (
            await recall_facts(self._engine.db, self._engine.vector_index, self._ctx)
        ).model_dump_json()

    async def run_capture(self) -> str:
        return (await capture_facts(self._engine.db, self._ctx)).model_dump_json()

    async def run_planning(self) -> str:
        ctx, store, config = self._ctx, self._store, self._ctx.resources.config
        turns = await store.read_earlier_turns()
        if ctx.claimed_step.state.routes:
            agent_name = (await route_request(ctx, turns)).agent.name
            raise SessionMutationRequired(partial(_route_to_agent, config, agent_name))
        if existing_plan := config.static_plan or await store.read_shared_plan():
            return existing_plan.model_dump_json()
        learned_types = await store.read_learned_types(config)
        return (
            await create_plan(pinned_plans.build_template_context(ctx), turns, learned_types)
        ).model_dump_json()

    async def run_task(self) -> str:
        ctx, store = self._ctx, self._store
        step, config, history = ctx.step, ctx.resources.config, ""
        names = step.depends_on if step.width is None else step.item_names
        dependencies = await store.read_steps(names)
        lessons = await store.read_lessons() if step.type in config.blueprint_type_names else ""
        if not config.agent.synthesise and (turns := await store.read_earlier_turns()):
            history = render_history(
                "", turns, ctx.resources.gateway.get_max_prompt_bytes(Role.TASK)
            )
        inputs = TaskInputs(dependencies, await store.read_input_files(), lessons, history)
        return await run_task(ctx, inputs)

    async def run_synthesis(self) -> str:
        turns, steps, evidence = await self._read_answer_inputs()
        if not self._uses_synthesis():
            return join_final_outputs(steps).model_dump_json()
        on_text = await _build_stream_callback(self._engine, self._ctx.step.session_id)
        return (await synthesize_answer(self._ctx, evidence, turns, on_text)).model_dump_json()

    async def run_validation(self) -> str:
        ctx = self._ctx
        turns, steps, evidence = await self._read_answer_inputs()
        [output] = (step.output for step in steps if step.kind is StepKind.SYNTHESIS)
        draft = Answer.model_validate_json(output or "")
        # A rewrite is a synthesis call, which would replace a task's structured output with prose.
        max_rewrites = (
            ctx.resources.config.validation.max_remediation_attempts
            if self._uses_synthesis()
            else 0
        )
        return (
            await validate_answer(ctx, draft, evidence, turns, steps, max_rewrites)
        ).model_dump_json()

    async def _read_answer_inputs(self) -> tuple[ThreadTurns, list[Step], Evidence]:
        turns = await self._store.read_earlier_turns()
        steps = await self._store.read_all_steps()
        if not self._is_report():
            return turns, steps, Evidence.from_steps(steps)
        batch_id = str(self._ctx.claimed_step.batch_id)
        return (
            turns,
            steps,
            await retry_while_unavailable(partial(_read_batch_evidence, self._engine, batch_id)),
        )

    def _is_report(self) -> bool:
        return self._ctx.claimed_step.settings.purpose is Purpose.REPORT

    def _uses_synthesis(self) -> bool:
        config = self._ctx.resources.config
        return self._is_report() or bool(config.llm_access.default and config.agent.synthesise)


def _route_to_agent(
    lead_config: CortexConfig, agent: str, locked: LockedSession, step: Step
) -> None:
    assign_agent(lead_config, locked.session, agent)
    locked.session.blueprint = None  # Even a static graph is kept as the output of this step.
    locked.events.append(step.build_notice("routed", f"Routed to {agent}."))


async def _read_batch_evidence(engine: Engine, batch_id: str) -> Evidence:
    evidence, total_chars = Evidence([], []), 0
    async for results in batch_queries.stream_results(engine.db, batch_id):
        for result in results:
            name, request_excerpt = str(result.custom_id), result.request[:200]
            if result.status is not SessionStatus.COMPLETED:
                evidence.missing.append(MissingResult(name, result.status, request_excerpt))
            if result.response is not None:
                evidence.findings.append(Finding(name, f"({request_excerpt})\n{result.response}"))
                total_chars += len(result.response)
        if total_chars > MAX_OUTPUT_CHARS:
            raise TooLarge(f"The results are over the limit of {MAX_OUTPUT_CHARS:,} characters.")
    return evidence


async def _build_stream_callback(
    engine: Engine, session_id: str
) -> Callable[[int, str], None] | None:
    """Return a callback that publishes partial text, or None if the session has no listener.

    Streaming uses many times the CPU of a plain model call.
    """

    def build_partial_event(offset: int, text: str) -> ResultEvent:
        return ResultEvent(session_id=session_id, content=text, partial=True, offset=offset)

    if await engine.pubsub.publish_and_check_listeners(build_partial_event(0, "")):
        return lambda offset, text: engine.pubsub.publish([build_partial_event(offset, text)])
    return None
