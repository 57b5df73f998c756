"""Measures tokens and CPU per turn of a long tool loop, with one tool and with hundreds."""

import json
import statistics
import sys

from harness.deployment import LocalDeployment
from harness.model import build_task
from harness.tool_loops import build_long_tool_result, build_tool_catalogue, build_tool_loop
from harness.tools import build_tool_definition

COMPACTION_SUMMARY = "A figure that was found, and where. " * 100
LONG_LOOP_SETTINGS = {"react": {"max_iterations": 1000}}
PLAN = {"tasks": [build_task("a", instruction="Count the invoices in billing.")]}


def estimate_tokens(call):
    return len(json.dumps([call.body["messages"], call.body.get("tools")])) // 4


def measure_loop(deployment, turn_count, session_count):
    deployment.model.set_response("a", build_tool_loop(turn_count))
    deployment.model.calls.clear()
    cpu_before = deployment.get_total_cpu_seconds()
    for _ in range(session_count):
        assert (
            deployment.api.wait_for_session(deployment.api.submit_session(plan=PLAN), 300)["status"]
            == "completed"
        )
    cpu, calls = deployment.get_total_cpu_seconds() - cpu_before, deployment.model.calls
    return {
        "turns": turn_count,
        "cpu_ms_per_turn": round(1000 * cpu / session_count / turn_count, 1),
        "prompt_tokens_per_turn": sum(map(estimate_tokens, calls)) // session_count // turn_count,
        "largest_prompt_tokens": max(map(estimate_tokens, calls)),
        "compactions": len(deployment.model.get_calls("compaction")) // session_count,
    }


def measure_short_session_cpu_ms(deployment):
    """Return the CPU ms of a planned session with one task that calls one tool."""
    deployment.model.plan = PLAN["tasks"]
    deployment.model.set_response("a", build_tool_loop(1))
    samples = []
    for _ in range(3):
        cpu_before = deployment.get_total_cpu_seconds()
        for _ in range(40):
            assert (
                deployment.api.wait_for_session(deployment.api.submit_session())["status"]
                == "completed"
            )
        samples.append(25 * (deployment.get_total_cpu_seconds() - cpu_before))
    return round(statistics.median(samples), 1)


CASES = {
    "1 tool": ({}, [], (50, 100, 200, 400)),
    "1 tool, steering": ({"steering": {"enabled": True}}, [], (200,)),
    "501 tools": ({}, build_tool_catalogue(), (200,)),
    "501 tools, no scout": (
        {"capability_scout": {"enabled": False}},
        build_tool_catalogue(),
        (200,),
    ),
    "1 tool, no compaction": ({"compaction": {"enabled": False}}, [], (50, 100, 200, 400)),
}
for name in sys.argv[1:] or CASES:
    agent_config, extra_tools, turn_counts = CASES[name]
    llm_access = {"default": {"context_window": 200_000}}
    with LocalDeployment(
        agent=agent_config, work=LONG_LOOP_SETTINGS, llm_access=llm_access
    ) as deployment:
        deployment.tools.tools = [build_tool_definition("read"), *extra_tools]
        deployment.tools.set_response("read", build_long_tool_result)
        deployment.model.set_response("compaction", COMPACTION_SUMMARY)
        deployment.fleet.add_worker()
        measure_loop(deployment, 20, 1)
        for turn_count in turn_counts:
            print(
                json.dumps(
                    {"case": name} | measure_loop(deployment, turn_count, 400 // turn_count)
                ),
                flush=True,
            )
        print(
            json.dumps(
                {"case": name, "cpu_ms_per_short_session": measure_short_session_cpu_ms(deployment)}
            )
        )
