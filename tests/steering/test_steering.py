import asyncio

import pytest

from cortex_worker.models.sessions import Resumption
from harness.model import HttpErrorReply, ScriptedReply, build_task, build_tool_call
from harness.tool_loops import build_tool_loop
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses

pytestmark = embedded_only
SINGLE_TASK = [build_task("a")]
STEERING_ENABLED = {"steering": {"enabled": True}}
HIGH_ITERATION_LIMIT = {"react": {"max_iterations": 100}}
REPEATED_TOOL_CALL = build_tool_call("read", key="same")
PARTIAL_HAND_IN = build_tool_call("hand_in", result="EU: 7", undone=["the US figure"])


def build_wrap_up_responder(turn, final_reply=PARTIAL_HAND_IN):
    return lambda call: final_reply if "hand_in" in call.tools else turn


async def fetch_steering_messages(agent, session):
    notices = [
        event for event in await agent.fetch_events(session.session_id) if event.type == "status"
    ]
    return [event.message for event in notices if event.code in ("replanning", "wrapping_up")]


async def test_repeated_tool_calls_trigger_replanning(start_agent, model, tools):
    reformatted_call = ScriptedReply(calls=[("read", '{ "key":"same" }')])
    model.queue_responses(
        "a",
        REPEATED_TOOL_CALL,
        build_tool_call("read", key="other"),
        reformatted_call,
        build_tool_call("read", key="other"),
        REPEATED_TOOL_CALL,
    )
    agent = await start_agent(agent=STEERING_ENABLED)
    session = await agent.run_session(tasks=SINGLE_TASK)
    [steering_call], last_call = model.get_calls("steering"), model.get_calls("task")[-1]

    assert (*get_outcome(session), len(tools.calls)) == ("completed", None, 5)
    assert 'Called: read {"key": "same"}' in steering_call.text and "Do a." in steering_call.text
    assert "suggests: Try another way." in last_call.body["messages"][-1]["content"]
    assert await fetch_steering_messages(agent, session) == [
        "For 3 turns, the same calls have given the same results. Changing the plan."
    ]


async def test_repeated_call_with_new_results_is_not_a_loop(start_agent, model, tools):
    model.queue_responses("a", *[REPEATED_TOOL_CALL] * 8)
    tools.set_response("read", lambda _: f"{len(tools.calls)} of 8")

    assert get_outcome(
        await (await start_agent(agent=STEERING_ENABLED)).run_session(tasks=SINGLE_TASK)
    ) == (
        "completed",
        None,
    )
    assert not model.get_calls("steering")


async def test_second_loop_is_wrapped_up_as_partial_until_resumed(start_agent, model, tools):
    model.set_response("a", build_wrap_up_responder(REPEATED_TOOL_CALL))
    agent = await start_agent(agent=STEERING_ENABLED, work=HIGH_ITERATION_LIMIT)
    session = await agent.run_session(tasks=[build_task("a"), build_task("b", "a")])
    unfinished_output = "[Unfinished. Left undone: the US figure]\nEU: 7"

    assert (*get_outcome(session), session.response) == (
        "partial",
        "tasks_incomplete",
        "The answer.",
    )
    assert get_task_statuses(session) == {"a": "failed", "b": "skipped"}
    assert (session.tasks[0].error.code, session.node_outputs) == (
        "wrapped_up",
        {"a": unfinished_output},
    )
    assert unfinished_output in model.get_calls("synthesis")[0].text
    assert (len(model.get_calls("task")), len(model.get_calls("steering")), len(tools.calls)) == (
        8,
        1,
        7,
    )
    model.set_response("a", "Whole.")
    session = await agent.resume_session(session)
    assert (*get_outcome(session), session.node_outputs["a"]) == ("completed", None, "Whole.")
    assert (len(model.get_calls("a")), len(tools.calls)) == (8 + 1 + 1, 7)


@pytest.mark.parametrize(
    ("final_reply", "expected_status"),
    [
        (build_tool_call("hand_in", result={"total": 7}, undone=[]), "completed"),
        (build_tool_call("hand_in", result="not JSON", undone=[]), "partial"),
        (build_tool_call("hand_in", result="{}"), "partial"),
        (
            ScriptedReply(
                calls=[("hand_in", {"result": "{}", "undone": []})], finish_reason="length"
            ),
            "failed",
        ),
        (ScriptedReply("{}"), "partial"),
        (build_tool_call("send", result="{}", undone=[]), "failed"),
    ],
)
async def test_wrap_up_completes_only_with_a_valid_hand_in_and_nothing_undone(
    start_agent, model, tools, final_reply, expected_status
):
    model.set_response("a", build_wrap_up_responder(build_tool_loop(9), final_reply))
    agent = await start_agent(
        agent=STEERING_ENABLED, work={"react": {"max_iterations": 2}, "output_format": "json"}
    )

    assert ((await agent.run_session(tasks=SINGLE_TASK)).status, len(tools.calls)) == (
        expected_status,
        2,
    )


async def test_unfinished_output_is_not_passed_to_dependants(start_agent, model):
    task_types = [
        {"name": "list", "output_format": "json"},
        {"name": "each", "for_each": "list", "mandatory": False, "react": {"max_iterations": 1}},
        {"name": "extra", "mandatory": False, "react": {"max_iterations": 1}},
        {"name": "sum", "depends_on": ["each", "extra"]},
    ]
    model.set_response("list", [1, 2])
    (
        model.set_response("each[0]", build_wrap_up_responder(REPEATED_TOOL_CALL)),
        model.set_response("extra", build_wrap_up_responder(REPEATED_TOOL_CALL)),
    )
    agent = await start_agent(
        agent=STEERING_ENABLED | {"execution_mode": "static"}, task_types=task_types
    )

    assert (await agent.run_session()).node_outputs["each"] == '[null, "each[1] is done."]'
    assert "EU: 7" not in model.get_calls("sum")[0].text


async def test_nearly_exhausted_budget_triggers_replanning_and_then_wrap_up(start_agent, model):
    model.set_response("a", build_wrap_up_responder(build_tool_loop(99)))
    agent = await start_agent(
        agent=STEERING_ENABLED,
        work=HIGH_ITERATION_LIMIT,
        task_types=[{"name": "work", "mandatory": False} | HIGH_ITERATION_LIMIT],
    )
    session = await agent.run_session(
        tasks=[build_task("a"), build_task("b", "a")], budget={"tokens": 3000}
    )

    assert await fetch_steering_messages(agent, session) == [
        "70% of the session's budget is used. Changing the plan.",
        "83% of the session's budget is used. Wrapping up.",
    ]
    assert [task_view.error.code for task_view in session.tasks] == ["wrapped_up", "not_started"]
    assert (session.validation_report.passed, session.token_usage.total_tokens) == (True, 2800)


async def test_failed_wrap_up_is_cleared_by_resume(start_agent, model):
    model.set_response("a", build_wrap_up_responder(build_tool_loop(20), HttpErrorReply(400)))
    agent = await start_agent(agent=STEERING_ENABLED, work=HIGH_ITERATION_LIMIT)
    session = await agent.run_session(tasks=SINGLE_TASK, budget={"tokens": 1000})
    await agent.services.sessions.resume(session.session_id, Resumption(budget={"tokens": 9000}))

    assert session.status == "failed"
    assert (await agent.wait_for_session(session.session_id)).node_outputs == {"a": "Walked 20."}


@pytest.mark.parametrize("timeout_scope", ["session", "task"])
async def test_approaching_deadline_triggers_wrap_up(start_agent, model, tools, timeout_scope):
    model.set_response("a", build_wrap_up_responder(build_tool_loop(9999)))
    tools.set_response("read", lambda _: asyncio.sleep(0.05, "figure"))
    # A low `wrap_up_at` makes the test independent of timing.
    early_wrap_up = {"steering": {"enabled": True, "wrap_up_at": 0.01}}
    config_by_scope = {
        "session": {
            "agent": early_wrap_up | {"time": {"default_max_wait_seconds": 60}},
            "work": HIGH_ITERATION_LIMIT,
        },
        "task": {
            "agent": early_wrap_up,
            "work": HIGH_ITERATION_LIMIT | {"timeout_seconds": 60, "retry": {"max_attempts": 1}},
        },
    }
    session = await (await start_agent(**config_by_scope[timeout_scope])).run_session(
        tasks=SINGLE_TASK
    )

    assert (session.status, session.tasks[0].error.code) == ("partial", "wrapped_up")
    assert f"of the {timeout_scope}'s time is used" in session.error.message
