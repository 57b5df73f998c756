import pytest

from cortex_worker.base.errors import ConfigError, InvalidRequest
from cortex_worker.models.reports import StatsFilter
from cortex_worker.models.sessions import Resumption
from cortex_worker.ratelimit import limiter
from cortex_worker.schedules.definitions import validate_budget_and_schedules
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only, fleet_only
from tests.running_agent import get_outcome

PRICES = {"input": 1000, "output": 1000}  # $0.10 per call.


def build_limit_config(**limits):
    return {"llm_access": {"default": limits}, "validation": {"enabled": False}}


def build_wave(task_count):
    return [build_task(f"t{index}") for index in range(task_count)]


async def count_notices(agent, code):
    return len(
        await agent.execute_sql(f'SELECT 1 FROM events WHERE body LIKE \'%"code":"{code}"%\'')
    )


async def start_two_workers(start, urls, **config_overrides):
    """Start an agent and, on a fleet, a second one with its own Redis connection."""
    agent = await start(**config_overrides)
    return (urls and await start(**config_overrides)) or agent


async def test_no_window_has_more_requests_than_the_limit(start_agent, model, urls, monkeypatch):
    monkeypatch.setattr(limiter, "WINDOW_SECONDS", 2.0)
    agent = await start_two_workers(start_agent, urls, **build_limit_config(requests_per_minute=4))
    session = await agent.run_session(tasks=build_wave(9))
    call_times = sorted(call.received_at for call in model.calls)

    assert get_outcome(session) == ("completed", None) and {
        task_view.attempts for task_view in session.tasks
    } == {1}
    assert all(
        later - earlier > 1.5 for earlier, later in zip(call_times, call_times[4:], strict=False)
    )


async def test_rate_limited_steps_are_suspended_and_add_no_demand(start_agent, model):
    agent = await start_agent(**build_limit_config(requests_per_minute=2))
    await agent.submit_session(tasks=build_wave(5))

    async def are_steps_deferred():
        demand = (await agent.services.fleet.scaling()).demand
        return await count_notices(agent, "postponed") == 3 and demand == 0

    await wait_until_async(are_steps_deferred)
    assert len(model.calls) == 2


async def test_tokens_are_reserved_and_unused_tokens_are_released(start_agent, model):
    hold = model.set_response("task", BlockedResponse())
    # Each call reserves over 4,096 tokens.
    agent = await start_agent(**build_limit_config(tokens_per_minute=10_000))
    session_id = await agent.submit_session(tasks=build_wave(4))
    await wait_until_async(lambda: count_notices(agent, "postponed"))
    await wait_until_async(lambda: hold.blocked_count == 2)
    hold.release()

    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)


async def test_concurrency_limit_spans_workers_and_waiting_is_excluded_from_timeouts(
    start_agent, model, urls, monkeypatch
):
    # Shorter than the first two calls.
    monkeypatch.setattr(limiter, "LEASE_SECONDS", 1.5)
    model.latency = lambda: 3 if len(model.calls) <= 2 else 0.01
    short_timeout_type = {"name": "brief", "timeout_seconds": 2, "retry": {"max_attempts": 1}}
    config_overrides = build_limit_config(max_concurrent_calls=2) | {
        "task_types": [{"name": "work"}, short_timeout_type]
    }
    agent = await start_two_workers(start_agent, urls, **config_overrides)
    first_session_id = await agent.submit_session(tasks=build_wave(2))
    await wait_until_async(lambda: len(model.calls) == 2)
    second_session_id = await agent.submit_session(
        tasks=[build_task(f"b{index}", type="brief") for index in range(8)]
    )

    assert [
        (await agent.wait_for_session(session_id)).status
        for session_id in (first_session_id, second_session_id)
    ] == ["completed"] * 2
    assert (
        max(
            sum(
                other_call.received_at <= call.received_at < other_call.answered_at
                for other_call in model.calls
            )
            for call in model.calls
        )
        == 2
    )


@embedded_only
async def test_batches_leave_a_share_of_the_rate_limit_for_single_requests(start_agent, model):
    agent = await start_agent(**build_limit_config(requests_per_minute=16))
    await agent.run_session(tasks=build_wave(1))
    await agent.submit_batch(30)

    async def are_steps_deferred():
        return await count_notices(agent, "postponed") >= 30

    await wait_until_async(are_steps_deferred)
    assert len(model.calls) == 12
    assert (await agent.run_session(tasks=build_wave(1))).status == "completed"


@fleet_only
async def test_http_429_throttles_every_worker(start_agent, model):
    model.queue_responses("a", HttpErrorReply(429, headers={"Retry-After": "3"}))
    task_types = [{"name": "work"}, {"name": "far", "queue": "far"}]
    agent, other_agent = [await start_agent(workers=0, task_types=task_types) for _ in range(2)]
    await agent.add_worker(queues=["default"])
    await other_agent.add_worker(queues=["far"])
    await agent.submit_session(tasks=[build_task("a")])
    await wait_until_async(lambda: count_notices(agent, "retrying"))

    assert (await agent.run_session(tasks=[build_task("b", type="far")])).status == "completed"
    assert model.get_calls("b")[0].received_at - model.get_calls("a")[0].received_at >= 3


async def test_parallel_tasks_exceed_a_budget_by_at_most_one_call(start_agent, model):
    model.latency = lambda: 0.05
    agent = await start_agent()
    session = await agent.run_session(tasks=build_wave(5), budget={"tokens": 250})

    assert get_outcome(session) == ("failed", "budget_exceeded") and len(model.calls) == 3
    await agent.services.sessions.resume(session.session_id, Resumption(budget={"tokens": 600}))
    session = await agent.wait_for_session(session.session_id)
    assert get_outcome(session) == ("partial", "budget_exceeded") and len(model.calls) == 6
    assert await agent.execute_sql("SELECT * FROM holds") == []


async def test_large_budget_blocks_no_call(start_agent, model):
    hold = model.set_response("task", BlockedResponse())
    agent = await start_agent(budget={"tokens": 100_000})
    await agent.submit_session(tasks=build_wave(5))

    assert await wait_until_async(lambda: hold.blocked_count == 5)


async def test_daily_usd_budget_applies_across_sessions_of_one_user_only(start_agent, model):
    agent = await start_agent(
        **build_limit_config(prices=PRICES), budget={"per_user_per_day": {"usd": 0.3}}
    )
    first_session, second_session, other_user_session = [
        await agent.run_session(tasks=build_wave(1), user_id=user_id)
        for user_id in ("ana", "ana", "bob")
    ]
    stats = await agent.services.reports.stats(StatsFilter(by=["user", "model"]))

    assert (first_session.status, other_user_session.status) == ("completed", "completed")
    assert (
        get_outcome(second_session) == ("failed", "budget_exceeded")
        and "daily" in second_session.error.message
    )
    assert [(*row.group.values(), row.calls, row.cost_usd) for row in stats.data] == [
        ("ana", "local/stand-in", 3, 0.3),
        ("bob", "local/stand-in", 2, 0.2),
    ]
    await agent.execute_sql("UPDATE spending SET day = '2001-01-01'")
    assert (await agent.resume_session(second_session)).status == "completed"


@embedded_only
async def test_usd_budget_without_prices_is_rejected_at_submit_startup_and_run_time(
    start_agent, model
):
    unpriced_agent = await start_agent(workers=0)
    with pytest.raises(InvalidRequest, match="price of local/stand-in is not known"):
        await unpriced_agent.submit_session(budget={"usd": 1})
    with pytest.raises(ConfigError, match=r"budget: .*price"):
        validate_budget_and_schedules((await start_agent(workers=0, budget={"usd": 1})).engine)
    priced_agent = await start_agent(workers=0, **build_limit_config(prices=PRICES))
    priced_agent.runtime = unpriced_agent.runtime  # The worker's config has no prices.
    await priced_agent.add_worker()

    assert get_outcome(await priced_agent.run_session(budget={"usd": 1})) == (
        "failed",
        "unpriced_model",
    )
    assert model.calls == []
