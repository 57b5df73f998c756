"""Optional tasks and `for_each` items: when all of them fail, and when a resume recovers one."""

import json

import pytest

from harness.model import HttpErrorReply, build_scores, build_tool_call
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses

AFTER_TASK_TYPE = {"name": "after", "depends_on": ["each"]}


def build_config(*dependants, **agent_overrides):
    return {
        "agent": {"execution_mode": "static", **agent_overrides},
        "validation": {"max_remediation_attempts": 0},
        "task_types": [
            {"name": "list", "output_format": "json"},
            {"name": "each", "for_each": "list", "mandatory": False},
            *dependants,
        ],
    }


async def run_with_failed_item(agent, model):
    """Return a `partial` session in which `each[1]` failed."""
    model.set_response("list", ["a", "b"])
    model.queue_responses("each[1]", HttpErrorReply(400))
    model.queue_responses("validation", build_scores(0.1))
    session = await agent.run_session()
    assert get_outcome(session) == ("partial", "validation_failed")
    assert json.loads(session.node_outputs["each"]) == ["each[0] is done.", None]
    model.calls.clear()
    return session


def get_called_tasks(model):
    return [call.task for call in model.get_calls("task")]


def get_task_errors(session):
    return {task.id: task.error.code for task in session.tasks if task.error}


@embedded_only
async def test_session_is_partial_if_every_optional_item_fails(start_agent, model):
    model.set_response("list", ["a", "b"])
    model.queue_responses("each[0]", HttpErrorReply(400))
    model.queue_responses("each[1]", HttpErrorReply(400), HttpErrorReply(400))
    agent = await start_agent(**build_config(AFTER_TASK_TYPE | {"mandatory": False}))
    session = await agent.run_session()

    assert get_outcome(session) == ("partial", "tasks_incomplete")
    assert "2 of 2 items did not complete" in session.error.message
    assert (get_task_statuses(session)["each"], get_task_statuses(session)["after"]) == (
        "failed",
        "skipped",
    )
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


async def test_recovered_item_reaches_its_parent_and_transitive_dependants(start_agent, model):
    model.queue_responses("after", "from one item", "from two items")
    agent = await start_agent(
        **build_config(AFTER_TASK_TYPE, {"name": "last", "depends_on": ["after"]})
    )
    partial_session = await run_with_failed_item(agent, model)
    session = await agent.resume_session(partial_session)

    assert (*get_outcome(session), get_task_errors(session)) == ("completed", None, {})
    assert json.loads(session.node_outputs["each"]) == ["each[0] is done.", "each[1] is done."]
    assert get_called_tasks(model) == ["each[1]", "after", "last"]
    assert "each[1] is done." in model.get_calls("after")[0].text
    assert "from two items" in model.get_calls("last")[0].text
    added_tokens = session.token_usage.total_tokens - partial_session.token_usage.total_tokens
    assert added_tokens == 100 * len(model.calls)


@embedded_only
async def test_dependants_are_not_rerun_if_the_item_fails_again(start_agent, model):
    agent = await start_agent(**build_config(AFTER_TASK_TYPE))
    session = await run_with_failed_item(agent, model)
    model.queue_responses("each[1]", HttpErrorReply(400))

    assert get_outcome(await agent.resume_session(session)) == ("completed", None)
    assert get_called_tasks(model) == ["each[1]"]


@embedded_only
async def test_dependant_that_called_a_tool_is_marked_instead_of_rerun(start_agent, model, tools):
    model.queue_responses("after", build_tool_call("send", key="report"))
    agent = await start_agent(**build_config(AFTER_TASK_TYPE))
    session = await agent.resume_session(await run_with_failed_item(agent, model))

    assert (len(tools.calls), get_called_tasks(model)) == (1, ["each[1]"])
    assert get_task_errors(session) == {"after": "stale_input"}
    assert (*get_outcome(session), get_task_statuses(session)["after"]) == (
        "partial",
        "stale_input",
        "completed",
    )
    assert "each[1] is done." in model.get_calls("synthesis")[0].text
    codes = [getattr(event, "code", None) for event in await agent.fetch_events(session.session_id)]
    assert codes.count("stale_input") == 2  # The notice for the task, and the error event.


@embedded_only
async def test_completed_handler_is_not_rerun(start_agent, model, tmp_path):
    (tmp_path / "mailer.py").write_text(
        "from pathlib import Path\n"
        "def send(task):\n"
        "    with Path(__file__).with_name('sent.txt').open('a') as file:\n"
        "        file.write('sent')\n"
        "    return 'Sent.'\n"
    )
    agent = await start_agent(**build_config(AFTER_TASK_TYPE | {"handler": "mailer.send"}))
    session = await agent.resume_session(await run_with_failed_item(agent, model))

    assert (tmp_path / "sent.txt").read_text() == "sent"
    assert get_task_errors(session) == {"after": "stale_input"}


@embedded_only
async def test_recovered_optional_task_reaches_an_answer_without_synthesis(start_agent, model):
    model.queue_responses("each", HttpErrorReply(400))
    model.queue_responses("after", "without each", "with each")
    model.queue_responses("validation", build_scores(0.1))
    agent = await start_agent(
        agent={"execution_mode": "static", "synthesise": False},
        task_types=[{"name": "each", "mandatory": False}, AFTER_TASK_TYPE],
    )
    session = await agent.resume_session(await agent.run_session())

    assert (*get_outcome(session), session.response) == ("completed", None, "with each")


async def test_recovered_item_replaces_null_in_a_chained_for_each(start_agent, model):
    agent = await start_agent(**build_config({"name": "check", "for_each": "each"}))
    session = await run_with_failed_item(agent, model)
    model.queue_responses("check[1]", "checked")
    session = await agent.resume_session(session)

    assert get_called_tasks(model) == ["each[1]", "check[1]"]
    assert "each[1] is done." in model.get_calls("check[1]")[0].text
    assert json.loads(session.node_outputs["check"]) == ["check[0] is done.", "checked"]


@embedded_only
@pytest.mark.parametrize(
    ("new_list", "expected_items", "expected_errors"),
    [
        (["x", "y", "z"], ["check[2]"], {}),
        (["x"], [], {"check": "stale_input"}),
        ({"not": "a list"}, [], {"check": "stale_input"}),
    ],
)
async def test_rerun_task_changes_the_length_of_a_for_each_list(
    start_agent, model, new_list, expected_items, expected_errors
):
    model.queue_responses("after", ["x", "y"], new_list)
    dependants = (
        AFTER_TASK_TYPE | {"output_format": "json"},
        {"name": "check", "for_each": "after"},
    )
    agent = await start_agent(**build_config(*dependants))
    session = await agent.resume_session(await run_with_failed_item(agent, model))

    assert get_called_tasks(model) == ["each[1]", "after", *expected_items]
    assert len(json.loads(session.node_outputs["check"])) == 2 + len(expected_items)
    assert get_task_errors(session) == expected_errors
