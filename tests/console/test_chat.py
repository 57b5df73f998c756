import asyncio
import json
import threading

from aiohttp import web
from playwright.sync_api import expect

from harness.model import USAGE, build_task, build_tool_call
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.console.conftest import download_file, get_button


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def attach_file(page, name, content):
    file = {"name": name, "mimeType": "text/plain", "buffer": content}
    page.locator("input[type=file]").set_input_files(file)


def build_streaming_responder(release_event, *chunks):
    """Return a responder that streams `chunks`, the last only after `release_event` is set."""

    async def generate_events():
        for chunk in chunks:
            while chunk is chunks[-1] and not release_event.is_set():
                await asyncio.sleep(0.01)
            yield f"data: {json.dumps({'choices': [{'delta': {'content': chunk}}]})}\n\n".encode()
            await asyncio.sleep(0.2)
        final_chunk = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE}
        yield f"data: {json.dumps(final_chunk)}\n\ndata: [DONE]\n\n".encode()

    return lambda _: web.Response(body=generate_events(), content_type="text/event-stream")


def test_a_chat_with_a_file_a_question_a_streamed_answer_and_a_second_turn(user, site):
    model, release_event, page = site.model, threading.Event(), user.open_route("chat")
    model.queue_responses(
        "a", build_tool_call("ask_user", question="Which year?", options=["2025", "2026"])
    )
    model.queue_responses(
        "synthesis", build_streaming_responder(release_event, "Sales 📈 ", "**rose** ", "by 6%.")
    )
    expect(page.get_by_text("Does as it is told.")).to_be_visible()
    attach_file(page, "sales.csv", b"store,sales\nHarbour,48200\n")
    send_message(page, "How are sales?")
    get_button(page, "2026").click()

    expect(page.locator(".answer strong")).to_have_text("rose")
    expect(page.locator(".answer")).to_have_text("Sales 📈 rose")
    release_event.set()
    expect(page.get_by_text("score 0.90")).to_be_visible()
    expect(page.locator(".answer")).to_have_text("Sales 📈 rose by 6%.")
    assert "2026" in model.get_calls("a")[1].results[0] and "48200" in model.get_calls("a")[0].text

    send_message(page, "And returns?")
    expect(page.locator(".answer").last).to_have_text("The answer.")
    assert "How are sales?" in model.get_calls("planner")[1].text
    page.reload()
    expect(page.locator(".bubble")).to_have_text(["How are sales?", "And returns?"])
    expect(page.locator(".thread")).to_contain_text(["How are sales?"])
    assert download_file(page, page.locator("button.file"))[1].endswith(b"48200\n")


def test_message_is_preserved_after_rejection_or_lost_response_and_runs_once(user, site):
    page, hold = user.open_route("chat"), site.model.queue_responses("a", BlockedResponse())
    attach_file(page, "big.txt", b"x" * (2**20 + 1))
    send_message(page, "Read this.")
    expect(page.get_by_role("alert")).to_contain_text("exceeds the limit of 1 MB")
    get_button(page, "Remove big.txt").click()
    attach_file(page, "tool.exe", b"MZ")
    get_button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("allowed_mime_types")
    get_button(page, "Remove tool.exe").click()

    page.route("**/v1/sessions", lambda route: (route.fetch(), route.abort()), times=1)
    get_button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("Read this.")
    get_button(page, "Send").click()
    expect(page.locator(".bubble")).to_have_text("Read this.")
    wait_until(lambda: hold.call_count)
    get_button(page, "Stop").click()
    get_button(page, "Resume").click()

    expect(page.locator(".answer")).to_have_text("The answer.")
    assert len(user.api.get_json("/sessions")["data"]) == 1


def test_a_long_thread_loads_its_earlier_turns(user):
    for number in range(17):
        session_id = user.submit_plan(
            build_task("a"), request=f"Turn {number}.", thread_id="a/b ?#+"
        )
    user.api.wait_for_session(session_id)
    page = user.open_route("chat")
    page.get_by_role("link", name="Turn 0.").click()
    expect(page.locator(".bubble")).to_have_count(15)
    get_button(page, "Show earlier messages").click()

    expect(page.locator(".bubble")).to_have_text([f"Turn {number}." for number in range(17)])


def test_chat_shows_planner_direct_reply_and_clarification(user, site):
    site.model.queue_responses(
        "planner", {"tasks": [], "reply": "Hello!"}, {"tasks": [], "question": "Which?"}
    )
    page = user.open_route("chat")
    send_message(page, "Hi.")
    expect(page.locator(".answer")).to_have_text("Hello!")
    send_message(page, "Report.")
    page.get_by_label("Your answer").fill("The third quarter.")
    get_button(page, "Answer").click()

    expect(page.locator(".answer")).to_have_text(["Hello!", "The answer."])
    assert "The third quarter." in site.model.get_calls("planner")[-1].text
