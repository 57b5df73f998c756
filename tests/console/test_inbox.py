from playwright.sync_api import expect

from harness.fleet import write_config
from harness.model import build_task, build_tool_call
from harness.waiting import wait_until
from tests.conftest import call_or_skip
from tests.console.conftest import MARKUP, ConsoleUser, create_token, get_button, serve_console
from tests.tools.conftest import EverythingServer


def test_an_approval_shows_the_exact_arguments_and_only_that_call_is_made(user, site):
    arguments = {"to": f"{MARKUP}\u202e", "account": 2**63 + 1, "body": "One.\nTwo."}
    site.model.queue_responses("mail", build_tool_call("send", **arguments))
    site.model.queue_responses("spam", build_tool_call("send", to="all"))
    session_id = user.submit_plan(build_task("mail"), build_task("spam"))
    wait_until(lambda: user.api.get_json(f"/sessions/{session_id}")["status"] == "waiting")
    page = user.open_route("inbox")
    mail, spam = (page.get_by_label(f"Approval from {name}") for name in ("mail", "spam"))

    expect(mail.locator("dd")).to_have_text([f'"{MARKUP}\\u{{202e}}"', str(2**63 + 1), "One. Two."])
    expect(page.get_by_role("link", name="Inbox")).to_contain_text("2")
    get_button(spam, "Deny").click()
    expect(spam).to_be_hidden()
    assert not site.tools.get_calls("send")
    get_button(mail, "Approve").click()

    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    assert user.api.wait_for_session(session_id)["status"] == "completed"
    assert [call.arguments for call in site.tools.get_calls("send")] == [arguments]


def test_external_task_owner_reports_status_and_updates_preserve_typed_text(user, site):
    session_id = user.submit_plan(build_task("lease", type="sign", instruction="Sign the lease."))
    owner = ConsoleUser(site, user.page, create_token(site, "legal"))
    card = owner.open_route("inbox").get_by_label("External task from lease")
    owner.api.close()
    note_input = card.get_by_label("Result or note")
    note_input.fill("Waiting for the bank.")
    get_button(card, "Blocked").click()
    expect(card.locator(".notice")).to_have_text("Waiting for the bank.")
    # The task's owner cannot open the session.
    expect(card.get_by_role("link")).to_have_count(0)
    note_input.fill("Signed on")
    user.api.post(
        f"/sessions/{session_id}/tasks/lease/reports", json={"status": "progress", "progress": 50}
    )
    expect(card.get_by_label("50% done")).to_be_visible()
    user.page.keyboard.type(" Monday.")
    get_button(card, "Done").click()

    assert user.api.wait_for_session(session_id)["node_outputs"] == {"lease": "Signed on Monday."}


def test_tool_elicitation_form_is_submitted_from_the_inbox(tmp_path, model, page):
    server = call_or_skip(lambda: EverythingServer("stdio"))
    write_config(tmp_path, model, tool_servers={"kit": server.config})
    model.plan = [build_task("a")]
    model.queue_responses("a", build_tool_call("trigger-elicitation-request"))
    with serve_console(tmp_path, "dev", "--port", "0") as link:
        page.goto(link.replace("#/", "#/chat"))
        page.get_by_label("Message").fill("Ask me.")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Form from a")).to_be_visible()
        page.get_by_role("link", name="Inbox").click()
        expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        page.get_by_label("String", exact=True).fill("Marker")
        page.get_by_label("Boolean").select_option("No")
        page.get_by_label("Integer").fill("7")
        get_button(page, "Send").click()
        expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
        [result] = wait_until(lambda: model.get_calls("a")[-1].results)

    assert '"name": "Marker"' in result and '"check": false' in result and '"integer": 7' in result
