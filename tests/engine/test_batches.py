import asyncio

import pytest

from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.batches import transitions as batch_transitions
from cortex_worker.models.sessions import Resumption, SessionFilter
from harness.model import HttpErrorReply, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

LOW_CONCURRENCY = {"concurrency": {"max_concurrent_sessions": 4}}
VALIDATION_DISABLED = {"enabled": False}


def build_failing_responder(text):
    return lambda call: HttpErrorReply(400) if text in call.text else "Done."


def is_paused_and_idle(batch):
    return batch.status == "paused" and "running" not in batch.counts


async def test_results_are_ordered_with_costs_and_retry_reruns_only_failed_items(
    start_agent, model
):
    model.set_response("t", build_failing_responder("Item 2."))
    agent = await start_agent(llm_access={"default": {"prices": {"input": 1000, "output": 1000}}})
    batch_id = await agent.submit_batch(3, metadata={"job": "x"})
    batch, results = await agent.wait_for_batch(batch_id), await agent.fetch_batch_results(batch_id)

    assert get_outcome(batch) == ("partial", "items_incomplete")
    assert (batch.counts, batch.total_tokens, batch.cost_usd) == (
        {"completed": 2, "failed": 1},
        600,
        0.6,
    )
    assert [(result.custom_id, result.status, result.cost_usd) for result in results] == [
        *(("1", "completed", 0.3), ("2", "failed", 0), ("3", "completed", 0.3))
    ]
    assert results[1].error.code == "tasks_failed" and results[1].metadata == {"job": "x"}
    model.clear_responses(), model.calls.clear()
    await agent.services.batches.retry(batch_id)
    assert get_outcome(await agent.wait_for_batch(batch_id)) == ("completed", None)
    assert {call.session for call in model.calls} == {results[1].session_id}
    with pytest.raises(Conflict):
        await agent.services.batches.retry(batch_id)


async def test_idempotency_key_queues_one_batch_and_an_invalid_item_queues_nothing(start_agent):
    agent = await start_agent(workers=0)
    batch_ids = await asyncio.gather(*(agent.submit_batch(600, key="k") for _ in range(3)))
    with pytest.raises(Conflict, match="different"):
        await agent.submit_batch(601, key="k")
    with pytest.raises(InvalidRequest, match=r"items\.1: .*\{store\}"):
        await agent.submit_batch(template="On {store}", items=[{"fields": {"store": "a"}}, {}])

    assert len(set(batch_ids)) == 1 and await agent.execute_sql(
        "SELECT count(*) FROM sessions"
    ) == [(600,)]
    assert (await agent.services.fleet.scaling()).demand == 600
    assert [result.request for result in await agent.fetch_batch_results(batch_ids[0])] == [
        f"Item {index + 1}." for index in range(600)
    ]


async def test_paused_batch_adds_no_demand_and_cancelled_batch_aborts_its_calls(start_agent, model):
    hold = model.set_response("t", BlockedResponse())
    agent = await start_agent(agent=LOW_CONCURRENCY)
    batch_id, batches = await agent.submit_batch(250), agent.services.batches
    await wait_until_async(lambda: hold.blocked_count == 4)
    await batches.pause(batch_id)
    hold.release()
    assert (await agent.wait_for_batch(batch_id, is_paused_and_idle)).counts == {
        "completed": 4,
        "queued": 246,
    }
    assert (await agent.services.fleet.scaling()).demand == 0
    hold = model.set_response("t", BlockedResponse())
    await batches.resume(batch_id)
    await wait_until_async(lambda: hold.blocked_count == 4)
    await batches.cancel(batch_id)
    await wait_until_async(lambda: not hold.blocked_count)
    batch = await agent.wait_for_batch(batch_id)

    assert (batch.status, batch.counts) == ("cancelled", {"completed": 4, "cancelled": 246})
    assert await agent.execute_sql("SELECT * FROM lanes") == []
    hold.release()
    await agent.resume_session((await agent.fetch_batch_results(batch_id))[-1])
    assert (await agent.wait_for_batch(batch_id)).counts == {"completed": 5, "cancelled": 245}


async def test_revoked_api_key_pauses_the_batch_until_a_probe_succeeds(
    start_agent, model, monkeypatch
):
    monkeypatch.setattr(batch_transitions, "FIRST_PROBE_SECONDS", 0.1)
    model.set_response("t", HttpErrorReply(401, "The key was revoked."))
    model.latency = lambda: 0.2 * (len(model.calls) < 50)
    agent = await start_agent(agent=LOW_CONCURRENCY, validation=VALIDATION_DISABLED)
    batch_id = await agent.submit_batch(70)
    paused_batch = await agent.wait_for_batch(batch_id, is_paused_and_idle)

    assert (
        paused_batch.error.code == "provider_auth_failed"
        and "revoked" in paused_batch.error.message
    )
    assert paused_batch.counts["queued"] > 10
    model.clear_responses()
    model.latency = lambda: 0
    assert (await agent.wait_for_batch(batch_id)).counts == {"completed": 70}


@embedded_only
async def test_keep_going_prevents_pausing_on_failures(start_agent, model):
    model.set_response("t", HttpErrorReply(400))
    model.latency = lambda: 0.3
    agent = await start_agent(agent=LOW_CONCURRENCY)

    assert (
        await agent.wait_for_batch(await agent.submit_batch(50, keep_going=True))
    ).status == "failed"
    assert await agent.execute_sql("SELECT 1 FROM ledger WHERE act LIKE '%batch.paused%'") == []


@embedded_only
async def test_resuming_a_batch_repeats_no_call_with_an_unknown_outcome(start_agent, model, tools):
    model.set_response(
        "t", lambda call: build_tool_call("send") if "Item 1." in call.text else hold
    )
    hold = BlockedResponse()
    tools.set_response("send", BlockedResponse())
    tool_servers = {"kit": {"connection": {"read_timeout_seconds": 0.1}}}
    agent = await start_agent(tool_servers=tool_servers)
    batch_id = await agent.submit_batch(2)
    await agent.wait_for_batch(batch_id, lambda batch: "failed" in batch.counts)
    await agent.services.batches.resume(batch_id)
    hold.release()

    assert (await agent.wait_for_batch(batch_id)).counts == {"completed": 1, "failed": 1}
    assert len(tools.get_calls("send")) == 1


@embedded_only
async def test_resuming_a_batch_reruns_items_that_failed_for_lack_of_credit(start_agent, model):
    model.queue_responses("t", HttpErrorReply(402))
    hold = model.set_response("t", BlockedResponse())
    agent = await start_agent()
    batch_id = await agent.submit_batch(2)
    await agent.wait_for_batch(batch_id, lambda batch: "failed" in batch.counts)
    await agent.services.batches.resume(batch_id)
    await wait_until_async(lambda: hold.blocked_count == 2)
    hold.release()

    assert (await agent.wait_for_batch(batch_id)).counts == {"completed": 2}


async def test_plan_once_substitutes_item_fields_into_the_plan(start_agent, model):
    model.queue_responses("planner", HttpErrorReply(400, "No plan today."))
    model.plan = [build_task("a", instruction="Look at {Store}, as {json}.")]
    agent = await start_agent()
    items = [{"fields": {"store": name}} for name in ("Oslo", "{store}")]
    batch_id = await agent.submit_batch(
        tasks=None, template="On {store}.", items=items, plan_once=True
    )
    paused_batch = await agent.wait_for_batch(batch_id, is_paused_and_idle)
    assert "No plan today." in paused_batch.error.message and paused_batch.counts == {"queued": 2}
    await agent.services.batches.resume(batch_id)

    assert (await agent.wait_for_batch(batch_id)).status == "completed"
    assert [call.text.endswith("On {store}.") for call in model.get_calls("planner")] == [True] * 2
    instructions = sorted(call.text.splitlines()[-1] for call in model.get_calls("a"))
    assert instructions == ["Look at Oslo, as {json}.", "Look at {store}, as {json}."]


async def test_report_prompt_includes_all_results_and_failed_items(start_agent, model):
    model.set_response("t", build_failing_responder("Item 2."))
    model.set_response(
        "synthesis", lambda call: "Overall." if "Sum up." in call.text else call.session
    )
    agent = await start_agent()
    batch_id = await agent.submit_batch(3, report="Sum up.")
    batch, results = await agent.wait_for_batch(batch_id), await agent.fetch_batch_results(batch_id)
    prompt = model.get_calls("synthesis")[-1].text

    assert (batch.status, batch.report.response, len(results)) == ("partial", "Overall.", 3)
    assert results[0].response in prompt and results[2].response in prompt
    assert "- 2 (failed): Item 2." in prompt
    model.set_response("t", "Done.")
    model.set_response(
        "synthesis", lambda call: HttpErrorReply(400) if "Sum up." in call.text else "Fine."
    )
    await agent.services.batches.retry(batch_id)
    assert get_outcome(await agent.wait_for_batch(batch_id)) == ("partial", "report_incomplete")


async def test_batch_budget_is_exceeded_by_at_most_one_call_and_can_be_raised(start_agent, model):
    agent = await start_agent(validation=VALIDATION_DISABLED)
    batch_id = await agent.submit_batch(6, budget={"tokens": 450})
    batch = await agent.wait_for_batch(batch_id)

    assert batch.total_tokens == 500 and len(model.calls) == 5
    assert "budget_exceeded" in {
        result.error.code for result in await agent.fetch_batch_results(batch_id) if result.error
    }
    await agent.services.batches.retry(batch_id, Resumption(budget={"tokens": 10**6}))
    assert (await agent.wait_for_batch(batch_id)).status == "completed" and len(model.calls) == 12


async def test_saturating_batch_does_not_starve_another_users_request(start_agent, model):
    hold = model.set_response("t", BlockedResponse())
    agent = await start_agent(workers=0)
    await agent.add_worker(concurrency=3)
    batch_id = await agent.submit_batch(50, user_id="ana")
    await wait_until_async(lambda: hold.blocked_count == 3)
    session_id = await agent.submit_session(tasks=[build_task("urgent")], user_id="bob")
    await agent.wait_for_session_state(session_id, lambda session: session.status == "running")
    model.latency = lambda: 0.05
    hold.release()
    await agent.wait_for_session(session_id)

    assert (await agent.wait_for_batch(batch_id, bool)).counts["queued"] > 30


async def test_batches_and_single_requests_of_one_user_are_admitted_round_robin(start_agent, model):
    agent = await start_agent(workers=0, agent={"concurrency": {"max_concurrent_sessions": 1}})
    labels_by_batch_id = {await agent.submit_batch(3, user_id="ana"): label for label in "AB"}
    await agent.submit_session(tasks=[build_task("t")], user_id="ana")
    labels_by_batch_id[await agent.submit_batch(4, user_id="bob")] = "x"
    await agent.add_worker()
    for batch_id in labels_by_batch_id:
        await agent.wait_for_batch(batch_id)
    sessions = (await agent.services.sessions.find(SessionFilter())).data
    labels_by_session_id = {
        session.session_id: labels_by_batch_id.get(session.batch_id, "s") for session in sessions
    }

    assert (
        "".join(labels_by_session_id[call.session] for call in model.get_calls("t"))
        == "AxBxsxAxBAB"
    )
