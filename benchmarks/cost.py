"""Measures the reference job's cost to each component of a fleet, and the CLI's response time."""

import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks import REFERENCE_PLAN
from benchmarks.timing import measure_median_ms
from harness.deployment import LocalDeployment
from harness.fleet import run_cortex
from harness.servers import execute_sql, get_cpu_seconds

# Only a transaction that writes is assigned an id, so the id counts the write commits.
DATABASE_COUNTERS_SQL = (
    "SELECT pg_current_xact_id()::text::bigint, pg_database_size(current_database())"
)


def read_counters(deployment, worker):
    processes = {
        "worker": worker,
        "postgresql": deployment.postgres.process,
        "api": deployment.fleet.api_process,
        "redis": deployment.redis.process,
    }
    [(commits, size_bytes)] = execute_sql(deployment.database_url, DATABASE_COUNTERS_SQL)
    return {
        f"{name}_ms": 1000 * get_cpu_seconds([process]) for name, process in processes.items()
    } | {
        "commits": commits,
        "stored_kib": size_bytes / 1024,
        "redis_commands": deployment.redis.client.info("stats")["total_commands_processed"],
    }


def measure_cost_per_session(deployment, worker, client_count, session_count):
    def run_session(_):
        assert (
            deployment.api.wait_for_session(deployment.api.submit_session())["status"]
            == "completed"
        )

    before = read_counters(deployment, worker)
    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_session, range(session_count)))
    after = read_counters(deployment, worker)
    return {name: round((after[name] - before[name]) / session_count, 1) for name in after}


with LocalDeployment() as deployment:
    deployment.model.plan = REFERENCE_PLAN
    worker = deployment.fleet.add_worker()
    measure_cost_per_session(deployment, worker, 25, 50)
    results = {
        "25_at_a_time": measure_cost_per_session(deployment, worker, 25, 400),
        "one_at_a_time": measure_cost_per_session(deployment, worker, 1, 100),
        "cortex_run_ms": measure_median_ms(
            lambda: run_cortex(deployment.directory, "run", "Go.").check_returncode()
        ),
        "cortex_help_ms": measure_median_ms(
            lambda: run_cortex(deployment.directory, "--help").check_returncode(), 9
        ),
    }
print(json.dumps(results, indent=2))
