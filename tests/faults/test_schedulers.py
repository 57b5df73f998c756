import time
from datetime import datetime
from itertools import pairwise

from harness.model import build_task
from harness.servers import execute_sql
from harness.waiting import wait_until


def test_three_schedulers_create_one_session_per_tick_when_one_is_killed(fleet, database_url):
    fleet.start_api()
    worker_to_kill, _ = fleet.add_worker(), fleet.add_worker()
    schedule_spec = {"cron": "* * * * * *", "request": "Go.", "overlap": "allow", "catch_up": "all"}
    fleet.api.put(
        "/schedules/job", json=schedule_spec | {"plan": {"tasks": [build_task("a")]}}
    ).raise_for_status()

    def list_sessions():
        return fleet.api.get_json("/sessions", schedule="job", limit=200)["data"]

    wait_until(lambda: len(list_sessions()) >= 2 and time.time() % 1 < 0.05)
    worker_to_kill.kill_group()
    wait_until(lambda: len(list_sessions()) >= 8)
    fleet.api.post("/schedules/job/pause").raise_for_status()
    fleet.api.post("/schedules/job/resume").raise_for_status()
    fleet.api.put("/schedules/job", json=schedule_spec | {"cron": "0 0 1 1 *"}).raise_for_status()
    wait_until(
        lambda: (
            not execute_sql(
                database_url, "SELECT 1 FROM ticks WHERE state IN ('waiting', 'running')"
            )
        )
    )
    ticks = fleet.api.get_json("/schedules/job/ticks", limit=200)["data"]
    timestamps = [datetime.fromisoformat(tick["scheduled_for"]).timestamp() for tick in ticks]
    executed_tick_times = [tick["scheduled_for"] for tick in ticks if tick["status"] != "skipped"]

    assert {later - earlier for later, earlier in pairwise(timestamps)} == {1}
    assert sorted(session["scheduled_for"] for session in list_sessions()) == sorted(
        executed_tick_times
    )
    assert {session["status"] for session in list_sessions()} == {"completed"}
