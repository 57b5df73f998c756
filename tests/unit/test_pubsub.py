"""Redis pub/sub, on fakeredis. Each instance represents one process."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import pytest
from cryptography.fernet import Fernet

from cortex_worker.base.errors import Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.models.events import ResultEvent, SessionEndEvent
from cortex_worker.pubsub.base import INBOX_SIZE
from cortex_worker.pubsub.redis import EventCipher
from harness.waiting import wait_until_async

OLD_KEY, NEW_KEY = (Fernet.generate_key().decode() for _ in range(2))


def build_event(content="text", session_id="s", event_id=None):
    return ResultEvent(session_id=session_id, content=content, id=event_id)


def build_events(count):
    return [build_event(event_id=index) for index in range(count)]


def build_keys(*keys):
    cipher = Cipher(keys)
    return EventCipher(cipher.encrypt, cipher.decrypt) if keys else None


async def receive_events(inbox, count=1):
    """Return at least `count` items. None is the marker for possibly missed events."""
    events = []
    async with asyncio.timeout(10):
        while len(events) < count:
            events += await inbox.take_all()
    return events


@asynccontextmanager
async def open_subscription(pubsub, topic="events", session_id="s"):
    """Yield the first inbox of a channel, after Redis has confirmed the subscription."""
    async with pubsub.subscribe(topic, session_id) as inbox:
        assert await receive_events(inbox) == [None]
        yield inbox


def subscribe_directly(fake_redis):
    """Return a redis-py subscription to the events of session `s`."""
    subscriber = fake_redis.client.pubsub()
    subscriber.subscribe("test:events:s")
    assert subscriber.get_message()["type"] == "subscribe"
    return subscriber


async def test_event_is_delivered_to_every_listener_in_every_process(open_pubsub):
    publisher, subscriber, event = await open_pubsub(), await open_pubsub(), build_event()
    async with (
        open_subscription(publisher) as local_inbox,
        open_subscription(subscriber) as first_inbox,
        subscriber.subscribe("events", "s") as second_inbox,
    ):
        publisher.publish([None, event])

        for inbox in (local_inbox, first_inbox, second_inbox):
            assert await receive_events(inbox) == [event]


async def test_events_of_other_sessions_and_prefixes_are_not_delivered(open_pubsub):
    pubsub, other_deployment, event = (
        await open_pubsub(),
        await open_pubsub(prefix="other"),
        build_event(),
    )
    async with open_subscription(pubsub) as inbox:
        assert not await other_deployment.publish_and_check_listeners(build_event("other prefix"))
        pubsub.publish([build_event(session_id="other"), event])

        assert await receive_events(inbox) == [event]


async def test_ends_topic_carries_only_session_end(open_pubsub):
    pubsub = await open_pubsub()
    progress, end = build_event(), SessionEndEvent(session_id="s", status="completed")
    async with (
        open_subscription(pubsub) as events_inbox,
        open_subscription(pubsub, "ends") as ends_inbox,
    ):
        pubsub.publish([progress, end])

        assert await receive_events(events_inbox, 2) == [progress, end]
        assert await receive_events(ends_inbox) == [end]


async def test_order_is_preserved_within_and_between_pipelines(open_pubsub):
    publisher, events = await open_pubsub(), build_events(60)
    async with open_subscription(await open_pubsub()) as inbox:
        for offset in range(0, len(events), 10):
            publisher.publish(events[offset : offset + 9])
            assert await publisher.publish_and_check_listeners(events[offset + 9])

        assert await receive_events(inbox, len(events)) == events


async def test_close_flushes_buffered_events(fake_redis):
    subscriber, event = subscribe_directly(fake_redis), build_event()

    async with fake_redis.open_pubsub() as publisher:
        publisher.publish([event])

    assert ResultEvent.model_validate_json(subscriber.get_message()["data"]) == event


async def test_channel_is_unsubscribed_when_its_last_listener_exits(open_pubsub, fake_redis):
    pubsub = await open_pubsub()
    async with open_subscription(pubsub, session_id="other"):
        async with open_subscription(pubsub) as inbox:
            async with pubsub.subscribe("events", "s"):
                pass
            assert await pubsub.publish_and_check_listeners(event := build_event())
            assert await receive_events(inbox) == [event]

        await wait_until_async(
            lambda: fake_redis.client.pubsub_channels() == ["test:events:other"], 10
        )
        assert not await pubsub.publish_and_check_listeners(build_event())


async def test_cancelled_listener_is_unsubscribed(open_pubsub, fake_redis):
    pubsub = await open_pubsub()

    async def listen_forever():
        async with pubsub.subscribe("events", "s"):
            await asyncio.Event().wait()

    listener = asyncio.create_task(listen_forever())
    await wait_until_async(lambda: fake_redis.client.pubsub_channels(), 10)
    listener.cancel()

    await wait_until_async(lambda: not fake_redis.client.pubsub_channels(), 10)
    assert listener.cancelled()


async def test_close_leaves_no_background_task(fake_redis):
    initial_tasks = asyncio.all_tasks()
    async with fake_redis.open_pubsub() as pubsub, open_subscription(pubsub):
        pubsub.publish([build_event()])

    assert asyncio.all_tasks() == initial_tasks


async def test_slow_listener_drops_its_oldest_events_and_blocks_no_other_listener(open_pubsub):
    pubsub, events = await open_pubsub(), build_events(INBOX_SIZE + 10)
    async with (
        open_subscription(pubsub) as fast_inbox,
        pubsub.subscribe("events", "s") as slow_inbox,
    ):
        for chunk in (events[:INBOX_SIZE], events[INBOX_SIZE:]):
            pubsub.publish(chunk)
            assert await receive_events(fast_inbox, len(chunk)) == chunk

        assert await receive_events(slow_inbox) == events[10:]


async def test_encrypted_message_exposes_only_the_envelope(open_pubsub, fake_redis):
    publisher, subscriber = (
        await open_pubsub(keys=build_keys(NEW_KEY)),
        subscribe_directly(fake_redis),
    )

    assert await publisher.publish_and_check_listeners(build_event("private content", event_id=1))

    payload = subscriber.get_message()["data"]
    assert "private content" not in payload
    assert json.loads(payload).keys() == {"sealed", "id", "type", "session_id", "timestamp"}


@pytest.mark.parametrize(
    ("publisher_keys", "subscriber_keys", "is_readable"),
    [
        pytest.param([NEW_KEY], [NEW_KEY], True, id="same key"),
        pytest.param([OLD_KEY], [NEW_KEY, OLD_KEY], True, id="rotated key"),
        pytest.param([], [NEW_KEY], True, id="plaintext"),
        pytest.param([NEW_KEY], [OLD_KEY], False, id="wrong key"),
        pytest.param([NEW_KEY], [], False, id="no key"),
    ],
)
async def test_listener_decrypts_an_event_or_reports_it_as_missed(
    open_pubsub, publisher_keys, subscriber_keys, is_readable
):
    publisher, event = await open_pubsub(keys=build_keys(*publisher_keys)), build_event()
    async with open_subscription(await open_pubsub(keys=build_keys(*subscriber_keys))) as inbox:
        publisher.publish([event])

        assert await receive_events(inbox) == [event if is_readable else None]


@pytest.mark.parametrize("payload", ['{"type": "from_a_newer_release"}', "not JSON"])
async def test_unparsable_message_is_reported_as_missed(open_pubsub, fake_redis, payload):
    pubsub, event = await open_pubsub(), build_event()
    async with open_subscription(pubsub) as inbox:
        fake_redis.client.publish("test:events:s", payload)
        pubsub.publish([event])

        assert await receive_events(inbox, 2) == [None, event]


async def test_events_are_dropped_without_an_error_during_an_outage(open_pubsub, fake_redis):
    publisher, subscriber = await open_pubsub(), subscribe_directly(fake_redis)
    fake_redis.connected = False
    async with fake_redis.open_pubsub() as closing_publisher:  # Closing would raise a flush error.
        closing_publisher.publish([build_event("dropped")])
    assert not await publisher.publish_and_check_listeners(build_event("dropped"))

    fake_redis.connected = True
    assert await publisher.publish_and_check_listeners(event := build_event())
    assert ResultEvent.model_validate_json(subscriber.get_message()["data"]) == event


async def test_listener_resubscribes_after_an_outage(open_pubsub, fake_redis, clock, caplog):
    caplog.set_level(logging.DEBUG, "cortex_worker.pubsub.redis")
    pubsub, event = await open_pubsub(), build_event()
    async with open_subscription(pubsub) as inbox:
        fake_redis.connected = False
        clock.advance(60)  # fakeredis reports the disconnection only after the read's timeout.
        await wait_until_async(lambda: caplog.records, 10)

        async with pubsub.subscribe("events", "new") as new_inbox:
            fake_redis.connected = True
            clock.advance(1)  # The reconnection delay.
            assert await receive_events(inbox) == await receive_events(new_inbox) == [None]

        pubsub.publish([event])
        assert await receive_events(inbox) == [event]


async def test_eviction_policy_raises_unavailable_during_an_outage(open_pubsub, fake_redis):
    fake_redis.connected = False

    with pytest.raises(Unavailable):
        await (await open_pubsub()).fetch_eviction_policy()
