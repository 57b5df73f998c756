"""Sign-in, the controls shown for each scope, and the commands that serve the console."""

import re

import pytest
from playwright.sync_api import expect

from harness.browser import PHONE_VIEWPORT
from harness.fleet import API_TOKEN, run_cortex, write_config
from harness.model import build_task
from harness.servers import execute_sql, find_unused_port
from harness.waiting import wait_until
from tests.console.conftest import PASSWORD, ConsoleUser, create_token, get_button, serve_console

READ_STORAGE_SCRIPT = (
    "JSON.stringify([localStorage, sessionStorage, document.cookie, location.href])"
)


def test_a_password_signs_in_one_tab_as_that_user(site, page):
    other_session_id = site.api.submit_session("Of another user.", user_id="bo")
    site.api.wait_for_session(site.api.submit_session("Of Ana.", user_id="ana"))
    page.goto(f"{site.url}/#/sessions")
    page.get_by_label("Name").fill("ana")
    page.get_by_label("Password").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The name or the password is wrong.")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")

    expect(page.locator("tbody a")).to_have_text(["Of Ana."])
    expect(page.get_by_role("link", name="Schedules")).to_have_count(0)
    for route, heading in {
        f"sessions/{other_session_id}": "Not found",
        "schedules": "Not allowed",
    }.items():
        page.goto(f"{site.url}/console/#/{route}")
        expect(page.get_by_role("heading")).to_have_text(heading)
    assert page.evaluate("localStorage.length") == 0 and not page.context.cookies()
    get_button(page, "Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert "Basic" not in page.evaluate(READ_STORAGE_SCRIPT)


def test_read_scope_hides_write_controls_and_revoked_token_is_cleared(site, page):
    session_id = site.api.submit_session(
        user_id="cy", plan={"tasks": [build_task("t", type="sign")]}
    )
    token = create_token(site, "cy", '["read"]')
    page.goto(site.url)
    get_button(page, "Use a token").click()
    page.get_by_label("Token").fill(f" CORTEX_API_TOKEN={token} ")
    page.get_by_label("Stay signed in").check()
    get_button(page, "Sign in").click()
    expect(page.get_by_text("Read only")).to_be_visible()
    tab = page.context.new_page()
    tab.goto(f"{site.url}/console/#/sessions/{session_id}")
    expect(tab.get_by_text("Answering needs the write scope.")).to_be_visible()
    expect(get_button(tab, "Cancel")).to_have_count(0)
    page.close()

    site.api.post(f"/sessions/{session_id}/cancel")
    execute_sql(
        site.variables["CORTEX_DATABASE_URL"],
        "UPDATE tokens SET revoked_at = 1 WHERE user_id = 'cy'",
    )
    expect(tab.get_by_text("Your sign-in is no longer valid.")).to_be_visible()
    assert token not in tab.evaluate(READ_STORAGE_SCRIPT)


def test_content_security_policy_blocks_html_injection_and_other_origins(site, browser):
    with pytest.raises(AssertionError) as raised, browser.open_page() as page:
        page.goto(site.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        cross_origin_url = f"{site.model.server.url}/seen"
        assert (
            page.evaluate(
                "url => fetch(url, {mode: 'no-cors'}).catch(() => 'refused')", cross_origin_url
            )
            == "refused"
        )
    assert "connect-src" in str(raised.value)


def test_every_page_fits_a_phone_viewport_and_has_accessible_control_names(site, browser):
    long_word = "W" * 300
    site.model.set_response(
        "synthesis", f"{long_word}\n\n|{'a|' * 40}\n|{'-|' * 40}\n\n    {long_word}"
    )
    site.api.wait_for_session(session_id := site.api.submit_session(long_word, thread_id="wide"))
    batch_id = site.api.post("/batches", json={"items": [{"request": long_word}]}).json()[
        "batch_id"
    ]
    wait_until(lambda: site.api.get_json(f"/batches/{batch_id}")["finished_at"])
    text_by_route = {
        "overview": "Queues: default",
        "sessions": "WWW",
        f"sessions/{session_id}": "Coherence",
        "chat/wide": "See the graph",
        "inbox": "Inbox",
        "batches": "1 request",
        f"batches/{batch_id}": "Download CSV",
        "batches/+": "New batch",
        "schedules": "fixed",
        "schedules/fixed": "Next runs",
        "schedules/+": "New schedule",
        "nothing": "There is no such page.",
    }
    with browser.open_page(viewport=PHONE_VIEWPORT, has_touch=True, color_scheme="dark") as page:
        console_user = ConsoleUser(site, page, API_TOKEN)
        console_user.api.close()
        for route, text in text_by_route.items():
            expect(console_user.open_route(route).locator("main")).to_contain_text(text)
            assert (
                page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
            ), route
            unnamed_control_pattern = (
                r"- (button|link|textbox|searchbox|combobox|checkbox|img)(:.*)?$"
            )
            assert not re.search(
                unnamed_control_pattern, page.locator("body").aria_snapshot(), re.MULTILINE
            ), route
        dark_color = page.evaluate(
            read_color_script := "getComputedStyle(document.body).backgroundColor"
        )
        get_button(page, "Switch between light and dark").click()
        page.reload()
        assert page.evaluate(read_color_script) != dark_color


def test_dev_link_signs_in_and_removes_the_token_from_the_url(tmp_path, model, page):
    write_config(tmp_path, model)
    with serve_console(tmp_path, "dev", "--port", "0") as link:
        page.goto(link)
        expect(page.get_by_role("group", name="Workers").locator("strong")).to_have_text("1")
        assert "token=" in link and "token" not in page.url


def test_publish_ui_without_authentication_serves_chat_only_on_loopback(tmp_path, model, page):
    ui = {"title": "Shop helper", "port": find_unused_port(), "auth": {"mode": "none"}}
    write_config(tmp_path, model, ui=ui)
    with serve_console(tmp_path, "publish", "ui") as link:
        page.goto(link)
        page.get_by_label("Message").fill("Hello.")
        page.keyboard.press("Enter")
        expect(page.locator(".answer")).to_have_text("The answer.")
        expect(page).to_have_title("Chat · Shop helper")
        assert link == f"http://127.0.0.1:{ui['port']}/console/#/chat"
        # The port is also in use.
        rejected = run_cortex(tmp_path, "publish", "ui", "--host", "0.0.0.0")

    assert rejected.returncode == 2 and "only for a loopback address" in rejected.stderr
