"""SQL for child sessions, to which a step of a parent session has delegated work."""

from typing import Any, NamedTuple

from sqlalchemy import func, select, true, union_all

from cortex_worker.db.connection import Database
from cortex_worker.db.query import POSTGRESQL, Query, Row, bind_column, disable_index, match_columns
from cortex_worker.db.tables import is_awaiting, is_open_child, is_waiting, sessions, steps
from cortex_worker.models.questions import Question
from cortex_worker.models.records import Claim, Step
from cortex_worker.models.states import SessionStatus, StepState
from cortex_worker.sessions.queries.workers import CLAIM_COLUMNS

_session_columns, _step_columns = sessions.c, steps.c
_child_columns, _child_step_columns = sessions.alias("child").c, steps.alias("its").c


def _build_scalar_subquery(value: Any, *where: Any) -> Any:
    """Return a scalar subquery.

    With a join or EXISTS, PostgreSQL may scan all finished rows, and these queries run every
    second.
    """
    return select(value).where(*where).scalar_subquery()


def _build_child_count(*where: Any) -> Any:
    return _build_scalar_subquery(
        func.count(),
        _child_columns.parent_id == _step_columns.session_id,
        _child_columns.parent_step == _step_columns.name,
        *where,
    )


# A tool's question can be open while its step, and so its session, runs.
_open_question_count = _build_scalar_subquery(
    func.count(),
    _child_step_columns.session_id == _child_columns.id,
    _child_step_columns.state == StepState.RUNNING,
    _child_step_columns.question.is_not(None),
)
_is_child_running = disable_index(_child_columns.status) == SessionStatus.RUNNING.value
_is_batch = (
    _build_scalar_subquery(
        _session_columns.batch_id, _session_columns.id == _step_columns.session_id
    )
    .is_not(None)
    .label("is_batch")
)
_owned_steps = select(*CLAIM_COLUMNS, _step_columns.state, _is_batch).where(
    # `due_at` is set while a step asks its own question or polls a remote agent.
    _step_columns.due_at.is_(None),
    _build_scalar_subquery(_session_columns.owner, _session_columns.id == _step_columns.session_id)
    == bind_column(_session_columns.owner),
)

_STEPS_TO_WAKE = Query(
    union_all(
        _owned_steps.where(
            is_awaiting, _build_child_count(_is_child_running, _open_question_count == 0) == 0
        ),
        # The step relays a child's question that has since been closed in another way.
        _owned_steps.where(
            is_waiting,
            _build_child_count(
                ~_is_child_running, _child_columns.changed_at > _step_columns.sent_at
            )
            > 0,
        ),
    )
)
_parent_step_finished_at = _build_scalar_subquery(
    _step_columns.finished_at,
    _step_columns.session_id == _session_columns.parent_id,
    _step_columns.name == _session_columns.parent_step,
)
_ORPHANED_SESSIONS = Query(
    select(_session_columns.id).where(is_open_child, _parent_step_finished_at.is_not(None))
)
# JIT compilation would take longer than these queries. The setting lasts for one round trip.
_DISABLE_JIT = Query(select(func.set_config("jit", "off", true())))
_COUNT_CHILDREN = Query(
    select(func.count().label("count")).where(
        *match_columns(_session_columns.parent_id, _session_columns.parent_step)
    )
)
_OPEN_QUESTIONS = Query(
    select(_step_columns.question)
    .where(*match_columns(_step_columns.session_id), _step_columns.question.is_not(None))
    .order_by(_step_columns.position)
)


class StepToWake(NamedTuple):
    claim: Claim
    state: StepState
    is_batch: bool


async def count_children(db: Database, step: Step) -> int:
    [row] = await db.run(_COUNT_CHILDREN, parent_id=step.session_id, parent_step=step.name)
    return int(row["count"])


async def fetch_open_questions(db: Database, session_id: str) -> list[Question]:
    return [row["question"] for row in await db.run(_OPEN_QUESTIONS, session_id=session_id)]


async def _run_without_jit(db: Database, query: Query, **arguments: Any) -> list[Row]:
    async with db.connect() as connection:
        if connection.dialect is POSTGRESQL:
            await connection.run_each(_DISABLE_JIT, [{}])
        return await connection.run(query, **arguments)


async def fetch_orphaned_session_ids(db: Database) -> list[str]:
    return [row["id"] for row in await _run_without_jit(db, _ORPHANED_SESSIONS)]


async def fetch_steps_to_wake(db: Database, owner: str) -> list[StepToWake]:
    """Return the parent steps that have no child able to progress without them."""
    return [
        StepToWake(Claim(*(row[name] for name in Claim._fields)), row["state"], row["is_batch"])
        for row in await _run_without_jit(db, _STEPS_TO_WAKE, owner=owner)
    ]
