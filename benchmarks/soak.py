"""Runs 10,000 sessions on one worker, each with an SSE listener so that its answer is streamed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness.deployment import LocalDeployment
from harness.model import build_task

ROUND_COUNT, SESSIONS_PER_ROUND = 10, 1000

with LocalDeployment() as deployment, ThreadPoolExecutor(20) as pool:

    def run_session(_):
        *_, last_event = deployment.api.stream_events(deployment.api.submit_session())
        assert last_event["status"] == "completed", last_event

    deployment.model.plan = [
        build_task("a", instruction="Call read."),
        build_task("b"),
        build_task("c", "a", "b"),
    ]
    processes = {"worker": deployment.fleet.add_worker(), "api": deployment.fleet.api_process}
    redis, started_at = deployment.redis.client, time.monotonic()
    for round_number in range(1, ROUND_COUNT + 1):
        list(pool.map(run_session, range(SESSIONS_PER_ROUND)))
        deployment.model.calls.clear()
        results = {
            "sessions": round_number * SESSIONS_PER_ROUND,
            "at": round(time.monotonic() - started_at),
        }
        for name, process in processes.items():
            results[f"{name}_mib"] = psutil.Process(process.pid).memory_info().rss // 2**20
            results[f"{name}_descriptors"] = psutil.Process(process.pid).num_fds()
        results |= {"redis_keys": redis.dbsize(), "subscriptions": len(redis.pubsub_channels())}
        print(json.dumps(results), flush=True)
