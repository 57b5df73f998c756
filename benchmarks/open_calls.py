"""Measures a worker's memory with 2,000 model calls in flight, directly and through litellm."""

import asyncio
import json
import resource

import psutil

from benchmarks import REFERENCE_PLAN
from harness.deployment import LocalDeployment
from harness.waiting import wait_until

CALL_COUNT, CALLS_PER_SESSION = 2000, 4


def get_memory_mib(process):
    return round(psutil.Process(process.pid).memory_full_info().pss / 2**20)


def measure_provider(provider):
    with LocalDeployment(llm_access={"default": {"provider": provider}}) as deployment:
        deployment.model.plan = REFERENCE_PLAN
        worker = deployment.fleet.add_worker("--concurrency", CALL_COUNT)
        assert (
            deployment.api.wait_for_session(deployment.api.submit_session())["status"]
            == "completed"
        )
        idle_mib = get_memory_mib(worker)
        deployment.model.calls.clear()
        deployment.model.set_response("task", lambda _: asyncio.Future())
        for _ in range(CALL_COUNT // CALLS_PER_SESSION):
            deployment.api.submit_session()
        wait_until(lambda: len(deployment.model.get_calls("task")) == CALL_COUNT, 100)
        return {"provider": provider, "idle_mib": idle_mib, "open_mib": get_memory_mib(worker)}


resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
for provider in ("local", "hosted_vllm"):
    print(json.dumps(measure_provider(provider)), flush=True)
