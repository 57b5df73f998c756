"""Validates a submission and stores it as a queued session. Batches reuse the validation.

A submission is accepted only after its transaction has committed.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from cortex_worker.base.errors import (
    Conflict,
    Forbidden,
    InvalidRequest,
    TooLarge,
    format_validation_error,
)
from cortex_worker.base.ids import generate_id
from cortex_worker.config.capabilities import FileInput
from cortex_worker.config.schema import CortexConfig
from cortex_worker.engine import Engine, EngineContext
from cortex_worker.formats.text_extraction import extract_text
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.budgets import Budget, TokenUsage, build_unpriced_model_error
from cortex_worker.models.events import copy_with_id
from cortex_worker.models.files import File, FileInfo
from cortex_worker.models.identity import Actor, Principal
from cortex_worker.models.records import (
    SessionRecord,
    SessionSettings,
    SessionSettingsAndState,
    SessionState,
)
from cortex_worker.models.schedules import SubmissionOrigin
from cortex_worker.models.sessions import Session, Submission, SubmitOptions
from cortex_worker.models.states import InteractionMode
from cortex_worker.models.teams import AntSpec
from cortex_worker.sessions.queries import sessions
from cortex_worker.telemetry import traces
from cortex_worker.webhooks.dispatcher import build_webhook


def validate_and_extract_texts(file_input: FileInput, files: Sequence[File]) -> list[str | None]:
    """Check `files` against `file_input`, and return the text of each file that has any.

    This runs once, at submission, so that an unreadable file is rejected immediately.
    """
    if sum(len(file.content) for file in files) > file_input.max_bytes:
        raise TooLarge(
            f"The files are over {file_input.max_size_mb:g} MB (file_input.max_size_mb)."
        )
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise InvalidRequest(f"There are two files named {name}.")
    for file in files:
        if not any(
            fnmatchcase(file.media_type, pattern) for pattern in file_input.allowed_mime_types
        ):
            description = f"{file.name} is {file.media_type}"
            raise InvalidRequest(f"{description}, which is not in `file_input.allowed_mime_types`.")
    return [extract_text(file) for file in files]


def validate_budgets(
    engine: EngineContext, actor: Actor, session_budget: Budget, batch_budget: Budget
) -> None:
    """Raise if a user token exceeds the default budget, or a USD limit has an unpriced model."""
    default_budget = engine.config.budget
    if actor.user_id and session_budget.exceeds(default_budget):
        raise Forbidden("A user's token may lower the budget, but not raise it.")
    has_usd_limit = any(
        budget.usd
        for budget in (
            session_budget,
            batch_budget,
            default_budget,
            default_budget.per_user_per_day,
        )
    )
    if has_usd_limit and engine.unpriced_model:
        raise build_unpriced_model_error(engine.unpriced_model)


def build_session_record(
    engine: EngineContext,
    actor: Actor,
    options: SubmitOptions,
    budget: Budget,
    default_mode: InteractionMode,
    ant: AntSpec | None = None,
) -> SessionRecord:
    """Return a session record for `options`, with an empty `request`.

    `default_mode` applies unless `options.interaction_mode` is set.
    """
    config = engine.config
    if actor.user_id and options.principal:
        raise Forbidden("Only a service token may name a principal.")
    if actor.user_id and options.priority > 0:
        raise Forbidden("A user's token may lower the priority, but not raise it.")
    if options.try_types:
        actor.require_operator()
        if options.plan or options.agent or not config.learning.enabled:
            raise InvalidRequest(
                "`try_types` requires `learning.enabled` and cannot be combined "
                "with `plan` or `agent`."
            )
    user_id = actor.resolve_user_id(options.user_id)
    validate_budgets(engine, actor, budget, options.budget)
    try:
        principal = options.principal or Principal.from_user_id(user_id)
    except ValidationError as error:
        raise InvalidRequest(f"user_id: {format_validation_error(error)}") from None
    session = SessionRecord(
        id=generate_id(),
        owner=engine.owner,
        user_id=user_id,
        principal=principal,
        request="",
        terms=SessionSettingsAndState(
            settings=SessionSettings(try_types=options.try_types),
            state=build_state(
                config,
                options.interaction_mode or default_mode,
                budget.with_defaults(config.budget),
            ),
        ),
        blueprint=config.static_plan,
        priority=options.priority,
        metadata=options.metadata,
        webhook=build_webhook(config, actor, options.webhook_url),
    )
    if agent := ant or (options.agent != config.agent.name and options.agent):
        assign_agent(config, session, agent)
    elif config.is_router:
        session.blueprint, session.state.routes = None, True
        session.state.memory = None  # Recall uses the config of the agent that routing selects.
    if options.plan:
        require_fixed_agent(session, "`plan`")
        session.blueprint = config.get_agent_config(session.agent).check_plan(options.plan)
    return session


def require_fixed_agent(session: SessionRecord, option_name: str) -> None:
    if session.state.routes or session.ant:
        raise InvalidRequest(
            f"{option_name} depends on one agent's task types. Set `agent` to that agent's name."
        )


def build_state(config: CortexConfig, mode: InteractionMode, budget: Budget) -> SessionState:
    return SessionState(interaction_mode=mode, budget=budget, **_get_agent_state_fields(config))


def _get_agent_state_fields(config: CortexConfig) -> dict[str, Any]:
    return {
        "max_parallel_tasks": config.agent.concurrency.max_parallel_tasks,
        "max_seconds": config.agent.time.default_max_wait_seconds,
        "validated": config.validation.enabled and config.llm_access.default is not None,
        "memory": config.memory.session_settings,
    }


def assign_agent(lead_config: CortexConfig, session: SessionRecord, agent: str | AntSpec) -> None:
    """Configure `session` to run as `agent`: the name of a team member, or an ant."""
    name, ant = (agent, None) if isinstance(agent, str) else (agent.agent, agent)
    config = lead_config.require_agent_config(name)
    for field, value in _get_agent_state_fields(config).items():
        setattr(session.state, field, value)
    session.state.routes, session.state.ant = False, ant
    if config is not lead_config and config.agent.interaction_mode is InteractionMode.RPC:
        session.state.interaction_mode = InteractionMode.RPC
    session.agent, session.ant = None if config is lead_config else name, ant.name if ant else None
    session.blueprint = config.build_ant_plan(ant) if ant else config.static_plan


REUSED_KEY_MESSAGE = "This Idempotency-Key was used for a different request."


async def submit_session(
    engine: Engine,
    actor: Actor,
    submission: Submission,
    origin: SubmissionOrigin,
    prepare_record: Callable[[SessionRecord], None] | None = None,
) -> Session:
    """Store a queued session, or return the existing one with the same idempotency key.

    `prepare_record` may modify the record before it is stored, for example to apply a pinned plan.
    """
    mode = InteractionMode.RPC if origin.schedule else engine.config.agent.interaction_mode
    ant = await _resolve_ant(engine, actor, submission)
    session = replace(
        build_session_record(engine, actor, submission, submission.budget, mode, ant),
        request=submission.request,
        thread_id=submission.thread_id,
        **origin._asdict(),
    )
    if prepare_record:
        prepare_record(session)
    if trace := traces.create_session_span("cortex.submit", session.id):
        session.state.trace = trace
    input_files: list[tuple[File, str | None]] = []
    if files := submission.files:
        texts = await asyncio.to_thread(validate_and_extract_texts, engine.config.file_input, files)
        input_files = list(zip(files, texts, strict=True))
        session.terms = session.terms.replace_settings(has_files=True)
    start_event = session.build_start_event()
    audit_entry = AuditEntry.from_actor(
        actor, "session.submit", session.id, session.user_id, session.principal
    )
    if await sessions.create_session(engine.db, session, start_event, audit_entry, input_files):
        engine.pubsub.publish([copy_with_id(start_event, 1)])
        engine.admission_due.set()
        return Session.from_record(
            session, [], TokenUsage.from_spends([]), [FileInfo.from_file(file) for file in files]
        )
    existing_id, fingerprint = await sessions.fetch_by_idempotency_key(
        engine.db, session.user_id, origin.idempotency_key
    )
    if fingerprint != origin.fingerprint:
        raise Conflict(REUSED_KEY_MESSAGE, code="idempotency_conflict")
    return await sessions.fetch_session(engine.db, existing_id)


async def _resolve_ant(engine: Engine, actor: Actor, submission: Submission) -> AntSpec | None:
    if not submission.agent or any(
        submission.agent == agent_config.agent.name for agent_config in engine.config.agent_configs
    ):
        return None
    return await engine.hooks.resolve_ant(
        engine, actor.resolve_user_id(submission.user_id), submission.agent
    )
