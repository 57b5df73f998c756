"""Runs sessions on three workers while injecting random faults, and audits the results.

    python -m harness.chaos --seed 1 --sessions 1000

The audit uses the call logs of the mock servers. The seed determines the faults and their order,
but not their timing.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from harness.deployment import LocalDeployment
from harness.fleet import UNFINISHED_STATUSES
from harness.model import build_task
from harness.servers import execute_sql
from harness.waiting import wait_until

PLAN = [
    *(build_task(f"look{index}", instruction="Call read.") for index in range(3)),
    build_task("ask", type="handoff"),
    build_task("compare", "look0", "look1", "look2", "ask"),
    build_task("mail", "compare", instruction="Call send."),
]
TASK_TYPES = [
    {"name": "work", "retry": {"backoff_initial_ms": 1}},
    {"name": "handoff", "agent": "Other"},
]
FAULTS = ("kill", "freeze", "sigterm", "redis", "postgres", "api")
RECOVERY_TIMEOUT_SECONDS = 120


class ChaosDeployment(LocalDeployment):
    def __init__(self, seed):
        super().__init__(agents=str(Path(__file__).with_name("team")), task_types=TASK_TYPES)
        self.random = random.Random(seed)
        latency_random = random.Random(seed)
        self.model.plan, self.model.latency = PLAN, lambda: latency_random.uniform(0.05, 1.0)
        self.fault_counts = Counter()

    def submit_with_retry(self, number):
        """Submit session `number`, retrying with the same idempotency key until it is accepted."""

        def try_submit():
            with suppress(httpx.TransportError):
                body = {"request": f"Report {number}.", "user_id": f"user{number % 5}"}
                headers = {"Idempotency-Key": str(number)}
                response = self.fleet.api.post("/sessions", json=body, headers=headers)
                return response.is_success and response.json()["session_id"]

        return wait_until(try_submit, 120)

    def inject_fault(self, fault):
        self.fault_counts[fault] += 1
        worker_index, duration_fraction = self.random.randrange(3), self.random.random()
        worker = self.workers[worker_index]
        if fault in ("redis", "postgres"):
            server = getattr(self, fault)
            server.stop()
            time.sleep(4 * duration_fraction)
            server.start()
        elif fault == "api":
            self.fleet.api_process.kill_group()
            self.fleet.start_api()
        elif fault == "freeze":
            worker.send_signal(signal.SIGSTOP)
            time.sleep(3 + 9 * duration_fraction)
            worker.send_signal(signal.SIGCONT)
        else:
            worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            self.workers[worker_index] = self.fleet.add_worker("--concurrency", "20")
            self.fault_counts["unclean_exits"] += worker.wait(90) not in (0, -signal.SIGKILL)

    def run_sessions(self, session_count):
        self.workers = [self.fleet.add_worker("--concurrency", "20") for _ in range(3)]
        with ThreadPoolExecutor(4) as pool:
            submit_futures = [
                pool.submit(self.submit_with_retry, number) for number in range(session_count)
            ]
            deadline = time.monotonic() + 60 + session_count
            wait_until(lambda: self.model.calls)
            while time.monotonic() < deadline and (
                self.count_unfinished_sessions() or not submit_futures[-1].done()
            ):
                for fault in self.random.sample(FAULTS, len(FAULTS)):
                    time.sleep(self.random.uniform(1, 4))
                    self.inject_fault(fault)
            session_ids = [future.result() for future in submit_futures]
        with suppress(AssertionError):
            wait_until(lambda: not self.count_unfinished_sessions(), RECOVERY_TIMEOUT_SECONDS)
        self.fault_counts["unclean_exits"] += sum(
            worker.poll() is not None for worker in self.workers
        )
        return session_ids

    def audit_sessions(self, session_ids):
        violations = Counter(unclean_exits=self.fault_counts.pop("unclean_exits", 0))
        outcomes = Counter()
        [(session_count, child_count)] = execute_sql(
            self.database_url, "SELECT count(*), count(parent_id) FROM sessions"
        )
        violations["sessions_doubled"] = session_count - child_count
        violations["children_lost_or_doubled"] = abs(child_count - len(session_ids))
        for session_id in session_ids:
            response = self.fleet.api.get(f"/sessions/{session_id}")
            violations["sessions_lost"] += not response.is_success
            if not response.is_success:
                continue
            session = response.json()
            violations["sessions_doubled"] -= 1
            violations["sessions_stuck"] += session["status"] in UNFINISHED_STATUSES
            if session["status"] in UNFINISHED_STATUSES:
                continue
            # The only allowed failure: a `send` call interrupted by a kill is reported, and not
            # repeated.
            error_codes = {
                task_view["error"]["code"] for task_view in session["tasks"] if task_view["error"]
            }
            is_expected_partial = session["status"] == "partial" and error_codes == {
                "tool_outcome_unknown"
            }
            violations["sessions_failed"] += not (
                is_expected_partial or session["status"] == "completed"
            )
            outcomes[session["status"]] += 1
            outcomes["rescues"] += sum(task_view["rescues"] for task_view in session["tasks"])
            events = [event for event in self.fleet.api.stream_events(session_id) if "id" in event]
            end_event_count = [event["type"] for event in events].count("session_end")
            violations["sessions_finished_twice"] += end_event_count > 1
            expected_event_ids = list(range(1, session["last_event_id"] + 1))
            violations["gaps_in_events"] += [
                event["id"] for event in events
            ] != expected_event_ids or not end_event_count
        send_counts = Counter(call.arguments["key"] for call in self.tools.get_calls("send"))
        violations["side_effects_repeated"] = sum(count - 1 for count in send_counts.values())
        violations["journalled_calls_repeated"], outcomes["calls_in_flight_repeated"] = (
            self._count_repeated_calls()
        )
        outcomes["model_calls"] = len(self.model.calls)
        return {
            "caused": dict(self.fault_counts),
            "outcomes": dict(outcomes),
            "faults": dict(violations),
        }

    def _count_repeated_calls(self):
        """Count calls repeated after their response was journalled, and other repeated calls."""
        call_times = defaultdict(list)
        step_name_by_role = {
            "planner": "@plan",
            "synthesis": "@synthesis",
            "validation": "@validation",
        }
        for call in self.model.calls:
            turn = len(call.results) if call.task else 0
            call_times[
                call.session, call.task or step_name_by_role[call.role], "model", turn
            ].append(call.received_at)
        for call in self.tools.calls:
            call_times[(*call.arguments["key"].split("/"), "tool", 0)].append(call.received_at)
        rows = execute_sql(
            self.database_url, "SELECT session_id, step, key, entry, created_at FROM journal"
        )
        late_call_count = 0
        for session_id, step_name, key, entry, stored_at in rows:
            if "/unanswered/" in key:  # This entry records a cost, not a reply.
                continue
            entry_type = json.loads(entry)["kind"]
            turn = int(key.split("/")[1]) if entry_type == "model" and key.startswith("turn") else 0
            late_call_count += sum(
                received_at > stored_at
                for received_at in call_times.get((session_id, step_name, entry_type, turn), ())
            )
        return late_call_count, sum(
            len(times) - 1 for times in call_times.values()
        ) - late_call_count


def run_chaos(seed, sessions):
    started_at = time.monotonic()
    with ChaosDeployment(seed) as deployment:
        report = deployment.audit_sessions(deployment.run_sessions(sessions))
        return {"seed": seed, "seconds": round(time.monotonic() - started_at), **report}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sessions", type=int, default=1000)
    report = run_chaos(**vars(parser.parse_args()))
    print(json.dumps(report, indent=2))
    sys.exit(any(report["faults"].values()))
