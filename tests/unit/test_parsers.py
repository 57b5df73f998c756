"""Fuzz tests: for any input, a parser returns a result or raises a Cortex error.

To run more examples, add `--hypothesis-profile thorough`.
"""

import asyncio
import json
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from itertools import islice, pairwise
from pathlib import Path

import httpx2
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cortex_api import AsyncClient
from cortex_worker.agents.prompting import parse_json_reply
from cortex_worker.agents.tasks.output_validation import normalize_output
from cortex_worker.base.cron import describe_cron, iterate_due_times, validate_cron
from cortex_worker.base.errors import ConfigError, CortexError, InvalidRequest
from cortex_worker.base.templates import fill_placeholders, list_placeholders, render_templates
from cortex_worker.base.text import extract_json_objects, parse_json_object, to_json
from cortex_worker.config.loader import load_config
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.task_types import TaskType
from cortex_worker.config.yaml_file import expand_variables, parse_yaml
from cortex_worker.evaluation.cases import FactMatcher, require_unambiguous_fact
from cortex_worker.formats.batch_items import read_items
from cortex_worker.llm.reply_builder import ReplyBuilder
from cortex_worker.llm.request import ModelCallFailed
from cortex_worker.models.batches import BatchSubmission, BatchSubmitOptions, FileOptions
from cortex_worker.models.budgets import Spend
from cortex_worker.models.calls import Reply
from cortex_worker.models.events import ResultEvent
from cortex_worker.models.plan import Plan, check_plan
from cortex_worker.models.questions import Question


def build_text_strategy(*fragments, max_fragments=14):
    return st.lists(st.sampled_from(fragments), max_size=max_fragments).map("".join)


FEWER_EXAMPLES = settings(max_examples=settings().max_examples // 4)
EDGE_CASE_SCALARS = st.sampled_from(
    [None, True, 0, -1, 1.5, 10**30, float("inf"), float("nan"), "", " ", "a", "\0", "\ud800", "~x"]
)
VALUES = (
    EDGE_CASE_SCALARS
    | st.lists(EDGE_CASE_SCALARS, max_size=2)
    | st.dictionaries(st.sampled_from(["a", "text"]), EDGE_CASE_SCALARS)
)
JSON_FRAGMENTS = build_text_strategy(
    *'{}[]:," \n\\', '"a"', '"n"', "1e999", "9" * 5000, "NaN", "null", '"\\ud800"', '{"n":',
    "```json\n", "\n```", "[" * 2000, "\r", "\0",
)  # fmt: skip


@st.composite
def corrupt_value(draw, value):
    """Draw a copy of `value` in which one nested element, or `value` itself, is replaced."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 9)) == 9:
        return draw(VALUES)
    key = draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy = value.copy()
    copy[key] = draw(corrupt_value(value[key]))
    return copy


PLAN = {
    "tasks": [
        {"id": task_id, "type": "t", "instruction": "", "depends_on": ["a"]} for task_id in "ab"
    ]
}
PLAN["tasks"][0]["depends_on"] = []


@given(JSON_FRAGMENTS, corrupt_value(PLAN), JSON_FRAGMENTS)
def test_fuzz_plan_embedded_in_prose(prefix, plan, suffix):
    with suppress(CortexError):
        parsed_plan = parse_json_reply(Plan, prefix + json.dumps(plan) + suffix)
        assert check_plan(parsed_plan, {"t": TaskType(name="t")}, 9).model_dump_json()


@given(JSON_FRAGMENTS, st.sampled_from(["json", "csv", "code"]))
@example('So: {"n":1e999}', "json")
def test_fuzz_task_output(text, output_format):
    with suppress(CortexError):
        output = normalize_output(TaskType(name="t", output_format=output_format), text)
        assert (
            parse_json_object(f'{{"a": {output}}}') if output_format == "json" else output in text
        )


@given(JSON_FRAGMENTS)
@example("[" * 2000)
@example("NaN")
@example("1e999")
@example('"\\ud800"')
def test_fuzz_form_answer(answer):
    form = {"properties": {"n": {}}}
    question = Question(clarification_id="c", task_id="t", kind="form", question="?", form=form)
    with suppress(InvalidRequest):
        assert parse_json_object(question.normalize_answer(answer).encode().decode()) is not None


TOOL_CALL = {
    "index": 0,
    "id": "c",
    "function": {"name": "f", "arguments": "{}"},
    "extra_content": "e",
}
DELTA = {"content": "a", "reasoning_content": "r", "thinking_blocks": [], "tool_calls": [TOOL_CALL]}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}
CHUNKS = [
    {"choices": [{field_name: DELTA, "finish_reason": "stop"}], "usage": USAGE}
    for field_name in ("delta", "message")
]


def assemble_reply(chunks, on_text=None):
    builder = ReplyBuilder(on_text)
    for chunk in chunks:
        builder.add_chunk(chunk)
    return builder.build_reply(Spend("task", "m", *(builder.tokens or (0, 0))[:2], None))


@example([{"choices": [{"message": {"content": 1}}]}])
@example([{"choices": [{"message": {"reasoning_content": ["a"]}}]}])
@example([{"choices": [{"delta": {}, "finish_reason": 1}]}])
@example([CHUNKS[0] | {"usage": {"prompt_tokens": -1}}])
@example([CHUNKS[0] | {"usage": {"prompt_tokens": float("inf")}}])
@given(st.lists(st.sampled_from(CHUNKS).flatmap(corrupt_value), min_size=1, max_size=2))
def test_fuzz_corrupted_stream(chunks):
    with suppress(ModelCallFailed):
        reply = Reply.model_validate_json(assemble_reply(chunks).model_dump_json())
        assert 0 <= reply.spend.prompt_tokens < 2**31 and 0 <= reply.spend.completion_tokens < 2**31


@given(st.lists(st.text()), st.lists(st.tuples(st.integers(0, 2), st.text(min_size=1))))
def test_reply_is_independent_of_chunk_boundaries(text_chunks, argument_chunks):
    call_headers = [
        {"index": call_index, "id": f"c{call_index}", "function": {"name": f"f{call_index}"}}
        for call_index in range(3)
    ]
    calls = [
        *call_headers,
        *(
            {"index": call_index, "function": {"arguments": text}}
            for call_index, text in argument_chunks
        ),
    ]
    deltas = [{"content": text_chunk} for text_chunk in text_chunks] + [
        {"tool_calls": [call]} for call in calls
    ]
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    chunks_by_offset = {}
    reply = assemble_reply(
        [{"choices": [choice]} for choice in choices], chunks_by_offset.__setitem__
    )

    assert reply.text == "".join(text_chunks) == "".join(chunks_by_offset.values())
    assert all(
        reply.text.startswith(text_chunk, offset) for offset, text_chunk in chunks_by_offset.items()
    )
    assert [call.arguments for call in reply.tool_calls] == [
        "".join(text for index, text in argument_chunks if index == call_index)
        for call_index in range(3)
    ]


@given(
    build_text_strategy(*"{}a_ \"':\n\xa0ß", "{a}", "{{a}}"),
    build_text_strategy("{a}", "{{", "\\1", "x"),
)
def test_placeholder_values_are_inserted_literally(template, value):
    names = list_placeholders(template)
    filled_with_nul = fill_placeholders(template, dict.fromkeys(names, "\0"))

    assert ("\0" in filled_with_nul) == bool(names)
    assert fill_placeholders(template, dict.fromkeys(names, value)) == filled_with_nul.replace(
        "\0", value
    )


EXPRESSIONS = build_text_strategy(
    *"[]().,|+/%~ ", "a", "b", "c", "0", "'x'", ".items", "|fromjson", "|first", "|list", "|int",
    "|map('upper')", "|dictsort", "|sum", "range(2)", " if ", "}} {{", "}}{% if a %}{{",
    max_fragments=5,
)  # fmt: skip


@example("a", "|dictsort", "text")
@example("a", "|map('upper')", ["b"])
@example("b", "|fromjson", None)
@given(st.sampled_from("abc"), EXPRESSIONS, VALUES)
def test_fuzz_argument_template(name, expression, value):
    arguments = {"x": f"{{{{ {name}{expression} }}}}"}
    with suppress(ValidationError, CortexError):
        TaskType(name="t", tool="s.t", arguments=arguments)
        filled = render_templates(arguments, {"a": value, "b": "[" * 2000})
        assert parse_json_object(to_json(filled)) is not None


BATCH_FILE_TEXT = build_text_strategy(
    *',;\t"\r\n \0{}\xa0\ufeffx', "request", "custom_id", "metadata", "request\n", "Total", "1",
    '{"request":', '"metadata":', '"\\ud800"', "1e999", "[" * 300, "\\ud800", "+2AA-",
)  # fmt: skip


@given(
    BATCH_FILE_TEXT,
    st.sampled_from([None, None, "utf-16", "utf-7", "unicode_escape", "zlib", "rot13"]),
)
def test_fuzz_batch_rows(text, encoding):
    with suppress(InvalidRequest):
        items = read_items(
            text.encode(), "f", BatchSubmitOptions(), FileOptions(encoding=encoding)
        ).items
        assert BatchSubmission.model_validate_json(BatchSubmission(items=items).model_dump_json())


@given(build_text_strategy(*"1,.-+e$%_* (a)²٣\xa0", "000", "999", max_fragments=8))
def test_unambiguous_fact_matches_its_own_text(fact):
    with suppress(InvalidRequest):
        require_unambiguous_fact(fact)
        assert fact in FactMatcher(fact)


CRON_FIELD = st.sampled_from(["*", "*", "1", "2"]) | build_text_strategy(
    *"*/-,#LW0125²", "31", "59", "FEB", "SUN", "LW", max_fragments=4
)


@given(
    st.lists(CRON_FIELD, min_size=5, max_size=6).map(" ".join),
    st.sampled_from(["UTC", "Europe/Berlin", "Australia/Lord_Howe", "Pacific/Apia"]),
    st.datetimes(datetime(1971, 1, 1), datetime(2199, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
)
def test_accepted_cron_expression_yields_increasing_due_times(cron, zone, after):
    try:
        cron = validate_cron(cron)
    except ValueError as error:
        assert "five fields" in str(error) or "never matches a date" in str(error)
        return
    times = [after.timestamp(), *islice(iterate_due_times(cron, zone, after.timestamp()), 3)]

    assert (
        describe_cron(cron)
        and len(times) == 4
        and all(earlier < later for earlier, later in pairwise(times))
    )


CONFIG = {
    "agent": {"name": "a", "description": "b"},
    "llm_access": {"default": {"provider": "local", "model": "m"}},
    "tool_servers": {"s": {"url": "http://127.0.0.1/mcp"}},
    "task_types": [{"name": "t", "tool": "s.t", "arguments": {"a": "b"}, "output_schema": {}}],
    "schedules": {"n": {"cron": "0 0 * * *", "request": "Go."}},
}
FULL_CONFIG = CortexConfig.model_validate(CONFIG).model_dump(mode="json")
FULL_CONFIG["tool_servers"] = CONFIG["tool_servers"]
del FULL_CONFIG["task_types"][0]["due_seconds"]
FRONT_MATTER = "---\ndescription: a\nmodel: local/m\n{}\n---\nDo it."
YAML_FRAGMENTS = build_text_strategy(
    *"[]{},:-?|>'\"#\t\n\0 ", ": ", "a", "&a ", "*a", "<<: ", "!!int ", "!!float ", "!!bool ",
    "!!set ", "!!binary ", "!!timestamp ", "!!str ", "0x_", "0b", "1:", "9" * 5000, "${", "X:-",
    '"\\ud800"', '"\\U99999999"', "=", max_fragments=6,
)  # fmt: skip


def assert_loads_or_reports_location(text, name="c.yaml"):
    Path(name).write_text(text)
    try:
        assert load_config(Path(name)).model_dump_json()
    except ConfigError as error:
        assert str(error).startswith(f"{name}:")


@example(CONFIG | {"task_types": [{"name": "t", "for_each": 0}]})
@example(CONFIG | {"agents": "\0"})
@given(corrupt_value(FULL_CONFIG))
@FEWER_EXAMPLES
def test_fuzz_config_values(config):
    assert_loads_or_reports_location(json.dumps(config))


@example("name: a", '"\\U99999999"')
@example("name: a", '"\\ud83d\\ude42"')
@example("name: a", "0x_")
@example("name: a", "!!bool []")
@example("name: a", "[" * 5000)
@given(st.sampled_from(["name: a", "a: b", "description: b"]), YAML_FRAGMENTS)
@FEWER_EXAMPLES
def test_fuzz_config_yaml_syntax(line, fragment):
    assert_loads_or_reports_location(yaml.safe_dump(CONFIG).replace(line, line[:-1] + fragment))


@given(st.sampled_from(["name: ", "tools: ", "memory: ", "tool_servers: ", ""]), YAML_FRAGMENTS)
def test_fuzz_front_matter_syntax(key, fragment):
    assert_loads_or_reports_location(FRONT_MATTER.format(key + fragment), "AGENTS.md")


def test_variable_nested_in_a_default_is_rejected():
    with pytest.raises(ConfigError, match="c:1: a variable's default cannot contain"):
        parse_yaml("a: ${A:-${B}}", Path("c"), {"A": "a", "B": "b"})


def test_large_inputs_are_parsed_in_linear_time():
    """A parser that rescans the remaining input at each token would exceed the test timeout."""
    fences, defaults = "```a\n" * 400_000, "${a:-" * 400_000

    assert list(extract_json_objects("." * 50_000_000 + '{"a"x' * 50_000 + "{}")) == [{}]
    assert normalize_output(TaskType(name="t", output_format="code"), fences) == fences
    assert expand_variables(defaults, {}) == defaults
    assert "b" in FactMatcher(f"a{'_' * 1_000_000}a b")


def test_csv_output_accepts_a_long_field():
    text = f"a\n{'x' * 200_000}"

    assert normalize_output(TaskType(name="t", output_format="csv"), text) == text


async def read_first_event(stream, split_offsets=()):
    async def iterate_chunks():
        for start, end in pairwise([0, *sorted(split_offsets), None]):
            yield stream[start:end]

    def build_response(request):
        return httpx2.Response(
            200, headers={"Content-Type": "text/event-stream"}, content=iterate_chunks()
        )

    client = AsyncClient("http://api", "token")
    client._transport.http = httpx2.AsyncClient(
        base_url="http://api", transport=httpx2.MockTransport(build_response)
    )
    async with aclosing(client), aclosing(client.sessions.events("s")) as events:
        return await anext(events)


@given(
    st.text() | build_text_strategy("\n", "\r", "\u2028", "\x85", "data:", "é"),
    st.sets(st.integers(0, 200)),
)
@FEWER_EXAMPLES
def test_client_parses_split_events_and_skips_unknown_event_types(text, split_offsets):
    event = ResultEvent(session_id="s", content=text, id=2)
    stream = f': ping\n\ndata: {{"type": "new"}}\nid: 1\n\ndata: {event.model_dump_json()}\n\n'

    assert asyncio.run(read_first_event(stream.encode(), split_offsets)) == event


@pytest.mark.parametrize("data", [b"<html>", b"{}", b'{"type": "result"}', b"\xff"])
async def test_client_rejects_a_non_cortex_event_stream(data):
    with pytest.raises(CortexError, match="did not answer as a Cortex API"):
        await read_first_event(b"data: " + data + b"\n\n")


def test_uncorrupted_fuzz_samples_are_valid():
    Path("c.yaml").write_text(json.dumps(FULL_CONFIG))
    Path("AGENTS.md").write_text(FRONT_MATTER.format("name: a"))

    assert load_config(Path("AGENTS.md")).agent.name == "a"
    assert load_config(Path("c.yaml")).agent.name == "a"
    assert check_plan(Plan(**PLAN), {"t": TaskType(name="t")}, 9).waves == [["a"], ["b"]]
    assert [assemble_reply([chunk]).tool_calls[0].name for chunk in CHUNKS] == ["f", "f"]
