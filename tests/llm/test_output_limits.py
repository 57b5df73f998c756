"""How `max_tokens` is chosen and raised, and how `reasoning_effort` is sent."""

import json

import pytest

from cortex_worker.config.models import ModelConfig
from cortex_worker.llm.catalogue import look_up_models
from cortex_worker.llm.output_limits import OutputLimits
from cortex_worker.llm.request import Role
from cortex_worker.models.budgets import Budget
from cortex_worker.models.sessions import Resumption
from harness.model import HttpErrorReply, ScriptedReply, build_task
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only
CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-5-5"}
TRUNCATED = ScriptedReply("Row 1", finish_reason="length")
ONE_TASK = [build_task("a")]


def get_limits(model, key="a"):
    return [call.body["max_tokens"] for call in model.get_calls(key)]


def script_server(model, required_tokens, highest_limit=10**6, key="a"):
    def build_response(call):
        if call.body["max_tokens"] > highest_limit:
            return HttpErrorReply(400, f"max_tokens must be at most {highest_limit}")
        return (
            TRUNCATED
            if call.body["max_tokens"] < required_tokens
            else model.build_default_response(call)
        )

    model.set_response(key, build_response)


@pytest.mark.usefixtures("urls")
@pytest.mark.parametrize(
    ("settings", "budget", "expected_limit"),
    [
        (CLAUDE, None, 32_768),
        (CLAUDE | {"context_window": 80_000}, None, 10_000),
        (CLAUDE | {"tokens_per_minute": 320_000}, None, 10_000),
        (CLAUDE, Budget(tokens=320_000), 10_000),
        (CLAUDE | {"prices": {"input": 1, "output": 10}}, Budget(usd=3.2), 10_000),
        (CLAUDE, Budget(usd=0.01), 4096),
        ({"provider": "deepseek", "model": "deepseek-chat"}, None, 8192),
        ({"provider": "openai", "model": "gpt-4"}, None, 4096),
        ({"provider": "local", "model": "m"}, Budget(usd=1), 4096),
        ({"provider": "local", "model": "m", "context_window": 4096}, None, 2048),
    ],
)
def test_initial_limit(settings, budget, expected_limit):
    config = ModelConfig(**settings)
    limits = OutputLimits(config, look_up_models({"m": config})["m"])
    assert limits.get_initial_limit(Role.TASK, [budget] if budget else []) == expected_limit


@pytest.mark.parametrize("key", ["planner", "a", "synthesis", "validation"])
async def test_truncated_reply_is_requested_again_with_the_same_prompt(start_agent, model, key):
    model.plan = ONE_TASK
    script_server(model, 6000, key=key)
    session = await (await start_agent()).run_session()
    first_call, second_call = model.get_calls(key)

    assert (session.status, session.tasks[0].attempts) == ("completed", 1)
    assert get_limits(model, key) == [4096, 16_384]
    assert first_call.body["messages"] == second_call.body["messages"]
    assert session.token_usage.total_tokens == 100 * len(model.calls)


@pytest.mark.parametrize("finish_reason", ["model_length", "max_tokens", "MAX_TOKENS"])
async def test_nonstandard_finish_reason_raises_the_limit(start_agent, model, finish_reason):
    model.queue_responses("a", ScriptedReply("Row 1", finish_reason=finish_reason))
    await (await start_agent()).run_session(tasks=ONE_TASK)

    assert get_limits(model) == [4096, 16_384]


async def test_later_calls_start_at_the_raised_limit(start_agent, model):
    script_server(model, 6000, key="task")
    await (await start_agent()).run_session(tasks=[build_task("a"), build_task("b", "a")])

    assert get_limits(model, "task") == [4096, 16_384, 16_384]


async def test_prompt_requests_fewer_tokens_only_at_the_highest_limit(start_agent, model):
    model.queue_responses("a", TRUNCATED, TRUNCATED, TRUNCATED)
    session = await (await start_agent()).run_session(tasks=ONE_TASK)

    assert get_limits(model)[:3] == [4096, 16_384, 32_768 - 70]
    assert ["fewer tokens" in call.text for call in model.get_calls("a")] == [False] * 3 + [True]
    assert (session.status, session.token_usage.by_role["task"]) == ("completed", 400)


@pytest.mark.parametrize(
    ("settings", "expected_limits"),
    [({"context_window": 8000}, [4000, 7930]), ({"tokens_per_minute": 18_000}, [4096, 9000])],
)
async def test_raised_limit_fits_the_models_capacity(start_agent, model, settings, expected_limits):
    script_server(model, 6000)
    await (await start_agent(llm_access={"default": settings})).run_session(tasks=ONE_TASK)

    assert get_limits(model) == expected_limits


async def test_configured_limit_is_never_raised(start_agent, model):
    script_server(model, 6000)
    session = await (await start_agent(llm_access={"default": {"max_tokens": 500}})).run_session(
        tasks=ONE_TASK
    )

    assert get_limits(model) == [500] * 3
    assert "max_tokens (500)" in session.tasks[0].error.message


async def test_rejected_limit_is_halved(start_agent, model):
    script_server(model, 6000, highest_limit=8192)
    session = await (await start_agent()).run_session(tasks=ONE_TASK)

    assert (session.status, get_limits(model)) == ("completed", [4096, 16_384, 8192])


async def test_reply_is_truncated_if_every_higher_limit_is_rejected(start_agent, model):
    script_server(model, 6000, highest_limit=4096)
    session = await (await start_agent(work={"retry": {"max_attempts": 1}})).run_session(
        tasks=ONE_TASK
    )

    assert get_limits(model) == [4096, 16_384, 8192]
    assert (session.tasks[0].error.code, session.token_usage.total_tokens) == (
        "output_truncated",
        100,
    )


async def test_rejected_catalogue_default_is_lowered(start_agent, model, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "made-up")
    script_server(model, 0, highest_limit=5000, key="task")
    default = {"provider": "deepseek", "model": "deepseek-chat", "api_key_env_var": "TEST_KEY"}
    await (await start_agent(llm_access={"default": default})).run_session(
        tasks=[build_task("a"), build_task("b", "a")]
    )

    assert get_limits(model, "task") == [8192, 4096, 4096]


async def test_budget_is_checked_before_each_raise_and_resume_continues(start_agent, model):
    script_server(model, 6000)
    agent = await start_agent()
    session = await agent.run_session(tasks=ONE_TASK, budget={"tokens": 50})
    assert (*get_outcome(session), get_limits(model)) == ("failed", "budget_exceeded", [4096])

    await agent.services.sessions.resume(session.session_id, Resumption(budget={"tokens": 900}))
    session = await agent.wait_for_session(session.session_id)
    assert (session.status, get_limits(model)) == ("completed", [4096, 16_384])


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("local/m", '"reasoning_effort": "high"'),
        ("hosted_vllm/m", '"reasoning_effort": "high"'),
        ("openai/unlisted", '"reasoning_effort": "high"'),
        ("deepinfra/unlisted", '"reasoning_effort": "high"'),
        ("openai/gpt-5.6", 'effort": "high"'),
        ("anthropic/claude-sonnet-5-5", '"effort": "high"'),
        ("anthropic/claude-haiku-4-5", '"budget_tokens"'),
        ("grok/unlisted", '"reasoning_effort": "high"'),
        ("gemini/gemini-2.5-pro", '"thinkingBudget"'),
    ],
)
async def test_reasoning_effort_reaches_the_provider(
    start_agent, model, monkeypatch, name, expected_text
):
    monkeypatch.setenv("TEST_KEY", "made-up")
    model.set_response("a", HttpErrorReply(401))
    provider, model_name = name.split("/")
    default = {"provider": provider, "model": model_name, "api_key_env_var": "TEST_KEY"}
    agent = await start_agent(llm_access={"default": default | {"reasoning_effort": "high"}})
    await agent.run_session(tasks=ONE_TASK, budget={"tokens": 1000})
    body = model.calls[0].body

    assert expected_text in json.dumps(body) and "allowed_openai_params" not in body
    assert body.get("thinking", {}).get("budget_tokens", 0) < body.get("max_tokens", 1)
