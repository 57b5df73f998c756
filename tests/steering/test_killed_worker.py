"""Kills a worker while one session of each steering feature has a model call in flight."""

from collections import Counter

from harness.fleet import write_config
from harness.model import build_scores, build_task, build_tool_call
from harness.tool_loops import build_long_tool_result, build_tool_catalogue, build_tool_loop
from harness.tools import build_tool_definition
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.builtin_tools.test_skills import write_skill

CONFIG = {
    "agent": {
        "skills": ["audit"],
        "steering": {"enabled": True},
        "acceptance": {"enabled": True},
        "compaction": {"after_tokens": 4000},
    },
    "work": {"react": {"max_iterations": 100}},
}
REPEATED_TOOL_CALL = build_tool_call("read", key="same")


def build_call_key(call):
    """Return a key that identifies `call`.

    The system prompt is excluded because the planner's system prompt lists the tools.
    """
    return call.session, call.role, str(call.body["messages"][1:])


def test_recovery_changes_no_decision_and_repeats_no_completed_call(fleet, model, tools, tmp_path):
    write_config(tmp_path, model, tools, **CONFIG)
    skill_path = write_skill("audit", "As it was.")
    tools.tools = [build_tool_definition("read"), *build_tool_catalogue()]
    tools.set_response("read", build_long_tool_result)
    hold, held_calls = BlockedResponse(), []

    def hold_until_released(answer):
        """Return a responder that withholds `answer` from the first worker."""
        return lambda call: answer if hold.is_released else held_calls.append(call) or hold

    def respond_as_planner(call):
        if "The reviewer said" in call.text:
            return {"tasks": [build_task("more")]}
        if "the user answered: Q3" in call.text:
            return hold_until_released({"tasks": [build_task("first")], "criteria": ["Has more"]})
        if "Vague." in call.text:
            return {"tasks": [], "question": "Which quarter?"}
        return {"tasks": [build_task("first")], "criteria": ["Has more"]}

    def build_wrap_up_responder(turn):
        hand_in_call = build_tool_call("hand_in", result="Some.", undone=["the rest"])
        return lambda call: hold_until_released(hand_in_call) if "hand_in" in call.tools else turn

    model.set_response("planner", respond_as_planner)
    model.set_response(
        "validation", lambda call: build_scores() | {"unmet": [] if "more is" in call.text else [1]}
    )
    model.set_response("more", hold_until_released("more is done."))
    model.set_response(
        "long",
        lambda call: (
            hold_until_released(build_tool_loop(30))
            if "<fact 25>" in call.text
            else build_tool_loop(30)
        ),
    )
    model.set_response(
        "compaction", lambda call: f"Notes number {len(model.get_calls('compaction'))}."
    )
    model.queue_responses("search", build_tool_call("find_tools", query="payroll shift"))
    model.set_response("search", hold_until_released("Found."))
    model.queue_responses("skilled", build_tool_call("read_skill", name="audit"))
    model.set_response("skilled", hold_until_released("Audited."))
    model.set_response("loop", build_wrap_up_responder(REPEATED_TOOL_CALL))
    model.set_response("costly", build_wrap_up_responder(build_tool_loop(99)))
    fleet.start_api()
    first_worker, api = fleet.add_worker(), fleet.api
    submissions = {
        name: {"plan": {"tasks": [build_task(name)]}}
        for name in ("long", "search", "skilled", "loop", "costly")
    }
    submissions["costly"]["budget"] = {"tokens": 3000}
    session_ids = {name: api.submit_session(**fields) for name, fields in submissions.items()}
    session_ids |= {"gap": api.submit_session(), "vague": api.submit_session("Vague.")}
    [question] = wait_until(
        lambda: api.get_json(f"/sessions/{session_ids['vague']}")["clarifications"]
    )
    answer = {"clarification_id": question["clarification_id"], "answer": "Q3"}
    api.post(f"/sessions/{session_ids['vague']}/answers", json=answer).raise_for_status()
    wait_until(lambda: hold.blocked_count == len(session_ids))
    first_worker.kill_group()
    wait_until(lambda: not hold.blocked_count)
    hold.release()
    # A repeated search would rank this tool first.
    tools.tools.append(build_tool_definition("payroll_shift"))
    skill_path.write_text(skill_path.read_text().replace("As it was.", "Edited."))
    fleet.add_worker()
    statuses = {
        name: api.wait_for_session(session_id)["status"] for name, session_id in session_ids.items()
    }

    assert statuses == dict.fromkeys(session_ids, "completed") | {
        "loop": "partial",
        "costly": "partial",
    }
    assert "As it was." in model.get_calls("skilled")[-1].results[0]
    model_call_counts = Counter(map(build_call_key, model.calls))
    assert model_call_counts - Counter(set(model_call_counts)) == Counter(
        map(build_call_key, held_calls)
    )
    tool_call_counts = Counter(call.meta["cortex/idempotency_key"] for call in tools.calls)
    assert (set(tool_call_counts.values()), len(model.get_calls("steering"))) == ({1}, 2)
    code_counts = Counter(
        event.get("code")
        for session_id in session_ids.values()
        for event in api.stream_events(session_id)
    )
    assert [code_counts[code] for code in ("replanning", "wrapping_up", "extra_wave")] == [2, 2, 2]
    assert code_counts["compacting"] == len(model.get_calls("compaction")) > 2
