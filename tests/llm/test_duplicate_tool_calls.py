"""A tool call that a response repeats runs once. Different calls with one id all run."""

import pytest

from cortex_worker.llm.reply_builder import ReplyBuilder
from cortex_worker.models.budgets import Spend
from harness.model import StreamedReply, build_task
from tests.conftest import embedded_only


def build_call(call_id, name, arguments, index=0):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


def assemble_calls(calls, response_format):
    builder = ReplyBuilder(None)
    if response_format == "message":
        builder.add_chunk(
            {"choices": [{"message": {"tool_calls": [build_call(*call) for call in calls]}}]}
        )
    else:
        for index, call in enumerate(calls):
            delta = {
                "tool_calls": [build_call(*call, index if response_format == "indexed" else 0)]
            }
            builder.add_chunk({"choices": [{"delta": delta, "finish_reason": "tool_calls"}]})
    return builder.build_reply(Spend("task", "m", 0, 0, None)).tool_calls


@pytest.mark.parametrize("response_format", ["message", "indexed", "single_index"])
@pytest.mark.parametrize(
    ("calls", "expected_indexes"),
    [
        ([("x", "send", '{"a": 1}')] * 3, [0]),
        ([("x", "send", '{"a": 1, "b": 2}'), ("x", "send", '{"b":2,"a":1}')], [0]),
        ([("x", "send", "{}"), ("y", "read", "{}"), ("x", "send", "{}")], [0, 1]),
        ([("x", "send", '{"a": 1}'), ("x", "send", '{"a": 2}')], [0, 1]),
        ([("x", "send", "{}"), ("x", "read", "{}")], [0, 1]),
        ([("x", "send", "{}"), ("y", "send", "{}")], [0, 1]),
        ([(None, "send", "{}"), (None, "send", "{}")], [0, 1]),
        ([("call00001", "send", "{}"), ("call00001", "read", "{}")], [0, 1]),
    ],
)
def test_only_identical_calls_are_merged(calls, expected_indexes, response_format):
    assembled = assemble_calls(calls, response_format)

    assert [(call.name, call.arguments) for call in assembled] == [
        calls[index][1:] for index in expected_indexes
    ]
    assert len({call.id for call in assembled}) == len(assembled)


def test_header_in_every_chunk_is_one_call():
    chunks = [("x", "send", fragment) for fragment in ("", '{"a": {}', "}", "")]

    assert [call.arguments for call in assemble_calls(chunks, "single_index")] == ['{"a": {}}']


@embedded_only
async def test_repeated_call_runs_once(start_agent, model, tools):
    calls = [
        build_call("x", "send", f'{{"key": "{key}"}}', index) for index, key in enumerate("112")
    ]
    model.queue_responses("a", StreamedReply([{"tool_calls": calls}], "tool_calls"))
    await (await start_agent()).run_session(tasks=[build_task("a")])

    assert sorted(call.arguments["key"] for call in tools.calls) == ["1", "2"]
