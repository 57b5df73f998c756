import json

import pytest
from jsonschema import Draft202012Validator

from harness.model import ScriptedReply, build_task
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses

pytestmark = embedded_only


@pytest.mark.parametrize(
    ("tasks", "expected_error"),
    [
        ([build_task("a", "b"), build_task("b", "a")], "cycle: a -> b -> a"),
        ([build_task("a", "a")], "'a' depends on itself"),
        ([build_task("a", "ghost")], "'ghost', which is not a task's id"),
        ([build_task("a", type="magic")], "unknown type 'magic'; the types are work"),
        ([build_task("a"), build_task("a")], "'a' is used 2 times"),
        ([], "no task"),
        ([build_task(f"t{index}") for index in range(101)], "101 tasks; the limit is 100"),
        ([{"id": "a"}], "tasks.0.type: Field required"),
    ],
)
async def test_invalid_plan_is_retried_twice_with_the_error_and_then_rejected(
    start_agent, model, tasks, expected_error
):
    model.set_response("planner", {"tasks": tasks})
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("failed", "invalid_plan")
    assert [call.role for call in model.calls] == ["planner"] * 3
    assert expected_error in model.calls[1].text and expected_error in session.error.message


async def test_retry_schema_allows_dependencies_only_on_earlier_tasks(start_agent, model):
    invalid_tasks, long_plan_tasks = (
        [build_task("t1", "t2", "t3")],
        [build_task(f"t{index}", "ghost") for index in range(30)],
    )
    model.queue_responses("planner", {"tasks": invalid_tasks}, {"tasks": long_plan_tasks})
    assert (await (await start_agent()).run_session()).status == "completed"
    first_schema, second_schema, third_schema = (
        call.body["response_format"]["json_schema"]["schema"] for call in model.get_calls("planner")
    )

    def is_valid_plan(*tasks):
        return Draft202012Validator(second_schema["properties"]["tasks"]).is_valid([*tasks])

    assert is_valid_plan(build_task("t1"), build_task("t2"), build_task("t3", "t1", "t2"))
    assert not is_valid_plan(*invalid_tasks) and not is_valid_plan(
        build_task("t1"), build_task("t2", "t2")
    )
    assert third_schema == first_schema


async def test_repaired_plan_is_parsed_from_surrounding_text(start_agent, model):
    plan = json.dumps(
        {"tasks": [build_task("eu") | {"why": "extra"}, build_task("us"), build_task("apac")]}
    )
    model.queue_responses(
        "planner", "Sorry {no}.", f"Use {{braces}} so:\n```json\n{plan}\n```\nDone."
    )
    session = await (await start_agent()).run_session()

    assert get_task_statuses(session) == dict.fromkeys(("eu", "us", "apac"), "completed")
    assert model.calls[0].body["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize("end_index", [None, -30])
async def test_truncated_plan_is_never_run(start_agent, model, end_index):
    text = json.dumps({"tasks": [build_task("a"), build_task("b")]})[:end_index]
    model.set_response(
        "planner", ScriptedReply(text, finish_reason="length" if end_index is None else "stop")
    )
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.tasks) == ("failed", "invalid_plan", [])
