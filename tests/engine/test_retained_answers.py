"""A resume or a retry of a `partial` session keeps the best answer of all its attempts."""

import pytest

from harness.model import HttpErrorReply, build_scores, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses


async def run_with_low_score(agent, model):
    model.set_response("synthesis", "first")
    model.set_response("validation", build_scores(0.7, "Add figures."))
    session = await agent.run_session(tasks=[build_task("a")])
    model.clear_responses()
    assert get_outcome(session) == ("partial", "validation_failed")
    return session


def assert_first_answer_is_kept(session, expected_code):
    assert (*get_outcome(session), session.response) == ("partial", expected_code, "first")
    assert session.validation_report.composite_score == 0.7
    assert "from an earlier attempt: The answer scored 0.7" in session.error.message


async def test_answer_survives_repeated_failures_until_one_attempt_passes(start_agent, model):
    agent = await start_agent()
    session = await run_with_low_score(agent, model)
    model.set_response("synthesis", HttpErrorReply(401))
    for _ in range(2):
        assert_first_answer_is_kept(await agent.resume_session(session), "provider_auth_failed")
    *_, result = (
        event for event in await agent.fetch_events(session.session_id) if event.type == "result"
    )
    assert (result.content, result.validation_score) == ("first", 0.7)

    model.clear_responses()
    session = await agent.resume_session(session)
    assert (*get_outcome(session), session.response) == ("completed", None, "The answer.")


@embedded_only
@pytest.mark.parametrize(
    ("role", "reply", "expected_code"),
    [
        ("validation", build_scores(0.2), "validation_failed"),
        ("validation", "not JSON", "validation_unavailable"),
        ("synthesis", BlockedResponse(), "session_timeout"),
    ],
)
async def test_answer_survives_a_worse_attempt(start_agent, model, role, reply, expected_code):
    timeout_seconds = 4 if expected_code == "session_timeout" else 60
    agent = await start_agent(agent={"time": {"default_max_wait_seconds": timeout_seconds}})
    session = await run_with_low_score(agent, model)
    model.set_response(role, reply)

    assert_first_answer_is_kept(await agent.resume_session(session), expected_code)


@embedded_only
async def test_answer_survives_an_exhausted_budget(start_agent, model):
    model.set_response("synthesis", "first")
    model.set_response("validation", build_scores(0.7))
    agent = await start_agent()
    session = await agent.run_session(tasks=[build_task("a")], budget={"tokens": 350})

    assert_first_answer_is_kept(await agent.resume_session(session), "budget_exceeded")


async def test_answer_survives_cancellation_while_running_or_queued(start_agent, model):
    agent = await start_agent(agent={"concurrency": {"max_concurrent_sessions": 1}})
    sessions = agent.services.sessions
    session_id = (await run_with_low_score(agent, model)).session_id
    hold = model.set_response("synthesis", BlockedResponse())
    await sessions.resume(session_id)
    await wait_until_async(lambda: hold.blocked_count)
    assert_first_answer_is_kept(await sessions.cancel(session_id), "cancelled")

    await agent.wait_for_session_state(
        await agent.submit_session(), lambda session: session.status == "running"
    )
    assert (await sessions.resume(session_id)).status == "queued"
    assert_first_answer_is_kept(await sessions.cancel(session_id), "cancelled")


@embedded_only
async def test_better_partial_answer_replaces_the_retained_one(start_agent, model):
    agent = await start_agent()
    session = await run_with_low_score(agent, model)
    model.set_response("synthesis", "second")
    model.set_response("validation", build_scores(0.72))
    session = await agent.resume_session(session)
    assert session.response == "second" and "earlier attempt" not in session.error.message

    model.set_response("synthesis", HttpErrorReply(400))
    assert (await agent.resume_session(session)).response == "second"


@embedded_only
async def test_retained_answer_still_reports_the_task_that_it_lacks(start_agent, model):
    model.queue_responses("b", HttpErrorReply(400))
    model.queue_responses("synthesis", "without b")
    agent = await start_agent()
    session = await agent.run_session(tasks=[build_task("a"), build_task("b")])
    model.set_response("validation", build_scores(0.5))
    for _ in range(2):
        session = await agent.resume_session(session)

        assert (*get_outcome(session), session.response) == (
            "partial",
            "tasks_incomplete",
            "without b",
        )
        assert get_task_statuses(session)["b"] == "completed" and session.validation_report.passed
        assert "did not complete (b)" in session.error.message


@embedded_only
async def test_passing_answer_based_on_more_tasks_wins_over_a_higher_score(start_agent, model):
    model.queue_responses("b", HttpErrorReply(400))
    model.set_response("c", HttpErrorReply(400))
    model.queue_responses("synthesis", "a only", "a and b")
    model.queue_responses("validation", build_scores(0.95), build_scores(0.8))
    agent = await start_agent()
    session = await agent.resume_session(
        await agent.run_session(tasks=[build_task("a"), build_task("b"), build_task("c")])
    )

    assert (*get_outcome(session), session.response) == ("partial", "tasks_incomplete", "a and b")


@embedded_only
async def test_answer_survives_a_failed_batch_retry(start_agent, model):
    model.set_response("synthesis", "first")
    model.set_response("validation", build_scores(0.7))
    agent = await start_agent()
    batch_id = await agent.submit_batch(count=2)
    await agent.wait_for_batch(batch_id)
    model.set_response("synthesis", HttpErrorReply(401))
    await agent.services.batches.retry(batch_id)

    assert (await agent.wait_for_batch(batch_id)).status == "partial"
    results = await agent.fetch_batch_results(batch_id)
    expected = ("partial", "provider_auth_failed", "first")
    assert [(*get_outcome(result), result.response) for result in results] == [expected] * 2
