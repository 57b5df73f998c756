"""Measures 1,000 SSE listeners on one API process: on one shared session, then on one each.

An event's delay is the time from its timestamp, which is taken before the event is stored, to its
arrival at a listener.
"""

import asyncio
import json
import random
import re
import statistics
import time
from datetime import datetime

import uvloop

from harness.deployment import LocalDeployment
from harness.fleet import API_TOKEN
from harness.model import build_task
from harness.servers import execute_sql, get_cpu_seconds
from harness.waiting import wait_until_async

LISTENER_COUNT, IDLE_SECONDS, BUSY_SECONDS = 1000, 6, 10
CHAINED_TASKS = [
    build_task("t0"),
    *(build_task(f"t{index + 1}", f"t{index}") for index in range(9)),
]


class Listener(asyncio.Protocol):
    """Records each chunk and its arrival time unparsed, to leave the CPU to the server."""

    def __init__(self):
        self.chunks = []

    def data_received(self, data):
        self.chunks.append((time.time(), data))

    def parse_events(self):
        remainder = b""
        for received_at, data in self.chunks:
            complete_lines, _, remainder = (remainder + data).rpartition(b"\n")
            yield from (
                (received_at, json.loads(payload))
                for payload in re.findall(rb"data: (.*)", complete_lines)
            )


async def connect_listener(deployment, session_id):
    loop = asyncio.get_running_loop()
    socket, listener = await loop.create_connection(Listener, "127.0.0.1", deployment.fleet.port)
    headers = f"Host: cortex\r\nAuthorization: Bearer {API_TOKEN}\r\n"
    socket.write(f"GET /v1/sessions/{session_id}/events HTTP/1.1\r\n{headers}\r\n".encode())
    return socket, listener


async def measure_idle_cpu(deployment):
    """Return the idle CPU usage of the API and PostgreSQL, in ms per second."""
    processes = {"api": deployment.fleet.api_process, "postgres": deployment.postgres.process}
    cpu_before = {name: get_cpu_seconds([process]) for name, process in processes.items()}
    await asyncio.sleep(IDLE_SECONDS)
    return {
        name: round(1000 * (get_cpu_seconds([process]) - cpu_before[name]) / IDLE_SECONDS)
        for name, process in processes.items()
    }


async def measure_listeners(deployment, session_count, latency):
    """Start the worker only after every listener has connected, so that no session runs earlier."""
    session_ids = [
        deployment.api.submit_session(plan={"tasks": CHAINED_TASKS}) for _ in range(session_count)
    ]
    results = {"sessions": session_count, "idle_cpu_without": await measure_idle_cpu(deployment)}
    started_at = time.time()
    connections = await asyncio.gather(
        *(
            connect_listener(deployment, session_ids[index % session_count])
            for index in range(LISTENER_COUNT)
        )
    )
    await wait_until_async(lambda: all(any(listener.parse_events()) for _, listener in connections))
    results["all_connected_s"] = round(time.time() - started_at, 1)
    results["idle_cpu"] = await measure_idle_cpu(deployment)
    results["redis_connections"] = len(deployment.redis.client.client_list("pubsub"))

    deployment.model.latency = latency
    deployment.fleet.add_worker("--concurrency", 2 * LISTENER_COUNT)
    await wait_until_async(
        lambda: len({call.session for call in deployment.model.calls}) == session_count, 100
    )
    # Exclude the burst of 1,000 starting sessions, which measures the worker.
    measured_since = time.time()
    cpu_before = get_cpu_seconds([deployment.fleet.api_process])
    await asyncio.sleep(BUSY_SECONDS)
    results["busy_api_cpu"] = round(
        1000 * (get_cpu_seconds([deployment.fleet.api_process]) - cpu_before) / BUSY_SECONDS
    )
    stored_event_counts = dict(
        execute_sql(deployment.database_url, "SELECT id, event_count FROM sessions")
    )
    # Wait for polling to deliver any events that Redis did not.
    await asyncio.sleep(2.5)

    delays = []
    for index, (socket, listener) in enumerate(connections):
        socket.close()
        events = list(listener.parse_events())
        event_ids = [event["id"] for _, event in events if "id" in event]
        assert event_ids == list(
            range(
                1, max(len(event_ids), stored_event_counts[session_ids[index % session_count]]) + 1
            )
        )
        event_times = (
            (received_at, datetime.fromisoformat(event["timestamp"]).timestamp())
            for received_at, event in events
        )
        delays += (
            1000 * (received_at - created_at)
            for received_at, created_at in event_times
            if created_at > measured_since
        )
    percentiles = statistics.quantiles(delays, n=100)
    return results | {
        "events": len(delays),
        "p50_ms": round(percentiles[49]),
        "p99_ms": round(percentiles[98]),
    }


for session_count, latency in ((1, lambda: 0.5), (LISTENER_COUNT, lambda: random.uniform(0, 30))):
    with LocalDeployment() as deployment:
        print(
            json.dumps(uvloop.run(measure_listeners(deployment, session_count, latency))),
            flush=True,
        )
