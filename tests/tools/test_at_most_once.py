"""A non-idempotent tool is sent again only if the first request provably did not run it."""

import asyncio

import pytest
from aiohttp import web

from cortex_worker.base.errors import CortexError, Outage
from cortex_worker.tools.spec import UnansweredCall
from harness.model import ScriptedReply, build_task, build_tool_call
from harness.waiting import wait_until_async
from tests.conftest import embedded_only

TOOL_ERROR = {"content": [{"type": "text", "text": "Upstream timeout."}], "isError": True}


def build_rpc_error(code, status=200):
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": "Failed."}}
    return web.json_response(body, status=status)


def build_interrupted_stream(retry_ms=1):
    body = f"id: 1\nretry: {retry_ms}\ndata:\n\n"
    return web.Response(text=body, content_type="text/event-stream")


@embedded_only
@pytest.mark.parametrize("status", [202, 303, 400, 408, 429, 500, 502, 503])
async def test_http_error_fails_the_task_with_an_unknown_outcome(start_agent, model, tools, status):
    tools.set_response("send", lambda _: web.Response(status=status, headers={"Location": "/done"}))
    model.queue_responses("a", build_tool_call("send"), build_tool_call("send"))
    session = await (await start_agent()).run_session(tasks=[build_task("a")])

    assert (session.tasks[0].error.code, len(tools.calls)) == ("tool_outcome_unknown", 1)


@pytest.mark.parametrize(
    "build_response",
    [
        lambda: web.Response(text="<p>Done</p>", content_type="text/html"),
        lambda: build_rpc_error(-32001),
        lambda: build_rpc_error(-32000),
        lambda: build_rpc_error(-32603, status=400),
    ],
    ids=["html", "gateway_timeout", "gateway_disconnect", "internal_error_with_400"],
)
async def test_missing_reply_is_not_reported_as_a_tool_error(open_pool, tools, build_response):
    tools.queue_responses("send", build_response())
    with pytest.raises(UnansweredCall):
        await (await open_pool(tools.config)).call_tool_by_name("send")
    assert len(tools.calls) == 1


@pytest.mark.parametrize(("code", "status"), [(-32602, 200), (-32602, 400), (-32603, 200)])
async def test_error_reply_of_the_server_is_a_tool_error(open_pool, tools, code, status):
    tools.queue_responses("send", build_rpc_error(code, status))
    result = await (await open_pool(tools.config)).call_tool_by_name("send")

    assert (result.is_error, result.text, len(tools.calls)) == (True, "Failed.", 1)


@pytest.mark.parametrize("status", [400, 401, 404, 503])
async def test_failed_stream_resumption_is_not_proof_of_non_delivery(open_pool, tools, status):
    async def fail_resumption(request):
        return web.Response(status=status) if "Last-Event-ID" in request.headers else None

    tools.intercept = fail_resumption
    tools.queue_responses("send", build_interrupted_stream())
    with pytest.raises(UnansweredCall):
        await (await open_pool(tools.config)).call_tool_by_name("send")
    assert len(tools.calls) == 1


async def test_refused_connection_after_delivery_is_not_proof_of_non_delivery(open_pool, tools):
    pool = await open_pool(tools.config)
    tools.queue_responses("send", build_interrupted_stream(retry_ms=500))
    call = asyncio.create_task(pool.call_tool_by_name("send"))
    connection = await wait_until_async(lambda: pool._servers["kit"]._connection)
    await wait_until_async(
        lambda: tools.calls and any(exchange.was_accepted for exchange in connection._exchanges)
    )
    tools.server.stop()
    with pytest.raises(UnansweredCall):
        await call
    tools.server.start()


async def test_session_that_expires_after_the_ping_is_reopened(open_pool, tools):
    async def expire_first_session(request):
        if "tools/call" in await request.text() and not expired_sessions:
            expired_sessions.extend(tools.sessions)
            tools.sessions.clear()

    expired_sessions, tools.intercept = [], expire_first_session

    assert not (await (await open_pool(tools.config)).call_tool_by_name("send")).is_error
    assert (len(expired_sessions), len(tools.calls)) == (1, 1)


@pytest.mark.parametrize("everything_server", ["streamableHttp"], indirect=True)
async def test_call_succeeds_after_a_restarted_server_returns_400_for_the_old_session(
    open_pool, everything_server
):
    pool = await open_pool(everything_server.config)
    [tool] = (
        candidate
        for candidate in await pool.list_tools(["kit"])
        if "simulated-logging" in candidate.name
    )
    everything_server.stop()
    await asyncio.to_thread(everything_server.start)

    assert not tool.is_repeatable and not (await pool.call_tool_by_name(tool.name)).is_error


@pytest.mark.parametrize("status", [429, 502, 503, 504])
async def test_outage_detected_by_the_ping_sends_no_call(open_pool, tools, status):
    async def fail_request(request):
        return web.Response(status=status)

    pool = await open_pool(tools.config)
    await pool.list_tool_names()
    tools.intercept = fail_request
    with pytest.raises(Outage):
        await pool.call_tool_by_name("send")


@pytest.mark.parametrize("status", [400, 403, 500])
async def test_server_that_rejects_ping_is_still_called(open_pool, tools, status):
    async def reject_ping(request):
        return web.Response(status=status) if '"ping"' in await request.text() else None

    tools.intercept = reject_ping

    assert (
        not (await (await open_pool(tools.config)).call_tool_by_name("send")).is_error
        and len(tools.calls) == 1
    )


async def test_rejected_credentials_are_not_an_unknown_outcome(open_pool, tools):
    tools.queue_responses("send", web.Response(status=401))
    with pytest.raises(CortexError) as raised:
        await (await open_pool(tools.config)).call_tool_by_name("send")
    assert raised.value.code == "tool_server_refused"


async def test_idempotent_tool_keeps_its_retries(open_pool, tools):
    pool = await open_pool(tools.config | {"idempotent_tools": ["send"]})
    tools.queue_responses("send", web.Response(status=503), web.Response(status=400))
    with pytest.raises(Outage):
        await pool.call_tool_by_name("send")

    assert not (await pool.call_tool_by_name("send")).is_error and len(tools.calls) == 3


@embedded_only
async def test_model_cannot_repeat_a_failed_call_until_another_succeeds(start_agent, model, tools):
    tools.set_response("send", TOOL_ERROR)
    tools.queue_responses("read", TOOL_ERROR)
    model.queue_responses(
        "a",
        build_tool_call("send", key="1", note="x"),
        build_tool_call("send", note="x", key="1"),
        build_tool_call("send", key="2"),
        build_tool_call("read"),
        ScriptedReply(calls=[("read", {}), ("send", {"key": "2"})]),
        build_tool_call("send", key="2"),
    )
    await (await start_agent()).run_session(tasks=[build_task("a")])
    results = model.get_calls("a")[-1].results

    assert [index for index, text in enumerate(results) if "was not sent" in text] == [1, 5]
    assert [call.arguments["key"] for call in tools.get_calls("send")] == ["1", "2", "2"]
