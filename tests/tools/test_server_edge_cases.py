import re

import pytest
from aiohttp import web

from cortex_worker.base.errors import Outage
from cortex_worker.tools.spec import UnansweredCall
from harness.model import ScriptedReply, build_task
from harness.tools import ScriptedToolServer, build_tool_definition
from harness.waiting import wait_until_async
from tests.conftest import embedded_only


@pytest.mark.parametrize("last_cursor", [None, "", "2", "0"], ids=repr)
async def test_all_pages_are_read_for_any_last_cursor(open_pool, tools, last_cursor):
    def build_page(cursor):
        page_index = int(cursor or 0)
        next_cursor = str(page_index + 1) if page_index < 2 else last_cursor
        return {"tools": [build_tool_definition(f"t{page_index}")]} | (
            {} if next_cursor is None else {"nextCursor": next_cursor}
        )

    tools.get_tools_page = build_page
    assert await (await open_pool(tools.config)).list_tool_names() == ["t0", "t1", "t2"]


@embedded_only
async def test_invalid_tool_names_are_sanitized_and_routed_to_their_server(
    start_agent, model, tools
):
    other_server, long_name = ScriptedToolServer(), "x" * 70
    names = ["read", "a.b", "a_b", "a b", f"1{long_name}", f"2{long_name}", "ask_user"]
    tools.tools = [build_tool_definition(name, schema={"type": "object"}) for name in names]
    model.queue_responses(
        "a", lambda call: ScriptedReply(calls=[(name, {}) for name in call.tools])
    )
    await (await start_agent(tool_servers={"other": other_server.config})).run_session(
        tasks=[build_task("a")]
    )
    other_server.server.close()

    offered_tools = model.get_calls("a")[0].tools
    assert all(re.fullmatch(r"[a-zA-Z_][\w-]{0,63}", name) for name in offered_tools)
    assert all("properties" in spec["parameters"] for spec in offered_tools.values())
    assert {"kit__read", "other__read", "a_b", "send"} <= set(offered_tools)
    assert sorted(call.name for call in tools.calls) == sorted(names)
    assert sorted(call.name for call in other_server.calls) == ["read", "send"]


async def test_empty_error_result_is_marked_in_the_event_and_the_prompt(start_agent, model, tools):
    tools.set_response("read", {"content": [], "isError": True})
    agent = await start_agent()
    session = await agent.run_session(tasks=[build_task("a", instruction="Call read.")])
    [event] = (
        event
        for event in await agent.fetch_events(session.session_id)
        if event.type == "task_tool_call"
    )

    assert event.is_error and model.get_calls("a")[1].results[0].startswith("Error: ")


async def test_results_with_nul_surrogates_or_only_structured_content_are_stored(
    start_agent, tools
):
    tools.queue_responses(
        "read", "nul \x00 and half an emoji \ud83d", {"content": [], "structuredContent": {"n": 1}}
    )
    agent = await start_agent(work={"tool": "read"})
    outputs = [
        (await agent.run_session(tasks=[build_task("a")])).node_outputs["a"] for _ in range(2)
    ]

    assert outputs == ["nul \x00 and half an emoji \ufffd", '{"n": 1}']


async def test_expired_session_is_reopened_for_a_non_idempotent_tool(open_pool, tools):
    pool = await open_pool(tools.config)
    await pool.call_tool_by_name("send")
    tools.sessions.clear()

    assert not (await pool.call_tool_by_name("send")).is_error
    assert len(tools.calls) == 2


async def test_call_with_a_lost_response_is_retried_only_if_idempotent(open_pool, tools):
    pool = await open_pool(tools.config | {"idempotent_tools": ["put*"]})
    tools.tools.append(build_tool_definition("put_row", read_only=False))
    for name in ("read", "put_row", "send"):
        tools.queue_responses(name, web.Response(status=504))

    assert (
        not (await pool.call_tool_by_name("read")).is_error
        and not (await pool.call_tool_by_name("put_row")).is_error
    )
    with pytest.raises(UnansweredCall):
        await pool.call_tool_by_name("send")
    assert len(tools.get_calls("send")) == 1


async def test_stopped_server_is_an_outage_and_not_an_unknown_outcome(open_pool, tools):
    pool = await open_pool(tools.config)
    await pool.list_tool_names()
    tools.server.stop()
    await pool.list_tool_names()
    with pytest.raises(Outage):
        await pool.call_tool_by_name("read")
    with pytest.raises(Outage):
        await pool.call_tool_by_name("send")
    tools.server.start()


@pytest.mark.parametrize("method", ["initialize", "tools/call"])
async def test_http_429_raises_outage_with_retry_after(open_pool, tools, method):
    async def reject_request(request):
        is_throttled = method in await request.text()
        return web.Response(status=429, headers={"Retry-After": "7"}) if is_throttled else None

    tools.intercept = reject_request
    with pytest.raises(Outage) as raised:
        await (await open_pool(tools.config)).call_tool_by_name("read")
    assert raised.value.retry_after == 7


@embedded_only
async def test_task_retries_during_a_server_outage_and_calls_the_tool_once(start_agent, tools):
    rejected_pings = []

    async def reject_request(request):
        if '"ping"' in await request.text() and len(rejected_pings) < 2:
            rejected_pings.append(1)
            return web.Response(status=503)
        return None

    tools.intercept = reject_request
    agent = await start_agent(work={"retry": {"max_attempts": 1}})
    session_id = await agent.submit_session(tasks=[build_task("a", instruction="Call send.")])
    await wait_until_async(lambda: rejected_pings)

    assert ((await agent.wait_for_session(session_id)).status, len(tools.calls)) == ("completed", 1)


async def test_empty_cursor_is_followed_in_the_latest_revision(open_pool, tools):
    async def handle_latest_revision(request):
        message = await request.json()
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        if message["method"] == "tools/list":
            is_first = "cursor" not in message["params"]
            result = (
                {"tools": [build_tool_definition("a")], "nextCursor": ""}
                if is_first
                else {"tools": [build_tool_definition("b")]}
            )
        result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    tools.intercept = handle_latest_revision
    assert await (await open_pool(tools.config)).list_tool_names() == ["a", "b"]
