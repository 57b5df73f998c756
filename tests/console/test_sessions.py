import re

import pytest
from playwright.sync_api import expect

from harness.model import HttpErrorReply, build_scores, build_task, build_tool_call
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.console.conftest import MARKUP, download_file, get_button


def test_a_graph_is_drawn_as_it_runs_and_a_task_opens_by_keyboard(user, site):
    model, hold = site.model, site.model.queue_responses("c", BlockedResponse())
    model.plan = [
        build_task("a", instruction="Call read."),
        build_task("b"),
        build_task("c", "a", "b"),
    ]
    model.queue_responses("b", HttpErrorReply(503, "Overloaded"))
    model.set_response("validation", build_scores(0.8, "A little thin."))
    page = user.open_route(f"sessions/{user.api.submit_session('Compare the weeks.')}")

    expect(get_button(page.get_by_role("group", name="Wave 2"), "c, running")).to_be_visible()
    expect(page.get_by_role("group", name="Wave 1")).to_contain_text("2 of 2")
    expect(page.locator(".edges path").first).to_have_attribute("d", re.compile("^(M[^M]+){5}$"))
    [worker] = site.api.get_json("/workers")["data"]
    bars = page.get_by_role("group", name=worker["id"]).locator(".bar")
    expect(bars).to_have_count(4)
    assert sorted(bars.all_inner_texts()) == ["a", "b", "b", "c"]
    expect(page.get_by_label("Retries and rescues")).to_contain_text("Overloaded")

    get_button(page, "Plan, completed").focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    panel = page.get_by_role("dialog", name="a", exact=True)
    expect(panel.locator("summary strong")).to_have_text(["Model", "Tool", "Model"])
    expect(panel.locator(".properties")).to_contain_text("Tokens200Cost$0.20")
    expect(panel.get_by_label("Output")).to_contain_text("a is done.")
    panel.locator("summary").nth(1).click()
    expect(panel).to_contain_text("read gave")
    page.keyboard.press("Escape")
    expect(get_button(page, "a, completed")).to_be_focused()

    hold.release()
    expect(page.get_by_role("region", name="Answer")).to_contain_text("The answer.")
    expect(page.get_by_role("group", name="Validation")).to_contain_text("Overall0.80")
    expect(get_button(page, "Validation, completed")).to_be_visible()
    expect(get_button(page, "a, completed")).to_be_focused()


def test_cancel_resume_and_a_larger_budget(user, site):
    hold = site.model.queue_responses("b", BlockedResponse())
    session_id = user.submit_plan(build_task("a"), build_task("b", "a"), budget={"tokens": 150})
    page = user.open_route(f"sessions/{session_id}")
    wait_until(lambda: hold.call_count)
    get_button(page, "Cancel").click()
    get_button(page, "Cancel the session").click()
    expect(get_button(page, "b, cancelled")).to_be_visible()
    get_button(page, "Resume").click()
    expect(page.get_by_text("Budget exceeded.")).to_be_visible()
    get_button(page, "Resume").click()
    page.get_by_label("Budget in tokens").fill("100000")
    page.keyboard.press("Enter")

    expect(page.locator(".properties").get_by_role("status")).to_have_text("Completed")
    assert len(site.model.get_calls("a")) == 1


def test_page_reconnects_after_an_api_restart_without_missing_events(user, site):
    hold = site.model.queue_responses("b", BlockedResponse())
    session_id = user.submit_plan(build_task("a"), build_task("b", "a"), build_task("c", "b"))
    page = user.open_route(f"sessions/{session_id}")
    expect(page.locator(".bar")).to_have_text(["a", "b"])
    site.api_process.kill_group()
    try:
        expect(page.get_by_text("What you see may be out of date")).to_be_visible()
        hold.release()
        wait_until(lambda: site.model.get_calls("validation"))
    finally:
        site.start_api()

    expect(page.get_by_role("region", name="Answer")).to_contain_text("The answer.")
    expect(page.locator(".bar")).to_have_text(["a", "b", "c", "Answer", "Validation"])
    expect(page.get_by_text("What you see may be out of date")).to_be_hidden()


def test_markup_in_request_output_and_file_name_is_rendered_as_text(user, site):
    name = f"{MARKUP}.html"
    links = "[link](javascript:alert(1)) ![chart](http://127.0.0.1:9/seen.png) **bold**"
    site.model.queue_responses(
        "a", build_tool_call("create_document", name=name, content="Text."), f"See {MARKUP} {links}"
    )
    site.model.set_response("synthesis", f"<script>alert(1)</script>{MARKUP} {links}")
    site.model.set_response("validation", build_scores(feedback=MARKUP))
    files = [{"name": f"{MARKUP}.txt", "content": "eA=="}]
    write_task = build_task("a", type="write", instruction=MARKUP)
    session_id = user.submit_plan(write_task, request=MARKUP, thread_id="t", files=files)
    assert user.api.wait_for_session(session_id)["status"] == "completed"
    requested_urls = []
    user.page.on("request", lambda request: requested_urls.append(request.url))
    user.page.on("dialog", lambda _: pytest.fail("A script ran."))

    for route in ("chat/t", f"sessions/{session_id}?task=a"):
        page = user.open_route(route)
        expect(page.locator("h1:has(bdi), .bubble")).to_have_text(MARKUP)
        expect(page.locator(".answer .prose")).to_contain_text(f"<script>alert(1)</script>{MARKUP}")
        expect(page.locator("button.file bdi")).to_have_text([f"{MARKUP}.txt", f"a/{name}"])
        expect(page.locator(".answer a")).to_have_text(["[Image: chart]"])
        expect(page.locator("main img, main script")).to_have_count(0)
    expect(page.get_by_label("Output").locator("p")).to_contain_text(f"See {MARKUP} [link](")
    file_name, content = download_file(page, page.locator(".answer button.file"))
    assert file_name.endswith(".html") and b"<p>Text.</p>" in content
    expect(user.open_route("sessions").get_by_role("link", name=MARKUP)).to_be_visible()
    assert not [url for url in requested_urls if url.endswith(("/x", "seen.png"))]


def test_session_list_is_filtered_and_paginated_and_overview_shows_totals(user, site):
    expect(user.open_route("sessions").get_by_text("No sessions yet")).to_be_visible()
    site.model.set_response("bad", HttpErrorReply(400, "No good"))
    session_ids = [user.submit_plan(build_task("bad"), request="The bad one.")]
    session_ids += [user.submit_plan(build_task("a"), request=f"Number {n}.") for n in range(26)]
    for session_id in session_ids:
        user.api.wait_for_session(session_id)
    page, rows = user.page, user.page.locator("tbody tr")
    page.reload()
    expect(rows).to_have_count(25)
    get_button(page, "Next").click()
    expect(rows).to_contain_text(["Number 0.", "The bad one."])
    page.get_by_label("Status").select_option("failed")
    expect(rows).to_have_count(1)
    page.reload()
    rows.get_by_text("Failed").click()
    expect(page.get_by_role("heading", name="The bad one.")).to_be_visible()

    user.open_route("overview")
    for tile, expected_text in {
        "Completed": "26",
        "Failed or partial": "1",
        "Spent today": "$7.80",
    }.items():
        expect(page.get_by_role("group", name=tile).locator("strong")).to_have_text(expected_text)
    expect(page.get_by_role("region", name="Failures")).to_contain_text("No good")
    expect(page.get_by_role("region", name="Throughput").locator(".plot .error")).to_have_count(1)
    expect(page.get_by_role("region", name="Workers")).to_have_count(0)


def test_truncated_wave_still_shows_its_failed_item(user, site):
    site.model.set_response("list", list(range(320)))
    site.model.set_response("each[319]", HttpErrorReply(400))
    session_id = user.submit_plan(
        build_task("list", type="list"), build_task("each", "list", type="each")
    )
    user.api.wait_for_session(session_id)
    page = user.open_route(f"sessions/{session_id}")
    get_button(page, "each[319], failed").click()
    expect(page.get_by_role("dialog")).to_contain_text("refused by the script")
    get_button(page, "Show 21 more").click()

    expect(page.get_by_role("group", name="Wave 2").locator(".node")).to_have_count(321)
