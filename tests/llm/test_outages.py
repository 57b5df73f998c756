from harness.model import Disconnect, HttpErrorReply, build_task
from tests.running_agent import get_outcome


async def test_outage_suspends_the_step_without_counting_an_attempt(start_agent, model):
    model.queue_responses(
        "a", HttpErrorReply(429, headers={"Retry-After": "3"}), HttpErrorReply(503), Disconnect()
    )
    agent = await start_agent(work={"retry": {"max_attempts": 1}, "timeout_seconds": 2})
    session_id = await agent.submit_session(tasks=[build_task("a")])
    await agent.wait_for_session_state(
        session_id, lambda session: model.calls and session.tasks[0].status == "pending"
    )
    assert (await agent.services.fleet.scaling()).demand == 0
    session = await agent.wait_for_session(session_id)

    assert (*get_outcome(session), session.tasks[0].attempts) == ("completed", None, 1)
    first_call, second_call, *_ = model.get_calls("a")
    assert second_call.received_at - first_call.received_at >= 3


async def test_outage_longer_than_retry_for_seconds_fails_with_the_cause(start_agent, model):
    model.set_response("planner", HttpErrorReply(503, "overloaded"))
    session = await (
        await start_agent(llm_access={"default": {"retry_for_seconds": 1}})
    ).run_session()

    assert get_outcome(session) == ("failed", "provider_unavailable")
    assert "overloaded" in session.error.message and len(model.calls) > 1


async def test_replay_after_an_outage_does_not_repeat_completed_calls(start_agent, model):
    model.queue_responses("planner", "no plan", HttpErrorReply(500))
    model.queue_responses("synthesis", "", HttpErrorReply(500))
    model.queue_responses("validation", "no scores", HttpErrorReply(500))
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("completed", None)
    assert [len(model.get_calls(role)) for role in ("planner", "synthesis", "validation")] == [
        3,
        3,
        3,
    ]
