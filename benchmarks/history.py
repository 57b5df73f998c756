"""Measures reads and new sessions in a large database: python -m benchmarks.history [N…]

Each size N is a number of finished sessions, and runs on PostgreSQL through the API and on SQLite
through `cortex dev`. A million sessions take 8 GB. Each read is reported in ms as the median of 7
requests, after 5 warm-up requests, because PostgreSQL may then change its query plan.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks import REFERENCE_PLAN
from benchmarks.history_data import create_seed_sessions, insert_history
from benchmarks.timing import measure_median_ms
from cortex_api import Client
from harness.deployment import LocalDeployment
from harness.fleet import API_TOKEN, run_cortex
from harness.servers import execute_sql
from harness.waiting import wait_until

READ_PATHS = """
sessions sessions?status=failed sessions?status=cancelled sessions?user_id=user6
sessions?user_id=ana&status=cancelled sessions?user_id=user6&status=completed
sessions?thread_id=thread7 sessions?batch_id=batch4&status=failed sessions?schedule=nightly3
sessions?schedule=nightly3&user_id=ana sessions/{completed} sessions/{completed}/replay
batches?limit=2 ledger ledger?user_id=user6 ledger?subject={completed}&user_id=ana
stats?since={day:%F} stats?by=model reports/open reports/blocked reports/failed
reports/failed?user_id=ana reports/failed?since={day:%FT%TZ} reports/summary?since={day:%FT%TZ}
reports/summary reports/summary?by=team schedules schedules/nightly3/ticks scaling ../metrics
"""
NEW_SESSION_COUNT = 60


def measure_reads(deployment, variables, seeds):
    def fetch_url(url):
        deployment.api.get(url).raise_for_status()

    results, yesterday = {}, datetime.now(UTC) - timedelta(days=1)
    for path in READ_PATHS.split():
        url = f"{deployment.fleet.url}/v1/{path.format(day=yesterday, **seeds)}".replace(
            "/v1/..", ""
        )
        measure_median_ms(partial(fetch_url, url))
        results[path] = measure_median_ms(partial(fetch_url, url), 7)
    with Client(deployment.fleet.url, API_TOKEN) as client:
        results["Client.sessions.find"] = measure_median_ms(client.sessions.find)
    list_sessions = partial(run_cortex, deployment.directory, "sessions", "list", **variables)
    results["cortex sessions list"] = measure_median_ms(
        lambda: list_sessions().check_returncode(), 3
    )
    return results


def measure_new_sessions(deployment):
    def run_session(_=None):
        assert (
            deployment.api.wait_for_session(deployment.api.submit_session(user_id="ana"))["status"]
            == "completed"
        )

    deployment.model.plan = REFERENCE_PLAN
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(run_session, range(20)))
        cpu_before = deployment.get_total_cpu_seconds()
        list(pool.map(run_session, range(NEW_SESSION_COUNT)))
    cpu_ms = 1000 * (deployment.get_total_cpu_seconds() - cpu_before) / NEW_SESSION_COUNT
    return {"new session, CPU": round(cpu_ms, 1), "new session": measure_median_ms(run_session, 9)}


def start_backend(deployment, backend):
    """Start `backend`; return the database location and the environment variables for the CLI."""
    if backend == "postgresql":
        deployment.fleet.add_worker()
        location_and_variables = deployment.database_url, deployment.fleet.variables
    else:
        deployment.fleet.api_process.kill_group()
        deployment.fleet.variables = {
            "CORTEX_API_TOKENS": deployment.fleet.variables["CORTEX_API_TOKENS"]
        }
        deployment.fleet.spawn_process("dev", "--port", deployment.fleet.port)
        wait_until(deployment.api.is_ready)
        location_and_variables = next(deployment.directory.rglob("*.db")), {}
    for index in range(100):
        leap_day_schedule = {"cron": "0 0 29 2 *", "request": "Report."}
        deployment.api.put(f"/schedules/nightly{index}", json=leap_day_schedule).raise_for_status()
    return location_and_variables


def main(sizes):
    for backend in ("postgresql", "sqlite"):
        with LocalDeployment() as deployment:
            database_location, variables = start_backend(deployment, backend)
            seeds, inserted_count = create_seed_sessions(deployment.api, deployment.model), 0
            for size in sizes:
                # Insert in chunks, because each transaction blocks SQLite's other writers.
                for first_number in range(inserted_count, size, 10_000):
                    insert_history(
                        database_location,
                        range(first_number, inserted_count := min(first_number + 10_000, size)),
                        **seeds,
                    )
                if backend == "postgresql":
                    execute_sql(database_location, "VACUUM ANALYZE")  # Simulate autovacuum.
                results = measure_reads(deployment, variables, seeds) | measure_new_sessions(
                    deployment
                )
                print(json.dumps({"store": backend, "size": size, **results}), flush=True)


if __name__ == "__main__":
    main(sorted(map(int, sys.argv[1:])) or [10_000, 100_000])
