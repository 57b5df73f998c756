"""Batch `retry` repeats unknown-outcome tool calls only on request, and orphans no report."""

import pytest
from aiohttp import web

from harness.model import HttpErrorReply, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome
from tests.teams.conftest import (
    TEAM_CONFIG,
    build_handoff_responder,
    get_calling_agent,
    write_agent,
    write_parallel_agent,
)

REPORT_REQUEST = "Sum up."

USAGE_FIELDS = {"total_tokens", "cost_usd"}


def return_server_error(_):
    return web.Response(status=500)


def call_send_once(call):
    return "".join(call.results) or build_tool_call("send")


async def assert_repeated_only_on_request(agent, batch_id, tools):
    """Assert that `retry` skips the first item unless `include_unknown_outcomes` is set.

    The first item must have a tool call with an unknown outcome, and no other cause of failure.
    """
    batches, item = agent.services.batches, (await agent.fetch_batch_results(batch_id))[0]
    for _ in range(2):
        retry_result = await batches.retry(batch_id)
        assert (retry_result.skipped_count, retry_result.skipped_session_ids) == (
            1,
            [item.session_id],
        )
        assert "include_unknown_outcomes" in retry_result.warning
        assert get_outcome(await agent.wait_for_batch(batch_id))[1] == "items_incomplete"
        # Usage is excluded: a cancelled request's estimated usage is charged asynchronously, when
        # its worker detects the cancellation.
        current_item = (await agent.fetch_batch_results(batch_id))[0]
        assert current_item.model_dump(exclude=USAGE_FIELDS) == item.model_dump(
            exclude=USAGE_FIELDS
        )
    assert len(tools.get_calls("send")) == 1

    retry_result = await batches.retry(batch_id, include_unknown_outcomes=True)
    assert (retry_result.skipped_count, retry_result.warning) == (0, None)
    assert get_outcome(await agent.wait_for_batch(batch_id)) == ("completed", None)
    assert len(tools.get_calls("send")) == 2


async def test_retry_skips_a_failed_item_and_runs_the_others(start_agent, model, tools):
    tools.queue_responses("send", return_server_error)
    model.set_response(
        "t", lambda call: build_tool_call("send") if "Item 1." in call.text else HttpErrorReply(400)
    )
    agent = await start_agent()
    batch_id = await agent.submit_batch(2)
    assert (await agent.wait_for_batch(batch_id)).counts == {"failed": 2}
    model.set_response("t", call_send_once)
    model.queue_responses("t", "Done.")

    await assert_repeated_only_on_request(agent, batch_id, tools)


async def test_retry_skips_a_partial_item(start_agent, model, tools):
    tools.queue_responses("send", return_server_error)
    model.set_response("t", call_send_once)
    agent = await start_agent()
    batch_id = await agent.submit_batch(1, tasks=[build_task("other"), build_task("t")])
    assert (await agent.wait_for_batch(batch_id)).counts == {"partial": 1}

    await assert_repeated_only_on_request(agent, batch_id, tools)


async def test_retry_skips_a_cancelled_item_whose_task_has_an_unknown_outcome(
    start_agent, model, tools
):
    tools.queue_responses("send", return_server_error)
    model.set_response("t", call_send_once)
    hold = model.set_response("other", BlockedResponse())
    agent = await start_agent()
    batch_id = await agent.submit_batch(1, tasks=[build_task("t"), build_task("other")])
    [item] = await agent.fetch_batch_results(batch_id)
    await agent.wait_for_session_state(
        item.session_id, lambda session: session.tasks and session.tasks[0].error
    )
    await agent.services.batches.cancel(batch_id)
    assert (await agent.wait_for_batch(batch_id)).counts == {"cancelled": 1}
    hold.release()

    await assert_repeated_only_on_request(agent, batch_id, tools)


@embedded_only
async def test_retry_skips_a_cancelled_item_that_retained_an_earlier_answer(
    start_agent, model, tools
):
    tools.queue_responses("send", return_server_error)
    (
        model.queue_responses("t", HttpErrorReply(400)),
        model.queue_responses("other", HttpErrorReply(400)),
    )
    model.set_response("t", call_send_once)
    hold = model.set_response("other", BlockedResponse())
    agent = await start_agent()
    batch_id = await agent.submit_batch(
        1, tasks=[build_task("t"), build_task("other"), build_task("succeeds")]
    )
    await agent.wait_for_batch(batch_id)
    await agent.services.batches.retry(batch_id)
    [item] = await agent.fetch_batch_results(batch_id)
    await agent.wait_for_session_state(
        item.session_id, lambda session: hold.blocked_count and session.tasks[0].error
    )
    await agent.services.batches.cancel(batch_id)
    assert (await agent.wait_for_batch(batch_id)).counts == {"partial": 1}
    hold.release()

    await assert_repeated_only_on_request(agent, batch_id, tools)


async def test_retry_skips_an_item_whose_child_session_has_an_unknown_outcome(
    start_agent, model, tools
):
    write_agent("first", handoffs=["second"]), write_agent("second")
    write_parallel_agent("second", tool_servers=["kit"])
    tools.queue_responses("send", return_server_error)
    model.set_response(
        "answer",
        lambda call: get_calling_agent(call) == "first" and build_handoff_responder("second"),
    )
    model.set_response("left", call_send_once)
    hold = model.set_response("right", BlockedResponse())
    agent = await start_agent(**TEAM_CONFIG)
    batch_id = await agent.submit_batch(1, tasks=None, agent="first")
    await wait_until_async(lambda: agent.execute_sql("SELECT 1 FROM steps WHERE state = 'failed'"))
    await agent.services.batches.cancel(batch_id)
    assert (await agent.wait_for_batch(batch_id)).counts == {"cancelled": 1}
    hold.release()

    await assert_repeated_only_on_request(agent, batch_id, tools)


@embedded_only
async def test_resume_reports_the_items_that_it_skips(start_agent, model, tools):
    tools.queue_responses("send", return_server_error)
    model.set_response(
        "t", lambda call: build_tool_call("send") if "Item 1." in call.text else BlockedResponse()
    )
    agent = await start_agent()
    batch_id = await agent.submit_batch(2)
    await agent.wait_for_batch(batch_id, lambda batch: "failed" in batch.counts)

    assert (await agent.services.batches.resume(batch_id)).skipped_count == 1


async def start_reporting_batch(start, model, first_response):
    """Start a batch, and return once its report's model call is in flight.

    `first_response` is the model's response to one of the two items.
    """
    hold = BlockedResponse("Overall.")
    model.queue_responses("t", first_response)
    model.set_response("synthesis", lambda call: hold if REPORT_REQUEST in call.text else "Fine.")
    agent = await start()
    batch_id = await agent.submit_batch(2, report=REPORT_REQUEST)
    await wait_until_async(lambda: hold.blocked_count)
    return agent, await agent.services.batches.get(batch_id), hold


@pytest.mark.parametrize("action", ["batch retry", "batch resume", "session resume"])
async def test_reopening_an_item_cancels_the_running_report(start_agent, model, action):
    agent, batch, hold = await start_reporting_batch(start_agent, model, HttpErrorReply(402))
    [failed_item] = [item for item in await agent.fetch_batch_results(batch.batch_id) if item.error]
    item_hold = model.set_response("t", BlockedResponse())
    match action:
        case "batch retry":
            await agent.services.batches.retry(batch.batch_id)
        case "batch resume":
            await agent.services.batches.resume(batch.batch_id)
        case "session resume":
            await agent.services.sessions.resume(failed_item.session_id)

    await agent.wait_for_session_state(
        batch.report.session_id, lambda session: session.status == "cancelled"
    )
    item_hold.release(), hold.release()
    finished_batch = await agent.wait_for_batch(batch.batch_id)
    assert (finished_batch.status, finished_batch.report.response) == ("completed", "Overall.")
    assert finished_batch.report.session_id != batch.report.session_id


async def test_a_retry_that_reopens_no_item_keeps_the_running_report(start_agent, model):
    agent, batch, hold = await start_reporting_batch(start_agent, model, "Done.")
    await agent.services.batches.retry(batch.batch_id)
    await agent.wait_for_batch(
        batch.batch_id, lambda current_batch: current_batch.status == "reporting"
    )
    hold.release()
    finished_batch = await agent.wait_for_batch(batch.batch_id)

    assert (finished_batch.status, finished_batch.report.session_id) == (
        "completed",
        batch.report.session_id,
    )
    assert hold.call_count == 1


@embedded_only
async def test_retry_replaces_a_cancelled_report(start_agent, model):
    agent, batch, hold = await start_reporting_batch(start_agent, model, "Done.")
    await agent.services.batches.cancel(batch.batch_id)
    assert (await agent.wait_for_batch(batch.batch_id)).report.status == "cancelled"
    hold.release()
    await agent.services.batches.retry(batch.batch_id)

    assert get_outcome(await agent.wait_for_batch(batch.batch_id)) == ("completed", None)
