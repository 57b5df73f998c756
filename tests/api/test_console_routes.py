"""The routes that the console uses to browse tasks, threads, batches and schedules."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from cortex_worker.formats import markdown_tree
from harness.model import HttpErrorReply, build_task
from tests.api.conftest import ApiClient, get_status_and_error_code
from tests.conftest import embedded_only
from tests.running_agent import ONE_TASK


async def fetch_json(api, path, **params):
    return (await api.get(f"/v1{path}", params=params)).raise_for_status().json()


async def test_task_detail_includes_its_calls_output_and_cost(start_agent):
    agent = await start_agent(llm_access={"default": {"prices": {"input": 1000, "output": 1000}}})
    session = await agent.run_session(
        tasks=[build_task("a", instruction="Call read."), build_task("b")]
    )
    async with ApiClient(agent) as api:
        url = f"/sessions/{session.session_id}"
        task_detail, synthesis_detail = (
            await fetch_json(api, f"{url}/tasks/a"),
            await fetch_json(api, f"{url}/tasks/@synthesis"),
        )
        summary, missing_response = (
            await fetch_json(api, f"{url}/summary"),
            await api.get(f"/v1{url}/tasks/c"),
        )

    assert [entry["call"]["kind"] for entry in task_detail["calls"]] == ["model", "tool", "model"]
    assert (task_detail["output"], task_detail["token_usage"]["cost_usd"]) == ("a is done.", 0.2)
    assert [entry["call"]["text"] for entry in synthesis_detail["calls"]] == ["The answer."]
    assert summary == session.model_dump(mode="json", exclude={"node_outputs"})
    assert get_status_and_error_code(missing_response) == (404, "not_found")


async def test_threads_are_sorted_by_newest_turn_and_titled_by_first_request(start_agent):
    async with ApiClient(agent := await start_agent(workers=0)) as api:
        turns = [("ana", "x", "A" * 300), ("ana", "y", "B"), ("bo", "x", "C"), ("ana", "x", "D")]
        for user_id, thread_id, request in turns:
            last_session_id = await agent.submit_session(
                request, user_id=user_id, thread_id=thread_id
            )
        await agent.submit_session("In no thread.", user_id="ana")
        await agent.services.sessions.cancel(last_session_id)
        first_page = await fetch_json(api, "/threads", limit=2)
        second_page = await fetch_json(api, "/threads", cursor=first_page["next_cursor"])
        bo_threads = await fetch_json(api, "/threads", user_id="bo")

    thread_summaries = [
        (thread["title"], thread["turns"], thread["status"])
        for thread in first_page["data"] + second_page["data"]
    ]
    assert thread_summaries == [("A" * 200, 2, "cancelled"), ("C", 1, "queued"), ("B", 1, "queued")]
    assert [thread["title"] for thread in bo_threads["data"]] == ["C"]


async def test_activity_counts_sessions_and_items_once_by_finish_time(api, model):
    agent = api.agent
    model.set_response("bad", HttpErrorReply(400))
    backdated = await agent.run_session(tasks=ONE_TASK)
    failed = await agent.run_session(tasks=[build_task("bad")], user_id="ana")
    await agent.resume_session(failed)
    await agent.wait_for_batch(batch_id := await agent.submit_batch(3))
    await agent.resume_session(await agent.run_session(tasks=[build_task("bad")]))
    await agent.execute_sql(
        f"UPDATE sessions SET finished_at = finished_at - 7200 WHERE id = '{backdated.session_id}'"
    )
    since = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=150)
    intervals = (await fetch_json(api, "/activity", since=since.isoformat()))["data"]

    assert [
        (datetime.fromisoformat(interval["start"]) - since, interval["counts"])
        for interval in intervals
    ] == [
        (timedelta(0), {"completed": 1}),
        (timedelta(hours=2), {"completed": 3, "failed": 2}),
    ]
    assert [
        interval["counts"]
        for interval in (await fetch_json(api, "/activity", user_id="ana"))["data"]
    ] == [{"failed": 1}]
    assert "1,000 steps" in (await api.get("/v1/activity?step=1")).text
    assert len((await fetch_json(api, "/sessions", single=True))["data"]) == 3
    assert len((await fetch_json(api, "/sessions", batch_id=batch_id))["data"]) == 3


async def test_preview_stores_nothing_and_items_are_listed_in_file_order(start_agent):
    csv_text = "store;note\r\n" + "".join(f"Café {n};x\r\n" for n in range(12))
    upload = {"content": csv_text.encode("cp1252"), "params": {"template": "On {store}."}}
    async with ApiClient(agent := await start_agent(workers=0)) as api:
        preview = (await api.post("/v1/batches/preview", **upload)).json()
        rejected = await api.post("/v1/batches/preview", content='request\nGo.\nGo.,on\n"')
        assert not (await fetch_json(api, "/batches"))["data"]
        batch = (await api.post("/v1/batches/upload", **upload)).json()
        url = f"/batches/{batch['batch_id']}/items"
        first_page = await fetch_json(api, url, limit=10)
        second_page = await fetch_json(api, url, cursor=first_page["next_cursor"])
        await agent.services.sessions.cancel(second_page["data"][0]["session_id"])
        cancelled = await fetch_json(api, url, status="cancelled")

    assert (preview["total"], preview["guessed_encoding"]) == (12, "windows-1252")
    assert [item["request"] for item in preview["items"]] == [f"On Café {n}." for n in range(10)]
    assert (
        get_status_and_error_code(rejected) == (422, "invalid_request")
        and "file:4" in rejected.text
    )
    assert batch["template"] == "On {store}."
    assert [int(item["custom_id"]) for item in first_page["data"] + second_page["data"]] == [
        *range(1, 13)
    ]
    assert [item["custom_id"] for item in cancelled["data"]] == ["11"]


@embedded_only
async def test_patching_a_schedule_preserves_omitted_fields(api):
    batch = {"items": [{"fields": {"store": "Harbour"}}]}
    spec = {
        "cron": "0 0 1 1 *",
        "request": "On {store}.",
        "batch": batch,
        "budget": {"tokens": 9999},
    }
    await api.put("/v1/schedules/s", json=spec)
    change = {"cron": "30 6 1 1 *", "timezone": "Asia/Tokyo", "request": "All of {store}."}
    changed = (await api.patch("/v1/schedules/s", json=change)).json()
    rejected = await api.patch("/v1/schedules/s", json={"request": "On {shop}."})
    batch_id = (await api.post("/v1/schedules/s/trigger")).json()["batch_id"]
    cron_preview = await fetch_json(
        api, "/cron", cron=change["cron"], timezone="Asia/Tokyo", count=1
    )

    assert get_status_and_error_code(rejected) == (422, "invalid_request")
    assert get_status_and_error_code(await api.patch("/v1/schedules/none", json=change)) == (
        404,
        "not_found",
    )
    assert (await api.agent.wait_for_batch(batch_id)).budget.tokens == 9999
    assert (await api.agent.fetch_batch_results(batch_id))[0].request == "All of Harbour."
    assert cron_preview == {"in_words": changed["in_words"], "due_times": [changed["next_at"]]}
    assert "06:30" in cron_preview["in_words"] and changed["next_at"].endswith("-12-31T21:30:00Z")


@embedded_only
async def test_markdown_becomes_plain_elements_and_safe_links(api):
    async def parse_markdown(text):
        return (await api.post("/v1/markdown", json={"text": text})).raise_for_status().json()

    unsafe_markdown = "<b>x</b> [a](javascript:alert(1)) [b](/v1/me) [c](data:image/png;base64,AA) "
    [paragraph] = (await parse_markdown(unsafe_markdown + "![d](https://h.example/?q=1)"))[
        "children"
    ]
    repeated = await parse_markdown(f"[a]: https://h.example/{'x' * 40_000}\n\n" + "[a] " * 500)

    assert paragraph["children"][0].startswith("<b>x</b> [a](javascript:")
    assert [node for node in paragraph["children"] if not isinstance(node, str)] == [
        {"tag": "span", "children": ["b"]},
        {"tag": "span", "children": ["c"]},
        {"tag": "a", "children": ["[Image: d]"], "href": "https://h.example/?q=1"},
    ]
    assert len(json.dumps(repeated)) < 300_000
    assert "deep" in json.dumps(await parse_markdown("*" * 2000 + "deep" + "*" * 2000))
    assert (
        get_status_and_error_code(await api.post("/v1/markdown", json={"text": "x" * 100_001}))[0]
        == 422
    )


@embedded_only
@pytest.mark.parametrize(
    "fragment",
    ["![", "|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250 + "\n"],
    ids=["brackets", "tables"],
)
async def test_markdown_over_the_cpu_limit_is_rejected(api, fragment, monkeypatch):
    monkeypatch.setattr(markdown_tree, "MAX_CPU_SECONDS", 0.02)
    text = fragment * (markdown_tree.MAX_MARKDOWN_CHARS // len(fragment))

    assert get_status_and_error_code(await api.post("/v1/markdown", json={"text": text})) == (
        413,
        "too_large",
    )
