import json

import pytest

from cortex_api.http.auth import MAX_BODY_BYTES
from harness.model import build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.api.conftest import get_status_and_error_code
from tests.conftest import embedded_only


async def test_session_is_submitted_fetched_streamed_and_listed(api):
    submitted = await api.post("/v1/sessions", json={"request": "Go.", "metadata": {"k": 1}})
    path = f"/v1/sessions/{submitted.json()['session_id']}"
    session = (await api.get(path, params={"wait": 60})).json()
    stream = await api.get(f"{path}/events", headers={"Last-Event-ID": "2"})
    page = (await api.get("/v1/sessions", params={"status": "completed"})).json()

    assert (submitted.status_code, submitted.json()["status"]) == (202, "queued")
    assert (session["status"], session["user_id"]) == ("completed", "default")
    assert session["created_at"].endswith("Z") and session["duration_seconds"] > 0
    assert stream.headers["content-type"].startswith("text/event-stream")
    event_ids = [int(line[4:]) for line in stream.text.splitlines() if line.startswith("id: ")]
    assert event_ids == list(range(3, session["last_event_id"] + 1))
    del session["node_outputs"]
    assert page == {"data": [session], "next_cursor": None}
    assert get_status_and_error_code(await api.post(f"{path}/resume")) == (409, "not_resumable")


@embedded_only
async def test_long_poll_returns_at_the_wait_timeout(api, model):
    model.queue_responses("planner", BlockedResponse())
    session_id = (await api.post("/v1/sessions", json={"request": "Go."})).json()["session_id"]

    assert (await api.get(f"/v1/sessions/{session_id}?wait=0.1")).json()["finished_at"] is None


@pytest.mark.parametrize(
    ("body", "code", "expected_message"),
    [
        ({"request": " "}, "invalid_request", "blank"),
        ({"request": "x" * 1_000_001}, "invalid_request", "at most 1000000"),
        ({"requests": "Go."}, "invalid_request", "requests"),
        ({"priority": 11}, "invalid_request", "priority"),
        ({"user_id": "a\x00b"}, "invalid_request", "user_id"),
        ({"user_id": "system:a b"}, "invalid_request", "system:NAME"),
        ({"metadata": {"k": "x" * 70_000}}, "invalid_request", "65536"),
        ({"plan": {"tasks": [build_task("a", "a")]}}, "invalid_plan", "itself"),
        ({"plan": {"tasks": [build_task("a\r\nX: y")]}}, "invalid_plan", "pattern"),
        ({"plan": {"tasks": []}}, "invalid_plan", "no task"),
    ],
    ids=lambda value: str(value)[:24],
)
@embedded_only
async def test_invalid_submission_is_rejected_with_its_cause(api, body, code, expected_message):
    response = await api.post("/v1/sessions", json={"request": "Go."} | body)

    assert (
        get_status_and_error_code(response) == (422, code)
        and expected_message in response.json()["error"]["message"]
    )
    assert (await api.get("/v1/sessions")).json()["data"] == []


@pytest.mark.parametrize(
    "content",
    [
        b"{",
        b"\xff",
        b'{"request": "\\ud800"}',
        b'{"request": "a", "metadata": {"k": "\\ud800"}}',
        b'{"request": "a", "metadata": {"k": NaN}}',
        b'{"request": "a", "\\ud800": 1}',
        b'{"request": "a", "metadata": {"k": ' + b"[" * 220 + b"]" * 220 + b"}}",
        b"[" * 100_000,
    ],
    ids=lambda content: repr(content[:40]),
)
@embedded_only
async def test_malformed_json_body_is_a_client_error(api, content):
    headers = {"Content-Type": "application/json"}
    response = await api.post("/v1/sessions", content=content, headers=headers)

    assert get_status_and_error_code(response)[0] in (400, 422)


async def test_invalid_paths_and_parameters_are_client_errors(api):
    for path in ("/%00", "/%00/events", "?cursor=%00", "?limit=0", "?status=x", "/x?wait=nan"):
        assert get_status_and_error_code(await api.get(f"/v1/sessions{path}")) == (
            422,
            "invalid_request",
        )
    assert get_status_and_error_code(await api.get("/v1/nothing")) == (404, "not_found")
    assert get_status_and_error_code(await api.delete("/v1/sessions")) == (
        405,
        "method_not_allowed",
    )


@embedded_only
async def test_oversized_body_is_rejected_whether_or_not_it_is_chunked(api):
    async def generate_chunks():
        for _ in range(17):
            yield b" " * 2**20

    for content in (b" " * (MAX_BODY_BYTES + 1), generate_chunks()):
        assert get_status_and_error_code(
            await api.post("/v1/sessions/x/answers", content=content)
        ) == (
            413,
            "too_large",
        )


async def test_uploaded_batch_returns_results_in_file_order(api, model):
    model.set_response("synthesis", "=SUM(A1)\u2028")
    params = {"template": "Report on {store}.", "id_column": "store", "budget_tokens": 10_000}
    rejected = await api.post("/v1/batches/upload", params=params, content="store\nOslo\nOslo\n")
    created = await api.post(
        "/v1/batches/upload", params=params, content="x;Store\r\n1;Oslo\r\n2;Bern"
    )
    path = f"/v1/batches/{created.json()['batch_id']}"

    async def is_completed():
        return (await api.get(path)).json()["status"] == "completed"

    await wait_until_async(is_completed)
    lines = (await api.get(f"{path}/results")).text.splitlines()
    csv_response = await api.get(f"{path}/results", params={"format": "csv"})

    assert (
        rejected.json()["error"]["message"]
        == "file:3: duplicate custom_id 'Oslo' (first used at file:2)"
    )
    assert (created.status_code, created.json()["total"]) == (202, 2)
    assert [json.loads(line)["request"] for line in lines] == ["Report on Oslo.", "Report on Bern."]
    assert (
        csv_response.headers["content-type"].startswith("text/csv")
        and "\"'=SUM(A1)" in csv_response.text
    )
