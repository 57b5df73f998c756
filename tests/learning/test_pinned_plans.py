from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from cortex_worker.admin.storage import prune_database
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.models.schedules import Backfill, ScheduleSpec
from harness.model import build_scores, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only, fleet_only
from tests.running_agent import RunningAgent


def build_schedule_spec(request="Sales on {date}.", **fields):
    return ScheduleSpec(**{"cron": "0 0 1 1 *", "request": request, "pin_plan": True} | fields)


@pytest.fixture(autouse=True)
def _default_plan(model):
    model.plan = [build_task("a", instruction="Read {store} on {date}."), build_task("b", "a")]


async def run_schedule(agent):
    return await agent.wait_for_session((await agent.services.schedules.trigger("job")).session_id)


@fleet_only
async def test_validated_plan_is_pinned_and_reused_with_each_runs_date(start_agent, model):
    agent = await start_agent()
    schedules = agent.services.schedules
    await schedules.put("job", build_schedule_spec())
    model.set_response("validation", build_scores(0.1))
    assert (await run_schedule(agent)).status == "partial" and not (await schedules.get("job")).pin
    model.clear_responses()
    first_session = await run_schedule(agent)
    assert (
        first_session.tasks[0].instruction
        == f"Read {{store}} on {first_session.scheduled_for.date()}."
    )
    assert all("Sales on {date}." in call.text for call in model.get_calls("planner"))
    await prune_database(agent.engine.db, SYSTEM_ACTOR, days=0)
    await schedules.put("job", build_schedule_spec(priority=1))
    due_time = datetime(2020, 1, 1, tzinfo=UTC)
    await schedules.backfill("job", Backfill(start=due_time, end=due_time))
    await wait_until_async(lambda: "Read {store} on 2020-01-01." in model.get_calls("a")[-1].text)

    assert len(model.get_calls("planner")) == 2
    assert (await schedules.get("job")).pin.run_id == first_session.session_id


@embedded_only
async def test_schedule_replans_after_unpin_request_change_or_config_mismatch(start_agent, model):
    agent = await start_agent()
    schedules = agent.services.schedules
    await schedules.put("job", build_schedule_spec())
    await run_schedule(agent)
    hold = model.queue_responses("b", BlockedResponse())
    running_tick = await schedules.trigger("job")
    await wait_until_async(lambda: hold.blocked_count)
    await schedules.unpin("job")
    hold.release()
    assert (await agent.wait_for_session(running_tick.session_id)).status == "completed"
    assert not (await schedules.get("job")).pin
    await run_schedule(agent)
    assert not (await schedules.put("job", build_schedule_spec("Costs on {date}."))).pin
    await run_schedule(agent)

    config_path = agent.runtime.config.directory / "cortex.yaml"
    config_path.write_text(config_path.read_text().replace("name: work", "name: job"))
    model.plan = [build_task("c", type="job")]
    redeployed_agent = await RunningAgent.open(agent.stack, config_path, {}, workers=1)
    for _ in range(2):
        assert list((await run_schedule(redeployed_agent)).node_outputs) == ["c"]
    assert len(model.get_calls("planner")) == 4


@embedded_only
async def test_scheduled_batch_pins_the_plan_of_its_template(start_agent, model):
    agent = await start_agent()
    items = [{"fields": {"store": store}} for store in ("Oslo", "Bern")]
    batch_spec = build_schedule_spec(
        "{store} on {date}.", batch={"items": items, "plan_once": True}
    )
    await agent.services.schedules.put("job", batch_spec)
    for _ in range(2):
        batch = await agent.wait_for_batch((await agent.services.schedules.trigger("job")).batch_id)
        assert batch.status == "completed"
    instructions = sorted(call.text.splitlines()[-1] for call in model.get_calls("a")[2:])

    assert instructions == [
        f"Read {store} on {batch.scheduled_for.date()}." for store in ("Bern", "Oslo")
    ]
    assert len(model.get_calls("planner")) == 1
    with pytest.raises(ValidationError, match="plan_once"):
        build_schedule_spec("{store}", batch={"items": items})
    with pytest.raises(ValidationError, match="combined with `plan`"):
        build_schedule_spec(plan={"tasks": model.plan})
