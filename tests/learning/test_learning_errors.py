"""An error in learning or in pinning a plan is logged, and does not prevent the session's end."""

import pytest

from cortex_worker.learning import task_types
from cortex_worker.models.schedules import ScheduleSpec
from cortex_worker.schedules import pinned_plans
from harness.model import build_task
from tests.running_agent import get_outcome

LEARNING_CONFIG = {"enabled": True, "complexity_threshold": 0}


async def raise_python_error(tx):
    raise RuntimeError("Scripted failure.")


async def run_invalid_query(tx):
    await tx.execute("SELECT * FROM missing_table")


async def queue_invalid_write(tx):
    """On PostgreSQL, a pipelined write fails only when a later statement flushes it."""
    await tx.execute_many("DELETE FROM missing_table", [()])


def inject_failure(monkeypatch, module, name, fail):
    """Patch `module.name` to call `fail` after the original function has made its writes."""
    original = getattr(module, name)

    async def call_then_fail(tx, *arguments):
        result = await original(tx, *arguments)
        await fail(tx)
        return result

    monkeypatch.setattr(module, name, call_then_fail)


def get_logged_tracebacks(caplog):
    return [record.getMessage() for record in caplog.records if record.exc_info]


@pytest.fixture(autouse=True)
def _default_plan(model):
    model.plan = [build_task("a", instruction="Call read.")]


@pytest.mark.parametrize("fail", [raise_python_error, run_invalid_query, queue_invalid_write])
async def test_session_ends_when_learning_fails(start_agent, monkeypatch, caplog, fail):
    inject_failure(monkeypatch, task_types, "stage_learned_types", fail)
    agent = await start_agent(learning=LEARNING_CONFIG)
    session = await agent.run_session(user_id="ana")

    assert get_outcome(session) == ("completed", None)
    events = await agent.fetch_events(session.session_id)
    assert [event.action for event in events if event.type == "learning"] == ["skipped_error"]
    assert await agent.execute_sql("SELECT * FROM learned_types") == []
    [message] = get_logged_tracebacks(caplog)
    assert f"Learning from session {session.session_id} failed" in message


async def test_learning_is_retried_after_a_transient_error(start_agent, monkeypatch):
    errors = [RuntimeError("Scripted deadlock.")]

    async def fail_once(tx):
        if errors:
            raise errors.pop()

    inject_failure(monkeypatch, task_types, "stage_learned_types", fail_once)
    agent = await start_agent(learning=LEARNING_CONFIG)
    events = await agent.fetch_events((await agent.run_session(user_id="ana")).session_id)

    assert [event.action for event in events if event.type == "learning"] == ["staged"]


async def test_session_ends_when_pinning_fails(start_agent, monkeypatch, caplog):
    inject_failure(monkeypatch, pinned_plans, "store_pin_from_session", queue_invalid_write)
    agent = await start_agent()
    schedules = agent.services.schedules
    await schedules.put("job", ScheduleSpec(cron="0 0 1 1 *", request="Report.", pin_plan=True))
    session = await agent.wait_for_session((await schedules.trigger("job")).session_id)

    assert get_outcome(session) == ("completed", None)
    assert (await schedules.get("job")).pin is None
    [message] = get_logged_tracebacks(caplog)
    assert "Pinning the plan" in message


async def test_batch_ends_when_pinning_fails(start_agent, monkeypatch, caplog):
    inject_failure(monkeypatch, pinned_plans, "store_pin_from_batch", queue_invalid_write)
    agent = await start_agent()
    batch = await agent.wait_for_batch(await agent.submit_batch())

    assert batch.status == "completed"
    [message] = get_logged_tracebacks(caplog)
    assert "Pinning the plan of batch" in message
