from playwright.sync_api import expect

from tests.console.conftest import get_button


def test_a_schedule_is_added_run_changed_paused_and_deleted(operator):
    page, api = operator.open_route("schedules"), operator.api
    page.get_by_role("link", name="New schedule").click()
    next_runs = page.get_by_role("region", name="Next runs")
    page.get_by_label("Name").fill("fixed")
    page.get_by_role("textbox", name="Request").fill("What changed on {yesterday}?")
    page.get_by_label("Cron expression").fill("61 6 * * *")
    expect(next_runs).to_contain_text("Bad minute")
    page.get_by_label("Cron expression").fill("30 6 1 2 *")
    page.get_by_label("Time zone").fill("Asia/Tokyo")
    expect(next_runs.get_by_role("listitem")).to_contain_text(["06:30 GMT+9"] * 5)
    get_button(page, "Save").click()
    expect(page.get_by_role("alert")).to_contain_text("already a schedule named fixed")
    page.get_by_label("Name").fill("morning")
    get_button(page, "Save").click()

    get_button(page, "Run now").click()
    expect(next_runs.get_by_role("listitem").first).to_contain_text("1 Feb")
    expect(page.locator("tbody tr")).to_contain_text("Completed")
    page.locator("tbody a").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("What changed on 20")
    page.get_by_role("link", name="morning").click()
    page.get_by_role("link", name="Edit").click()
    get_button(page, "Monthly").click()
    page.get_by_label("If a run is still in progress").select_option("queue")
    get_button(page, "Save").click()
    get_button(page, "Pause").click()
    expect(next_runs).to_contain_text("None while the schedule is paused")
    expected = {"cron": "0 7 1 * *", "timezone": "Asia/Tokyo", "overlap": "queue", "paused": True}
    assert api.get_json("/schedules/morning").items() >= expected.items()

    get_button(page, "Delete").click()
    get_button(page, "Delete the schedule").click()
    expect(page.locator("tbody a")).to_have_text(["fixed"])
    page.locator("tbody a").click()
    expect(page.get_by_text("to change it, edit the config")).to_be_visible()
    expect(page.get_by_role("link", name="Edit")).to_have_count(0)


def test_budget_and_webhook_are_set_preserved_by_an_edit_and_removed(operator, site):
    page, api = operator.open_route("schedules"), operator.api
    page.get_by_role("link", name="New schedule").click()

    def save_schedule():
        get_button(page, "Save").click()
        page.get_by_role("link", name="Edit").click()
        saved = api.get_json("/schedules/guarded")
        assert "SECRET" not in str(saved)
        return saved["budget"]["tokens"], saved["webhook_host"]

    page.get_by_label("Name").fill("guarded")
    page.get_by_role("textbox", name="Request").fill("Go.")
    page.get_by_label("Cron expression").fill("0 0 1 1 *")
    page.get_by_label("Budget in tokens").fill("5000")
    page.get_by_label("Webhook address").fill(f"{site.url}/SECRET")
    assert save_schedule() == (5000, "127.0.0.1")
    page.get_by_role("textbox", name="Request").fill("Go on.")
    assert save_schedule() == (5000, "127.0.0.1")
    page.get_by_label("Budget in tokens").fill("")
    page.get_by_label("Remove the webhook").check()
    assert save_schedule() == (None, None)
    api.delete("/schedules/guarded").raise_for_status()
