import pytest

from harness.model import HttpErrorReply, build_scores, build_task
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses

ACCEPTANCE_ENABLED = {"acceptance": {"enabled": True}}
PLAN = {"tasks": [build_task("eu")], "criteria": ["Has the EU figure", "Has the US figure"]}
EXTRA_WAVE_PLAN = {"tasks": [build_task("us", "eu")]}
CRITERIA_UNMET, CRITERIA_MET = (
    build_scores(0.9, "No US figure.") | {"unmet": [2]},
    build_scores() | {"unmet": []},
)


def format_call_sequence(model):
    return " ".join(call.task or call.role for call in model.calls)


async def test_unmet_criterion_adds_an_extra_wave(start_agent, model):
    model.queue_responses("planner", PLAN, EXTRA_WAVE_PLAN)
    model.queue_responses("synthesis", "EU only", "EU and US")
    model.queue_responses("validation", CRITERIA_UNMET, CRITERIA_MET)
    agent = await start_agent(agent=ACCEPTANCE_ENABLED)
    session = await agent.run_session()

    assert (*get_outcome(session), session.response) == ("completed", None, "EU and US")
    assert (
        format_call_sequence(model)
        == "planner eu synthesis validation planner us synthesis validation"
    )
    assert [(task_view.id, task_view.wave) for task_view in session.tasks] == [("eu", 0), ("us", 1)]
    assert "- Has the US figure" in model.get_calls("planner")[1].text
    assert "eu is done." in model.get_calls("us")[0].text
    assert "us is done." in model.get_calls("synthesis")[1].text
    assert all("2. Has the US figure" in call.text for call in model.calls[-2:])
    plan_events = [
        event
        for event in await agent.fetch_events(session.session_id)
        if event.type == "task_blueprint"
    ]
    assert [event.waves for event in plan_events] == [[["eu"]], [["eu"], ["us"]]]
    assert list(plan_events[0].criteria) == PLAN["criteria"]


@embedded_only
async def test_only_one_extra_wave_runs_and_the_best_answer_is_kept_as_partial(start_agent, model):
    model.queue_responses("planner", PLAN, EXTRA_WAVE_PLAN)
    model.queue_responses("synthesis", "first")
    model.queue_responses("validation", CRITERIA_UNMET)
    model.set_response("validation", build_scores(1) | {"unmet": [1, 2]})
    agent = await start_agent(agent=ACCEPTANCE_ENABLED)
    session = await agent.run_session()

    assert (*get_outcome(session), session.response) == ("partial", "criteria_unmet", "first")
    assert session.validation_report.unmet_criteria == ("Has the US figure",)
    assert "It does not meet this: Has the EU figure" in model.get_calls("synthesis")[-1].text
    assert get_outcome(await agent.resume_session(session)) == ("partial", "criteria_unmet")
    assert (len(model.get_calls("planner")), len(model.get_calls("task"))) == (2, 2)


@embedded_only
@pytest.mark.parametrize("plan", [{"tasks": []}, HttpErrorReply(400)])
async def test_answer_is_rewritten_if_no_extra_tasks_are_planned(start_agent, model, plan):
    model.queue_responses("planner", PLAN, plan)
    model.queue_responses("validation", CRITERIA_UNMET, CRITERIA_MET)

    assert get_outcome(await (await start_agent(agent=ACCEPTANCE_ENABLED)).run_session()) == (
        "completed",
        None,
    )
    assert (
        format_call_sequence(model)
        == "planner eu synthesis validation planner synthesis validation"
    )


@embedded_only
@pytest.mark.parametrize(
    ("tasks", "expected_error"),
    [
        ([build_task("eu")], "'eu' is used 2 times"),
        ([build_task("x"), build_task("y", "x")], "only on tasks that are done"),
        ([build_task(f"t{index}") for index in range(6)], "the limit is 5"),
    ],
)
async def test_invalid_extra_wave_is_replanned_with_the_error(
    start_agent, model, tasks, expected_error
):
    model.queue_responses("planner", PLAN, {"tasks": tasks}, EXTRA_WAVE_PLAN)
    model.queue_responses("validation", CRITERIA_UNMET, CRITERIA_MET)

    assert list(
        (await (await start_agent(agent=ACCEPTANCE_ENABLED)).run_session()).node_outputs
    ) == ["eu", "us"]
    assert expected_error in model.get_calls("planner")[2].text


@embedded_only
async def test_failed_task_is_not_replanned_under_another_id(start_agent, model):
    model.queue_responses("planner", PLAN | {"tasks": [build_task("eu"), build_task("mail")]})
    model.queue_responses("mail", HttpErrorReply(400))
    model.set_response("validation", CRITERIA_UNMET)
    session = await (await start_agent(agent=ACCEPTANCE_ENABLED)).run_session()

    assert (get_outcome(session), len(model.get_calls("planner"))) == (
        ("partial", "tasks_incomplete"),
        1,
    )


@embedded_only
async def test_first_answer_is_kept_if_the_second_synthesis_fails(start_agent, model):
    model.queue_responses("planner", PLAN, EXTRA_WAVE_PLAN)
    model.queue_responses("synthesis", "first", HttpErrorReply(400))
    model.queue_responses("validation", CRITERIA_UNMET, CRITERIA_MET)
    agent = await start_agent(agent=ACCEPTANCE_ENABLED)
    session = await agent.run_session()

    assert (*get_outcome(session), session.response) == ("partial", "provider_refused", "first")
    assert (await agent.resume_session(session)).response == "The answer."


@embedded_only
async def test_first_answer_is_kept_after_a_session_timeout(start_agent, model):
    model.queue_responses("planner", PLAN, EXTRA_WAVE_PLAN)
    model.queue_responses("validation", CRITERIA_UNMET, CRITERIA_MET)
    model.queue_responses("us", BlockedResponse())
    agent = await start_agent(agent=ACCEPTANCE_ENABLED | {"time": {"default_max_wait_seconds": 2}})
    session = await agent.run_session()

    assert (*get_outcome(session), session.response) == (
        "partial",
        "session_timeout",
        "The answer.",
    )
    assert get_task_statuses(session) == {"eu": "completed", "us": "timed_out"}
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


@embedded_only
async def test_planning_error_is_reported_if_no_rewrite_meets_the_criteria(start_agent, model):
    model.queue_responses("planner", PLAN, HttpErrorReply(401))
    model.set_response("validation", CRITERIA_UNMET)
    session = await (await start_agent(agent=ACCEPTANCE_ENABLED)).run_session()

    assert (*get_outcome(session), session.response) == (
        "partial",
        "provider_auth_failed",
        "The answer.",
    )
    assert "Has the US figure" in session.error.message
    assert "Planning the extra wave failed" in session.error.message


@embedded_only
async def test_missing_or_invalid_criteria_results_never_pass(start_agent, model):
    model.queue_responses("planner", {"tasks": [build_task("eu")]}, PLAN)
    model.queue_responses(
        "validation", build_scores(), build_scores() | {"unmet": [3]}, build_scores()
    )
    session = await (await start_agent(agent=ACCEPTANCE_ENABLED)).run_session()

    assert '"criteria" must have' in model.get_calls("planner")[1].text
    assert get_outcome(session) == ("partial", "validation_unavailable")


@embedded_only
async def test_batch_items_inherit_the_criteria_of_the_template(start_agent, model):
    model.queue_responses("planner", PLAN | {"criteria": ["Names {store}"]})
    model.set_response("validation", CRITERIA_MET)
    agent = await start_agent(agent=ACCEPTANCE_ENABLED)
    batch_options = {"template": "On {store}.", "items": [{"fields": {"store": "Harbour"}}]}
    await agent.wait_for_batch(
        await agent.submit_batch(tasks=None, plan_once=True, **batch_options)
    )

    assert "1. Names Harbour" in model.get_calls("validation")[0].text
