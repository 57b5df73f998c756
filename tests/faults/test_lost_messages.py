"""Lost messages and acknowledgements, with a real worker and the maintenance loop running."""

import pytest

from cortex_worker.base.errors import Unavailable
from cortex_worker.models.states import StepKind
from cortex_worker.sessions import recovery
from cortex_worker.sessions.queries import claims
from harness.model import build_task
from harness.servers import execute_sql
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import fleet_only
from tests.running_agent import get_outcome


def assert_each_model_call_made_once(model):
    calls = sorted(call.task or call.role for call in model.calls)
    assert calls == ["a", "b", "c", "planner", "synthesis", "validation"]


async def test_a_crash_between_commit_and_publish_loses_nothing(start_agent, model, monkeypatch):
    agent = await start_agent()
    send, dropped_step_types = agent.engine.broker.send_dispatch, set()

    def drop_first_dispatch_of_each_type(dispatch):
        send(dispatch) if dispatch.kind in dropped_step_types else dropped_step_types.add(
            dispatch.kind
        )

    monkeypatch.setattr(agent.engine.broker, "send_dispatch", drop_first_dispatch_of_each_type)
    monkeypatch.setattr(agent.engine.pubsub, "publish", lambda _: None)
    session_id = await agent.submit_session()

    assert (await agent.fetch_events(session_id))[-1].status == "completed"
    assert dropped_step_types >= {StepKind.PLAN, StepKind.TASK, StepKind.VALIDATION}
    assert_each_model_call_made_once(model)


@pytest.mark.parametrize("callback_count", [0, 2])
async def test_lost_or_duplicate_chord_callback_runs_synthesis_once(
    start_agent, model, monkeypatch, callback_count
):
    agent = await start_agent()
    app = agent.engine.broker.app

    def send_chord_callbacks(_, request, *__, **___):
        for _ in range(callback_count if request.chord else 0):
            app.signature(request.chord).clone().apply_async()

    monkeypatch.setattr(type(app.backend), "on_chord_part_return", send_chord_callbacks)

    assert get_outcome(await agent.run_session()) == ("completed", None)
    assert_each_model_call_made_once(model)


@pytest.mark.parametrize("function_name", ["claim_step", "record_entry", "release_step"])
async def test_committed_write_with_a_lost_acknowledgement_repeats_no_model_call(
    start_agent, model, monkeypatch, function_name
):
    original_function, unacknowledged_calls = getattr(claims, function_name), []

    async def commit_and_lose_the_connection(*args):
        result = await original_function(*args)
        if len(unacknowledged_calls) < 3 and repr(args) not in unacknowledged_calls:
            unacknowledged_calls.append(repr(args))
            raise Unavailable("The connection was lost.")
        return result

    monkeypatch.setattr(claims, function_name, commit_and_lose_the_connection)
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.token_usage.total_tokens) == ("completed", None, 600)
    assert_each_model_call_made_once(model)


@fleet_only
async def test_full_worker_does_not_prefetch_and_queued_messages_are_not_resent(
    start_agent, model, redis, urls
):
    hold = model.set_response("task", BlockedResponse())
    agent = await start_agent(workers=0)
    await agent.add_worker(concurrency=2)
    session_id = await agent.submit_session(tasks=[build_task(f"t{index}") for index in range(9)])
    await wait_until_async(lambda: hold.blocked_count == 2)
    [(sent_at,)] = execute_sql(urls["database_url"], "SELECT max(sent_at) FROM steps")
    await recovery.resend_lost_messages(agent.engine, now=sent_at + 1000)

    assert not await agent.engine.broker.is_queue_empty("default")
    assert redis.client.llen("cortex:default") == 7
    assert (await agent.services.fleet.scaling()).demand == 9
    hold.release()
    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)
