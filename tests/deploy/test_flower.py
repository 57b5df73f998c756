from contextlib import closing

import httpx

from harness.fleet import Fleet, build_clean_environment, run_cortex, write_config
from harness.model import HttpErrorReply, build_task
from harness.servers import RedisServer, find_unused_port
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.deploy.conftest import is_url_healthy, run_program

PASSWORD = "the-password-of-redis"


def test_flower_shows_final_task_states_and_can_terminate_a_task(
    containers, tmp_path, model, database_url
):
    write_config(tmp_path, model, agent={"concurrency": {"max_parallel_tasks": 1}})
    redis = containers.enter_context(closing(RedisServer("--requirepass", PASSWORD)))
    fleet = Fleet(tmp_path, database_url, redis.url.replace("//", f"//:{PASSWORD}@"))
    containers.enter_context(closing(fleet))
    url = f"http://127.0.0.1:{(port := find_unused_port())}"
    flower_process = fleet.spawn_process("flower", "--port", port)
    fleet.start_api(), fleet.add_worker()
    wait_until(lambda: is_url_healthy(f"{url}/healthcheck"), 60)
    credentials = (
        flower_process.log_path.read_text().split("FLOWER_BASIC_AUTH=")[1].split()[0].split(":")
    )
    flower = containers.enter_context(
        httpx.Client(base_url=url, auth=tuple(credentials), trust_env=False)
    )
    wait_until(lambda: any(flower.get("/api/workers", params={"status": 1}).json().values()))
    model.set_response("bad", HttpErrorReply(400, "PRIVATE"))
    hold = model.set_response("held", BlockedResponse())
    tasks = [
        build_task("good", instruction="PRIVATE"),
        build_task("bad"),
        build_task("held"),
        build_task("last"),
    ]
    session_id = fleet.api.submit_session("PRIVATE", plan={"tasks": tasks})

    def find_flower_task(name, state):
        flower_tasks = flower.get("/api/tasks").json().values()
        return next(
            (
                flower_task
                for flower_task in flower_tasks
                if f"'{session_id}', '{name}'" in str(flower_task["args"])
                and flower_task["state"] == state
            ),
            None,
        )

    blocked_task = wait_until(lambda: find_flower_task("held", "STARTED"))
    environment = build_clean_environment(**fleet.variables)
    inspect_result = run_program(
        "celery", "-A", "cortex_worker", "inspect", "active", "-t", "3", env=environment
    )
    flower.post(
        f"/api/task/revoke/{blocked_task['uuid']}", params={"terminate": "true"}
    ).raise_for_status()
    session = fleet.api.wait_for_session(session_id)
    wait_until(lambda: find_flower_task("last", "SUCCESS"))

    assert session_id in inspect_result.stdout and not is_url_healthy(f"{url}/api/tasks")
    assert [task_view["status"] for task_view in session["tasks"]] == [
        "completed",
        "failed",
        "cancelled",
        "completed",
    ]
    assert (session["status"], hold.call_count, hold.blocked_count) == ("partial", 1, 0)
    assert (
        fleet.api.get_json("/ledger", subject=session_id)["data"][0]["action"]
        == "session.terminate"
    )
    assert find_flower_task("good", "SUCCESS") and find_flower_task("held", "REVOKED")
    assert "provider_refused" in find_flower_task("bad", "FAILURE")["exception"]
    workers = flower.get("/api/workers", params={"refresh": 1}, timeout=60)
    pages = workers.text + flower.get("/api/tasks").text + flower.get("/broker").text
    assert workers.json() and "PRIVATE" not in pages and PASSWORD not in pages
    assert (
        "cortex worker"
        in run_program("celery", "-A", "cortex_worker", "worker", env=environment).stderr
    )
    port_conflict_result = run_cortex(tmp_path, "flower", "--port", str(port), **fleet.variables)
    assert (
        port_conflict_result.returncode == 2 and "Cannot listen on" in port_conflict_result.stderr
    )
    assert run_cortex(tmp_path, "flower", "--host", "0.0.0.0", **fleet.variables).returncode == 2
