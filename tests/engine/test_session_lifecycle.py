import asyncio

import pytest

from cortex_worker.base.errors import Conflict, InvalidPlan
from cortex_worker.models.identity import Principal
from cortex_worker.models.sessions import SessionFilter, Submission
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.running_agent import get_outcome, get_task_statuses


async def test_a_request_is_planned_run_in_waves_answered_and_validated(start_agent, model, tools):
    model.plan = [build_task("a", instruction="Call read."), build_task("b"), build_task("c", "a")]
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("completed", None)
    assert session.response == "The answer."
    assert [(task_view.id, task_view.wave, task_view.attempts) for task_view in session.tasks] == [
        ("a", 0, 1), ("b", 0, 1), ("c", 1, 1)
    ]  # fmt: skip
    assert session.node_outputs == {task_id: f"{task_id} is done." for task_id in "abc"}
    assert session.token_usage.by_role == {
        "planner": 100, "task": 400, "synthesis": 100, "validation": 100
    }  # fmt: skip
    assert session.token_usage.cost_usd is None
    assert session.validation_report.composite_score == 0.9
    assert "read gave" in model.get_calls("a")[1].results[0]
    assert "a is done." in model.get_calls("c")[0].text
    assert "b is done." not in model.get_calls("c")[0].text
    assert all(f"{task_id} is done." in model.get_calls("validation")[0].text for task_id in "abc")
    assert {call.session for call in model.calls} == {session.session_id}


async def test_explicit_plan_and_static_graph_skip_the_planner(start_agent, model):
    task_types = [{"name": "first"}, {"name": "second", "depends_on": ["first"]}]
    agent = await start_agent(agent={"execution_mode": "static"}, task_types=task_types)

    assert get_task_statuses(await agent.run_session()) == {
        "first": "completed",
        "second": "completed",
    }
    assert get_task_statuses(await agent.run_session(tasks=[build_task("own", type="first")])) == {
        "own": "completed"
    }
    assert not model.get_calls("planner")
    with pytest.raises(InvalidPlan, match="must depend on a task of type 'first'"):
        await agent.submit_session(tasks=[build_task("own", type="second")])


async def test_failed_task_skips_its_dependants_and_appears_in_the_synthesis_prompt(
    start_agent, model
):
    model.plan = [
        build_task("a"),
        build_task("b"),
        build_task("c", "a"),
        build_task("d", "c"),
        build_task("e", "b"),
    ]
    model.set_response("a", HttpErrorReply(400))
    session = await (await start_agent()).run_session()

    assert get_outcome(session) == ("partial", "tasks_incomplete")
    assert "".join(state[0] for state in get_task_statuses(session).values()) == "fcssc"
    assert "a (failed)" in model.get_calls("synthesis")[0].text
    assert session.task_completion.skipped_tasks == 2


async def test_session_fails_without_an_answer_if_no_task_completes(start_agent, model):
    model.set_response("task", HttpErrorReply(400, "bad model"))
    session = await (await start_agent()).run_session()

    assert (*get_outcome(session), session.response) == ("failed", "tasks_failed", None)
    assert "bad model" in session.error.message
    assert not model.get_calls("synthesis")


async def test_an_optional_task_may_fail(start_agent, model):
    model.plan = [build_task("extra", type="optional"), build_task("main", "extra")]
    model.set_response("extra", HttpErrorReply(400))
    agent = await start_agent(
        task_types=[{"name": "work"}, {"name": "optional", "mandatory": False}]
    )
    session = await agent.run_session()

    assert get_outcome(session) == ("completed", None)
    assert "extra (failed)" in model.get_calls("main")[0].text


async def test_large_wave_uses_exactly_max_parallel_tasks_slots(start_agent, model):
    model.plan = [build_task(f"t{index}") for index in range(12)]
    slow_hold, other_hold = (
        model.queue_responses("t0", BlockedResponse()),
        model.set_response("task", BlockedResponse()),
    )
    agent = await start_agent(agent={"concurrency": {"max_parallel_tasks": 3}})
    session_id = await agent.submit_session()

    await wait_until_async(lambda: other_hold.blocked_count == 2)
    assert (await agent.services.fleet.scaling()).demand == 3
    other_hold.release()
    session = await agent.wait_for_session_state(
        session_id, lambda session: session.task_completion.completed_tasks == 11
    )
    assert get_task_statuses(session)["t0"] == "running"
    slow_hold.release()
    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)
    running_count = peak_count = 0
    for event in await agent.fetch_events(session_id):
        running_count += {"task_start": 1, "task_complete": -1}.get(event.type, 0)
        peak_count = max(peak_count, running_count)
    assert peak_count == 3


async def test_concurrent_submissions_with_one_idempotency_key_create_one_session(start_agent):
    services = (await start_agent(workers=0)).services
    submission = Submission(request="Go.", metadata={"a": 1, "b": 2})
    sessions = await asyncio.gather(
        *(services.sessions.submit(submission, "night") for _ in range(5))
    )
    reordered_session = await services.sessions.submit(
        Submission(request="Go.", metadata={"b": 2, "a": 1}), "night"
    )
    other_user_session = await services.sessions.submit(
        Submission(request="Go.", user_id="bo"), "night"
    )

    assert (
        {session.session_id for session in sessions}
        == {reordered_session.session_id}
        != {other_user_session.session_id}
    )
    assert (await services.fleet.scaling()).demand == 2
    with pytest.raises(Conflict):
        await services.sessions.submit(Submission(request="Stop."), "night")


async def test_sessions_record_their_principal(start_agent):
    agent = await start_agent(workers=0)
    agent_principal = Principal.agent(
        "b", delegated_by=Principal.agent("a", Principal.from_user_id("ana"))
    )
    delegated_session = await agent.services.sessions.get(
        await agent.submit_session(user_id="ana", principal=agent_principal)
    )
    system_session = await agent.services.sessions.get(
        await agent.submit_session(user_id="system:nightly")
    )

    assert delegated_session.principal.delegation_chain == ("ana", "agent:a")
    assert system_session.principal == Principal.system("nightly")


async def test_history_is_per_user_and_thread(start_agent, model):
    agent = await start_agent()
    await agent.run_session("Ana's secret.", user_id="ana", thread_id="t")
    for user_id, thread_id, is_history_expected in (
        ("bo", "t", 0),
        ("ana", "u", 0),
        ("ana", None, 0),
        ("ana", "t", 1),
    ):
        model.calls.clear()
        await agent.run_session("And now?", user_id=user_id, thread_id=thread_id)
        assert any("Ana's secret." in call.text for call in model.calls) == is_history_expected


async def test_lists_are_newest_first_filtered_and_paged(start_agent):
    agent = await start_agent(workers=0)
    session_ids = [await agent.submit_session(user_id=user) for user in ("ana", "bo", "ana", "ana")]
    await agent.services.sessions.cancel(session_ids[0])

    async def list_session_ids(**filters):
        page = await agent.services.sessions.find(SessionFilter(**filters))
        return [session.session_id for session in page.data], page.next_cursor

    first_page_ids, cursor = await list_session_ids(user_id="ana", limit=2)
    assert first_page_ids == [session_ids[3], session_ids[2]]
    assert await list_session_ids(user_id="ana", limit=2, cursor=cursor) == ([session_ids[0]], None)
    assert await list_session_ids(status="cancelled") == ([session_ids[0]], None)


async def test_special_characters_and_large_outputs_are_stored_intact(start_agent, model):
    special_text = "nul \x00 emoji 😀 quote ' \" \\u0000 %s $1 {{ 7*7 }}"
    model.set_response("a", special_text + "x" * 3_000_000)
    model.set_response("b", "half \ud83d")
    session = await (await start_agent()).run_session(
        special_text, tasks=[build_task("a"), build_task("b")], metadata={"k": special_text}
    )

    assert (session.request, session.metadata) == (special_text, {"k": special_text})
    assert session.node_outputs == {"a": special_text + "x" * 3_000_000, "b": "half \ufffd"}
    assert special_text in model.get_calls("a")[0].text
