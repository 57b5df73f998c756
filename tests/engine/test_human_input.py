import pytest

from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.models.sessions import ClarificationAnswer
from harness.model import ScriptedReply, build_task, build_tool_call
from harness.web import BlockedResponse
from tests.running_agent import get_outcome

SINGLE_TASK = [build_task("a")]
HUMAN_IN_LOOP = {"human_in_loop": True}
APPROVAL_TOOL_SERVERS = {"kit": {"permissions": {"ask": ["se*"]}}}


async def test_pending_question_uses_no_worker_or_session_slot(start_agent, model, tools):
    ask_user_call = ("ask_user", {"question": "Which year?", "options": ["2025", "2026"]})
    model.queue_responses("a", ScriptedReply(calls=[("send", {}), ask_user_call]))
    agent = await start_agent(
        work=HUMAN_IN_LOOP, agent={"concurrency": {"max_concurrent_sessions": 1}}
    )
    session_id = await agent.submit_session(tasks=SINGLE_TASK)
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")

    assert (await agent.services.fleet.scaling()).demand == 0
    assert (await agent.run_session(tasks=[build_task("other")])).status == "completed"
    question = await agent.answer_question(session_id, "2026")
    assert (question.question, question.options) == ("Which year?", ["2025", "2026"])
    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)
    assert (model.get_calls("a")[1].results[1], len(tools.calls)) == ("2026", 1)
    late_answer = ClarificationAnswer(clarification_id=question.clarification_id, answer="2025")
    with pytest.raises(Conflict):
        await agent.services.sessions.answer(session_id, late_answer)


async def test_answered_task_resumes_while_the_rest_of_the_wave_runs(start_agent, model):
    model.queue_responses("a", build_tool_call("ask_user", question="Well?"))
    hold = model.queue_responses("b", BlockedResponse())
    agent = await start_agent(work=HUMAN_IN_LOOP)
    session_id = await agent.submit_session(tasks=[build_task("a"), build_task("b")])
    await agent.answer_question(session_id, "Yes.")
    await agent.wait_for_session_state(session_id, lambda session: "a" in session.node_outputs)
    hold.release()

    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)


async def test_question_expires_and_waiting_is_excluded_from_the_session_timeout(
    start_agent, model
):
    model.queue_responses("a", build_tool_call("ask_user", question="Well?"))
    time_config = {"answer_timeout_seconds": 3, "default_max_wait_seconds": 2.5}
    agent = await start_agent(work=HUMAN_IN_LOOP, agent={"time": time_config})
    session = await agent.run_session(tasks=[build_task("a"), build_task("b")])

    assert (session.tasks[0].status, session.tasks[0].error.code) == ("timed_out", "no_answer")
    assert get_outcome(session) == ("partial", "tasks_incomplete")


@pytest.mark.parametrize(("answer", "expected_call_count"), [("Yes", 1), ("deny", 0)])
async def test_approval_applies_only_to_the_exact_arguments(
    start_agent, model, tools, answer, expected_call_count
):
    model.queue_responses(
        "a", build_tool_call("send", key="boss"), build_tool_call("send", key="everyone")
    )
    agent = await start_agent(tool_servers=APPROVAL_TOOL_SERVERS)
    session_id = await agent.submit_session(tasks=SINGLE_TASK)
    with pytest.raises(InvalidRequest, match="'approve' or 'deny'"):
        await agent.answer_question(session_id, "perhaps")
    first_question = await agent.answer_question(session_id, answer)
    second_question = await agent.answer_question(session_id, "no")
    await agent.wait_for_session(session_id)

    assert (first_question.arguments, second_question.arguments) == (
        {"key": "boss"},
        {"key": "everyone"},
    )
    assert [call.arguments for call in tools.calls] == [{"key": "boss"}] * expected_call_count


async def test_approval_is_denied_in_rpc_mode(start_agent, model, tools):
    model.queue_responses("a", build_tool_call("send"))
    task_types = [{"name": "work", **HUMAN_IN_LOOP}, {"name": "mail", "tool": "send"}]
    agent = await start_agent(tool_servers=APPROVAL_TOOL_SERVERS, task_types=task_types)
    session = await agent.run_session(
        tasks=[build_task("a"), build_task("m", type="mail")], interaction_mode="rpc"
    )

    assert "the session is not interactive" in model.get_calls("a")[1].results[0]
    assert "ask_user" not in model.get_calls("a")[0].tools
    assert (session.tasks[1].error.code, tools.calls) == ("tool_refused", [])


async def test_a_denied_tool_is_neither_offered_nor_called(start_agent, model, tools):
    model.queue_responses("a", build_tool_call("send"))
    await (
        await start_agent(tool_servers={"kit": {"permissions": {"allow": ["read"]}}})
    ).run_session(tasks=SINGLE_TASK)

    assert (list(model.get_calls("a")[0].tools), tools.calls) == (["read"], [])
