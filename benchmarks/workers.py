"""Measures throughput of 1, 2 and 4 workers of 25 slots on the reference job, at 1 s per call."""

import json
import time

from benchmarks import REFERENCE_PLAN
from harness.deployment import LocalDeployment
from harness.waiting import wait_until

SLOTS_PER_WORKER, CALLS_PER_SESSION, SAMPLE_SECONDS = 25, 13, 20


def count_answered_calls(deployment, since=0, before=float("inf")):
    return sum(since <= (call.answered_at or -1) < before for call in list(deployment.model.calls))


def measure_calls_per_second(deployment, worker_count):
    """Count model calls, because sessions finish in bursts. The first 4 s fill the slots."""
    start_time = time.time() + 4
    time.sleep(4 + SAMPLE_SECONDS)
    assert len(deployment.api.get_json("/workers")["data"]) == worker_count
    return (
        count_answered_calls(deployment, start_time, start_time + SAMPLE_SECONDS) / SAMPLE_SECONDS
    )


with LocalDeployment() as deployment:
    deployment.model.plan, deployment.model.latency = REFERENCE_PLAN, lambda: 1
    batch = deployment.api.post("/batches", json={"items": [{"request": "Report."}] * 1000}).json()
    rates = {}
    for worker_count in (1, 2, 4):
        for _ in range(worker_count - max(rates, default=0)):
            deployment.fleet.add_worker("--concurrency", SLOTS_PER_WORKER)
        wait_until(lambda: count_answered_calls(deployment))
        rates[worker_count] = rate = measure_calls_per_second(deployment, worker_count)
        counts = deployment.api.get_json(f"/batches/{batch['batch_id']}")["counts"]
        assert {name for name, count in counts.items() if count} == {
            "queued",
            "running",
            "completed",
        }
        results = {
            "workers": worker_count,
            "calls_per_s": round(rate, 1),
            "sessions_per_s": round(rate / CALLS_PER_SESSION, 2),
            "slots_in_a_call": round(rate / (worker_count * SLOTS_PER_WORKER), 2),
            "times_one_worker": round(rate / rates[1], 2),
        }
        print(json.dumps(results), flush=True)
