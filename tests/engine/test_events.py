import asyncio
import json
from contextlib import aclosing
from unittest.mock import AsyncMock

from cortex_api.http import event_stream
from cortex_worker.models.events import ResultEvent
from cortex_worker.pubsub.base import INBOX_SIZE
from cortex_worker.sessions import event_stream as session_events
from cortex_worker.sessions.queries import events, sessions
from harness.model import HttpErrorReply, StreamedReply, build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only, fleet_only


async def test_events_are_delivered_once_and_in_order_live_or_replayed(start_agent, model):
    model.plan = [build_task("a", instruction="Call read."), build_task("b", "a")]
    agent = await start_agent()
    session_id = await agent.submit_session()
    live_events = [event for event in await agent.fetch_events(session_id) if event.id]

    assert [event.id for event in live_events] == list(range(1, len(live_events) + 1))
    assert [event.type for event in live_events if event.type != "status"] == [
        "session_start", "intent_classified", "task_blueprint", "task_start", "task_tool_call",
        "task_complete", "task_start", "task_complete", "result", "session_token_usage",
        "session_end",
    ]  # fmt: skip
    for last_event_id in (0, 5, len(live_events), len(live_events) + 9):
        assert await agent.fetch_events(session_id, last_event_id) == live_events[last_event_id:]


async def test_answer_streams_only_with_a_subscriber_and_restarts_after_an_interruption(
    start_agent, model
):
    agent = await start_agent()
    await agent.run_session()
    assert not model.get_calls("synthesis")[0].body.get("stream")

    hold = model.queue_responses("c", BlockedResponse())
    model.queue_responses("synthesis", StreamedReply([{"content": "Half of"}]), "All of it.")
    session_id = await agent.submit_session()
    text = ""
    async with aclosing(agent.services.sessions.events(session_id)) as events:
        async for event in events:
            if event.type == "task_start" and event.task_id == "c":
                hold.release()
            if event.type == "result" and event.partial:
                text = text[: event.offset] + event.content

    assert text == (await agent.wait_for_session(session_id)).response == "All of it."


async def test_slow_listener_receives_every_event(start_agent, model):
    model.plan = [build_task(f"t{index}") for index in range(INBOX_SIZE // 2 + 10)]
    hold = model.queue_responses("planner", BlockedResponse({"tasks": model.plan}))
    agent = await start_agent(agent={"concurrency": {"max_tasks_per_session": 200}})
    session_id = await agent.submit_session()
    async with aclosing(agent.services.sessions.events(session_id)) as events:
        await anext(events)
        hold.release()
        session = await agent.wait_for_session(session_id)
        remaining_event_ids = [event.id async for event in events if event.id]

    assert remaining_event_ids == list(range(2, session.last_event_id + 1))


@fleet_only
async def test_events_are_published_and_listeners_share_one_connection(start_agent, model, redis):
    hold = model.queue_responses("planner", BlockedResponse({"tasks": model.plan}))
    agent = await start_agent()
    session_id = await agent.submit_session()
    listeners = [asyncio.create_task(agent.fetch_events(session_id)) for _ in range(20)]
    channel = f"cortex:events:{session_id}"
    await wait_until_async(lambda: redis.client.pubsub_numsub(channel) == [(channel, 1)])
    with redis.client.pubsub() as pubsub:
        pubsub.subscribe(channel)
        assert pubsub.get_message(timeout=10)["type"] == "subscribe"
        hold.release()
        end_events = [events[-1] for events in await asyncio.gather(*listeners)]
        published_events = []
        while not published_events or published_events[-1]["type"] != "session_end":
            message = await asyncio.to_thread(pubsub.get_message, timeout=10)
            published_events.append(json.loads(message["data"]))

    assert {end_event.id for end_event in end_events} == {published_events[-1]["id"]}
    await wait_until_async(lambda: not redis.client.pubsub_channels("cortex:e*"))


async def test_listeners_share_queries_and_recover_events_lost_by_pubsub(
    start_agent, model, monkeypatch
):
    hold = model.set_response("planner", BlockedResponse({"tasks": model.plan}))
    agent = await start_agent()
    monkeypatch.setattr(agent.engine.pubsub, "publish", lambda _: None)
    monkeypatch.setattr(session_events, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(
        sessions, "fetch_snapshot", snapshot_query := AsyncMock(wraps=sessions.fetch_snapshot)
    )
    poll_query = AsyncMock(wraps=events.fetch_unfinished_event_counts)
    monkeypatch.setattr(events, "fetch_unfinished_event_counts", poll_query)
    session_ids = [await agent.submit_session(), await agent.submit_session()]
    await wait_until_async(lambda: hold.blocked_count == 2)
    listeners = asyncio.gather(
        *(agent.fetch_events(session_id) for session_id in session_ids * 100)
    )
    waiter = asyncio.create_task(agent.wait_for_session(session_ids[0]))
    await wait_until_async(lambda: poll_query.await_count >= 5)
    assert snapshot_query.await_count < 10

    hold.release()
    last_event_id = (await waiter).last_event_id
    assert {
        tuple(event.id for event in received_events if event.id)
        for received_events in await listeners
    } == {tuple(range(1, last_event_id + 1))}
    assert snapshot_query.await_count < 100


async def test_idle_stream_sends_pings_and_closes_on_client_disconnect(monkeypatch):
    monkeypatch.setattr(event_stream, "PING_SECONDS", 0.01)
    bodies, closed_event = [], asyncio.Event()

    async def generate_no_events():
        try:
            yield await asyncio.Future()
        finally:
            closed_event.set()

    async def send_message(message):
        bodies.append(message.get("body"))

    async def receive_message():
        await wait_until_async(lambda: bodies.count(b": ping\n\n") > 1)
        return {"type": "http.disconnect"}

    await event_stream.EventStream(generate_no_events())(
        {"type": "http"}, receive_message, send_message
    )
    assert closed_event.is_set()


@embedded_only
async def test_partial_status_appears_in_the_result_event_and_thread_history(start_agent, model):
    model.queue_responses("b", HttpErrorReply(400))
    agent = await start_agent()
    first_session = await agent.run_session(tasks=[build_task("a"), build_task("b")], thread_id="t")
    await agent.run_session(tasks=[build_task("a")], thread_id="t")
    *_, result = (
        event
        for event in await agent.fetch_events(first_session.session_id)
        if event.type == "result"
    )

    assert (result.content, result.status) == ("The answer.", "partial")
    assert "only partial.]\nThe answer." in model.get_calls("synthesis")[-1].text


@embedded_only
async def test_streamed_text_published_just_after_a_wakeup_is_delivered(start_agent):
    agent = await start_agent(workers=0)
    session_id, pubsub = await agent.submit_session(), agent.engine.pubsub
    async with aclosing(agent.services.sessions.events(session_id)) as events:
        await anext(events)
        pubsub._deliver_event(pubsub.get_channel("events", session_id), None)
        pubsub.publish([ResultEvent(session_id=session_id, content="Once", partial=True, offset=0)])
        assert (await asyncio.wait_for(anext(events), 30)).content == "Once"
