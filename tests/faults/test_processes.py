"""Faults in real API and worker processes, with the default settings."""

import signal
from contextlib import closing

import psycopg
import pytest

from harness.chaos import run_chaos
from harness.fleet import Fleet, run_cortex, write_config
from harness.model import build_task, build_tool_call
from harness.servers import PostgresServer, execute_sql
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.conftest import call_or_skip

JOURNAL_WAITERS = "SELECT 1 FROM pg_locks WHERE relation = 'journal'::regclass AND NOT granted"
HANDLERS = """
import os, signal, time
from pathlib import Path

def poison(ctx):
    while not Path("neighbours").exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)

async def blocks(ctx):
    with open("runs", "a") as runs:
        runs.write("x")
    time.sleep(9)
    return "slept"
"""


def build_plan(*tasks):
    return {"tasks": list(tasks)}


def test_killed_workers_with_every_slot_full_lose_nothing(fleet, model, tools):
    model.plan = [build_task("a", instruction="Call read.")]
    hold = BlockedResponse()
    model.set_response("a", lambda call: hold if call.results else model.build_default_response)
    fleet.start_api()
    workers_to_kill = [fleet.add_worker("--concurrency", "2") for _ in range(2)]
    session_ids = [fleet.api.submit_session() for _ in range(6)]
    wait_until(lambda: hold.blocked_count == 4)
    model.clear_responses()
    for worker in workers_to_kill:
        worker.kill_group()
    fleet.add_worker()
    sessions = [fleet.api.wait_for_session(session_id) for session_id in session_ids]

    assert {session["status"] for session in sessions} == {"completed"}
    assert (len(model.calls), len(tools.calls)) == (6 * 5 + 4, 6)
    assert sorted(
        (session["tasks"][0]["attempts"], session["tasks"][0]["rescues"]) for session in sessions
    ) == ([(1, 0)] * 2 + [(1, 1)] * 4)


def test_a_frozen_worker_writes_nothing_late_and_repeats_no_side_effect(fleet, model, tools):
    stale_hold, send_hold = (
        model.queue_responses("a", BlockedResponse("stale")),
        tools.queue_responses("send", BlockedResponse()),
    )
    fleet.start_api()
    frozen_worker = fleet.add_worker()
    session_id = fleet.api.submit_session(
        plan=build_plan(build_task("a"), build_task("mail", instruction="Call send."))
    )
    wait_until(lambda: stale_hold.blocked_count and send_hold.blocked_count)
    frozen_worker.send_signal(signal.SIGSTOP)
    stale_hold.release()
    other_worker = fleet.add_worker()
    session_before = fleet.api.wait_for_session(session_id)
    frozen_worker.send_signal(signal.SIGCONT)
    other_worker.terminate()
    assert other_worker.wait(30) == 0

    assert fleet.api.wait_for_session(fleet.api.submit_session())["status"] == "completed"
    # The provider billed the stale reply, so the resumed worker adds its token usage and changes
    # nothing else.
    session_after = fleet.api.wait_for_session(session_id)
    assert session_after | {"token_usage": None} == session_before | {"token_usage": None}
    assert session_before["node_outputs"] == {"a": "a is done."}
    assert (session_before["tasks"][1]["error"]["code"], len(tools.calls)) == (
        "tool_outcome_unknown",
        1,
    )


@pytest.mark.parametrize("blocked_call_type", ["model", "tool"])
def test_worker_frozen_between_two_calls_skips_the_second_after_resuming(
    fleet, database_url, model, tools, blocked_call_type
):
    hold = (
        model.queue_responses("a", BlockedResponse(build_tool_call("read")))
        if blocked_call_type == "model"
        else tools.queue_responses("read", BlockedResponse())
    )
    fleet.start_api()
    frozen_worker = fleet.add_worker()
    session_id = fleet.api.submit_session(
        plan=build_plan(build_task("a", instruction="Call read."))
    )
    wait_until(lambda: hold.blocked_count)
    with psycopg.connect(
        database_url
    ) as locking_connection:  # The write commits once the worker is frozen.
        locking_connection.execute("LOCK TABLE journal IN SHARE MODE")
        hold.release()
        wait_until(lambda: execute_sql(database_url, JOURNAL_WAITERS))
        frozen_worker.send_signal(signal.SIGSTOP)
    other_worker = fleet.add_worker()
    assert fleet.api.wait_for_session(session_id)["status"] == "completed"
    other_worker.terminate()
    assert other_worker.wait(30) == 0
    frozen_worker.send_signal(signal.SIGCONT)
    assert (
        fleet.api.wait_for_session(fleet.api.submit_session(plan=build_plan(build_task("b"))))[
            "status"
        ]
        == "completed"
    )

    assert (len(model.get_calls("a")), len(tools.calls)) == (2, 1)


def test_drain_finishes_in_flight_calls_and_requeues_the_remaining_work(fleet, model, tools):
    released_hold, unreleased_hold = (
        model.queue_responses("a", BlockedResponse(build_tool_call("send"))),
        model.queue_responses("b", BlockedResponse()),
    )
    fleet.start_api()
    worker = fleet.add_worker("--grace", "5")
    session_id = fleet.api.submit_session()
    wait_until(lambda: released_hold.blocked_count and unreleased_hold.blocked_count)
    worker.terminate()
    wait_until(lambda: not fleet.api.get_json("/workers")["data"])
    released_hold.release()
    assert (worker.wait(30), tools.calls) == (0, [])
    fleet.add_worker()
    session = fleet.api.wait_for_session(session_id)

    assert [
        (task_view["status"], task_view["attempts"], task_view["rescues"])
        for task_view in session["tasks"]
    ] == ([("completed", 1, 0)] * 3)
    assert (len(model.get_calls("a")), len(model.get_calls("b")), len(tools.calls)) == (2, 2, 1)
    assert "Traceback" not in worker.log_path.read_text()


def test_task_that_crashes_its_worker_fails_without_failing_other_tasks(fleet, model, tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    task_types = [{"name": "work"}, {"name": "poison", "handler": "handlers:poison"}]
    write_config(tmp_path, model, task_types=task_types)
    hold = model.set_response("task", BlockedResponse())
    fleet.start_api()
    workers = [fleet.add_worker()]
    session_id = fleet.api.submit_session(
        plan=build_plan(build_task("bad", type="poison"), build_task("a"), build_task("b"))
    )
    wait_until(lambda: hold.blocked_count == 2)
    (tmp_path / "neighbours").touch()

    def restart_worker_and_poll_session():
        if workers[-1].poll() is not None:
            workers.append(fleet.spawn_process("worker"))
        session = fleet.api.get_json(f"/sessions/{session_id}")
        if min(task_view["rescues"] for task_view in session["tasks"]) >= 2:
            hold.release()
        return session["finished_at"] and session

    session = wait_until(restart_worker_and_poll_session, 150)
    assert [task_view["status"] for task_view in session["tasks"]] == [
        "failed",
        "completed",
        "completed",
    ]
    assert (session["tasks"][0]["error"]["code"], len(workers)) == ("worker_lost", 5)


def test_a_handler_that_blocks_the_loop_runs_once(fleet, model, tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    write_config(tmp_path, model, work={"handler": "handlers:blocks"})
    fleet.start_api()
    fleet.add_worker()
    session = fleet.api.wait_for_session(fleet.api.submit_session(plan=build_plan(build_task("a"))))

    assert (session["tasks"][0]["rescues"], (tmp_path / "runs").read_text()) == (0, "x")


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_submit_and_cancel_take_effect_without_redis(fleet, model, redis, fault):
    cancelled_hold, released_hold = (
        model.queue_responses("a", BlockedResponse()),
        model.queue_responses("b", BlockedResponse()),
    )
    fleet.start_api()
    worker = fleet.add_worker()
    cancelled_session_id, surviving_session_id = (
        fleet.api.submit_session(plan=build_plan(build_task(name))) for name in "ab"
    )
    wait_until(lambda: cancelled_hold.blocked_count and released_hold.blocked_count)
    redis.stop() if fault == "stopped" else redis.process.send_signal(signal.SIGSTOP)
    late_session_id = fleet.api.submit_session(plan=build_plan(build_task("late")))
    assert (
        fleet.api.post(f"/sessions/{cancelled_session_id}/cancel").json()["status"] == "cancelled"
    )
    released_hold.release()
    wait_until(
        lambda: (
            not cancelled_hold.blocked_count
            and fleet.api.get_json(f"/sessions/{surviving_session_id}")["node_outputs"]
        )
    )
    redis.start() if fault == "stopped" else redis.process.send_signal(signal.SIGCONT)

    assert [
        fleet.api.wait_for_session(session_id)["status"]
        for session_id in (surviving_session_id, late_session_id)
    ] == ["completed"] * 2
    assert (len(model.get_calls("task")), worker.poll()) == (3, None)


def test_event_stream_and_question_survive_worker_api_and_redis_restarts(
    fleet, model, redis, tmp_path
):
    write_config(tmp_path, model, work={"human_in_loop": True})
    model.queue_responses("a", build_tool_call("ask_user", question="Which?"))
    fleet.start_api()
    worker = fleet.add_worker()
    session_id = fleet.api.submit_session(plan=build_plan(build_task("a")))
    question_event = next(
        event for event in fleet.api.stream_events(session_id) if event["type"] == "clarification"
    )
    for process in (worker, fleet.api_process, redis.process):
        process.kill_group()
    redis.start()
    fleet.start_api()
    fleet.add_worker()
    answer = {"clarification_id": question_event["clarification_id"], "answer": "That."}
    fleet.api.post(f"/sessions/{session_id}/answers", json=answer).raise_for_status()
    later_event_ids = [
        event["id"]
        for event in fleet.api.stream_events(session_id, question_event["id"])
        if "id" in event
    ]
    session = fleet.api.wait_for_session(session_id)

    assert later_event_ids == list(range(question_event["id"] + 1, session["last_event_id"] + 1))
    assert (session["status"], len(model.get_calls("a"))) == ("completed", 2)


def test_database_outage_keeps_results_and_rejects_submissions(model, redis, tmp_path):
    write_config(tmp_path, model)
    hold = model.set_response("task", BlockedResponse())
    with (
        closing(call_or_skip(PostgresServer)) as postgres,
        closing(Fleet(tmp_path, postgres.url(), redis.url)) as fleet,
    ):
        assert run_cortex(tmp_path, "migrate", **fleet.variables).returncode == 0
        fleet.start_api()
        fleet.add_worker()
        session_id = fleet.api.submit_session()
        wait_until(lambda: hold.blocked_count == 2)
        # Simulate an outage that is long enough for every heartbeat to expire.
        expire_heartbeats_sql = "UPDATE workers SET last_seen_at = 0; UPDATE rounds SET last_at = 0"
        execute_sql(postgres.url(), expire_heartbeats_sql)
        postgres.stop()
        hold.release()
        wait_until(lambda: not hold.blocked_count)
        rejected_response = fleet.api.post("/sessions", json={"request": "Go."})
        assert (rejected_response.status_code, rejected_response.json()["error"]["code"]) == (
            503,
            "unavailable",
        )
        assert [fleet.api.get(path).status_code for path in ("/ready", "/health")] == [503, 200]
        postgres.start()

        assert (fleet.api.wait_for_session(session_id)["status"], len(model.calls)) == (
            "completed",
            6,
        )
        assert len(fleet.api.get_json("/sessions")["data"]) == 1


@pytest.mark.timeout(400)
def test_short_chaos_run_finds_no_violations():
    report = call_or_skip(lambda: run_chaos(seed=7, sessions=60))

    assert not any(report["faults"].values()), report
    assert len(report["caused"]) == 6


def test_file_left_open_by_a_handler_is_flushed_when_the_worker_stops(fleet, model):
    (fleet.directory / "noting.py").write_text(
        "notes = open('notes.txt', 'w')\ndef note(ctx):\n    return str(notes.write('Noted.'))\n"
    )
    write_config(fleet.directory, model, work={"handler": "noting:note"})
    model.plan = [build_task("a")]
    worker = fleet.add_worker()
    assert run_cortex(fleet.directory, "run", "Go.", **fleet.variables).returncode == 0
    worker.terminate()

    assert worker.wait(30) == 0
    assert (fleet.directory / "notes.txt").read_text() == "Noted."
