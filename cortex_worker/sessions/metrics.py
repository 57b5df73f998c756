"""Records the metrics, trace spans and log lines of calls, steps and sessions."""

import logging

from cortex_worker.config.schema import CortexConfig
from cortex_worker.engine import Engine
from cortex_worker.models.calls import JournalEntry, Reply
from cortex_worker.models.events import Event, NoticeEvent, TaskToolCallEvent
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.records import ClaimedStep, Outcome, Step
from cortex_worker.models.states import StepKind
from cortex_worker.telemetry import meter, traces

log = logging.getLogger(__name__)


def get_step_label(config: CortexConfig, step: Step) -> str:
    if step.kind is not StepKind.TASK:
        return step.name
    return step.type if step.type in config.task_types_by_name else "@unknown"


def record_call_metrics(engine: Engine, entry: JournalEntry, event: Event | None) -> None:
    add_count = engine.meter.add
    if isinstance(entry, Reply):
        role, model, prompt_tokens, completion_tokens, cost = entry.spend
        add_count(meter.MODEL_CALLS, model, str(role))
        add_count(meter.TOKENS, model, "input", amount=prompt_tokens)
        add_count(meter.TOKENS, model, "output", amount=completion_tokens)
        if cost is not None:
            add_count(meter.COST, model, amount=cost)
    elif isinstance(event, TaskToolCallEvent):
        add_count(meter.TOOL_CALLS, event.server, "error" if event.is_error else "ok")


def record_step_metrics(
    engine: Engine,
    claimed_step: ClaimedStep,
    outcome: Outcome,
    duration_seconds: float,
    limit_wait_seconds: float,
) -> None:
    """Record one claim of a step.

    `limit_wait_seconds` is the part of `duration_seconds` spent waiting for a model's limits.
    """
    label = get_step_label(engine.config.get_agent_config(claimed_step.agent), claimed_step.step)
    engine.meter.add(meter.STEPS, label, outcome.kind.value)
    if total_wait_seconds := limit_wait_seconds + (outcome.due_in_seconds or 0) * outcome.postponed:
        engine.meter.add(meter.LIMIT_WAITS, amount=total_wait_seconds)
    if not outcome.postponed:
        engine.meter.observe(meter.STEP_SECONDS, duration_seconds, label)
    if outcome.cause:
        log.info("Step %s: %s", outcome.kind, outcome.cause)


def record_session_metrics(engine: Engine, locked: LockedSession) -> None:
    session = locked.session
    if rescue_count := sum(
        isinstance(event, NoticeEvent) and event.code == "rescued" for event in locked.events
    ):
        engine.meter.add(meter.RESCUES, amount=rescue_count)
    if not locked.has_just_finished:
        return
    if not session.parent_id:
        engine.meter.add(meter.SESSIONS, str(session.status))
    identity = {"session_id": session.id, "principal": session.principal.principal_id}
    agent = session.agent or engine.config.agent.name
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": agent,
        "cortex.status": str(session.status),
        **{f"cortex.{key}": value for key, value in identity.items()},
    }
    traceparent = session.state.trace or ""
    with traces.start_span(
        f"invoke_agent {agent}", attributes, traceparent=traceparent, started_at=session.created_at
    ) as span:
        traces.mark_span_failed(span, session.error)
        fields = identity | {"error": session.error and session.error.code}
        log.info("Session %s: %s", session.id, session.status, extra={"fields": fields})
