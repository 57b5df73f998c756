"""Measures batches of 1,000 and 100,000 items: submission, concurrent sessions and export."""

import json
import statistics
import time

import psutil

from benchmarks import REFERENCE_PLAN
from harness.deployment import LocalDeployment
from harness.fleet import API_TOKEN, CORTEX_EXECUTABLE, build_clean_environment
from harness.servers import ManagedProcess
from harness.waiting import wait_until

MEASURED_SESSION_COUNT, PROBE_COUNT = 600, 15


def measure_command(deployment, *arguments, **variables):
    """Run `cortex` with `arguments`, and return its duration in seconds and peak RSS in MiB."""
    started_at, environment = (
        time.monotonic(),
        build_clean_environment(**deployment.fleet.variables, **variables),
    )
    process = ManagedProcess(
        [CORTEX_EXECUTABLE, *arguments], cwd=deployment.directory, env=environment
    )
    process_info, peak_bytes = psutil.Process(process.pid), 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process_info.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0, arguments
    return {"s": round(time.monotonic() - started_at, 1), "mib": peak_bytes // 2**20}


def submit_batch(deployment, item_count):
    items = [
        {"custom_id": f"row-{index}", "request": f"Report on store {index}."}
        for index in range(item_count)
    ]
    started_at = time.monotonic()
    response = deployment.api.post(
        "/batches", json={"items": items, "user_id": "nightly"}
    ).raise_for_status()
    return response.json()["batch_id"], round(time.monotonic() - started_at, 1)


def measure_cpu_ms_per_session(deployment):
    """Track progress by model calls, because polling the batch would add to the CPU time."""
    deployment.model.calls.clear()
    wait_until(lambda: len(deployment.model.calls) > 13 * 100, 120)
    call_count_before, cpu_before = len(deployment.model.calls), deployment.get_total_cpu_seconds()
    wait_until(
        lambda: len(deployment.model.calls) > call_count_before + 13 * MEASURED_SESSION_COUNT, 300
    )
    return round(
        13_000
        * (deployment.get_total_cpu_seconds() - cpu_before)
        / (len(deployment.model.calls) - call_count_before),
        1,
    )


def measure_other_user_latency(deployment):
    """Return the median duration in seconds of another user's session during the batch.

    Each model call takes 0.2 s, so that the batch does not finish first. Without the batch, a
    session takes 1.2 s.
    """
    deployment.model.latency, durations = lambda: 0.2, []
    for _ in range(PROBE_COUNT):
        started_at = time.monotonic()
        assert (
            deployment.api.wait_for_session(deployment.api.submit_session(user_id="bob"))["status"]
            == "completed"
        )
        durations.append(time.monotonic() - started_at)
    deployment.model.latency = lambda: 0
    return round(statistics.median(durations), 2)


def measure_batch(item_count):
    with LocalDeployment() as deployment:
        deployment.model.plan = REFERENCE_PLAN
        batch_id, submit_seconds = submit_batch(deployment, item_count)
        results = {"items": item_count, "http_accept_s": submit_seconds}
        worker = deployment.fleet.add_worker("--concurrency", "20")
        results |= {
            "anothers_wait_s": measure_other_user_latency(deployment),
            "cpu_ms_per_session": measure_cpu_ms_per_session(deployment),
        }
        worker.kill_group()
        api = psutil.Process(deployment.fleet.api_process.pid)
        rss_before, remote_variables = (
            api.memory_info().rss,
            {"CORTEX_API_URL": deployment.fleet.url, "CORTEX_API_TOKEN": API_TOKEN},
        )
        results["results_over_http"] = measure_command(
            deployment, "batch", "results", batch_id, "-o", "out.csv", **remote_variables
        )
        results["api_growth_mib"] = (api.memory_info().rss - rss_before) // 2**20
        results["results"] = measure_command(
            deployment, "batch", "results", batch_id, "-o", "out.csv"
        )
        results["export"] = measure_command(deployment, "export", "all.jsonl")
        (deployment.directory / "in.csv").write_text(
            "store\n" + "".join(f"{index}\n" for index in range(item_count))
        )
        results["cli_submit"] = measure_command(
            deployment, "batch", "submit", "in.csv", "--template", "On {store}."
        )
    return results


for item_count in (1000, 100_000):
    print(json.dumps(measure_batch(item_count)), flush=True)
