"""A refusal is sent to the fallback models, and is charged and journalled once."""

import pytest
from aiohttp import web

from harness.model import USAGE, HttpErrorReply, ScriptedReply, StreamedReply, build_task
from tests.conftest import embedded_only

pytestmark = embedded_only
FILTERED = ScriptedReply("", finish_reason="content_filter")
ONE_TASK = [build_task("a")]


def build_refusal_message(_):
    message = {"role": "assistant", "content": None, "refusal": "I cannot help with that."}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return web.json_response({"choices": [choice], "usage": USAGE | {"total_tokens": 100}})


@pytest.fixture
def start_with_fallback(start_agent, model):
    def start_with_fallback(provider="local"):
        default = {"provider": provider, "fallbacks": ["spare"]}
        providers = {"spare": model.config | {"model": "spare"}}
        return start_agent(llm_access={"default": default, "providers": providers})

    return start_with_fallback


def get_model_names(model, key="a"):
    return [call.body["model"] for call in model.get_calls(key)]


@pytest.mark.parametrize("provider", ["local", "hosted_vllm"], ids=["direct", "litellm"])
@pytest.mark.parametrize(
    ("refusal", "is_charged"),
    [
        (FILTERED, True),
        (ScriptedReply("I cannot", finish_reason="refusal"), True),
        (build_refusal_message, True),
        (HttpErrorReply(400, "content_policy_violation: rejected by our safety system"), False),
    ],
    ids=["content_filter", "refusal_reason", "refusal_field", "http_400"],
)
async def test_refusal_goes_to_the_fallback(
    start_with_fallback, model, provider, refusal, is_charged
):
    model.queue_responses("a", refusal)
    session = await (await start_with_fallback(provider)).run_session(tasks=ONE_TASK)

    assert (session.status, session.tasks[0].attempts) == ("completed", 1)
    assert get_model_names(model) == ["stand-in", "spare"]
    assert (session.token_usage.by_role["task"] > 100) == is_charged


@pytest.mark.parametrize("provider", ["local", "hosted_vllm"], ids=["direct", "litellm"])
async def test_streamed_refusal_goes_to_the_fallback(start_with_fallback, model, provider):
    """Synthesis is streamed only while a client is subscribed."""
    model.queue_responses(
        "synthesis", StreamedReply([{"refusal": "I cannot help with that."}], "stop")
    )
    agent = await start_with_fallback(provider)
    session_id = await agent.submit_session(tasks=ONE_TASK)
    await agent.fetch_events(session_id)

    assert (await agent.wait_for_session(session_id)).response == "The answer."
    assert get_model_names(model, "synthesis") == ["stand-in", "spare"]
    assert model.get_calls("synthesis")[0].body["stream"]


async def test_refused_request_is_not_repeated_after_the_fallbacks_outage(
    start_with_fallback, model
):
    model.queue_responses("a", FILTERED, HttpErrorReply(503))
    session = await (await start_with_fallback()).run_session(tasks=ONE_TASK)

    assert get_model_names(model) == ["stand-in", "spare", "spare"]
    assert (session.status, session.token_usage.by_role["task"]) == ("completed", 200)


async def test_task_fails_if_every_model_refuses(start_with_fallback, model):
    model.set_response("a", FILTERED)
    session = await (await start_with_fallback()).run_session(tasks=ONE_TASK)

    assert get_model_names(model) == ["stand-in", "spare"] * 3
    assert session.tasks[0].error.code == "output_filtered"
    assert session.token_usage.total_tokens == 600
