import pytest

from harness.model import build_task
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only
CHAT_REPLY = {"tasks": [], "reply": "Hello! I write reports."}
CLARIFYING_QUESTION = {"tasks": [], "question": "Which quarter?", "options": ["Q3", "Q4"]}


def get_schema_fields(call):
    return set(call.body["response_format"]["json_schema"]["schema"]["properties"])


async def fetch_intents(agent, session):
    events = await agent.fetch_events(session.session_id)
    return [event.intent for event in events if event.type == "intent_classified"]


@pytest.mark.parametrize("reply", [CHAT_REPLY, 'So: {"reply": "Hello! I write reports."}'])
async def test_chat_request_is_answered_in_one_call_and_added_to_the_thread(
    start_agent, model, reply
):
    model.queue_responses("planner", reply)
    agent = await start_agent()
    session = await agent.run_session("Hi there", thread_id="t")

    assert (*get_outcome(session), session.response) == ("completed", None, CHAT_REPLY["reply"])
    assert (len(model.calls), session.tasks, await fetch_intents(agent, session)) == (
        1,
        [],
        ["chat"],
    )
    task_session = await agent.run_session("Then write one.", thread_id="t")
    assert CHAT_REPLY["reply"] in model.get_calls("planner")[1].text
    assert (len(model.calls), await fetch_intents(agent, task_session)) == (1 + 6, ["task"])


async def test_plan_takes_precedence_over_a_reply(start_agent, model):
    model.queue_responses(
        "planner", CHAT_REPLY | CLARIFYING_QUESTION | {"tasks": [build_task("a")]}
    )
    session = await (await start_agent()).run_session()

    assert (session.response, list(session.node_outputs)) == ("The answer.", ["a"])


async def test_clarification_answer_appears_in_every_later_prompt(start_agent, model):
    model.queue_responses("planner", CLARIFYING_QUESTION)
    agent = await start_agent()
    session_id = await agent.submit_session("Report on the quarter.")
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")
    question = await agent.answer_question(session_id, "the one ending in June")
    session = await agent.wait_for_session(session_id)

    assert (question.question, question.options) == ("Which quarter?", ["Q3", "Q4"])
    assert (session.status, session.request) == ("completed", "Report on the quarter.")
    assert ["ending in June" in call.text for call in model.calls] == [False] + [True] * 6


@pytest.mark.parametrize("planner_reply", [CLARIFYING_QUESTION, CHAT_REPLY])
async def test_planner_must_return_tasks_after_max_questions(start_agent, model, planner_reply):
    model.queue_responses("planner", CLARIFYING_QUESTION)
    model.set_response("planner", planner_reply)
    agent = await start_agent(agent={"intent_gate": {"max_questions": 1}})
    await agent.answer_question(session_id := await agent.submit_session(), "Q3")

    assert get_outcome(await agent.wait_for_session(session_id)) == ("failed", "invalid_plan")
    assert get_schema_fields(model.calls[-1]) == {"tasks"}


async def test_unanswered_question_fails_the_session_and_resume_replans(start_agent, model):
    model.queue_responses("planner", CLARIFYING_QUESTION)
    agent = await start_agent(agent={"time": {"answer_timeout_seconds": 0.01}})
    session = await agent.run_session()

    assert get_outcome(session) == ("failed", "no_answer")
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)


async def test_rpc_batch_and_explicit_plan_sessions_skip_the_intent_gate(start_agent, model):
    model.set_response("planner", CHAT_REPLY)
    agent = await start_agent()
    rpc_session = await agent.run_session("Hi", interaction_mode="rpc")
    batch_id = await agent.submit_batch(1, tasks=None, interaction_mode="interactive")
    await agent.wait_for_batch(batch_id)
    explicit_plan_session = await agent.run_session("Hi", tasks=[build_task("a")])

    assert get_outcome(rpc_session) == ("failed", "invalid_plan")
    assert [result.status for result in await agent.fetch_batch_results(batch_id)] == ["failed"]
    assert all(get_schema_fields(call) == {"tasks"} for call in model.get_calls("planner"))
    assert (explicit_plan_session.response, await fetch_intents(agent, explicit_plan_session)) == (
        "The answer.",
        [],
    )


async def test_intent_gate_can_be_disabled(start_agent, model):
    agent = await start_agent(agent={"intent_gate": {"enabled": False}})

    assert await fetch_intents(agent, await agent.run_session()) == []
    assert get_schema_fields(model.calls[0]) == {"tasks"} and '"reply"' not in model.calls[0].text
