"""Interactions between child sessions and other features."""

import asyncio
import secrets

import pytest

from cortex_worker.maintenance import flush_metrics
from cortex_worker.models.files import File
from cortex_worker.models.reports import ActivityFilter, StatsFilter
from cortex_worker.models.sessions import ClarificationAnswer
from harness.model import HttpErrorReply, ScriptedReply, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome
from tests.teams.conftest import (
    STATIC_AGENT_CONFIG,
    TEAM_CONFIG,
    build_handoff_responder,
    fetch_child_sessions,
    get_calling_agent,
    write_agent,
    write_parallel_agent,
)

pytestmark = embedded_only


@pytest.fixture
def handoff_pair(agent_scripts):
    """Agent scripts in which `first` hands off to `second`."""
    write_agent("first", handoffs=["second"]), write_agent("second", human_in_loop=True)
    agent_scripts["first"] = build_handoff_responder("second")
    return agent_scripts


async def fetch_questions(agent, session_id):
    return [
        event.question
        for event in await agent.fetch_events(session_id)
        if event.type == "clarification"
    ]


async def test_request_is_counted_once_regardless_of_child_sessions(start_agent, handoff_pair):
    handoff_pair["second"] = lambda call: (
        "".join(call.results) or build_tool_call("ask_user", question="Which?")
    )
    agent = await start_agent(**TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")
    assert b'{status="waiting"} 1.0' in await agent.services.fleet.metrics()
    await agent.answer_question(session_id, "Blue.")
    session, reports = await agent.wait_for_session(session_id), agent.services.reports
    assert (
        sum(row.counts["completed"] for row in (await reports.activity(ActivityFilter())).data) == 1
    )
    assert (await reports.stats(StatsFilter(by=[]))).data[0].total_tokens == 400
    assert session.token_usage.total_tokens == 400
    await flush_metrics(agent.engine)
    assert (
        b'sessions_finished_total{status="completed"} 1.0' in await agent.services.fleet.metrics()
    )


async def test_each_child_question_is_asked_once(start_agent, model, handoff_pair):
    write_parallel_agent("second", human_in_loop=True)
    hold = BlockedResponse("Noted.")
    for name in ("left", "right"):
        model.queue_responses(name, build_tool_call("ask_user", question=f"{name}?"), hold)
    agent = await start_agent(**TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    await agent.answer_question(session_id, "One.")
    await wait_until_async(lambda: hold.blocked_count)
    hold.release()
    [child_session] = await fetch_child_sessions(agent, session_id)
    await agent.wait_for_session_state(
        child_session.session_id, lambda session: session.status == "waiting"
    )
    await agent.run_session("Passes the time.", tasks=[build_task("t")])
    await agent.answer_question(session_id, "Two.")
    assert (await agent.wait_for_session(session_id)).status == "completed"
    assert await fetch_questions(agent, session_id) == ["left?", "right?"]


async def test_turn_with_a_question_and_two_handoffs_repeats_no_question_or_call(
    start_agent, model, handoff_pair
):
    write_agent("first", handoffs=["second", "third"], human_in_loop=True), write_agent("third")
    hold = handoff_pair["third"] = BlockedResponse("Late.")
    calls = [("ask_user", {"question": "Mine?"})]
    calls += [(f"ask_{name}", {"request": "Go."}) for name in ("second", "third")]
    handoff_pair["first"] = lambda call: " ".join(call.results) or ScriptedReply(calls=calls)
    handoff_pair["second"] = lambda call: (
        "".join(call.results) or build_tool_call("ask_user", question="Theirs?")
    )
    agent = await start_agent(**TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    parent_question = await agent.wait_for_question(session_id)
    hold.release()
    for child in await fetch_child_sessions(agent, session_id):
        await agent.wait_for_session_state(
            child.session_id, lambda session: session.status != "running"
        )
    await agent.run_session("Passes the time.", tasks=[build_task("t")])
    answer = ClarificationAnswer(clarification_id=parent_question.clarification_id, answer="One.")
    await agent.services.sessions.answer(session_id, answer)
    await agent.answer_question(session_id, "Two.")
    assert (await agent.wait_for_session(session_id)).response == "One. Two. Late."
    assert (
        await fetch_questions(agent, session_id) == ["Mine?", "Theirs?"]
        and len(model.get_calls("answer")) == 5
    )


async def test_cancel_preserves_the_unknown_outcome_of_a_child_tool_call(
    start_agent, model, tools, handoff_pair
):
    write_parallel_agent("second", tool_servers=["kit"], timeout_seconds=0.5)
    tools.queue_responses("send", BlockedResponse())
    model.set_response("left", lambda call: "".join(call.results) or build_tool_call("send"))
    model.queue_responses("right", build_tool_call("ask_user", question="Which?"))
    agent = await start_agent(**TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    await agent.wait_for_question(session_id)
    resumed_session = await agent.resume_session(await agent.services.sessions.cancel(session_id))
    assert resumed_session.tasks[0].error.code == "tool_outcome_unknown" and len(tools.calls) == 1
    assert "send" in resumed_session.error.message
    await agent.services.sessions.resume(session_id)
    await agent.answer_question(session_id, "Blue.")
    assert (await agent.wait_for_session(session_id)).status == "completed" and len(
        tools.calls
    ) == 2


async def test_batch_cancel_and_retry_apply_to_child_sessions(start_agent, model, handoff_pair):
    hold = handoff_pair["second"] = BlockedResponse(HttpErrorReply(401))
    agent = await start_agent(**TEAM_CONFIG)
    batch_id, batches = (
        await agent.submit_batch(2, tasks=None, agent="first"),
        agent.services.batches,
    )
    await wait_until_async(lambda: hold.blocked_count == 2)
    await batches.cancel(batch_id)
    assert await agent.execute_sql("SELECT DISTINCT status FROM sessions") == [("cancelled",)]
    del handoff_pair["second"]
    await batches.retry(batch_id)
    batch = await agent.wait_for_batch(batch_id, lambda batch: batch.status == "completed")
    assert batch.counts == {"completed": 2}

    async def get_tokens_with_estimates():
        """Return the items' token counts once they include the estimates.

        Each item has three completed calls, and an estimate for its cancelled request.
        """
        token_counts = [result.total_tokens for result in await agent.fetch_batch_results(batch_id)]
        return min(token_counts) > 300 and token_counts

    first_count, second_count = await wait_until_async(get_tokens_with_estimates)
    assert first_count == second_count < 500
    assert (await batches.get(batch_id)).total_tokens == first_count + second_count


async def test_child_sandbox_has_the_input_files(start_agent, handoff_pair):
    write_agent("second", capability_hint="code_exec")
    read_file_call = build_tool_call("run_python", code="print(open('in/brief.txt').read())")
    handoff_pair["second"] = lambda call: "".join(call.results) or read_file_call
    agent = await start_agent(code_sandbox={"enabled": True}, **TEAM_CONFIG)
    session = await agent.run_session(
        agent="first", files=[File(name="brief.txt", content=b"Quokka")]
    )
    assert "Quokka" in session.response


async def test_agent_task_receives_the_thread_history_and_failed_dependencies(
    start_agent, model, handoff_pair
):
    model.set_response("look", HttpErrorReply(400))
    task_types = [
        {"name": "look", "mandatory": False},
        {"name": "write", "agent": "second", "depends_on": ["look"]},
    ]
    agent = await start_agent(task_types=task_types, agent=STATIC_AGENT_CONFIG, **TEAM_CONFIG)
    await agent.run_session("Write on bells.", thread_id="chat")
    await agent.run_session("Shorter.", thread_id="chat")
    assert (
        get_calling_agent(last_call := model.calls[-1]) == "second"
        and "User: Write on bells." in last_call.text
    )
    assert "- look (failed)" in last_call.text


async def ask_second_twice(task):
    return await asyncio.gather(
        *(task.ask_agent("second", request) for request in ("left", "right"))
    )


async def test_each_question_from_a_handlers_children_is_asked_once(start_agent, handoff_pair):
    def ask_user_once(call):
        return "".join(call.results) or build_tool_call(
            "ask_user", question=str("left" in call.text)
        )

    handoff_pair["second"] = ask_user_once
    lead_config = STATIC_AGENT_CONFIG | {"handoffs": ["second"]}
    agent = await start_agent(
        work={"handler": f"{__name__}:ask_second_twice"}, agent=lead_config, **TEAM_CONFIG
    )
    session_id = await agent.submit_session()
    await agent.answer_question(session_id, "One.")

    async def has_completed_child():
        return any(
            child.status == "completed" for child in await fetch_child_sessions(agent, session_id)
        )

    await wait_until_async(has_completed_child)
    await agent.run_session("Passes the time.", agent="second", interaction_mode="rpc")
    await agent.answer_question(session_id, "Two.")
    assert (await agent.wait_for_session(session_id)).status == "completed"
    assert sorted(await fetch_questions(agent, session_id)) == ["False", "True"]


async def test_planner_prompt_lists_the_handoff_agents(start_agent, model, handoff_pair):
    await (await start_agent(agent={"handoffs": ["second"]}, **TEAM_CONFIG)).run_session()
    assert "- ask_second: Knows about second." in model.get_calls("planner")[0].text


async def ask_with_random_request(task):
    return await task.ask_agent("second", secrets.token_hex())


async def test_nondeterministic_handler_is_stopped_by_the_handoff_limit(
    start_agent, model, handoff_pair
):
    lead_config = STATIC_AGENT_CONFIG | {
        "handoffs": ["second"],
        "concurrency": {"max_tasks_per_session": 3},
    }
    agent = await start_agent(
        work={"handler": f"{__name__}:ask_with_random_request"}, agent=lead_config, **TEAM_CONFIG
    )
    async with asyncio.timeout(10):
        session = await agent.run_session()
    assert session.tasks[0].error.code == "too_many_handoffs" and len(model.calls) == 3


@pytest.mark.parametrize("agent_name", ["second", None])
async def test_worker_without_the_agent_config_defers_the_step(
    start_agent, model, handoff_pair, monkeypatch, agent_name
):
    model.set_response("router", {"agent": "second"})
    agent = await start_agent(workers=0, task_types=None, **TEAM_CONFIG)
    session_id = await agent.submit_session(agent=agent_name)
    with monkeypatch.context() as patch:
        for name in ("first", "second"):
            patch.delitem(agent.engine.config.team, name)
        await agent.add_worker()
        async for event in agent.services.sessions.events(session_id):
            if getattr(event, "code", None) == "retrying":
                break
    assert not model.calls and get_outcome(await agent.services.sessions.get(session_id)) == (
        "running",
        None,
    )
