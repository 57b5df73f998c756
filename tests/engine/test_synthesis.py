import re

from harness.model import HttpErrorReply, ScriptedReply, build_scores, build_task
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only


async def test_a_low_score_is_rewritten_until_it_passes(start_agent, model):
    model.queue_responses("synthesis", "first", "second")
    model.queue_responses("validation", build_scores(0.4, "Add figures."), build_scores(0.8))
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.response) == ("completed", None, "second")
    assert "Add figures." in model.get_calls("synthesis")[1].text


async def test_best_of_three_failing_answers_is_kept_as_partial(start_agent, model):
    model.queue_responses("synthesis", "first", "second", "third")
    model.queue_responses("validation", build_scores(0.4), build_scores(0.7), build_scores(0.5))
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.response) == ("partial", "validation_failed", "second")
    assert session.validation_report.composite_score == 0.7


async def test_a_failed_rewrite_keeps_the_scored_answer(start_agent, model):
    model.queue_responses("synthesis", "first", HttpErrorReply(400))
    model.queue_responses("validation", build_scores(0.4))
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.response) == ("partial", "provider_refused", "first")


async def test_an_answer_that_cannot_be_validated_is_partial(start_agent, model):
    model.set_response("validation", build_scores(7))
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("partial", "validation_unavailable")
    assert (session.response, session.validation_report) == ("The answer.", None)


async def test_validation_can_be_disabled(start_agent, model):
    session = await (await start_agent(validation={"enabled": False})).run_session()

    assert (session.status, model.get_calls("validation")) == ("completed", [])


async def test_truncated_answer_fails_the_session(start_agent, model):
    model.set_response("synthesis", ScriptedReply("The ans", finish_reason="length"))
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.response) == ("failed", "output_truncated", None)
    assert len(session.node_outputs) == 3


def _script_large_outputs(model):
    model.plan = [build_task(f"t{index}") for index in range(4)]
    model.set_response(
        "task", lambda call: "".join(f"{'.' * 2000} <{call.task}-{index}> " for index in range(30))
    )
    extract_facts = lambda call: " ".join(re.findall(r"<t\d-\d+>", call.text))  # noqa: E731
    model.set_response("condense", lambda call: extract_facts(call) + "." * 2500)
    model.set_response("synthesis", extract_facts)


async def test_evidence_too_large_for_a_prompt_is_reduced_in_stages(start_agent, model):
    _script_large_outputs(model)
    small_model_config = {"context_window": 6000, "max_tokens": 1000}
    session = await (await start_agent(llm_access={"default": small_model_config})).run_session()

    assert session.status == "completed"
    assert len(set(session.response.split())) >= 4 * 30 - 20  # A page may end inside a fact.
    assert any("notes 1 of" in call.text for call in model.get_calls("condense"))
    assert max(len(call.text) for call in model.calls) <= 5000 * 3
    assert model.calls[-2].role == "synthesis"  # Validation reused the condensed notes.


async def test_prompt_is_rebuilt_smaller_after_a_context_length_error(start_agent, model):
    _script_large_outputs(model)
    context_error = HttpErrorReply(400, "the request exceeds the available context size")
    for role in ("condense", "synthesis", "validation"):
        reply = {"condense": "Notes.", "synthesis": "Fine.", "validation": build_scores()}[role]
        model.set_response(
            role, lambda call, reply=reply: context_error if len(call.text) > 25_000 else reply
        )

    assert get_outcome(await (await start_agent()).run_session()) == ("completed", None)


async def test_oversized_request_fails_with_context_exceeded(start_agent):
    session = await (await start_agent()).run_session("x" * 200_000, tasks=[build_task("a")])

    assert get_outcome(session) == ("failed", "context_exceeded")
