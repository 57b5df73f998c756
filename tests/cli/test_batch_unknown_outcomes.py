"""Items with `tool_outcome_unknown`, through the CLI, HTTP and the Python client."""

import json

import pytest
from aiohttp import web

from cortex_api import BatchSubmission, Client
from harness.fleet import API_TOKEN, run_cortex, write_config
from harness.model import build_task, build_tool_call
from harness.waiting import wait_until


@pytest.fixture(autouse=True)
def _fail_first_tool_call(model, tools):
    model.plan = [build_task("t")]
    model.set_response("t", lambda call: "".join(call.results) or build_tool_call("send"))
    tools.queue_responses("send", web.Response(status=500))


def test_cli_reports_skipped_items_and_the_option_that_includes_them(tmp_path, model, tools):
    write_config(tmp_path, model, tools)
    (tmp_path / "items.csv").write_text("request\nSend it.\n")
    run = run_cortex(tmp_path, "batch", "run", "items.csv", "-o", "out.csv", "--json")
    batch_id = json.loads(run.stdout)["batch_id"]
    command = ("batch", "retry", batch_id, "--include-unknown-outcomes")

    skipped = run_cortex(tmp_path, "batch", "retry", batch_id, "--json")
    batch = json.loads(skipped.stdout)
    assert (skipped.returncode, batch["status"], batch["skipped_count"]) == (1, "failed", 1)
    assert "1 item was not retried" in skipped.stderr and " ".join(command) in skipped.stderr
    assert batch["skipped_session_ids"][0] in skipped.stderr and len(tools.calls) == 1
    assert run_cortex(tmp_path, *command).returncode == 0 and len(tools.calls) == 2


def test_http_and_the_client_skip_by_default(fleet, tools):
    fleet.start_api(), fleet.add_worker()
    with Client(fleet.url, API_TOKEN) as client:
        batch_id = client.batches.submit(BatchSubmission(items=[{"request": "Send it."}])).batch_id
        wait_until(lambda: client.batches.get(batch_id).status == "failed")
        assert fleet.api.post(f"/batches/{batch_id}/retry").json()["skipped_count"] == 1
        assert client.batches.retry(batch_id).skipped_count == 1
        wait_until(lambda: client.batches.get(batch_id).status == "failed")
        assert len(tools.calls) == 1

        assert client.batches.retry(batch_id, include_unknown_outcomes=True).skipped_count == 0
        wait_until(lambda: client.batches.get(batch_id).status == "completed")
    assert len(tools.calls) == 2
