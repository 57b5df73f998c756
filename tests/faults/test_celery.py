"""The Celery behaviour that Cortex Worker relies on, and the behaviour that it overrides."""

import asyncio
import base64
import json
import threading

import celery
from celery._state import task_join_will_block

from harness.model import build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only, fleet_only


@fleet_only
async def test_a_wave_is_a_chord_whose_messages_hold_only_ids(start_agent, redis):
    agent = await start_agent(workers=0, work={"queue": "unserved"})
    await agent.add_worker(queues=["default"])
    session_id = await agent.submit_session(
        "PRIVATE", [build_task("a", instruction="PRIVATE"), build_task("b")]
    )
    await wait_until_async(lambda: redis.client.llen("cortex:unserved") == 2)
    messages = [
        json.loads(raw_message) for raw_message in redis.client.lrange("cortex:unserved", 0, -1)
    ]
    bodies = [json.loads(base64.b64decode(message["body"])) for message in messages]

    assert len({message["headers"]["group"] for message in messages}) == 1
    assert sorted(args for args, _, _ in bodies) == [[session_id, "a"], [session_id, "b"]]
    assert {embedded["chord"]["task"] for _, _, embedded in bodies} == {"cortex.synthesise"}
    assert "PRIVATE" not in repr((messages, bodies))


@fleet_only
async def test_chords_leave_no_subscription_and_no_key_without_a_ttl(start_agent, redis):
    agent = await start_agent()
    await asyncio.gather(*(agent.run_session() for _ in range(5)))
    keys = redis.client.keys()

    assert not redis.client.pubsub_channels("*celery-task-meta*")
    assert all(key.startswith("cortex:") and "task-meta" not in key for key in keys)
    assert all(redis.client.ttl(key) > 0 for key in keys if "_kombu.binding" not in key)


@fleet_only
async def test_monitors_receive_every_task_event_and_can_inspect_a_worker(
    start_agent, model, redis
):
    agent = await start_agent()
    app, events = agent.engine.broker.app, []

    def capture_events():
        receiver.capture(wakeup=False)

    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        thread = threading.Thread(target=capture_events, daemon=True)
        thread.start()
        await wait_until_async(lambda: events)
        hold = model.queue_responses("c", BlockedResponse())
        session_id = await agent.submit_session()
        await wait_until_async(lambda: hold.blocked_count)
        active_tasks = await asyncio.to_thread(app.control.inspect(timeout=20, limit=1).active)
        hold.release()
        await agent.wait_for_session(session_id)
        await wait_until_async(
            lambda: sum(event["type"] == "task-succeeded" for event in events) == 7
        )
        receiver.should_stop = True
        await asyncio.to_thread(thread.join)

    assert [session_id, "c"] in [
        celery_task["args"] for tasks in active_tasks.values() for celery_task in tasks
    ]
    assert {event["name"] for event in events if event["type"] == "task-received"} == {
        f"cortex.{name}" for name in ("plan", "execute", "advance", "synthesise", "validate")
    }


@embedded_only
async def test_embedded_engines_are_isolated_from_each_other_and_the_host_celery_app(
    start_agent, monkeypatch
):
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://127.0.0.1:1")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "redis://127.0.0.1:1")
    host_app = celery.Celery("host")
    agents = [await start_agent(), await start_agent()]
    sessions = await asyncio.gather(*(agent.run_session() for agent in agents))

    for agent, session in zip(agents, sessions, strict=True):
        assert {task_view.worker_id for task_view in session.tasks} == {agent.worker.id}
    assert celery.current_app.main == "host" and "cortex.plan" not in host_app.tasks
    assert not task_join_will_block()
