import asyncio
import json
import threading
from typing import Annotated

import pytest
from pydantic import Field

from cortex_worker import ConfigError, CortexBuilder, CortexFramework, ToolFailed
from harness.model import HttpErrorReply, build_tool_call
from harness.waiting import wait_until
from harness.web import BlockedResponse

FAST_RETRY = {"retry": {"backoff_initial_ms": 1}}


async def run_agent(agent, request="Go.", **options):
    async with CortexFramework(config=agent.build()) as framework:
        return await framework.run_session("ana", request, **options)


async def test_nodes_of_each_type_form_a_static_graph(agent, model):
    loop, threads = asyncio.get_running_loop(), []

    @agent.node
    async def fetch(ctx):
        assert asyncio.get_running_loop() is loop
        return await ctx.call_tool("kit", "read", key=ctx.request)

    @agent.node(depends_on=["fetch"], name="summary")
    def summarise(ctx):
        threads.append(threading.current_thread())
        return {"said": ctx.wait(ctx.llm(ctx.deps["fetch"], system="Be brief.", max_tokens=9))}

    agent.node(lambda ctx: ('```json\n{"a": 1}\n```', "json"), name="pair")
    agent.node(lambda ctx: None, name="nothing")
    result = await run_agent(agent.task("last", depends_on=["summary"]))
    [summary_call] = model.get_calls("summary")

    assert result.error is None and not model.get_calls("planner")
    assert result.node_outputs == {
        "fetch": "read gave {'key': 'Go.'}",
        "summary": '{"said": "summary is done."}',
        "pair": '{"a": 1}',
        "nothing": "",
        "last": "last is done.",
    }
    assert (summary_call.body["max_tokens"], summary_call.body["messages"][0]["content"]) == (
        9,
        "Be brief.",
    )
    assert threads != [threading.current_thread()]


async def test_node_cannot_catch_an_outage_and_concurrent_replies_are_preserved(agent, model):
    hold, caught_errors = BlockedResponse("slow"), []
    failures = [HttpErrorReply(503)]

    def build_reply(call):
        if "second" in call.text and failures:
            asyncio.get_running_loop().call_later(0.2, hold.release)
            return failures.pop()
        return hold if "first" in call.text else "quick"

    model.set_response("both", build_reply)

    @agent.node
    async def both(ctx):
        try:
            return await asyncio.gather(ctx.llm("first"), ctx.llm("second"))
        except Exception as error:  # noqa: BLE001
            caught_errors.append(error)

    result = await run_agent(agent)
    assert (json.loads(result.node_outputs["both"]), caught_errors) == (["slow", "quick"], [])
    assert len(model.get_calls("both")) == 3 and result.tasks[0].attempts == 1


async def test_retry_repeats_only_failed_or_rejected_calls(agent, model, tools):
    side_effects = []
    tools.queue_responses("read", {"content": [], "isError": True})
    model.queue_responses("work", "kept", "not JSON", "[1]")

    @agent.node(output="json", **FAST_RETRY)
    async def work(ctx):
        assert await ctx.step("note", lambda: side_effects.append(1) or {"n": 1}) == {"n": 1}
        await ctx.call_tool("kit", "send")
        assert await ctx.llm("one") == "kept"
        await ctx.call_tool("kit", "read")
        return await ctx.llm("two")

    result = await run_agent(agent)
    assert (result.node_outputs, result.tasks[0].attempts) == ({"work": "[1]"}, 3)
    assert (side_effects, len(tools.get_calls("send")), len(tools.get_calls("read"))) == ([1], 1, 2)


async def test_step_that_raised_is_retried_only_on_resume(agent):
    attempts = []

    @agent.node(**FAST_RETRY)
    async def pay(ctx):
        return await ctx.step("charge", lambda: attempts.append(1) or 1 / (len(attempts) - 1))

    async with CortexFramework(config=agent.build()) as framework:
        failed = await framework.run_session("ana", "Go.")
        assert "ZeroDivisionError" in failed.error and len(attempts) == 1
        resumed = await framework.run_session("ana", resume_session_id=failed.session_id)
    assert resumed.node_outputs == {"pay": "1.0"}


async def test_node_can_catch_a_tool_failure_but_not_an_exceeded_budget(agent, tools):
    tools.set_response("read", {"content": [], "isError": True})

    @agent.node
    async def spend(ctx):
        with pytest.raises(ToolFailed):
            await ctx.call_tool("kit", "read")
        for number in range(3):
            try:
                await ctx.llm(f"Call {number}.")
            except Exception:  # noqa: BLE001
                break
        return "Pretending."

    assert (await run_agent(agent, budget={"tokens": 150})).error_code == "budget_exceeded"


async def test_function_tool_exposes_its_schema_and_validates_arguments(agent, model):
    @agent.tool
    async def add(left: int, right: Annotated[int, Field(gt=0)] = 1) -> dict:
        """Adds."""
        return {"sum": 10 // left + right}

    model.queue_responses(
        "work",
        build_tool_call("add", left="x"),
        build_tool_call("add", left=0),
        build_tool_call("add", left=5, right=2),
    )
    await run_agent(agent.task("work").execution_mode("static"))
    last_call = model.get_calls("work")[-1]

    assert last_call.tools["add"]["description"] == "Adds."
    assert last_call.tools["add"]["parameters"]["required"] == ["left"]
    assert "valid integer" in last_call.results[0] and "ZeroDivisionError" in last_call.results[1]
    assert last_call.results[2] == '{"sum": 4}'


def test_builder_error_names_the_invalid_value():
    with pytest.raises(ConfigError, match="'fetch' is not defined"):
        CortexBuilder("A").llm("local", "m").task("work", depends_on=["fetch"]).build()
    with pytest.raises(ConfigError, match="did you mean 'threshold'"):
        CortexBuilder("A").llm("local", "m").validation(treshold=1).build()


NODES_SOURCE = """
import asyncio, pathlib
from cortex_worker import CortexBuilder
agent = CortexBuilder("Coded").llm(**{model}).tool_server("kit", **{tools})

def append():
    with pathlib.Path("effects").open("a") as file:
        file.write("x")

@agent.node
async def work(ctx):
    await ctx.step("append", append)
    asked = ctx.llm("one"), ctx.llm("two"), ctx.llm("two")
    first = await asyncio.gather(*asked, ctx.call_tool("kit", "send"))
    return [*first[:3], await ctx.llm("held")]
"""


def test_a_worker_killed_inside_a_node_repeats_none_of_its_finished_calls(
    fleet, tmp_path, model, tools
):
    (tmp_path / "nodes.py").write_text(NODES_SOURCE.format(model=model.config, tools=tools.config))
    hold = BlockedResponse()
    model.set_response("work", lambda call: hold if call.text == "held" else call.text)
    fleet.variables["CORTEX_CONFIG"] = "nodes:agent"
    fleet.start_api()
    del fleet.variables["CORTEX_CONFIG"]
    worker_to_kill = fleet.add_worker("--app", "nodes:agent")
    session_id = fleet.api.submit_session()
    wait_until(lambda: hold.blocked_count)
    worker_to_kill.kill_group()
    hold.release()
    fleet.add_worker("--app", "nodes:agent")

    assert json.loads(fleet.api.wait_for_session(session_id)["node_outputs"]["work"]) == [
        "one",
        "two",
        "two",
        "held",
    ]
    assert sorted(call.text for call in model.get_calls("work")) == [
        "held",
        "held",
        "one",
        "two",
        "two",
    ]
    assert (len(tools.calls), (tmp_path / "effects").read_text()) == (1, "x")
