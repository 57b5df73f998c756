"""A request that was sent and not rejected is charged once, even if no reply arrives."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web

from cortex_worker.base.errors import CortexError
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.delivery import Delivery
from cortex_worker.llm.gateway import Gateway
from cortex_worker.llm.request import Caller, CallJournal, Prompt, Role
from cortex_worker.models.calls import Reply
from cortex_worker.models.reports import StatsFilter
from cortex_worker.pubsub.base import LocalPubSub
from cortex_worker.sessions.queries import claims
from harness.model import Disconnect, HttpErrorReply, StreamedReply, build_task
from harness.servers import find_unused_port
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.llm import mock_responses
from tests.running_agent import get_outcome

PROMPT = Prompt([{"role": "user", "content": "word " * 600}])  # About 1,000 estimated tokens.
STREAMED_PROMPT = PROMPT._replace(on_text=lambda *_: None)
MODEL_NAMES = [
    "local/m",
    "hosted_vllm/m",
    "openai/gpt-4o",
    "openai/gpt-5.6",
    "anthropic/claude-sonnet-5-5",
    "gemini/gemini-2.5-pro",
    "bedrock/amazon.nova-pro-v1:0",
]
SINGLE_CALL = {"agent": {"synthesise": False}, "validation": {"enabled": False}}


class ChargeRecorder(CallJournal):
    def __init__(self):
        self.charges = []

    async def charge_unanswered(self, spend):
        self.charges.append(spend)


@pytest.fixture
def recorder():
    return ChargeRecorder()


@pytest.fixture
async def send_request(model, recorder, monkeypatch):
    for variable, value in (mock_responses.AWS_ENVIRONMENT | {"TEST_KEY": "made-up"}).items():
        monkeypatch.setenv(variable, value)
    async with AsyncExitStack() as stack:

        async def send_request(name, prompt=PROMPT, **settings):
            provider, model_name = name.split("/")
            key = {} if provider == "bedrock" else {"api_key_env_var": "TEST_KEY"}
            default = model.config | {"provider": provider, "model": model_name} | key | settings
            config = CortexConfig.model_validate(
                {"agent": {"name": "a", "description": "d"}, "llm_access": {"default": default}}
            )
            gateway = await stack.enter_async_context(aclosing(Gateway(config, LocalPubSub(""))))
            return await gateway.send_prompt(Caller("s", Role.TASK, "a", journal=recorder), prompt)

        yield send_request


def build_broken_body(_):
    return web.Response(text='{"id": "1", "choi', content_type="application/json")


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize(
    "response", [Disconnect(), build_broken_body], ids=["hangup", "broken_body"]
)
async def test_broken_response_is_charged(send_request, recorder, model, name, response):
    model.set_response("a", response)
    with pytest.raises(CortexError):
        await send_request(name)
    [charge] = recorder.charges
    assert charge.model == name and 1000 <= charge.prompt_tokens < 1100


@pytest.mark.parametrize("name", MODEL_NAMES)
async def test_rejected_or_unconnected_request_is_free(send_request, recorder, model, name):
    model.queue_responses("a", HttpErrorReply(400), HttpErrorReply(429), HttpErrorReply(500))
    for base_url in [model.server.url] * 3 + [f"http://127.0.0.1:{find_unused_port()}"]:
        with pytest.raises(CortexError):
            await send_request(name, base_url=base_url)
    assert (len(model.calls), recorder.charges) == (3, [])


async def test_error_status_in_the_body_of_http_200_is_free(send_request, recorder, model):
    model.set_response("a", web.json_response({"error": {"code": 502, "message": "No upstream."}}))
    with pytest.raises(CortexError):
        await send_request("local/m")
    assert recorder.charges == []


@pytest.mark.parametrize("name", MODEL_NAMES[:2])
async def test_broken_stream_is_charged_for_its_output(send_request, recorder, model, name):
    model.set_response("a", StreamedReply([{"content": "x" * 3000}]))
    with pytest.raises(CortexError):
        await send_request(name, STREAMED_PROMPT)
    assert [charge.completion_tokens >= 1000 for charge in recorder.charges] == [True]


@pytest.mark.parametrize(("seconds", "expected_tokens"), [(10, 500), (400, 4096)])
async def test_unreceived_output_is_estimated_from_the_duration(
    send_request, recorder, model, monkeypatch, seconds, expected_tokens
):
    monkeypatch.setattr(Delivery, "elapsed_seconds", seconds)
    model.set_response("a", Disconnect())
    with pytest.raises(CortexError):
        await send_request("local/m")
    assert [charge.completion_tokens for charge in recorder.charges] == [expected_tokens]


async def test_retry_without_schema_is_charged_separately(send_request, recorder, model):
    model.queue_responses(
        "a", HttpErrorReply(400, "response_format is not supported"), Disconnect()
    )
    with pytest.raises(CortexError):
        await send_request("local/m", PROMPT._replace(schema={"type": "object"}))
    assert (len(model.calls), len(recorder.charges)) == (2, 1)


def raise_named_error(request):
    errors = (TimeoutError, ConnectionRefusedError, ValueError)
    raise next(error for error in errors if error.__name__ == request["model"])


@pytest.mark.parametrize(
    ("error_name", "charge_count"),
    [("TimeoutError", 1), ("ConnectionRefusedError", 0), ("ValueError", 0)],
)
async def test_custom_function_is_charged_for_a_timeout(
    send_request, recorder, error_name, charge_count
):
    with pytest.raises(CortexError):
        await send_request(f"custom/{error_name}", function=f"{__name__}:raise_named_error")
    assert len(recorder.charges) == charge_count


async def get_totals(agent):
    [totals] = (await agent.services.reports.stats(StatsFilter(by=[]))).data
    return totals.calls, totals.total_tokens


async def test_unanswered_call_is_charged_once_and_requested_again(start_agent, model):
    model.queue_responses("a", Disconnect(), HttpErrorReply(503))
    agent = await start_agent(**SINGLE_CALL)
    session = await agent.run_session(tasks=[build_task("a")])
    total_tokens = session.token_usage.total_tokens
    detail = await agent.services.sessions.task(session.session_id, "a")

    assert (session.response, len(model.calls)) == ("a is done.", 3)
    assert detail.token_usage.total_tokens == total_tokens > 100
    assert await get_totals(agent) == (2, total_tokens)


@embedded_only
async def test_failed_attempt_is_charged_when_the_fallback_succeeds(start_agent, model):
    model.queue_responses("a", Disconnect())
    providers = {"spare": model.config | {"model": "spare"}}
    llm_access = {"default": {"fallbacks": ["spare"]}, "providers": providers}
    session = await (await start_agent(llm_access=llm_access, **SINGLE_CALL)).run_session(
        tasks=[build_task("a")]
    )

    assert session.token_usage.by_model["local/spare"] == 100
    assert session.token_usage.by_model["local/stand-in"] > 0


@embedded_only
@pytest.mark.parametrize("budget", [{"tokens": 10}, {"per_user_per_day": {"tokens": 10}}])
async def test_spent_budget_stops_the_fallback_and_the_retry(start_agent, model, budget):
    model.set_response("a", Disconnect())
    llm_access = {"default": {"fallbacks": ["spare"]}, "providers": {"spare": model.config}}
    session = await (await start_agent(llm_access=llm_access, budget=budget)).run_session(
        tasks=[build_task("a")]
    )

    assert (*get_outcome(session), len(model.calls)) == ("failed", "budget_exceeded", 1)


@embedded_only
async def test_unanswered_call_counts_against_a_batch_budget(start_agent, model):
    model.set_response("task", Disconnect())
    agent = await start_agent()
    batch_id = await agent.submit_batch(count=1, budget={"tokens": 10})
    batch = await agent.wait_for_batch(batch_id, lambda batch: batch.status != "running")

    assert batch.total_tokens > 10 and len(model.calls) == 1


@embedded_only
async def test_charges_do_not_extend_retry_for_seconds(start_agent, model):
    model.set_response("a", Disconnect())
    agent = await start_agent(llm_access={"default": {"retry_for_seconds": 1}})
    session = await agent.run_session(tasks=[build_task("a")])

    assert session.tasks[0].error.code == "provider_unavailable"
    assert (await get_totals(agent))[0] == len(model.calls)


async def ask_model(ctx):
    return await ctx.llm("Summarise the report.")


@embedded_only
@pytest.mark.parametrize("settings", [{}, {"handler": f"{__name__}:ask_model"}])
async def test_task_timeout_is_charged(start_agent, model, settings):
    model.set_response("a", BlockedResponse())
    task_type = {"timeout_seconds": 1, "retry": {"max_attempts": 2}, **settings}
    agent = await start_agent(work=task_type)
    session = await agent.run_session(tasks=[build_task("a")])

    assert session.tasks[0].status == "timed_out"
    assert await get_totals(agent) == (2, session.token_usage.total_tokens)


async def test_cancelled_call_is_charged(start_agent, model):
    hold = model.set_response("a", BlockedResponse())
    agent = await start_agent()
    session_id = await agent.submit_session(tasks=[build_task("a")])
    await wait_until_async(lambda: hold.blocked_count)
    await agent.services.sessions.cancel(session_id)
    session = await agent.wait_for_session_state(
        session_id, lambda session: session.token_usage.total_tokens
    )

    assert await get_totals(agent) == (1, session.token_usage.total_tokens)


async def test_call_of_a_deleted_session_is_charged_to_its_user(start_agent, model, monkeypatch):
    charge = claims.charge_without_claim

    async def delete_and_charge(*arguments):
        await agent.execute_sql("DELETE FROM sessions")
        await charge(*arguments)

    monkeypatch.setattr(claims, "charge_without_claim", delete_and_charge)
    model.set_response("a", Disconnect())
    agent = await start_agent()
    await agent.submit_session(tasks=[build_task("a")])

    assert await wait_until_async(lambda: agent.execute_sql("SELECT calls FROM spending")) == [(1,)]


async def test_late_charge_leaves_a_completed_session_unchanged(start_agent, model, monkeypatch):
    charge, delayed_charges = claims.charge_without_claim, []

    async def delay_charge(*arguments):
        delayed_charges.append(arguments)

    monkeypatch.setattr(claims, "charge_without_claim", delay_charge)
    model.queue_responses("a", Disconnect())
    agent = await start_agent()
    session_id = await agent.submit_session(tasks=[build_task("a")])
    session = await agent.wait_for_session_state(
        session_id, lambda session: session.status == "completed"
    )
    call_count, token_count = await get_totals(agent)
    [(*_, entry)] = delayed_charges
    await charge(*delayed_charges[0])

    assert await agent.services.sessions.get(session_id) == session
    late_token_count = entry.spend.prompt_tokens + entry.spend.completion_tokens
    assert await get_totals(agent) == (call_count + 1, token_count + late_token_count)


@embedded_only
@pytest.mark.parametrize("is_already_stored", [False, True])
async def test_reply_of_a_lost_claim_is_charged_once(start_agent, monkeypatch, is_already_stored):
    record, is_cancelled = claims.record_entry, asyncio.Event()

    async def cancel_and_record(db, claimed_step, key, entry, event):
        assert isinstance(entry, Reply)
        if is_already_stored:  # As when the commit's acknowledgement is lost.
            await record(db, claimed_step, key, entry, event)
        await agent.services.sessions.cancel(claimed_step.step.session_id)
        is_cancelled.set()
        return await record(db, claimed_step, key, entry, event)

    monkeypatch.setattr(claims, "record_entry", cancel_and_record)
    agent = await start_agent()
    await agent.submit_session(tasks=[build_task("a")])
    await is_cancelled.wait()
    await wait_until_async(lambda: not agent.worker._executor.runners)

    assert await get_totals(agent) == (1, 100)
