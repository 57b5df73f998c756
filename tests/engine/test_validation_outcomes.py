"""Which answers pass validation, which are rewritten, and which error a session then reports."""

import json

import pytest

from harness.model import HttpErrorReply, build_scores, build_task
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only
LOW_INTENT_SCORES = build_scores(1, "The figure is invented.") | {"intent_match": 0.59}


async def test_intent_match_below_the_minimum_fails_despite_the_composite(start_agent, model):
    model.set_response("validation", LOW_INTENT_SCORES)
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("partial", "validation_failed")
    assert session.validation_report.composite_score > 0.75
    assert "intent_match of 0.59 is below the minimum of 0.6" in session.error.message
    assert len(model.get_calls("synthesis")) == 3


async def test_intent_match_at_the_minimum_passes(start_agent, model):
    model.set_response("validation", build_scores(1) | {"intent_match": 0.6})

    assert get_outcome(await (await start_agent()).run_session()) == ("completed", None)


@pytest.mark.parametrize(("score", "expected_status"), [(0.75, "completed"), (0.7, "partial")])
async def test_low_intent_answer_ranks_below_a_lower_composite(
    start_agent, model, score, expected_status
):
    model.queue_responses("synthesis", "invented", "supported")
    model.queue_responses("validation", LOW_INTENT_SCORES, build_scores(score))
    session = await (await start_agent(validation={"max_remediation_attempts": 1})).run_session()

    assert (session.status, session.response) == (expected_status, "supported")


@pytest.mark.parametrize("output_format", ["json", "text"])
async def test_task_output_is_not_rewritten_without_synthesis(start_agent, model, output_format):
    model.set_response("a", {"total": 5})
    model.queue_responses("validation", build_scores(0.3))
    agent = await start_agent(agent={"synthesise": False}, work={"output_format": output_format})
    session = await agent.run_session(tasks=[build_task("a")])

    assert get_outcome(session) == ("partial", "validation_failed")
    assert json.loads(session.response) == {"total": 5}
    assert not model.get_calls("synthesis")


@pytest.mark.parametrize("role", ["synthesis", "validation"])
@pytest.mark.parametrize(
    ("build_reply", "expected_code"),
    [
        (lambda: HttpErrorReply(401), "provider_auth_failed"),
        (lambda: HttpErrorReply(503, headers={"Retry-After": "60"}), "provider_unavailable"),
        (
            lambda: HttpErrorReply(400, "the request exceeds the available context size"),
            "context_exceeded",
        ),
        (BlockedResponse, "session_timeout"),
    ],
)
async def test_error_during_a_rewrite_is_reported_with_the_best_scored_answer(
    start_agent, model, role, build_reply, expected_code
):
    model.queue_responses("synthesis", "first", "second")
    model.queue_responses("validation", build_scores(0.4), build_scores(0.7))
    model.set_response(role, build_reply())
    agent = await start_agent(
        agent={"time": {"default_max_wait_seconds": 4 if build_reply is BlockedResponse else 60}},
        llm_access={"default": {"retry_for_seconds": 1}},
    )
    session = await agent.run_session(tasks=[build_task("a")])

    assert (*get_outcome(session), session.response) == ("partial", expected_code, "second")
    assert session.validation_report.composite_score == 0.7
    assert "scored 0.7" in session.error.message


async def test_budget_exhausted_during_a_rewrite_is_reported(start_agent, model):
    model.set_response("validation", build_scores(0.4))
    session = await (await start_agent()).run_session(
        tasks=[build_task("a")], budget={"tokens": 350}
    )

    assert get_outcome(session) == ("partial", "budget_exceeded")
    assert session.validation_report.composite_score == 0.4


async def test_error_before_the_first_score_is_reported(start_agent, model):
    model.set_response("validation", HttpErrorReply(401))
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("partial", "provider_auth_failed")
    assert (session.response, session.validation_report) == ("The answer.", None)
    assert "could not be validated" in session.error.message
