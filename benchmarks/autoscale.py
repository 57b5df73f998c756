"""Applies the chart's KEDA rule to workers on this machine, under a batch of 2,000 sessions."""

import json
import math
import time
from collections import Counter

import httpx

from harness.chart import get_container, render_chart
from harness.deployment import LocalDeployment
from harness.model import build_task

SESSION_COUNT = 2000
manifests = render_chart(
    autoscaling={"mode": "keda", "pollingSeconds": 2, "cooldownSeconds": 10},
    workerDefaults={"concurrency": 100, "maxReplicas": 4},
)
rule = manifests["ScaledObject", "cortex-worker-default"]["spec"]
trigger = rule["triggers"][0]["metadata"]
command = get_container(manifests["Deployment", "cortex-worker-default"])["args"][
    :-4
]  # Without the probe options.


def compute_desired_replicas(demand):
    if demand <= float(trigger["activationTargetValue"]):
        return rule["minReplicaCount"]
    return min(math.ceil(demand / float(trigger["targetValue"])), rule["maxReplicaCount"])


with LocalDeployment() as deployment:
    deployment.model.plan, deployment.model.latency = [build_task("a"), build_task("b")], lambda: 2
    url = deployment.fleet.url + httpx.URL(trigger["url"]).raw_path.decode()
    workers, stopped_workers, recommendations, series, batch = [], [], [], [], None
    started_at = time.monotonic()
    while batch is None or workers or deployment.count_unfinished_sessions():
        if len(series) == 2:
            batch = deployment.api.post(
                "/batches", json={"items": [{"request": "Go."}] * SESSION_COUNT}
            ).json()
        demand, now = deployment.api.get(url).json()[trigger["valueLocation"]], time.monotonic()
        recommendations.append((now, compute_desired_replicas(demand)))
        # Like the HPA, use the highest recommendation within the stabilization window.
        replica_count = max(
            replicas
            for recommended_at, replicas in recommendations
            if recommended_at > now - rule["cooldownPeriod"]
        )
        workers += (
            deployment.fleet.spawn_process(*command) for _ in range(replica_count - len(workers))
        )
        while len(workers) > replica_count:
            stopped_workers.append(workers.pop())
            stopped_workers[-1].terminate()
        series.append((round(now - started_at), demand, replica_count))
        time.sleep(rule["pollingInterval"])
    call_counts = Counter((call.session, call.role, call.task) for call in deployment.model.calls)
    results = {
        "counts": deployment.api.get_json(f"/batches/{batch['batch_id']}")["counts"],
        "model_calls": call_counts.total(),
        "repeated": call_counts.total() - len(call_counts),
        "exits": [worker.wait(90) for worker in stopped_workers],
    }
print(
    json.dumps(
        results | dict(zip(("s", "demand", "workers"), zip(*series, strict=True), strict=True))
    )
)
