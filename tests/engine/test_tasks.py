import asyncio
import json
import re
import threading
import time

import pytest

from harness.model import ScriptedReply, build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only
SINGLE_TASK = [build_task("a")]
HANDLER_CALLS = []
UNBLOCK_EVENT = threading.Event()


def summarise_context(ctx):
    return {"deps": ctx.deps, "request": ctx.request, "user": ctx.user_id}


async def fail_twice(ctx):
    HANDLER_CALLS.append(time.monotonic())
    if ctx.attempt < 3:
        raise ValueError("not yet")
    return "at last"


async def raise_cancelled_error(_):
    raise asyncio.CancelledError


def raise_system_exit(_):
    raise SystemExit(3)


def block_thread(_):
    HANDLER_CALLS.append(1)
    UNBLOCK_EVENT.wait(30)


def build_handler_config(function, **overrides):
    HANDLER_CALLS.clear()
    return {"handler": f"{__name__}:{function.__name__}", **overrides}


@pytest.mark.parametrize(
    ("invalid_reply", "expected_code"),
    [
        (ScriptedReply(""), "output_empty"),
        (ScriptedReply("half", finish_reason="length"), "output_truncated"),
        (ScriptedReply("half", finish_reason="content_filter"), "output_filtered"),
        (ScriptedReply(calls=[("send", {})], finish_reason="length"), "output_truncated"),
    ],
)
async def test_invalid_model_output_is_retried_and_then_fails(
    start_agent, model, tools, invalid_reply, expected_code
):
    model.set_response("a", invalid_reply)
    model.queue_responses("b", invalid_reply)
    agent = await start_agent(llm_access={"default": {"max_tokens": 100}})
    session = await agent.run_session(tasks=[build_task("a"), build_task("b")])

    assert [(task_view.status, task_view.attempts) for task_view in session.tasks] == [
        ("failed", 3),
        ("completed", 2),
    ]
    assert session.tasks[0].error.code == expected_code
    assert (session.node_outputs, tools.calls) == ({"b": "b is done."}, [])


async def test_retry_prompt_includes_the_error_and_no_tool_call_is_repeated(
    start_agent, model, tools
):
    schema = {
        "$defs": {"n": {"type": "integer", "minimum": 10}},
        "properties": {"total": {"$ref": "#/$defs/n"}},
        "required": ["total"],
    }
    model.queue_responses(
        "a", build_tool_call("send"), "no JSON", {"total": 3}, 'So:\n```json\n{"total": 12}\n```'
    )
    session = await (await start_agent(work={"output_schema": schema})).run_session(
        tasks=SINGLE_TASK
    )

    assert (session.node_outputs["a"], session.tasks[0].attempts) == ('{"total": 12}', 3)
    assert "$.total: 3 is less than the minimum of 10" in model.get_calls("a")[-1].text
    assert len(tools.calls) == 1


async def test_validation_notes_are_evaluated_by_a_model(start_agent, model):
    model.queue_responses("gate", {"passed": False, "reason": "Cite a source."})
    session = await (await start_agent(work={"validation_notes": "Has sources."})).run_session(
        tasks=SINGLE_TASK
    )

    assert (session.status, session.tasks[0].attempts) == ("completed", 2)
    assert "Has sources." in model.get_calls("gate")[0].text
    assert any("Cite a source." in call.text for call in model.get_calls("task"))


async def test_tool_calls_run_in_parallel_and_invalid_calls_return_errors(
    start_agent, model, tools
):
    hold = tools.set_response("read", BlockedResponse("figure"))
    calls = [("read", {"key": "1"}), ("read", "{oops"), ("reed", {}), ("read", {"key": "2"})]
    model.queue_responses("a", ScriptedReply(calls=calls))
    agent = await start_agent()
    session_id = await agent.submit_session(tasks=SINGLE_TASK)
    await wait_until_async(lambda: hold.blocked_count == 2)
    hold.release()

    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)
    first_result, invalid_json_error, unknown_tool_error, last_result = model.get_calls("a")[
        1
    ].results
    assert first_result == last_result == "figure"
    assert (
        "not a JSON object" in invalid_json_error and "did you mean 'read'?" in unknown_tool_error
    )


async def test_looping_model_stops_at_max_iterations_and_continues_on_resume(
    start_agent, model, tools
):
    model.set_response("a", build_tool_call("read", key="same"))
    agent = await start_agent(work={"react": {"max_iterations": 4}})
    session = await agent.run_session(tasks=SINGLE_TASK)

    assert session.tasks[0].error.code == "max_iterations"
    assert (len(model.calls), len(tools.calls)) == (4, 3)
    model.clear_responses()
    assert get_outcome(await agent.resume_session(session)) == ("completed", None)
    assert (len(model.get_calls("a")), len(tools.calls)) == (5, 4)


@pytest.mark.parametrize("source", ["tool", "input"])
async def test_large_text_is_truncated_with_a_marker_and_readable_in_pages(
    start_agent, model, tools, source
):
    full_text = "".join(f"{index:07}é" for index in range(130_000))
    tools.set_response("read", full_text)
    model.set_response("before", full_text)
    pages = {}

    def read_next_page(call):
        if source == "tool" and not call.results:
            return build_tool_call("read")
        visible_text = call.results[-1] if call.results else call.text.split('"before">\n')[1]
        marker_match = re.search(
            r'\n\[Cut: characters (\d+) to.*source "(.*)" and offset (\d+)', visible_text
        )
        pages[len(pages)] = visible_text[: marker_match.start()] if marker_match else visible_text
        return (
            build_tool_call("read_more", source=marker_match[2], offset=int(marker_match[3]))
            if marker_match
            else "Read it all."
        )

    model.set_response("a", read_next_page)
    tasks = SINGLE_TASK if source == "tool" else [build_task("before"), build_task("a", "before")]
    session = await (await start_agent()).run_session(tasks=tasks)

    assert session.node_outputs["a"] == "Read it all."
    assert "".join(pages.values()) == full_text
    assert max(len(call.text.encode()) for call in model.calls) < (32_768 - 4096) * 3


async def test_handler_receives_its_inputs_without_a_model(start_agent, model, tools):
    tools.set_response("read", '{"rows": [1, 2]}')
    task_types = [
        {"name": "fetch", "tool": "read", "arguments": {"key": "for {{ request }}"}},
        {
            "name": "items",
            "tool": "send",
            "arguments": {"rows": "{{ (deps.fetch | fromjson).rows }}", "n": 1},
            "depends_on": ["fetch"],
        },
        {
            "name": "sum",
            "depends_on": ["fetch", "items"],
            **build_handler_config(summarise_context),
        },
    ]
    agent = await start_agent(
        agent={"execution_mode": "static"}, llm_access=None, task_types=task_types
    )
    session = await agent.run_session("{{ 7*7 }}", user_id="ana")

    assert [call.arguments for call in tools.calls] == [
        {"key": "for {{ 7*7 }}"}, {"rows": [1, 2], "n": 1}
    ]  # fmt: skip
    assert json.loads(session.response)["deps"]["fetch"] == '{"rows": [1, 2]}'
    assert (session.status, session.validation_report, model.calls) == ("completed", None, [])


@pytest.mark.parametrize(("tool", "expected_call_count"), [("read", 3), ("send", 1)])
async def test_failing_tool_task_is_retried_only_if_the_tool_is_safe_to_repeat(
    start_agent, tools, tool, expected_call_count
):
    tools.set_response(tool, {"content": [], "isError": True})
    session = await (await start_agent(work={"tool": tool})).run_session(tasks=SINGLE_TASK)

    assert (session.tasks[0].error.code, len(tools.calls)) == ("tool_failed", expected_call_count)


async def test_undefined_template_variable_fails_the_task(start_agent, tools):
    task_type_config = {"tool": "read", "arguments": {"key": "{{ deps.ghost }}"}}
    error = (
        (await (await start_agent(work=task_type_config)).run_session(tasks=SINGLE_TASK))
        .tasks[0]
        .error
    )

    assert (error.code, "ghost" in error.message, tools.calls) == ("bad_arguments", True, [])


async def test_retries_back_off(start_agent):
    agent = await start_agent(
        work=build_handler_config(fail_twice, retry={"backoff_initial_ms": 200})
    )

    assert (await agent.run_session(tasks=SINGLE_TASK)).node_outputs == {"a": "at last"}
    assert HANDLER_CALLS[1] - HANDLER_CALLS[0] >= 0.2 and HANDLER_CALLS[2] - HANDLER_CALLS[1] >= 0.4


@pytest.mark.parametrize("function", [raise_cancelled_error, raise_system_exit])
async def test_base_exception_from_a_handler_does_not_stop_the_worker(start_agent, function):
    session = await (await start_agent(work=build_handler_config(function))).run_session(
        tasks=SINGLE_TASK
    )

    assert (session.tasks[0].status, session.tasks[0].attempts) == ("failed", 3)


async def test_task_timeout_aborts_the_model_call_and_is_retried(start_agent, model):
    hold = model.set_response("a", BlockedResponse())
    agent = await start_agent(work={"timeout_seconds": 1, "retry": {"max_attempts": 2}})
    session = await agent.run_session(tasks=SINGLE_TASK)

    assert (session.tasks[0].status, session.tasks[0].attempts) == ("timed_out", 2)
    await wait_until_async(lambda: hold.call_count and not hold.blocked_count)


async def test_timed_out_thread_is_not_retried_while_still_running(start_agent):
    session = await (
        await start_agent(work=build_handler_config(block_thread, timeout_seconds=0.5))
    ).run_session(tasks=SINGLE_TASK)
    UNBLOCK_EVENT.set()

    assert (session.tasks[0].status, HANDLER_CALLS) == ("timed_out", [1])
