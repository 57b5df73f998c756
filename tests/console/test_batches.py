import csv
import io
import json

from aiohttp import web
from playwright.sync_api import expect

from cortex_worker.models.questions import APPROVE
from harness.model import HttpErrorReply, build_task, build_tool_call
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.console.conftest import MARKUP, download_file, get_button

STORES = [MARKUP, "Café", *(f"Store {n}" for n in range(28))]


def select_csv_file(page, text):
    file = {"name": "stores.csv", "mimeType": "text/csv", "buffer": text.encode("utf-8-sig")}
    page.get_by_label("File").set_input_files(file)


def test_a_batch_from_upload_to_download(user, site):
    site.model.plan = [build_task("t")]
    site.model.set_response(
        "planner",
        lambda call: (
            HttpErrorReply(400, "No good") if "Café" in call.text else {"tasks": [build_task("t")]}
        ),
    )
    page = user.open_route("batches")
    page.get_by_role("link", name="Upload a file").click()
    preview = page.get_by_role("region", name="Preview")
    select_csv_file(page, "Store;Sales\r\nHarbour;1\r\n;2\r\n")
    expect(preview).to_contain_text("valid names: store, sales")
    page.get_by_label("Template").fill("Report on {store}.")
    expect(preview.get_by_role("alert")).to_have_text("stores.csv, line 3: {store} is empty")
    expect(get_button(page, "Start")).to_be_disabled()
    select_csv_file(page, "Store;Sales\r\n" + "".join(f"{store};1\r\n" for store in STORES))
    expect(preview.locator("tbody tr")).to_contain_text([f"Report on {MARKUP}.", "Report on Café."])
    page.get_by_text("More options").click()
    page.get_by_label("Budget in dollars").fill("0")
    expect(preview.get_by_role("alert")).to_contain_text("greater than 0")
    page.get_by_label("Budget in dollars").clear()
    assert not user.api.get_json("/batches")["data"]
    get_button(page, "Start 30 requests").dblclick()

    status, rows = page.locator(".properties").get_by_role("status"), page.locator("tbody tr")
    expect(status).to_have_text("Partial")
    get_button(page, "Failed 1").click()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("No good")
    site.model.clear_responses()
    get_button(page, "Retry 1 item").click()
    get_button(page, "Retry").click()
    expect(status).to_have_text("Completed")
    get_button(page, "All").click()
    get_button(page, "Next").click()
    expect(rows).to_have_count(5)

    name, content = download_file(page, get_button(page, "Download CSV"))
    results = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    lines = download_file(page, get_button(page, "Download JSON Lines"))[1].splitlines()
    assert name.endswith(".csv") and len(user.api.get_json("/batches")["data"]) == 1
    assert [row["request"] for row in results] == [f"Report on {store}." for store in STORES]
    assert [json.loads(line)["response"] for line in lines] == ["The answer."] * 30


def test_retry_lists_skipped_items_and_repeats_their_calls_only_when_confirmed(user, site):
    site.tools.queue_responses("send", lambda _: web.Response(status=500))
    site.model.set_response("t", lambda call: "".join(call.results) or build_tool_call("send"))
    submission = {"items": [{"request": "Go."}], "plan": {"tasks": [build_task("t")]}}
    user.api.post("/batches", json=submission | {"interaction_mode": "interactive"})
    [session] = wait_until(lambda: user.api.get_json("/sessions", status="waiting")["data"])
    approval = {"clarification_id": session["clarifications"][0]["clarification_id"]}
    user.api.post(f"/sessions/{session['session_id']}/answers", json=approval | {"answer": APPROVE})
    page = user.open_route(f"batches/{session['batch_id']}")
    get_button(page, "Retry 1 item").click()
    get_button(page, "Retry").click()

    dialog = page.get_by_role("dialog", name="Skipped 1 item")
    expect(dialog.get_by_role("link")).to_have_text(session["session_id"])
    assert len(site.tools.get_calls("send")) == 1
    get_button(dialog, "Repeat the calls").click()
    expect(page.locator(".properties").get_by_role("status")).to_have_text("Completed")
    assert len(site.tools.get_calls("send")) == 2


def test_a_batch_is_paused_resumed_and_cancelled(user, site):
    site.model.set_response("t", BlockedResponse())
    user.api.post(
        "/batches", json={"items": [{"request": "Go."}], "plan": {"tasks": [build_task("t")]}}
    )
    page = user.open_route("batches")
    page.get_by_role("link", name="1 request").click()
    status_by_button = {
        "Pause": "Paused",
        "Resume": "Running",
        "Cancel": "Running",
        "Cancel the batch": "Cancelled",
    }
    for label, status in status_by_button.items():
        get_button(page, label).click()
        expect(page.locator(".properties").get_by_role("status")).to_have_text(status)
