import pytest
from aiohttp import web

from cortex_worker.base.errors import Conflict, NotFound
from cortex_worker.tools.spec import IDEMPOTENCY_KEY
from harness.model import HttpErrorReply, build_scores, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.running_agent import get_outcome, get_task_statuses


async def test_cancel_aborts_model_and_tool_calls_and_resume_completes_the_session(
    start_agent, model, tools
):
    model.plan = [
        build_task("done"),
        build_task("a"),
        build_task("b", instruction="Call read."),
        build_task("c", "a"),
    ]
    holds = (
        model.queue_responses("a", BlockedResponse()),
        tools.queue_responses("read", BlockedResponse()),
    )
    agent = await start_agent()
    session_id = await agent.submit_session()
    await agent.wait_for_session_state(
        session_id,
        lambda session: session.node_outputs and all(hold.blocked_count for hold in holds),
    )
    session = await agent.services.sessions.cancel(session_id)

    assert (*get_outcome(session), list(session.node_outputs)) == (
        "cancelled",
        "cancelled",
        ["done"],
    )
    assert await agent.services.sessions.cancel(session_id) == session
    await wait_until_async(lambda: not any(hold.blocked_count for hold in holds))
    model.calls.clear()
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)
    assert sorted(call.task for call in model.get_calls("task")) == ["a", "b", "c"]
    assert len({call.meta[IDEMPOTENCY_KEY] for call in tools.calls}) == 1 < len(tools.calls)
    event_types = [event.type for event in await agent.fetch_events(session_id)]
    assert event_types.count("session_end") == 2 and event_types[-1] == "session_end"


async def test_resume_reruns_incomplete_tasks_and_regenerates_the_answer(start_agent, model):
    model.queue_responses("a", HttpErrorReply(400))
    agent = await start_agent()
    session = await agent.run_session()
    model.calls.clear()
    model.queue_responses("synthesis", "A fuller answer.")
    session = await agent.resume_session(session)

    assert (*get_outcome(session), session.response) == ("completed", None, "A fuller answer.")
    assert [call.task or call.role for call in model.calls] == ["a", "c", "synthesis", "validation"]
    assert session.token_usage.total_tokens == 800


async def test_resume_replans_after_an_invalid_plan_and_revalidates(start_agent, model):
    model.set_response("planner", "no plan")
    agent = await start_agent()
    session = await agent.run_session()
    model.clear_responses()
    model.set_response("validation", build_scores(0.1))
    session = await agent.resume_session(session)
    assert get_outcome(session) == ("partial", "validation_failed")

    model.clear_responses()
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


async def test_resume_rejects_completed_active_and_unknown_sessions(start_agent, model):
    agent = await start_agent()
    completed_session = await agent.run_session()
    model.queue_responses("planner", BlockedResponse())
    for session_id in (completed_session.session_id, await agent.submit_session()):
        with pytest.raises(Conflict):
            await agent.services.sessions.resume(session_id)
    with pytest.raises(NotFound):
        await agent.services.sessions.resume("nothing")


async def test_session_timeout_aborts_calls_in_flight(start_agent, model):
    hold = model.queue_responses("c", BlockedResponse())
    agent = await start_agent(agent={"time": {"default_max_wait_seconds": 3}})
    session = await agent.run_session()

    assert get_outcome(session) == ("timed_out", "session_timeout")
    assert get_task_statuses(session) == {"a": "completed", "b": "completed", "c": "timed_out"}
    await wait_until_async(lambda: not hold.blocked_count)
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


@pytest.mark.parametrize("limit", ["tool", "task"])
async def test_a_side_effect_that_times_out_is_repeated_only_by_resume(start_agent, tools, limit):
    tools.queue_responses("send", BlockedResponse())
    config_overrides = {
        "tool": {"tool_servers": {"kit": {"connection": {"read_timeout_seconds": 1}}}},
        "task": {"work": {"timeout_seconds": 2}},
    }
    agent = await start_agent(**config_overrides[limit])
    session = await agent.run_session(tasks=[build_task("a", instruction="Call send.")])

    assert (session.tasks[0].error.code, len(tools.calls)) == ("tool_outcome_unknown", 1)
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)
    assert len(tools.calls) == 2


async def test_cancelled_side_effect_is_reported_before_it_is_repeated(start_agent, tools):
    hold = tools.queue_responses("send", BlockedResponse())
    agent = await start_agent()
    session_id = await agent.submit_session(tasks=[build_task("a", instruction="Call send.")])
    await wait_until_async(lambda: hold.blocked_count)
    session = await agent.resume_session(await agent.services.sessions.cancel(session_id))

    assert (session.tasks[0].error.code, len(tools.calls)) == ("tool_outcome_unknown", 1)
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


async def test_side_effect_has_an_unknown_outcome_if_its_connection_drops(start_agent, tools):
    async def abort_connection(request):
        if request.method == "POST" and (await request.json()).get("method") == "tools/call":
            tools.calls.append(request)
            request.transport.abort()
            return web.Response()
        return None

    tools.intercept = abort_connection
    agent = await start_agent(work={"retry": {"max_attempts": 3}})
    session = await agent.run_session(tasks=[build_task("a", instruction="Call send.")])

    assert (session.tasks[0].error.code, len(tools.calls)) == ("tool_outcome_unknown", 1)
