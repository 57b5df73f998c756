import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from cortex_api import Client, File, Submission, Upload, mount
from cortex_worker import (
    ClarificationEvent,
    ConfigError,
    CortexBuilder,
    CortexError,
    CortexFramework,
    EventType,
    ResultEvent,
    StatusEvent,
)
from cortex_worker.testing import MockLLMClient, make_test_config
from harness.fleet import API_TOKEN, build_clean_environment, write_config
from harness.model import HttpErrorReply, build_task, build_tool_call
from harness.servers import ManagedProcess, find_unused_port, is_port_open
from harness.waiting import wait_until
from harness.web import BlockedResponse

ROOT = Path(__file__).parents[2]


async def drain_events(queue):
    events = [await queue.get()]
    while events[-1].event_type is not EventType.SESSION_END:
        events.append(await queue.get())
    return events


async def test_node_clarification_is_published_and_resolved(agent):
    @agent.node
    async def choose(ctx):
        return await ctx.ask_user("Which?", ["a", "b"])

    async with CortexFramework(config=agent) as framework:
        run_task = asyncio.create_task(
            framework.run_session("ana", "Go.", queue := asyncio.Queue())
        )
        while not isinstance(clarification := await queue.get(), ClarificationEvent):
            pass
        resolve_clarification = framework.resolve_task_clarification
        assert not resolve_clarification("none", "b") and not resolve_clarification(
            clarification.clarification_id, "b", "bob"
        )
        assert resolve_clarification(
            clarification.clarification_id, "b"
        ) and not resolve_clarification(clarification.clarification_id, "a")
        events = await drain_events(queue)

        assert (await run_task).node_outputs == {"choose": "b"}
        assert (await framework.run_session("ana", "Nobody listens.")).tasks[
            0
        ].error.code == "no_answer"
    assert "choose: completed" in [
        event.message for event in events if isinstance(event, StatusEvent)
    ]
    assert [
        event.content for event in events if isinstance(event, ResultEvent) and not event.partial
    ] == ["The answer."]


def test_uuid_and_int_user_ids_and_a_function_only_model_are_accepted():
    agent = CortexBuilder("Echo").llm("custom", function=MockLLMClient({"planner": "No plan."}))
    with CortexFramework(config=agent) as framework:
        failed = framework.run_session_sync(user_id := uuid4(), "Go.")
        resumable = asyncio.run(framework.get_resumable_sessions(user_id))

        assert [session.session_id for session in resumable] == [failed.session_id]
        assert framework.run_session_sync(7, "Go.").user_id == "7"
        assert asyncio.run(framework.memory(7).erase_all()) == 0
        with pytest.raises(CortexError, match="user_id"):
            framework.run_session_sync(1.5, "Go.")


def test_framework_garbage_collected_without_shutdown_writes_nothing_to_stderr():
    script = """
import atexit, gc, threading
from cortex_worker import CortexFramework
from cortex_worker.testing import make_test_config

atexit.register(lambda: print("cortex-heartbeat" in [t.name for t in threading.enumerate()]))
for _ in range(2):
    print(CortexFramework(config=make_test_config()).run_session_sync("ana", "Go.").status)
    gc.collect()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.stdout.split(), result.stderr) == (["completed", "completed", "False"], "")


async def test_failed_or_interrupted_session_is_resumable_only_by_its_user(tmp_path, model):
    path, hold = write_config(tmp_path, model), BlockedResponse()
    model.queue_responses("synthesis", HttpErrorReply(400))
    model.queue_responses("cut", hold)
    async with CortexFramework(path) as first_framework:
        failed = await first_framework.run_session("ana", "Go.")
        interrupted_run = asyncio.create_task(
            first_framework.run_session("ana", "Go.", plan={"tasks": [build_task("cut")]})
        )
        await asyncio.to_thread(wait_until, lambda: hold.blocked_count)
        assert len(await first_framework.get_resumable_sessions("ana")) == 1
    with pytest.raises(asyncio.CancelledError):
        await interrupted_run
    async with CortexFramework(path) as second_framework:
        resumable = await second_framework.get_resumable_sessions("ana")
        with pytest.raises(CortexError, match="no session"):
            await second_framework.run_session("bob", resume_session_id=failed.session_id)
        for session in resumable:
            result = await second_framework.run_session(
                "ana", "", queue := asyncio.Queue(), resume_session_id=session.session_id
            )
            assert (result.error, (await drain_events(queue))[-1].status) == (None, "completed")

    assert [session.status for session in resumable] == ["running", "failed"]
    assert (failed.response, failed.error_code) == (None, "provider_refused")


HOST_SCRIPT = """
import asyncio, logging, os, signal, threading
import celery
from cortex_worker import CortexFramework

hosts = celery.Celery("host")
def state():
    with asyncio.Runner() as runner:
        loop_class = type(runner.get_loop())
    return (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), logging.root.level,
            list(logging.root.handlers), celery.current_app.main, loop_class)
before, framework = state(), CortexFramework("cortex.yaml")
asyncio.run(framework.initialize())
for job in range(3):
    assert asyncio.run(framework.run_session("ana", "Go.")).error is None
async def notebook():
    return framework.run_session_sync("ana", "Go.", on_event=seen.append)
seen = []
assert asyncio.run(notebook()).error is None and seen[-1].type == "session_end"
assert state() == before
print("done")  # And it exits, with no shutdown.
"""


def test_framework_works_across_event_loops_without_changing_host_state(tmp_path, model, tools):
    write_config(tmp_path, model, tools)
    result = subprocess.run(
        [sys.executable, "-c", HOST_SCRIPT],
        env=build_clean_environment(),
        capture_output=True,
        text=True,
        timeout=100,
    )

    assert (result.stdout, result.stderr) == ("done\n", "")


def test_the_same_code_runs_on_a_fleet(fleet, monkeypatch):
    worker = fleet.add_worker()
    for name, value in fleet.variables.items():
        monkeypatch.setenv(name, value)
    with CortexFramework() as framework:
        result = framework.run_session_sync("ana", "Go.")

    assert result.error is None and result.tasks[0].worker_id in worker.log_path.read_text()


async def test_missing_api_key_raises_unless_the_model_is_mocked(tmp_path, model):
    task_types = [{"name": "first"}, {"name": "second", "depends_on": ["first"]}]
    path = write_config(
        tmp_path, model, llm_access={"default": {"provider": "anthropic"}}, task_types=task_types
    )
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        await CortexFramework(path).initialize()
    async with CortexFramework(path, llm=MockLLMClient({"first": "One."})) as framework:
        assert (await framework.run_session("a", "Go.")).node_outputs == {
            "first": "One.",
            "second": "Mock response",
        }
    config = make_test_config(
        task_types=["web_search", "summarise"], storage={"base_path": tmp_path}
    )
    async with CortexFramework(config=config) as framework:
        assert (await framework.run_session("a", "Go.")).task_completion.completed_tasks == 2


def test_the_api_mounts_in_a_hosts_app(tmp_path, model, monkeypatch):
    monkeypatch.setenv("CORTEX_API_TOKENS", f"{API_TOKEN}:read,write")
    app = FastAPI()
    app.get("/own")(lambda: "mine")
    mount(app, "/cortex", write_config(tmp_path, model, agent={"a2a": True}))
    with TestClient(app) as http:
        assert (http.get("/own").json(), http.get("/cortex/v1/ready").status_code) == ("mine", 200)
        assert http.get("/cortex/v1/sessions").status_code == 401
        assert (page := http.get("/cortex/")).is_success and page.url.path == "/cortex/console/"
        card = http.get("/cortex/.well-known/agent-card.json").json()
        assert card["supportedInterfaces"][0]["url"] == "http://testserver/cortex/a2a"
        http.headers["Authorization"] = f"Bearer {API_TOKEN}"
        session_id = http.post("/cortex/v1/sessions", json={"request": "Go."}).json()["session_id"]
        assert http.get(f"/cortex/v1/sessions/{session_id}?wait=60").json()["status"] == "completed"


def test_chat_example_streams_events_and_accepts_an_answer(tmp_path, model):
    write_config(tmp_path, model, work={"human_in_loop": True})
    model.queue_responses("a", build_tool_call("ask_user", question="Which?"))
    example_directory, port = ROOT / "examples/fastapi-chat", find_unused_port()
    server = ManagedProcess(
        [
            sys.executable,
            "-m",
            "uvicorn",
            "chat_app:app",
            "--app-dir",
            example_directory,
            "--port",
            port,
        ],
        env=build_clean_environment(),
    )
    try:
        wait_until(lambda: is_port_open(port), 60)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", params={"user": "ana"}, trust_env=False, timeout=60
        ) as http:
            with http.stream("POST", "/chat", params={"message": "Go."}) as stream:
                for event in (
                    json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")
                ):
                    if event["type"] == "clarification":
                        answer_params = {
                            "clarification_id": event["clarification_id"],
                            "answer": "This.",
                        }
                        assert http.post("/clarify", params=answer_params).json() == {
                            "resolved": True
                        }
            assert (event["status"], http.get("/resumable").json()) == ("completed", [])
    finally:
        server.kill_group()


def test_client_raises_when_the_api_is_unavailable_past_the_retry_timeout(fleet):
    fleet.start_api()
    with (
        Client(fleet.url, API_TOKEN, retry_for_seconds=0.3) as client,
        ThreadPoolExecutor() as pool,
    ):
        run_future = pool.submit(client.run, "Go.")
        wait_until(lambda: fleet.api_process.log_path.read_text().count("POST"))
        session_id = client.sessions.find().data[0].session_id
        fleet.api_process.kill_group()
        for wait_for_session in run_future.result, lambda: list(client.sessions.events(session_id)):
            with pytest.raises(
                CortexError, match=f"unavailable for 0.3 s .* Session {session_id} is not"
            ):
                wait_for_session()


def test_client_methods_work_and_event_stream_resumes_after_an_api_restart(fleet, model):
    fleet.start_api(), fleet.add_worker()
    hold = model.queue_responses("c", BlockedResponse())
    with Client(fleet.url, API_TOKEN) as client:
        session_id = client.sessions.submit(
            Submission(request="Go.", files=[File(name="é 1.txt", content=b"x")])
        ).session_id
        event_ids = []
        for event in client.sessions.events(session_id):
            event_ids += filter(None, [event.id])
            if event.type == "task_start" and event.task_id == "c":
                fleet.api_process.kill_group(), hold.release(), fleet.start_api()
        assert event_ids == list(range(1, client.sessions.get(session_id).last_event_id + 1))
        assert client.sessions.file(session_id, "é 1.txt").content == b"x"
        batch = client.batches.upload(b"store\nOslo\n", Upload(template="On {store}."))
        assert [
            result.request for page in client.batches.results(batch.batch_id) for result in page
        ] == ["On Oslo."]
        assert client.run("Go.").status == "completed" and len(client.sessions.find().data) == 3
        assert b"cortex_demand" in client.fleet.metrics() and len(client.fleet.workers().data) == 1
        assert client.fleet.scaling("none").demand == 0
        client.fleet.require_alive(), client.fleet.require_ready()
        with pytest.raises(CortexError, match="operator's own secret"):
            client.fleet.webhook_secret()
