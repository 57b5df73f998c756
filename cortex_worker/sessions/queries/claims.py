"""SQL for a worker's writes: claiming a step, journalling its calls and releasing it.

Each claim increments `steps.fence`. A later write succeeds only if the step is still `RUNNING` with
that fence, so a worker that was presumed dead cannot overwrite its successor's work. Each write
stores its event in the same transaction, under the session's lock.
"""

from hashlib import sha256
from typing import Any

from sqlalchemy import (
    Boolean,
    Double,
    FromClause,
    Integer,
    case,
    exists,
    func,
    insert,
    literal,
    or_,
    select,
    update,
)

from cortex_worker.budgets import queries as budget_queries
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.query import (
    NOW,
    ChainedStatementBuilder,
    Query,
    Row,
    bind_arg,
    bind_column,
    bind_columns,
    match_columns,
)
from cortex_worker.db.tables import (
    batches,
    events,
    is_active,
    is_awaiting,
    is_pending,
    sessions,
    steps,
)
from cortex_worker.models.calls import JournalEntry, JournalNote, Reply, ToolResult
from cortex_worker.models.events import Event, copy_with_id
from cortex_worker.models.files import File
from cortex_worker.models.questions import Question
from cortex_worker.models.records import (
    CRASHES_TO_QUARANTINE,
    Claim,
    ClaimedStep,
    Outcome,
    Step,
    StepMessage,
)
from cortex_worker.models.states import SessionStatus, StepState, check_transition
from cortex_worker.sessions.queries import files, journal, locking

# Journalled with an event that has no journal entry of its own. A write that is retried after a
# lost commit acknowledgement conflicts with it, and so has no effect.
EVENT_MARKER = JournalNote(kind="decision", text="event stored")
_session_columns, _step_columns = sessions.c, steps.c
_is_target_session = _session_columns.id == bind_column(_step_columns.session_id)
_target_step_conditions = match_columns(_step_columns.session_id, _step_columns.name)
_claim_conditions = (
    *_target_step_conditions,
    *match_columns(_step_columns.fence),
    _step_columns.state == StepState.RUNNING,
)


def _build_has_rows(previous: FromClause) -> Any:
    return exists().select_from(previous)


def _build_session_update(running_change: int, *returning: Any) -> ChainedStatementBuilder:
    """Return a statement builder that updates `event_count`, `steps_running`, `busy_seconds`."""
    elapsed = case(
        (_session_columns.steps_running > 0, NOW - _session_columns.changed_at), else_=0.0
    )
    return lambda previous: (
        update(sessions)
        .where(_is_target_session, _build_has_rows(previous))
        .values(
            event_count=_session_columns.event_count + bind_arg("events", Integer),
            steps_running=_session_columns.steps_running + running_change,
            busy_seconds=_session_columns.busy_seconds
            + elapsed
            - bind_arg("paused_seconds", Double),
            changed_at=NOW,
        )
        .returning(_session_columns.event_count, *returning)
    )


def _build_event_insert(session_update: FromClause) -> Any:
    event = select(
        bind_column(_step_columns.session_id),
        session_update.c.event_count,
        bind_column(events.c.body),
    )
    return (
        insert(events)
        .from_select(events.c.keys(), event.where(bind_arg("events", Integer) > 0))
        .returning(events.c.id.label("event_id"))
    )


def _build_fenced_update(**changes: Any) -> Any:
    return (
        update(steps)
        .where(*_claim_conditions)
        .values(changes)
        .returning(_step_columns.state.label("claimed_state"))
    )


def _build_question_update(journal_insert: FromClause) -> Any:
    return (
        update(steps)
        .where(*_claim_conditions, _build_has_rows(journal_insert))
        .values(question=bind_column(_step_columns.question))
        .returning(_step_columns.name)
    )


_CLAIM_STEP = Query(
    update(steps)
    .where(*_target_step_conditions, _step_columns.state == StepState.SENT)
    .where(
        or_(_step_columns.strikes < CRASHES_TO_QUARANTINE, bind_arg("has_quarantine_slot", Boolean))
    )
    .values(
        state=check_transition(StepState.SENT, StepState.RUNNING),
        fence=_step_columns.fence + 1,
        worker_id=bind_column(_step_columns.worker_id),
        started_at=func.coalesce(_step_columns.started_at, NOW),
    )
    .returning(*_step_columns),
    _build_session_update(
        +1,
        *(
            _session_columns.request,
            _session_columns.user_id,
            _session_columns.principal,
            _session_columns.thread_id,
            _session_columns.terms,
            _session_columns.busy_seconds,
        ),
        *(
            _session_columns.schedule,
            _session_columns.batch_id,
            _session_columns.agent,
            _session_columns.root_id,
        ),
        select(batches.c.budget)
        .where(batches.c.id == _session_columns.batch_id)
        .label("batch_budget"),
        _session_columns.changed_at.label("claimed_at"),
    ),
    _build_event_insert,
)
_claim_check = select(_step_columns.state.label("claimed_state")).where(*_claim_conditions)
_RECORD_ENTRY = Query(_claim_check, journal.build_insert)
_RECORD_REPLY = Query(_claim_check, journal.build_insert, budget_queries.build_spending_upsert)
_RECORD_ENTRY_WITH_EVENT = Query(
    _claim_check, journal.build_insert, _build_session_update(0), _build_event_insert
)
_RESET_CRASH_AND_OUTAGE = Query(_build_fenced_update(strikes=0, outage_since=None))
_SET_QUESTION = Query(
    _claim_check,
    journal.build_insert,
    _build_question_update,
    _build_session_update(0),
    _build_event_insert,
)
_SAVE_FILE = Query(
    _claim_check,
    journal.build_insert,
    files.build_upsert,
    _build_session_update(0),
    _build_event_insert,
)
_RELEASE_STEP = Query(
    _build_fenced_update(
        **bind_columns(steps, ("state", "output", "error", "question")),
        due_at=NOW + bind_arg("due_in_seconds", Double),
        failures=_step_columns.failures + bind_arg("failed", Integer),
        outage_since=case(
            (bind_arg("outage", Boolean), func.coalesce(_step_columns.outage_since, NOW)),
            (
                bind_arg("postponed", Boolean),
                _step_columns.outage_since + bind_arg("due_in_seconds", Double),
            ),
        ),
        finished_at=case((bind_arg("finished", Boolean), NOW)),
    ),
    _build_session_update(-1),
    _build_event_insert,
)

_session_conditions = match_columns(_step_columns.session_id)
_active_count, _awaiting_count = (
    select(func.count()).where(*_session_conditions, state).correlate(None).scalar_subquery()
    for state in (is_active, is_awaiting)
)
_next_task_name = (
    select(_step_columns.name)
    .where(
        *_session_conditions,
        *match_columns(_step_columns.wave),
        is_pending,
        func.coalesce(_step_columns.due_at, 0) <= NOW,
    )
    .where(_step_columns.width.is_(None))  # A task that has fanned out waits for its items.
    .order_by(_step_columns.position)
    .limit(1)
    .correlate(None)
    .scalar_subquery()
)


def _build_mark_sent(source_state: StepState) -> Any:
    return (
        update(steps)
        .values(state=check_transition(source_state, StepState.SENT), sent_at=NOW, due_at=None)
        .returning(
            _step_columns.name,
            _step_columns.queue,
            (_step_columns.strikes >= CRASHES_TO_QUARANTINE).label("is_quarantined"),
        )
    )


_MARK_NEXT_TASK_SENT = Query(
    _build_mark_sent(StepState.PENDING).where(
        *_session_conditions,
        _step_columns.name == _next_task_name,
        _active_count + _awaiting_count < bind_arg("max_parallel_tasks", Integer),
    )
)
_WAKE_STEP = Query(
    _build_mark_sent(StepState.AWAITING).where(
        *_target_step_conditions, *match_columns(_step_columns.fence), is_awaiting
    )
)


class ClaimLost(Exception):
    """The step was cancelled or claimed again. The holder of the old claim must stop writing."""


async def claim_step(
    db: Database, name: str, worker_id: str, has_quarantine_slot: bool, event: Event
) -> tuple[ClaimedStep, Event] | None:
    """Claim the step `name` for `worker_id`, and store its start `event`.

    Return None if the step is not `SENT`, as with a duplicate message. A quarantined step, on which
    workers have repeatedly died, also requires `has_quarantine_slot`: that the worker runs no other
    such step.
    """
    arguments = {
        "session_id": event.session_id,
        "name": name,
        "worker_id": worker_id,
        "has_quarantine_slot": has_quarantine_slot,
    }
    if not (
        rows := await locking.write_under_lock(
            db, _CLAIM_STEP, arguments | _build_event_arguments(event)
        )
    ):
        return None
    row = rows[0]
    step = Step(**{name: row[name] for name in Step.__dataclass_fields__})
    claimed_step = ClaimedStep(step, *(row[name] for name in ClaimedStep._fields[1:]))
    return claimed_step, copy_with_id(event, row["event_id"])


async def record_entry(
    db: Database, claimed_step: ClaimedStep, key: str, entry: JournalEntry, event: Event | None
) -> Event | None:
    step, values = claimed_step.step, journal.build_row(claimed_step.step, key, entry)
    if isinstance(entry, Reply):
        values |= budget_queries.build_spending_key_fields(claimed_step)
        stored_event = await _write_fenced(
            db, _RECORD_REPLY, step, None, values, budget_queries.get_row_key(values)
        )
    else:
        stored_event = await _write_fenced(
            db, _RECORD_ENTRY_WITH_EVENT if event else _RECORD_ENTRY, step, event, values
        )
    if (step.strikes or step.outage_since) and isinstance(entry, Reply | ToolResult):
        await _write_fenced(db, _RESET_CRASH_AND_OUTAGE, step, None, {})  # The step made progress.
    return stored_event


async def record_entry_in_transaction(
    tx: Connection, step: Step, key: str, entry: JournalEntry
) -> None:
    """Journal `entry` as part of `tx`, which must hold the session's lock."""
    if not await tx.run(
        _RECORD_ENTRY, **journal.build_row(step, key, entry), name=step.name, fence=step.fence
    ):
        raise ClaimLost


async def set_question(
    db: Database, step: Step, question: Question | None, event: Event
) -> Event | None:
    """Open `question`, or withdraw the open one if it is None. The step keeps its claim."""
    return await _write_once(db, _SET_QUESTION, step, event, {"question": question})


async def record_event(db: Database, step: Step, event: Event) -> Event | None:
    return await _write_once(db, _RECORD_ENTRY_WITH_EVENT, step, event, {})


async def save_file(db: Database, step: Step, file: File, event: Event) -> Event | None:
    return await _write_once(db, _SAVE_FILE, step, event, files.build_row(file, step.name))


async def release_step(
    db: Database, step: Step, outcome: Outcome, paused_seconds: float
) -> Event | None:
    """End the claim, and store `outcome`.

    `paused_seconds`, spent waiting for a person or a limit, do not count against the session's time
    limit.
    """
    check_transition(StepState.RUNNING, outcome.state)
    values = outcome._asdict() | {
        "failed": int(outcome.failed),
        "finished": outcome.state.finished,
        "paused_seconds": paused_seconds,
    }
    return await _write_fenced(db, _RELEASE_STEP, step, outcome.event, values)


def _build_event_arguments(event: Event | None) -> Row:
    return {"body": event, "events": 1 if event else 0, "paused_seconds": 0}


async def _write_once(
    db: Database, query: Query, step: Step, event: Event, values: Row
) -> Event | None:
    """Write idempotently. The key is a digest of `event`, which is identical in every attempt."""
    key = f"event/{sha256(repr(event).encode()).hexdigest()[:32]}"
    return await _write_fenced(
        db, query, step, event, values | journal.build_row(step, key, EVENT_MARKER)
    )


async def _write_fenced(
    db: Database,
    query: Query,
    step: Step,
    event: Event | None,
    values: Row,
    shared_row_key: tuple[str, ...] = (),
) -> Event | None:
    claim = {"session_id": step.session_id, "name": step.name, "fence": step.fence}
    if not (
        rows := await locking.write_under_lock(
            db, query, claim | _build_event_arguments(event) | values, shared_row_key
        )
    ):
        raise ClaimLost
    event_id = rows[0].get("event_id")
    return copy_with_id(event, event_id) if event and event_id else None


async def mark_next_task_sent(db: Database, claimed_step: ClaimedStep) -> StepMessage | None:
    """Mark the wave's next task as sent, without loading the session's steps."""
    finished_step, max_parallel_tasks = claimed_step.step, claimed_step.state.max_parallel_tasks
    arguments = {
        "session_id": finished_step.session_id,
        "wave": finished_step.wave,
        "max_parallel_tasks": max_parallel_tasks,
    }
    rows = await locking.write_under_lock(db, _MARK_NEXT_TASK_SENT, arguments)
    return StepMessage(**rows[0], is_batch=claimed_step.batch_id is not None) if rows else None


async def wake_step(db: Database, claim: Claim, is_batch: bool) -> StepMessage | None:
    """Mark the step as sent if it has been `AWAITING` since `claim`. It still has its slot."""
    rows = await locking.write_under_lock(db, _WAKE_STEP, claim._asdict())
    return StepMessage(**rows[0], is_batch=is_batch) if rows else None


_CHARGE_SESSION = Query(
    select(_session_columns.id).where(
        _is_target_session, _session_columns.status != SessionStatus.COMPLETED
    ),
    journal.build_insert,
    budget_queries.build_spending_upsert,
)
_CHARGE_TOTALS = Query(select(literal(1).label("one")), budget_queries.build_spending_upsert)


async def charge_without_claim(
    db: Database, claimed_step: ClaimedStep, key: str, entry: Reply
) -> None:
    """Journal and charge `entry` once for each `key`, even if the step's claim has ended.

    If the session is completed, and so immutable, or deleted, only the spending totals are charged.
    """
    values = journal.build_row(
        claimed_step.step, key, entry
    ) | budget_queries.build_spending_key_fields(claimed_step)
    if not await locking.write_under_lock(
        db, _CHARGE_SESSION, values, budget_queries.get_row_key(values)
    ):
        await locking.write_under_lock(
            db, _CHARGE_TOTALS, values, budget_queries.get_row_key(values)
        )
