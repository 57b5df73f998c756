import json

import pytest

from cortex_worker.models.sessions import TaskReport
from harness.model import HttpErrorReply
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses


def build_config(**for_each_overrides):
    task_types = [
        {"name": "list", "output_format": "json"},
        {"name": "each", "for_each": "list", **for_each_overrides},
        {"name": "after", "depends_on": ["each"]},
    ]
    agent_config = {
        "execution_mode": "static",
        "concurrency": {"max_parallel_tasks": 3, "max_items_per_task": 20},
    }
    return {"agent": agent_config, "task_types": task_types}


async def test_items_run_in_one_wave_and_outputs_keep_their_order(start_agent, model):
    model.set_response("list", {"stores": [f"store-{index}" for index in range(12)]})
    hold = model.queue_responses("each[0]", BlockedResponse("each[0] is done."))
    agent = await start_agent(**build_config())
    session_id = await agent.submit_session()
    await wait_until_async(lambda: model.get_calls("each[11]"))
    assert not model.get_calls("after")
    hold.release()
    session = await agent.wait_for_session(session_id)

    assert get_outcome(session) == ("completed", None)
    assert json.loads(session.node_outputs["each"]) == [
        f"each[{index}] is done." for index in range(12)
    ]
    assert {task.wave for task in session.tasks if task.type == "each"} == {1}
    assert (
        "store-3" in model.get_calls("each[3]")[0].text
        and "store-4" not in model.get_calls("each[3]")[0].text
    )
    assert session.node_outputs["each"] in model.get_calls("after")[0].text
    assert model.get_calls("synthesis")[0].text.count("each[5] is done.") == 1


async def test_failed_item_fails_its_task_and_resume_reruns_only_that_item(start_agent, model):
    model.set_response("list", [1, 2, 3])
    model.queue_responses("each[1]", HttpErrorReply(400))
    agent = await start_agent(**build_config())
    session = await agent.run_session()
    assert (get_task_statuses(session)["each"], get_task_statuses(session)["after"]) == (
        "failed",
        "skipped",
    )
    assert (
        "1 of 3 items" in session.error.message
        and "each[2] is done." in model.get_calls("synthesis")[0].text
    )
    model.calls.clear()

    assert get_outcome(await agent.resume_session(session)) == ("completed", None)
    assert [call.task for call in model.get_calls("task")] == ["each[1]", "after"]


@pytest.mark.parametrize(
    ("list_output", "expected_output"),
    [
        ([], "[]"),
        ([None, 2], '[{"n": 1}, null]'),
        ({"a": [], "b": []}, None),
        (list(range(21)), None),
    ],
)
@embedded_only
async def test_empty_null_invalid_and_oversized_item_lists(
    start_agent, model, list_output, expected_output
):
    (
        model.set_response("list", list_output),
        model.set_response("each[0]", {"n": 1}),
        model.set_response("each[1]", HttpErrorReply(400)),
    )
    session = await (
        await start_agent(**build_config(mandatory=False, output_format="json"))
    ).run_session()

    assert session.node_outputs.get("each") == expected_output
    assert expected_output or session.tasks[1].error.code == "invalid_items"


@embedded_only
async def test_items_waiting_for_human_input_use_no_concurrency_slot(start_agent, model):
    model.set_response("list", ["a", "b"])
    agent = await start_agent(**build_config(capability_hint="external"))
    session = await agent.wait_for_session_state(
        await agent.submit_session(), lambda session: session.status == "waiting"
    )
    for question in session.clarifications:
        report = TaskReport(status="done", evidence=question.arguments["item"])
        await agent.services.sessions.report(session.session_id, question.task_id, report)

    assert (await agent.wait_for_session(session.session_id)).node_outputs["each"] == '["a", "b"]'
