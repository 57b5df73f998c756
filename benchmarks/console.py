"""Measures the console in Chromium, with a graph of 200 tasks and a batch of 100,000 items."""

import json
import statistics
import time
from contextlib import closing

from playwright.sync_api import expect

from harness.browser import Browser
from harness.deployment import LocalDeployment
from harness.fleet import API_TOKEN
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until

ITEM_COUNT, REPEAT_COUNT, CPU_SAMPLE_SECONDS = 100_000, 5, 10
GRAPH_TASKS = [
    *(build_task(f"store-{index}") for index in range(150)),
    *(
        build_task(f"region-{index}", *(f"store-{3 * index + offset}" for offset in range(3)))
        for index in range(49)
    ),
    build_task("summary", *(f"region-{index}" for index in range(49))),
]
# Chromium reports each period of over 50 ms in which the main thread is blocked.
_RECORD_LONG_TASKS_SCRIPT = """window.stalls = [];
new PerformanceObserver((list) => stalls.push(...list.getEntries().map((entry) => entry.duration)))
  .observe({type: "longtask"});"""


def measure_action_seconds(action, selector):
    """Return the seconds from `action` until `selector` matches, polling at each frame."""
    started_at = time.monotonic()
    action()
    page.wait_for_function(
        "(shown) => document.querySelector(shown)", arg=selector, timeout=120_000
    )
    return round(time.monotonic() - started_at, 2)


def measure_navigation_seconds(route, selector):
    """Return the median time to navigate to `route` from another page."""

    def navigate_once():
        measure_action_seconds(lambda: page.evaluate("location.hash = '#/inbox'"), ".narrow-layout")
        return measure_action_seconds(
            lambda: page.evaluate("(to) => { location.hash = to }", f"#/{route}"), selector
        )

    return statistics.median(navigate_once() for _ in range(REPEAT_COUNT))


def build_click_action(name):
    return lambda: page.get_by_role("button", name=name).click()


def measure_graph():
    deployment.model.latency = lambda: 0.3
    session_id = deployment.api.submit_session(plan={"tasks": GRAPH_TASKS})
    page.goto(f"{deployment.fleet.url}/console/#/sessions/{session_id}?token={API_TOKEN}")
    page.locator("[data-step='@validation'][data-status=completed]").wait_for(timeout=120_000)
    stalls = page.evaluate("stalls.splice(0)")
    deployment.model.latency = lambda: 0
    return {
        "stalls_while_it_runs_ms": [round(duration_ms) for duration_ms in stalls],
        "open_s": measure_navigation_seconds(
            f"sessions/{session_id}", ".bar[data-step='@validation']"
        ),
        "open_a_task_s": measure_action_seconds(build_click_action("region-7,"), ".panel .call"),
    }


def measure_server_cpu():
    """Return the fraction of one core that the servers use while the current page stays open."""
    cpu_before = deployment.get_total_cpu_seconds()
    page.wait_for_timeout(1000 * CPU_SAMPLE_SECONDS)
    return round((deployment.get_total_cpu_seconds() - cpu_before) / CPU_SAMPLE_SECONDS, 3)


def measure_batch():
    deployment.model.plan = [build_task("t")]
    deployment.model.queue_responses("t", *[HttpErrorReply(400)] * 3)
    (csv_path := deployment.directory / "in.csv").write_text(
        "store\n" + "".join(f"{index}\n" for index in range(ITEM_COUNT))
    )
    page.goto(f"{deployment.fleet.url}/console/#/batches/+")
    page.get_by_label("Template").fill("Report on store {store}.")
    results = {
        "preview_s": measure_action_seconds(
            lambda: page.get_by_label("File").set_input_files(csv_path), "tbody tr"
        ),
        "start_s": measure_action_seconds(build_click_action("Start"), ".meter"),
    }
    batch_id = page.url.rpartition("/")[2]
    wait_until(lambda: len(deployment.model.get_calls("validation")) > 200, 60)
    worker.kill_group()  # Measure only the console from here on.
    deployment.fleet.processes.remove(worker)
    results |= {
        "overview_s": measure_navigation_seconds("overview", ".tiles"),
        "overview_cpu": measure_server_cpu(),
        "sessions_s": measure_navigation_seconds("sessions", ".filters"),
        "open_s": measure_navigation_seconds(f"batches/{batch_id}", "tbody tr"),
        "batch_cpu": measure_server_cpu(),
        "failed_items_s": measure_action_seconds(
            build_click_action("Failed 3"), "tbody:not(:has(tr:nth-child(4)))"
        ),
    }
    started_at = time.monotonic()
    with page.expect_download(timeout=120_000) as download:
        build_click_action("Download CSV")()
    assert len(download.value.path().read_bytes().splitlines()) == ITEM_COUNT + 1
    results["download_s"] = round(time.monotonic() - started_at, 2)
    results["stalls_ms"] = [round(duration_ms) for duration_ms in page.evaluate("stalls.splice(0)")]
    expect(page.locator("tbody tr")).to_have_count(3)
    page.goto("about:blank")
    return results | {"no_page_cpu": measure_server_cpu()}


with (
    LocalDeployment(agent={"concurrency": {"max_tasks_per_session": 200}}) as deployment,
    closing(Browser()) as browser,
    browser.open_page() as page,
):
    worker = deployment.fleet.add_worker("--concurrency", "20")
    page.add_init_script(_RECORD_LONG_TASKS_SCRIPT)
    print(json.dumps({"graph": measure_graph()}), flush=True)
    print(json.dumps({"batch": measure_batch()}), flush=True)
