"""Measures CPU and wall time of a `for_each` over 100 and 1,000 items, one model call per item.

With `--handoffs`, each item is a child session of another agent, which makes the model call.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness.deployment import LocalDeployment

LIST_TASK_TYPE, FOR_EACH_TASK_TYPE = (
    {"name": "list", "output_format": "json"},
    {"name": "each", "for_each": "list"},
)


def measure_session(deployment, item_count):
    deployment.model.set_response("list", list(range(item_count)))
    cpu_before, started_at = deployment.get_total_cpu_seconds(), time.monotonic()
    session = deployment.api.wait_for_session(deployment.api.submit_session(), 300)
    assert session["task_completion"]["completed_tasks"] == item_count + 2
    return deployment.get_total_cpu_seconds() - cpu_before, time.monotonic() - started_at


def measure_fan_out(**config):
    with LocalDeployment(agent={"execution_mode": "static"}, **config) as deployment:
        deployment.fleet.add_worker()
        measure_session(deployment, 100)
        for item_count in (100, 1000):
            runs = [measure_session(deployment, item_count) for _ in range(3)]
            cpu, seconds = map(statistics.median, zip(*runs, strict=True))
            print(json.dumps({"items": item_count, "cpu_s": round(cpu, 2), "s": round(seconds, 2)}))


if "--handoffs" in sys.argv:
    with tempfile.TemporaryDirectory() as agents_directory:
        Path(agents_directory, "other").mkdir()
        Path(agents_directory, "other/AGENTS.md").write_text(
            "---\ndescription: Helps.\nvalidation: false\n---"
        )
        measure_fan_out(
            agents=agents_directory,
            task_types=[LIST_TASK_TYPE, FOR_EACH_TASK_TYPE | {"agent": "other"}],
        )
else:
    measure_fan_out(task_types=[LIST_TASK_TYPE, FOR_EACH_TASK_TYPE])
