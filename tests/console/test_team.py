import re

from playwright.sync_api import expect

from harness.fleet import write_config
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.console.conftest import get_button, serve_console
from tests.teams.conftest import (
    TEAM_CONFIG,
    build_handoff_responder,
    get_calling_agent,
    write_agent,
)


def test_agent_is_selectable_and_handoffs_link_to_child_sessions(tmp_path, model, page):
    write_agent("first", handoffs=["second"]), write_agent("second")
    write_config(tmp_path, model, task_types=None, **TEAM_CONFIG)
    reply_by_agent = {
        "first": build_handoff_responder("second"),
        "second": (hold := BlockedResponse("Done.")),
    }
    model.set_response("answer", lambda call: reply_by_agent[get_calling_agent(call)])
    model.set_response("router", {"agent": "first"})
    with serve_console(tmp_path, "dev", "--port=0") as link:
        page.goto(link)
        page.get_by_role("link", name="Chat").first.click()
        page.get_by_label("Message").fill("Go.")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Watch").click()
        expect(page.locator("dl.properties")).to_contain_text("Agentfirst")
        handoff_bar = page.get_by_role("group", name="Other agents").locator(".bar")
        expect(handoff_bar).to_have_attribute("title", re.compile("answer: running"))
        hold.release()
        expect(handoff_bar).to_have_attribute("title", re.compile("answer: awaited"))
        expect(page.locator(".bar.warning")).to_have_count(0)
        page.get_by_role("region", name="Handoffs").get_by_role("link", name="second").click()
        expect(page.locator("dl.properties")).to_contain_text("Agentsecond")
        page.get_by_role("link", name="Parent session").click()
        page.locator("dl.properties").get_by_role("link", name="Open").click()

        page.get_by_label("Agent", exact=True).select_option("second")
        page.get_by_label("Message").fill("Again.")
        page.keyboard.press("Enter")
        expect(page.locator(".turn").nth(1)).to_contain_text("second ·")

        page.evaluate("location.hash = '#/batches/+'")
        csv_file = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"request\nOne.\n"}
        page.get_by_label("File").set_input_files(csv_file)
        page.get_by_label("Agent", exact=True).select_option("second")
        get_button(page, "Start 1 request").click()
        wait_until(lambda: "One." in model.calls[-1].text)
        assert (
            get_calling_agent(model.calls[-1]) == "second" and len(model.get_calls("router")) == 1
        )
