"""Times features, in ms, at one size and at ten times that size.

    python -m benchmarks.tenfold [FEATURE…]

Each FEATURE is the name of a function in `BASE_SIZES`, and is also a key in the output.
"""

import json
import sys
import time
from functools import partial

from benchmarks.history_data import create_seed_sessions, insert_history
from benchmarks.timing import measure_median_ms
from cortex_api import Client
from cortex_worker import CortexFramework
from harness.deployment import LocalDeployment
from harness.fleet import API_TOKEN, run_cortex
from harness.model import build_task
from harness.servers import execute_sql
from harness.waiting import wait_until


def measure_command(deployment, *arguments, **variables):
    run_command = partial(
        run_cortex, deployment.directory, *arguments, **deployment.fleet.variables | variables
    )
    return measure_median_ms(lambda: run_command().check_returncode(), 1)


def measure_session(deployment, plan):
    """Time a session that runs `plan`, and then each way to read that session."""
    deployment.model.plan, session_ids = plan, []

    def run_session():
        session_ids.append(deployment.api.submit_session())
        assert deployment.api.wait_for_session(session_ids[0])["status"] == "completed"

    results = {"run": measure_median_ms(run_session, 1)}
    with (
        Client(deployment.fleet.url, API_TOKEN) as client,
        CortexFramework(deployment.directory / "cortex.yaml") as framework,
    ):
        run_embedded = partial(framework.run_session_sync, "ana", "Go.")
        return results | {
            "get": measure_median_ms(
                lambda: deployment.api.get_json(f"/sessions/{session_ids[0]}"), 3
            ),
            "list": measure_median_ms(lambda: deployment.api.get_json("/sessions", limit=1), 3),
            "events": measure_median_ms(
                lambda: list(deployment.api.stream_events(session_ids[0])), 3
            ),
            "replay": measure_median_ms(
                lambda: deployment.api.get_json(f"/sessions/{session_ids[0]}/replay"), 3
            ),
            "Client get": measure_median_ms(lambda: client.sessions.get(session_ids[0]), 3),
            "Client replay": measure_median_ms(lambda: client.reports.replay(session_ids[0]), 3),
            "library run": measure_median_ms(run_embedded, 1),
            "cortex replay": measure_command(deployment, "replay", session_ids[0]),
        }


def tasks(deployment, count):
    return measure_session(deployment, [build_task(f"t{index}") for index in range(count)])


def output_chars(deployment, count):
    deployment.model.set_response("a", "Ten chars " * (count // 10))
    results = measure_session(deployment, [build_task("a")])
    deployment.model.clear_responses()
    return results


def schedules(deployment, count):
    """Time `count` schedules that all become due at the same moment."""
    deployment.model.plan, names = (
        [build_task("a")],
        [f"s{count}-{index}" for index in range(count)],
    )
    spec = {"cron": "0 0 29 2 *", "request": "Report."}

    def put_schedules():
        for name in names:
            deployment.api.put(f"/schedules/{name}", json=spec).raise_for_status()

    def fire_schedules():
        execute_sql(deployment.database_url, f"UPDATE schedules SET next_at = {int(time.time())}")
        count_started_sql = f"SELECT count(session_id) FROM ticks WHERE schedule LIKE 's{count}-%'"
        wait_until(
            lambda: (
                execute_sql(deployment.database_url, count_started_sql) == [(count,)]
                or time.sleep(0.1)
            ),
            120,
        )

    results = {
        "put": measure_median_ms(put_schedules, 1),
        "fire": measure_median_ms(fire_schedules, 1),
    }
    wait_until(lambda: not deployment.count_unfinished_sessions() or time.sleep(0.1), 120)
    results["list"] = measure_median_ms(lambda: deployment.api.get_json("/schedules"), 3)
    results["metrics"] = measure_median_ms(
        lambda: deployment.api.get(f"{deployment.fleet.url}/metrics"), 3
    )
    results["cortex schedules list"] = measure_command(deployment, "schedules", "list")
    return results


def stored_sessions(deployment, count):
    """Time export, import and pruning of `count` sessions, of about 17 rows each."""
    insert_history(
        deployment.database_url,
        range(count),
        **create_seed_sessions(deployment.api, deployment.model),
    )
    execute_sql(deployment.database_url, "ANALYZE")
    import_variables = {"CORTEX_DATABASE_URL": deployment.postgres.create_database()}
    sqlite_variables = {"CORTEX_DATABASE_URL": "", "CORTEX_REDIS_URL": ""}
    measure_command(deployment, "migrate", **import_variables)
    return {
        "cortex export": measure_command(deployment, "export", "all.jsonl"),
        "cortex import": measure_command(deployment, "import", "all.jsonl", **import_variables),
        "cortex storage prune": measure_command(deployment, "storage", "prune", "--days", "0"),
        "cortex import, SQLite": measure_command(
            deployment, "import", "all.jsonl", **sqlite_variables
        ),
        "cortex storage prune, SQLite": measure_command(
            deployment, "storage", "prune", "--days", "0", **sqlite_variables
        ),
    }


BASE_SIZES = {tasks: 50, output_chars: 1_000_000, schedules: 100, stored_sessions: 1000}
for feature, base_size in BASE_SIZES.items():
    if sys.argv[1:] and feature.__name__ not in sys.argv:
        continue
    for size in (base_size, 10 * base_size):
        with LocalDeployment(agent={"concurrency": {"max_tasks_per_session": 500}}) as deployment:
            deployment.fleet.add_worker()
            assert (
                deployment.api.wait_for_session(deployment.api.submit_session())["status"]
                == "completed"
            )
            print(json.dumps({feature.__name__: size, **feature(deployment, size)}), flush=True)
