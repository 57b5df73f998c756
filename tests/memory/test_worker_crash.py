from collections import Counter

from cortex_api import Client, FactSearch, TimelineFilter
from cortex_worker.models.common import UserScope
from harness.fleet import API_TOKEN, write_config
from harness.model import build_embeddings_response, build_task
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.memory.facts import MEMORY_ENABLED, build_embedding_config, build_fact


def test_killed_worker_loses_no_fact_and_repeats_no_completed_call(fleet, model, tmp_path):
    """Kill the worker during one session's task, a second's capture and a third's embedding."""
    write_config(tmp_path, model, memory=MEMORY_ENABLED, llm_access=build_embedding_config(model))
    fleet.start_api()
    first_worker, api, hold, held_calls = fleet.add_worker(), fleet.api, BlockedResponse(), []

    def hold_until_released(call, answer):
        return answer if hold.is_released else held_calls.append(call) or hold

    def respond_to_capture(call):
        city = call.text.partition("<request>\n")[2].split()[0]
        capture_reply = {"facts": [build_fact("city", f"Lives in {city}.")] * (city != "Work")}
        return hold_until_released(call, capture_reply) if city == "Oslo" else capture_reply

    def respond_to_embedding(call):
        answer = build_embeddings_response(texts := call.body["input"])
        return hold_until_released(call, answer) if "Lives in Rome" in texts[0] else answer

    def submit_session(request, user_id, task_id="t"):
        return api.submit_session(request, user_id=user_id, plan={"tasks": [build_task(task_id)]})

    (
        model.set_response("memory", respond_to_capture),
        model.set_response("embedding", respond_to_embedding),
    )
    model.set_response("slow", lambda call: hold_until_released(call, "Done."))
    api.wait_for_session(submit_session("Lisbon", "ana"))
    session_ids = [
        submit_session("Work", "ana", "slow"),
        submit_session("Oslo", "bob"),
        submit_session("Rome", "cy"),
    ]
    wait_until(lambda: hold.blocked_count == 3)
    api.wait_for_session(submit_session("Porto", "ana"))
    first_worker.kill_group()
    wait_until(lambda: not hold.blocked_count)
    hold.release()
    fleet.add_worker()
    sessions = [api.wait_for_session(session_id) for session_id in session_ids]

    assert [(session["status"], session["memory"]["errors"]) for session in sessions] == [
        ("completed", [])
    ] * 3
    call_counts = Counter((call.session, str(call.body)) for call in model.calls)
    assert call_counts - Counter(set(call_counts)) == Counter(
        (call.session, str(call.body)) for call in held_calls
    )
    assert (
        "Lisbon" in model.get_calls("slow")[1].text
        and "Porto" not in model.get_calls("slow")[1].text
    )
    with Client(fleet.url, API_TOKEN) as client:
        [oslo_fact] = client.memory.search(FactSearch(user_id="bob", query="oslo")).data
        assert client.memory.erase(oslo_fact.id, UserScope(user_id="bob")).erased == 1
        city_facts = client.memory.timeline(TimelineFilter(user_id="ana", key="city")).data
        assert [city_fact.text for city_fact in city_facts] == [
            "Lives in Lisbon.",
            "Lives in Porto.",
        ]
        assert client.memory.erase_all(UserScope(user_id="cy")).erased == 1
    remaining_counts = [
        len(api.get_json("/memory", user_id=user_id)["data"]) for user_id in ("ana", "bob", "cy")
    ]
    assert remaining_counts == [1, 0, 0]
