import asyncio
from contextlib import asynccontextmanager

import pytest

from cortex_worker.base.errors import NotFound
from cortex_worker.models.common import UserScope
from cortex_worker.models.learning import BlueprintText
from cortex_worker.models.schedules import ScheduleChange, ScheduleSpec
from cortex_worker.schedules import definitions
from cortex_worker.schedules import queries as schedule_queries

YEARLY_CRON = "0 0 1 1 *"


def build_batch_spec(store):
    items = [{"fields": {"store": store}}]
    return ScheduleSpec(cron=YEARLY_CRON, request="Report on {store}.", batch={"items": items})


@pytest.fixture
async def agent(start_agent):
    agent = await start_agent(workers=0)
    await agent.services.schedules.put("job", build_batch_spec("Oslo"))
    return agent


@pytest.fixture
def run_during_validation(monkeypatch):
    """Return a function that schedules `operation` between the next edit's read and write."""

    def register_operation(operation):
        original = definitions.build_scheduled_run

        async def run_operation_first(*arguments):
            monkeypatch.setattr(definitions, "build_scheduled_run", original)
            await operation()
            return await original(*arguments)

        monkeypatch.setattr(definitions, "build_scheduled_run", run_operation_first)

    return register_operation


async def test_concurrent_edits_of_different_fields_are_all_stored(agent):
    schedules = agent.services.schedules
    expected = {
        "cron": "0 0 2 2 *",
        "timezone": "Europe/Oslo",
        "overlap": "queue",
        "catch_up": "all",
        "request": "Audit {store}.",
    }
    edits = [
        schedules.change("job", ScheduleChange(**{key: value})) for key, value in expected.items()
    ]
    await asyncio.gather(*edits, schedules.pause("job"))
    schedule = await schedules.get("job")

    assert schedule.model_dump(include=set(expected)) == expected
    assert schedule.paused


async def test_edit_does_not_restore_a_removed_schedule(agent, run_during_validation):
    schedules = agent.services.schedules
    run_during_validation(lambda: schedules.remove("job"))
    with pytest.raises(NotFound):
        await schedules.change("job", ScheduleChange(overlap="queue"))

    assert (await schedules.find()).data == []


async def test_edit_does_not_revert_replaced_batch_items(agent, run_during_validation):
    schedules = agent.services.schedules
    run_during_validation(lambda: schedules.put("job", build_batch_spec("Bern")))
    schedule = await schedules.change("job", ScheduleChange(overlap="queue"))
    batch = await schedule_queries.fetch_scheduled_batch(agent.engine.db, "job")

    assert (schedule.overlap, batch.items[0].fields) == ("queue", {"store": "Bern"})


async def test_trigger_that_waits_for_a_removal_starts_no_run(agent, monkeypatch):
    schedules, db = agent.services.schedules, agent.engine.db
    original = db.transaction
    test_task = asyncio.current_task()

    def open_transaction(lock=None):
        if asyncio.current_task() is not test_task:
            return original(lock)
        monkeypatch.setattr(db, "transaction", original)
        return remove_then_begin(lock)

    @asynccontextmanager
    async def remove_then_begin(lock):
        await schedules.remove("job")
        async with original(lock) as tx:
            yield tx

    monkeypatch.setattr(db, "transaction", open_transaction)
    with pytest.raises(NotFound):
        await schedules.trigger("job")

    assert await agent.execute_sql("SELECT 1 FROM ticks") == []


async def test_concurrent_blueprint_edits_each_add_a_version(start_agent):
    blueprints = (await start_agent(workers=0, blueprint={"enabled": True})).services.blueprints
    texts = [f"Lesson {number}." for number in range(5)]
    await asyncio.gather(*(blueprints.put("work", BlueprintText(lessons=[text])) for text in texts))
    versions = (await blueprints.history("work", UserScope())).data

    assert sorted(version.lessons[0].text for version in versions) == texts
