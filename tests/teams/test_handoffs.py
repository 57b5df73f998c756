import asyncio

import pytest

from cortex_worker.admin import storage as admin_storage
from cortex_worker.base.errors import Conflict
from cortex_worker.models.files import File
from cortex_worker.models.identity import Actor
from cortex_worker.models.sessions import Resumption, SessionFilter, TaskReport
from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment, run_cortex, write_config
from harness.model import HttpErrorReply, build_scores, build_task, build_tool_call
from harness.servers import ManagedProcess
from harness.waiting import wait_until, wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses
from tests.teams.conftest import (
    STATIC_AGENT_CONFIG,
    TEAM_CONFIG,
    build_handoff_responder,
    fetch_child_sessions,
    get_calling_agent,
    write_agent,
)


@pytest.fixture
def handoff_chain(agent_scripts):
    """Agent scripts in which `first` hands off to `second`, which hands off to `third`."""
    write_agent("first", handoffs=["second"])
    write_agent("second", handoffs=["first", "third"])
    write_agent("third", human_in_loop=True, tool_servers=["kit"])
    agent_scripts |= {
        "first": build_handoff_responder("second"),
        "second": build_handoff_responder("third"),
    }
    return agent_scripts


async def test_handoff_chain_propagates_the_principal_and_cannot_deadlock_on_one_slot(
    start_agent, model, handoff_chain
):
    concurrency_limits = {"max_concurrent_sessions": 1, "max_concurrent_sessions_per_user": 1}
    agent = await start_agent(workers=0, agent={"concurrency": concurrency_limits}, **TEAM_CONFIG)
    await agent.add_worker(concurrency=1)
    session_ids = [await agent.submit_session(agent="first", user_id="ana") for _ in range(2)]
    earlier_root, later_root = [
        await agent.wait_for_session(session_id) for session_id in session_ids
    ]
    assert (earlier_root.status, earlier_root.response, later_root.response) == (
        "completed",
        *["third says so."] * 2,
    )
    assert later_root.started_at >= earlier_root.finished_at
    [second_session] = await fetch_child_sessions(agent, earlier_root.session_id)
    [third_session] = await fetch_child_sessions(agent, second_session.session_id)
    assert (third_session.agent, third_session.user_id, third_session.request) == (
        "third",
        "ana",
        "Over to you, third.",
    )
    assert third_session.principal.principal_id == "agent:second"
    assert third_session.principal.delegation_chain == ("ana", "agent:first")
    assert [
        session.token_usage.total_tokens
        for session in (earlier_root, second_session, third_session)
    ] == [500, 300, 100]
    tools_by_agent = {get_calling_agent(call): set(call.tools) for call in model.calls}
    assert tools_by_agent["second"] == {"ask_third"} and tools_by_agent["first"] == {"ask_second"}
    session_page = await agent.services.sessions.find(SessionFilter())
    assert [session.session_id for session in session_page.data] == session_ids[::-1]

    await admin_storage.prune_database(agent.engine.db, Actor("tester"), 0)
    assert await agent.execute_sql("SELECT id FROM sessions") == []


async def test_children_share_the_budget_and_resume_repeats_no_call(
    start_agent, model, handoff_chain
):
    agent = await start_agent(**TEAM_CONFIG)
    session = await agent.run_session(agent="first", budget={"tokens": 300})
    assert get_outcome(session) == ("failed", "budget_exceeded") and len(model.calls) == 3
    [second_session] = await fetch_child_sessions(agent, session.session_id)
    with pytest.raises(
        Conflict, match=f"child session. Resume its root session {session.session_id}"
    ):
        await agent.services.sessions.resume(second_session.session_id)
    await agent.services.sessions.resume(session.session_id, Resumption(budget={"tokens": 9000}))
    assert (await agent.wait_for_session(session.session_id)).response == "third says so."
    assert [get_calling_agent(call) for call in model.calls] == [
        "first",
        "second",
        "third",
        "second",
        "first",
    ]


async def test_children_are_cancelled_and_resumed_with_their_parent(
    start_agent, model, handoff_chain
):
    hold = handoff_chain["third"] = BlockedResponse("Late.")
    agent = await start_agent(**TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    await wait_until_async(lambda: hold.blocked_count)
    assert get_task_statuses(await agent.services.sessions.get(session_id)) == {"answer": "running"}
    await agent.services.sessions.cancel(session_id)
    assert await agent.execute_sql("SELECT DISTINCT status FROM sessions") == [("cancelled",)]
    await wait_until_async(lambda: not hold.blocked_count)
    hold.release()
    assert (
        await agent.resume_session(await agent.wait_for_session(session_id))
    ).response == "Late."
    assert len(await agent.execute_sql("SELECT id FROM sessions")) == 3 and len(model.calls) == 6


async def test_child_question_surfaces_on_the_root_session_and_uses_no_slot(
    start_agent, handoff_chain
):
    handoff_chain["third"] = lambda call: (
        "".join(call.results) or build_tool_call("ask_user", question="Which?")
    )
    agent = await start_agent(agent={"concurrency": {"max_concurrent_sessions": 1}}, **TEAM_CONFIG)
    session_id = await agent.submit_session(agent="first")
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")
    other_session_id = await agent.submit_session(agent="first")
    await agent.wait_for_session_state(
        other_session_id, lambda session: session.status == "waiting"
    )
    assert (await agent.answer_question(session_id, "Blue.")).question == "Which?"
    assert (await agent.wait_for_session(session_id)).response == "Blue."
    [second_session] = await fetch_child_sessions(agent, other_session_id)
    [third_session] = await fetch_child_sessions(agent, second_session.session_id)
    await agent.answer_question(third_session.session_id, "Green.")
    assert (await agent.wait_for_session(other_session_id)).response == "Green."


@embedded_only
async def test_failed_or_partial_child_does_not_complete_its_parent(
    start_agent, model, handoff_chain
):
    handoff_chain["third"] = HttpErrorReply(400, "No such model.")
    agent = await start_agent(agents="agents")
    failed_session = await agent.run_session(agent="first")
    assert (
        get_outcome(failed_session) == ("failed", "tasks_failed")
        and "No such model" in failed_session.error.message
    )
    assert len(model.calls) == 3
    del handoff_chain["third"]
    model.set_response(
        "validation", lambda call: build_scores(0.1 if "you, third" in call.text else 1)
    )
    model.set_response("synthesis", "third says so, again.")
    partial_session = await agent.resume_session(failed_session)
    assert get_outcome(partial_session) == ("partial", "tasks_incomplete")
    assert (
        partial_session.response.startswith("[Unfinished.")
        and "third says so" in partial_session.response
    )


@embedded_only
async def test_child_side_effect_with_an_unknown_outcome_is_repeated_only_by_resume(
    start_agent, tools, handoff_chain
):
    handoff_chain["third"] = lambda call: "".join(call.results) or build_tool_call("send")
    tools.queue_responses("send", BlockedResponse())
    write_agent("third", tool_servers=["kit"], timeout_seconds=1)
    agent = await start_agent(**TEAM_CONFIG)
    session = await agent.run_session(agent="first")
    assert session.tasks[0].error.code == "tool_outcome_unknown" and len(tools.calls) == 1
    assert (await agent.resume_session(session)).status == "completed" and len(tools.calls) == 2


def list_regions(task):
    return ["north", "south", "east", "west", "centre"]


async def write_draft(task):
    await task.save_file("draft.txt", task.request)
    return (await task.read_file("brief.txt")).decode() + task.request


async def ask_scribe_twice(task):
    return await asyncio.gather(*(task.ask_agent("scribe", f" {suffix}") for suffix in "ab"))


async def test_a_pipeline_runs_stages_in_order_and_items_within_the_limit(
    start_agent, model, agent_scripts
):
    write_agent("analyst"), write_agent("editor")
    hold = agent_scripts["analyst"] = BlockedResponse("Fine.")
    agent_scripts["editor"] = lambda call: '{"n": 5}' if "was refused" in call.text else "Five."
    task_types = [
        {"name": "regions", "handler": f"{__name__}:list_regions"},
        {"name": "study", "agent": "analyst", "for_each": "regions", "description": "Study it."},
        {"name": "edit", "agent": "editor", "depends_on": ["study"], "output_format": "json"},
    ]
    lead_config = STATIC_AGENT_CONFIG | {"concurrency": {"max_parallel_tasks": 2}}
    agent = await start_agent(task_types=task_types, agent=lead_config, **TEAM_CONFIG)
    session_id = await agent.submit_session("Report on sales.")
    await wait_until_async(lambda: hold.blocked_count == 2)
    await agent.run_session("Passes the time.", agent="editor")
    assert len(await fetch_child_sessions(agent, session_id)) == 2
    hold.release()
    session = await agent.wait_for_session(session_id)
    assert (session.status, session.response) == ("completed", '{"n": 5}')
    *study_requests, _, last_request = sorted(
        (child.request for child in await fetch_child_sessions(agent, session_id)), key=len
    )
    assert len(study_requests) == 5 and all(
        "Study it." in request and "on sales" in request for request in study_requests
    )
    assert last_request.count("Fine.") == 5 and "must be JSON" in last_request


@embedded_only
async def test_files_pass_between_parent_and_children_called_by_a_handler(start_agent):
    write_agent("scribe", handler=f"{__name__}:write_draft")
    lead_config = STATIC_AGENT_CONFIG | {"handoffs": ["scribe"]}
    agent = await start_agent(
        work={"handler": f"{__name__}:ask_scribe_twice"}, agent=lead_config, **TEAM_CONFIG
    )
    session = await agent.run_session(files=[File(name="brief.txt", content=b"Brief")])
    assert session.response == '["Brief a", "Brief b"]'
    output_paths = [file_info.path for file_info in session.files if file_info.task_id]
    files = [await agent.services.sessions.file(session.session_id, path) for path in output_paths]
    assert sorted(file.content for file in files) == [b" a", b" b"]


@embedded_only
async def test_external_task_of_a_child_is_reported_through_the_root_session(start_agent):
    write_agent("legal", capability_hint="external", owner="bo")
    agent = await start_agent(work={"agent": "legal"}, **TEAM_CONFIG)
    session_id = await agent.submit_session(tasks=[build_task("t")])
    assert (await agent.wait_for_question(session_id)).owner == "bo"
    await agent.services.sessions.report(
        session_id, "t", TaskReport(status="done", evidence="Signed.")
    )
    assert (await agent.wait_for_session(session_id)).node_outputs == {"t": "Signed."}


def test_killed_worker_repeats_only_the_calls_in_flight(
    fleet, model, tools, tmp_path, handoff_chain
):
    hold = BlockedResponse()
    write_agent("third", ant_colony=True, tool_servers=["kit"])
    hatch_call = build_tool_call(
        "hatch_ant", name="reader", description="Reads.", tools=["read"], request="Read."
    )
    handoff_chain["third"] = lambda call: "".join(call.results) or hatch_call

    def respond_as_ant(call):
        return (
            ("It is read." if hold.is_released else hold)
            if call.results
            else build_tool_call("read")
        )

    model.set_response(
        "answer", lambda call: handoff_chain.get(get_calling_agent(call), respond_as_ant)
    )
    model.set_response("router", {"agent": "first"})
    write_config(tmp_path, model, tools, task_types=None, **TEAM_CONFIG)
    fleet.start_api()
    worker = fleet.add_worker()
    session_id = fleet.api.submit_session()
    wait_until(lambda: hold.blocked_count)
    worker.kill_group(), hold.release(), fleet.add_worker()
    session = fleet.api.wait_for_session(session_id)
    assert (session["agent"], session["response"]) == ("first", "It is read.")
    assert len(model.calls) == 1 + 4 * 2 + 1 and len(tools.calls) == 1
    assert session["token_usage"]["total_tokens"] == 900


def test_a_killed_embedded_run_is_resumed_with_its_children(model, tools, tmp_path, handoff_chain):
    hold = handoff_chain["third"] = BlockedResponse("Late.")
    write_config(tmp_path, model, tools, **TEAM_CONFIG)
    run_process = ManagedProcess(
        [CORTEX_EXECUTABLE, "run", "--agent=first", "Go."], env=build_clean_environment()
    )
    try:
        wait_until(lambda: hold.blocked_count, 60)
    finally:
        run_process.kill_group()
    hold.release()
    resume_process = run_cortex(tmp_path, "sessions", "resume", model.calls[0].session)
    assert (resume_process.returncode, resume_process.stdout, len(model.calls)) == (
        0,
        "Late.\n",
        6,
    ), resume_process.stderr
