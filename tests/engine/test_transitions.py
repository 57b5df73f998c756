"""Every state change that reaches the database is in the tables of `models/states.py`."""

import pytest

from cortex_worker.models.states import (
    BATCH_TRANSITIONS,
    SESSION_TRANSITIONS,
    STEP_TRANSITIONS,
    BatchStatus,
    SessionStatus,
    StepState,
    check_transition,
)
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only

STATE_COLUMNS = {"sessions": "status", "steps": "state", "batches": "status"}


@pytest.mark.parametrize("state_enum", [BatchStatus, SessionStatus, StepState])
def test_completed_cannot_become_running(state_enum):
    with pytest.raises(AssertionError, match="cannot change from completed to running"):
        check_transition(state_enum.COMPLETED, state_enum.RUNNING)


@embedded_only
async def test_transitions_made_in_sql_are_in_the_tables(start_agent, model):
    agent = await start_agent(agent={"concurrency": {"max_parallel_tasks": 1}})
    await agent.execute_sql("CREATE TABLE transitions (name, source, target)")
    for table, column in STATE_COLUMNS.items():
        await agent.execute_sql(
            f"CREATE TRIGGER log_{table} AFTER UPDATE ON {table} WHEN old.{column} != new.{column} "
            f"BEGIN INSERT INTO transitions VALUES ('{table}', old.{column}, new.{column}); END"
        )
    hold = model.queue_responses("a", BlockedResponse(), HttpErrorReply(400))
    batch_id = await agent.submit_batch(1, tasks=[build_task("a"), build_task("b")])
    await wait_until_async(lambda: hold.blocked_count)
    await agent.services.batches.cancel(batch_id)
    await agent.services.batches.retry(batch_id)
    await agent.wait_for_batch(batch_id, lambda batch: batch.status == "partial")
    await agent.resume_session((await agent.fetch_batch_results(batch_id))[0])
    await agent.wait_for_batch(batch_id, lambda batch: batch.status == "completed")
    transitions = set(await agent.execute_sql("SELECT * FROM transitions"))
    allowed_transitions = {
        "sessions": SESSION_TRANSITIONS,
        "steps": STEP_TRANSITIONS,
        "batches": BATCH_TRANSITIONS,
    }

    assert transitions >= {
        ("sessions", "queued", "running"),
        ("steps", "pending", "sent"),
        ("steps", "sent", "running"),
        ("batches", "partial", "running"),
    }
    assert not [row for row in transitions if row[2] not in allowed_transitions[row[0]][row[1]]]
