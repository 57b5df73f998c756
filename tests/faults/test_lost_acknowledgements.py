"""A write that is retried after its commit acknowledgement was lost takes effect once."""

from collections import Counter

import pytest

from cortex_worker.base.errors import Unavailable
from cortex_worker.models.events import ClarificationEvent
from cortex_worker.models.questions import Question
from cortex_worker.sessions.queries import claims, locking
from harness.model import build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.running_agent import get_outcome

SANDBOX = {"workspace_bash": {"enabled": True}, "code_sandbox": {"enabled": True}}


@pytest.fixture
def retried_event_types(monkeypatch):
    """Every event's first write commits, and then raises Unavailable."""
    write, events = locking.write_under_lock, []

    async def write_and_lose_acknowledgement(db, query, arguments, *rest):
        rows = await write(db, query, arguments, *rest)
        event = arguments.get("body")
        if event and event.type in counts and event not in events:
            events.append(event)
            counts[event.type] += 1
            raise Unavailable("The connection was lost.")
        return rows

    counts = Counter(file_output=0, workspace_event=0, task_tool_call=0)
    monkeypatch.setattr(locking, "write_under_lock", write_and_lose_acknowledgement)
    return counts


async def test_file_workspace_and_tool_events_are_stored_once(
    start_agent, model, retried_event_types
):
    create_document_call = build_tool_call("create_document", name="a.md", content="Same.")
    model.queue_responses("document", create_document_call, create_document_call, "Done.")
    model.queue_responses("workspace", build_tool_call("workspace_list"), "Done.")
    task_types = [
        {"name": "document", "capability_hint": "document_generation"},
        {"name": "workspace", "capability_hint": "bash"},
    ]
    agent = await start_agent(task_types=task_types, **SANDBOX)
    session = await agent.run_session(
        tasks=[build_task(task_type["name"], type=task_type["name"]) for task_type in task_types]
    )
    stored_counts = Counter(event.type for event in await agent.fetch_events(session.session_id))
    replay = await agent.services.reports.replay(session.session_id)

    expected = {"file_output": 2, "workspace_event": 1, "task_tool_call": 3}
    assert get_outcome(session) == ("completed", None) and len(session.files) == 1
    assert {name: stored_counts[name] for name in expected} == retried_event_types == expected
    assert claims.EVENT_MARKER not in [replay_entry.call for replay_entry in replay.data]


async def test_a_retried_question_is_not_reopened_after_its_answer(start_agent, model, monkeypatch):
    claim, claimed_steps = claims.claim_step, []

    async def record_claimed_step(*arguments):
        claimed = await claim(*arguments)
        claimed_steps.append(claimed[0])
        return claimed

    monkeypatch.setattr(claims, "claim_step", record_claimed_step)
    hold = model.set_response("t", BlockedResponse())
    agent = await start_agent()
    session_id = await agent.submit_session(tasks=[build_task("t")])
    await wait_until_async(lambda: hold.blocked_count)
    question = Question(clarification_id="q", task_id="t", question="Which?")
    event = ClarificationEvent(session_id=session_id, **dict(question))
    arguments = (agent.engine.db, claimed_steps[0].step, question, event)

    await claims.set_question(*arguments)
    await agent.answer_question(session_id, "Blue.")
    await claims.set_question(*arguments)

    assert not (await agent.services.sessions.get(session_id)).clarifications
    hold.release()
    assert [stored_event.type for stored_event in await agent.fetch_events(session_id)].count(
        "clarification"
    ) == 1
