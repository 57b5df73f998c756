"""Measures the seconds from kill -9 to another worker's retry, and from a cancel to the abort."""

import json
import random
import time

from harness.deployment import LocalDeployment
from harness.model import build_task
from harness.waiting import wait_until
from harness.web import BlockedResponse

TRIAL_COUNT = 10


def submit_blocked_session(deployment):
    hold = deployment.model.set_response("a", BlockedResponse())
    session_id = deployment.api.submit_session(plan={"tasks": [build_task("a")]})
    wait_until(lambda: hold.blocked_count)
    return session_id, hold


def run_trial(deployment, worker_to_kill):
    session_id, hold = submit_blocked_session(deployment)
    replacement_worker = deployment.fleet.add_worker()
    time.sleep(random.random())  # A random time between two heartbeats.
    killed_at = time.monotonic()
    worker_to_kill.kill_group()
    wait_until(lambda: hold.call_count == 2)
    takeover_seconds = time.monotonic() - killed_at
    time.sleep(random.random())
    cancelled_at = time.monotonic()
    deployment.api.post(f"/sessions/{session_id}/cancel").raise_for_status()
    wait_until(lambda: not hold.blocked_count)
    return replacement_worker, takeover_seconds, time.monotonic() - cancelled_at


with LocalDeployment() as deployment:
    worker, results = deployment.fleet.add_worker(), {"takeover": [], "cancel": []}
    for _ in range(TRIAL_COUNT):
        worker, *durations = run_trial(deployment, worker)
        for series, value in zip(results.values(), durations, strict=True):
            series.append(round(value, 2))
print(json.dumps({name: sorted(series) for name, series in results.items()}))
