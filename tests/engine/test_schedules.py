import time
from datetime import UTC, datetime, timedelta

import pytest

from cortex_worker.base.errors import Conflict, InvalidRequest, NotFound
from cortex_worker.models.reports import WorkFilter
from cortex_worker.models.schedules import Backfill, ScheduleSpec, TickFilter
from cortex_worker.schedules.config_sync import sync_schedules
from harness.model import build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only

YEARLY_CRON = "0 0 1 1 *"


async def put_schedule(agent, cron="* * * * * *", request="Go.", **fields):
    spec = ScheduleSpec(cron=cron, request=request, plan={"tasks": [build_task("t")]}, **fields)
    return await agent.services.schedules.put("job", spec)


async def wait_for_ticks(agent, condition):
    """Wait until `condition` accepts the tick statuses, and return the ticks, oldest first."""

    async def get_matching_ticks():
        ticks = (await agent.services.schedules.ticks("job", TickFilter(limit=200))).data[::-1]
        return condition([tick.status for tick in ticks]) and ticks

    return await wait_until_async(get_matching_ticks)


@pytest.mark.parametrize(
    ("overlap", "expected_statuses"),
    [
        ("skip", ["running", "skipped", "skipped"]),
        ("queue", ["running", "waiting", "waiting"]),
        ("allow", ["running", "running", "running"]),
    ],
)
async def test_overlap_policy_applies_while_a_run_is_active(
    start_agent, model, overlap, expected_statuses
):
    hold = model.set_response("t", BlockedResponse())
    agent = await start_agent()
    await put_schedule(agent, overlap=overlap)
    await wait_for_ticks(agent, lambda statuses: statuses[:3] == expected_statuses)
    hold.release()

    ticks = await wait_for_ticks(agent, lambda statuses: statuses.count("completed") >= 2)
    assert (ticks[1].error and ticks[1].error.code) == ("overlap" if overlap == "skip" else None)


async def test_overlap_replace_cancels_the_previous_run(start_agent, model):
    model.set_response("t", BlockedResponse())
    agent = await start_agent()
    await put_schedule(agent, "*/2 * * * * *", overlap="replace")

    assert await wait_for_ticks(
        agent, lambda statuses: "cancelled" in statuses and statuses[-1] == "running"
    )


@pytest.mark.parametrize(
    ("catch_up", "expected_statuses"),
    [
        ("latest", ["missed", "missed", "completed"]),
        ("all", ["completed"] * 3),
        ("none", ["missed"] * 3),
    ],
)
async def test_catch_up_policy_applies_to_missed_due_times(
    start_agent, catch_up, expected_statuses
):
    agent, year = await start_agent(), datetime.now(UTC).year
    await put_schedule(agent, YEARLY_CRON, "For {date}.", catch_up=catch_up)
    await agent.execute_sql(
        f"UPDATE schedules SET next_at = {datetime(year - 2, 1, 1, tzinfo=UTC).timestamp()}"
    )
    ticks = await wait_for_ticks(agent, lambda statuses: statuses == expected_statuses)
    failed_page = await agent.services.reports.work("failed", WorkFilter())

    assert [tick.scheduled_for.year for tick in ticks] == [year - 2, year - 1, year]
    assert len(failed_page.data) == expected_statuses.count("missed")
    if session_id := ticks[-1].session_id:
        session = await agent.wait_for_session(session_id)
        assert (session.request, session.user_id) == (f"For {year}-01-01.", "system:job")


async def test_a_backfill_runs_each_due_time_once_and_in_order(start_agent, model):
    agent, start_time = await start_agent(), datetime(2024, 3, 30, tzinfo=UTC)
    await put_schedule(
        agent, "30 2 * 3,4 *", "{scheduled_for} {yesterday}", timezone="Europe/Berlin"
    )

    async def run_backfill(days):
        period = Backfill(start=start_time, end=start_time + timedelta(days=days))
        return len((await agent.services.schedules.backfill("job", period)).data)

    assert [await run_backfill(1), await run_backfill(3), await run_backfill(3)] == [1, 2, 0]
    await wait_for_ticks(agent, lambda statuses: statuses[:3] == ["completed"] * 3)
    assert [call.text.split("context:\n")[1].split("\n")[0] for call in model.get_calls("t")][
        :3
    ] == [
        "2024-03-30T02:30:00+01:00 2024-03-29",
        "2024-03-31T03:00:00+02:00 2024-03-30",
        "2024-04-01T02:30:00+02:00 2024-03-31",
    ]
    await put_schedule(agent, "* * * * *")
    with pytest.raises(InvalidRequest, match="1,000"):
        await run_backfill(3)


async def test_paused_schedule_records_skipped_ticks_and_can_be_triggered(start_agent):
    agent = await start_agent()
    schedules = agent.services.schedules
    await put_schedule(agent)
    await schedules.pause("job")
    assert (await put_schedule(agent)).paused
    ticks = await wait_for_ticks(agent, lambda statuses: statuses[-1:] == ["skipped"])
    triggered_tick = await schedules.trigger("job")

    assert ticks[-1].error.code == "paused"
    assert (await agent.wait_for_session(triggered_tick.session_id)).schedule == "job"
    await schedules.resume("job")
    await wait_for_ticks(agent, lambda statuses: statuses.count("completed") >= 2)
    await schedules.remove("job")
    with pytest.raises(NotFound):
        await schedules.trigger("job")


async def test_tick_recovered_after_submission_creates_no_duplicate_session(start_agent):
    agent = await start_agent()
    await put_schedule(agent, YEARLY_CRON)
    tick = await agent.services.schedules.trigger("job")
    await agent.wait_for_session(tick.session_id)
    await put_schedule(agent, YEARLY_CRON, "Changed meanwhile.")
    await agent.execute_sql("UPDATE ticks SET session_id = NULL, state = 'running'")

    assert (await wait_for_ticks(agent, lambda statuses: statuses == ["completed"]))[
        0
    ].session_id == tick.session_id


async def test_config_schedule_reads_its_batch_file_per_run_and_is_removed_with_the_config(
    start_agent, tmp_path
):
    schedule_config = {
        "cron": YEARLY_CRON,
        "request": "{store} on {date}",
        "batch": {"file": "stores.csv"},
    }
    agent = await start_agent(schedules={"job": schedule_config})
    schedules = agent.services.schedules
    failed_tick = await schedules.trigger("job")
    (tmp_path / "stores.csv").write_text("store\nOslo\nBern\n")
    batch = await agent.wait_for_batch((await schedules.trigger("job")).batch_id)

    assert (
        failed_tick.status == "failed" and "stores.csv: No such file" in failed_tick.error.message
    )
    assert (batch.status, batch.user_id, batch.schedule) == ("completed", "system:job", "job")
    assert (await agent.fetch_batch_results(batch.batch_id))[
        1
    ].request == f"Bern on {batch.scheduled_for.date()}"
    with pytest.raises(Conflict, match="in the config"):
        await put_schedule(agent)
    restarted_agent = await start_agent(workers=0)
    await sync_schedules(restarted_agent.engine.db, restarted_agent.engine.config)
    assert (await restarted_agent.services.schedules.find()).data == []


@embedded_only
async def test_schedule_that_cannot_run_is_rejected_at_creation(start_agent):
    agent = await start_agent(workers=0)
    for fields, expected_error in [
        ({"budget": {"usd": 1}}, "price"),
        ({"webhook_url": "http://127.0.0.1/"}, "not a public address"),
        ({"request": "{store}", "batch": {"items": [{"fields": {"shop": "a"}}]}}, "items.0"),
    ]:
        with pytest.raises(InvalidRequest, match=expected_error):
            await put_schedule(agent, **fields)

    assert (await put_schedule(agent, YEARLY_CRON)).next_at.timestamp() > time.time()
