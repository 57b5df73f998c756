"""Builds and inserts the session to which a task delegates work."""

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import InvalidRequest, convert_validation_errors
from cortex_worker.base.ids import list_lineage_ids
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Database
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.identity import build_agent_id, resolve_caller
from cortex_worker.models.records import (
    ClaimedStep,
    SessionRecord,
    SessionSettings,
    SessionSettingsAndState,
)
from cortex_worker.models.sessions import Submission
from cortex_worker.models.states import SessionStatus
from cortex_worker.models.teams import AntSpec
from cortex_worker.sessions.queries import sessions
from cortex_worker.sessions.submit import assign_agent, build_state
from cortex_worker.teams import queries as ant_queries

MAX_HANDOFF_DEPTH = 8
_INHERITED_FIELDS = (
    "owner",
    "user_id",
    "priority",
    "metadata",
    "schedule",
    "scheduled_for",
    "batch_id",
)


def build_child_session(
    config: CortexConfig,
    claimed_step: ClaimedStep,
    parent: SessionRecord,
    session_id: str,
    agent: str | AntSpec,
    request: str,
    chain: tuple[str, ...],
) -> SessionRecord:
    """Raise InvalidRequest if `request` is invalid or `parent` is at the maximum depth."""
    if len(list_lineage_ids(parent.id)) > MAX_HANDOFF_DEPTH:
        raise InvalidRequest(
            f"The maximum handoff depth is {MAX_HANDOFF_DEPTH}.", code="delegation_loop"
        )
    with convert_validation_errors():
        Submission(request=request)
    _, principal = resolve_caller(
        chain, None, build_agent_id(agent if isinstance(agent, str) else agent.name)
    )
    settings = SessionSettings(has_files=claimed_step.settings.has_files)
    state = build_state(config, claimed_step.state.interaction_mode, claimed_step.state.budget)
    state.trace, state.opened_in = (
        claimed_step.state.trace,
        (claimed_step.state.resumes, claimed_step.step.round),
    )
    child = SessionRecord(
        id=session_id,
        root_id=claimed_step.root_session_id,
        parent_id=parent.id,
        parent_step=claimed_step.step.name,
        principal=principal or parent.principal,
        request=request,
        terms=SessionSettingsAndState(settings=settings, state=state),
        **{name: getattr(parent, name) for name in _INHERITED_FIELDS},
        status=SessionStatus.RUNNING,  # A child uses its parent's admission slot.
        started_at=claimed_step.claimed_at,
    )
    assign_agent(config, child, agent)
    return child


async def insert_child_session(db: Database, child: SessionRecord, audit_entry: AuditEntry) -> None:
    """Insert `child` unless it exists, as after a commit whose acknowledgement was lost."""
    async with db.transaction() as tx:
        if await sessions.insert_running_session(tx, child):
            await audit_queries.insert_entries(tx, audit_entry)
            if ant := child.state.ant:
                await ant_queries.upsert_ant(tx, child.user_id, ant, hatched_by=child.root_id)
