import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.fleet import API_TOKEN, run_cortex, write_config
from harness.model import build_scores, build_task, build_tool_call
from harness.waiting import wait_until
from harness.web import BlockedResponse


def test_learning_pinning_and_evaluation_survive_a_killed_worker_via_the_api(
    fleet, tmp_path, model, tools
):
    learning_config = {"enabled": True, "complexity_threshold": 0}
    write_config(tmp_path, model, tools, learning=learning_config, blueprint={"enabled": True})
    (other_directory := tmp_path / "other").mkdir()
    write_config(other_directory, model, llm_access={"default": {"model": "cheap"}})
    Path("cases.csv").write_text("request,expected\nGo.,answer\n")

    def run_remote_command(*arguments, expected_exit_code=0):
        environment = {"CORTEX_API_URL": fleet.url, "CORTEX_API_TOKEN": API_TOKEN}
        process = run_cortex(tmp_path, *arguments, "--json", **environment)
        assert process.returncode == expected_exit_code, process.stderr
        return json.loads(process.stdout)

    def count_calls_by_role(session_id):
        return Counter(call.role for call in model.calls if call.session == session_id)

    model.plan = [build_task("a")]
    model.queue_responses(
        "a", build_tool_call("read", key="wrong"), build_tool_call("read", key="right")
    )
    tools.queue_responses("read", {"isError": True, "content": []})
    model.set_response(
        "synthesis", lambda call: "No." if call.body["model"] == "cheap" else "Answer."
    )
    model.queue_responses("validation", hold := BlockedResponse(build_scores()), hold)
    first_worker = fleet.spawn_process("worker")
    fleet.start_api()
    schedule_spec = {"cron": "0 0 1 1 *", "request": "Sales on {date}.", "pin_plan": True}
    fleet.api.put("/schedules/job", json=schedule_spec).raise_for_status()
    session_id = fleet.api.post("/schedules/job/trigger").json()["session_id"]
    wait_until(lambda: hold.blocked_count, 60)
    with ThreadPoolExecutor() as pool:
        arguments = ("eval", "cases.csv", "--against", "other/cortex.yaml")
        evaluation_future = pool.submit(run_remote_command, *arguments, expected_exit_code=1)
        wait_until(lambda: hold.blocked_count == 2, 60)
        first_worker.kill_group()
        fleet.add_worker()
        baseline_run, candidate_run = evaluation_future.result()["runs"]
    [event] = [
        session_event
        for session_event in fleet.api.stream_events(session_id)
        if session_event["type"] == "learning"
    ]
    [type_name] = event["staged_tasks"]
    [version] = fleet.api.get_json("/blueprints/work/versions", user_id="system:job")["data"]

    assert count_calls_by_role(session_id) == {
        "planner": 1,
        "task": 3,
        "synthesis": 1,
        "validation": 2,
    }
    assert count_calls_by_role(baseline_run["cases"][0]["session_id"]) == count_calls_by_role(
        session_id
    ) - Counter(task=2)
    assert fleet.api.get_json("/schedules/job")["pin"]["run_id"] == session_id
    assert [lesson["session_id"] for lesson in version["lessons"]] == [session_id]
    assert (baseline_run["right"], candidate_run["right"]) == (1, 0)
    assert [batch["batch_id"] for batch in fleet.api.get_json("/batches")["data"]] == [
        baseline_run["batch_id"]
    ]

    model.calls.clear()
    model.set_response(
        "planner",
        lambda call: {
            "tasks": [build_task("a", type=type_name if type_name in call.text else "work")]
        },
    )
    assert (
        run_remote_command("eval", "cases.csv", "--with-delta", type_name)["comparison"]["verdict"]
        == "undecided"
    )
    assert sorted(list(call.tools) for call in model.get_calls("a")) == [["read"], ["read", "send"]]
    assert run_remote_command("delta", "apply", type_name)["data"][0]["principals"] == 1
    assert fleet.api.wait_for_session(fleet.api.submit_session())["tasks"][0]["only_tools"] == [
        "kit/read"
    ]
    assert (
        run_remote_command("blueprints", "rollback", "work", "--user", "system:job")["lessons"]
        == []
    )
