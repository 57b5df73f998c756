import json
import re
from itertools import pairwise

from harness.model import HttpErrorReply, ScriptedReply, build_task, build_tool_call
from harness.tool_loops import build_long_tool_result, build_tool_loop
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only
SINGLE_TASK = [build_task("a")]
SMALL_CONTEXT_LLM_ACCESS = {"default": {"context_window": 9000, "max_tokens": 1000}}
MAX_PROMPT_BYTES = 8000 * 3


def extract_facts(call):
    return " ".join(dict.fromkeys(re.findall(r"<fact \d+>", call.text)))


def get_task_prompts(model):
    return [call.body["messages"] for call in model.get_calls("task")]


def count_prefix_changes(model):
    return sum(
        after[: len(before)] != before for before, after in pairwise(get_task_prompts(model))
    )


async def start_looping_agent(start, model, tools, turn_count, **config_overrides):
    model.set_response("a", build_tool_loop(turn_count))
    model.set_response("compaction", extract_facts)
    tools.set_response("read", build_long_tool_result)
    return await start(
        work={"react": {"max_iterations": 500}},
        **{"llm_access": SMALL_CONTEXT_LLM_ACCESS} | config_overrides,
    )


async def test_200_turns_fit_the_context_at_constant_cost_without_losing_facts(
    start_agent, model, tools
):
    helper_config = {
        "providers": {"cheap": model.config | {"model": "cheap"}},
        "roles": {"helper": "cheap"},
    }
    agent = await start_looping_agent(
        start_agent, model, tools, 200, llm_access=SMALL_CONTEXT_LLM_ACCESS | helper_config
    )
    session = await agent.run_session(tasks=SINGLE_TASK)
    task_calls, compaction_calls = model.get_calls("task"), model.get_calls("compaction")

    assert (session.node_outputs, len(task_calls), len(tools.calls)) == (
        {"a": "Walked 200."},
        201,
        200,
    )
    prompt_sizes = [
        len(json.dumps([call.body["messages"], call.body["tools"]])) for call in task_calls
    ]
    assert max(prompt_sizes) < MAX_PROMPT_BYTES * 1.05 and sum(prompt_sizes[100:200]) < 1.15 * sum(
        prompt_sizes[:100]
    )
    assert not any("[Cut:" in call.text for call in task_calls)
    assert extract_facts(task_calls[-1]) == " ".join(f"<fact {index}>" for index in range(1, 201))
    assert {call.body["model"] for call in compaction_calls} == {"cheap"}
    assert count_prefix_changes(model) == len(compaction_calls) < 25
    first_prompt, last_prompt = get_task_prompts(model)[0], get_task_prompts(model)[-1]
    assert last_prompt[0] == first_prompt[0] and last_prompt[1]["content"].startswith(
        first_prompt[1]["content"]
    )


async def test_compacted_tool_result_can_be_read_again(start_agent, model, tools):
    agent = await start_looping_agent(start_agent, model, tools, 20)
    model.set_response(
        "compaction", lambda call: re.search(r"\((result:\d+)\) <fact 1>", call.text)[1]
    )

    def read_compacted_result(call):
        if not (notes_match := re.search(r"<notes>\n(.*)\n", call.text)):
            return build_tool_loop(20)
        is_result_reread = "<fact 1>" in call.results[-1]
        return (
            call.results[-1]
            if is_result_reread
            else build_tool_call("read_more", source=notes_match[1], offset=0)
        )

    model.set_response("a", read_compacted_result)

    assert (await agent.run_session(tasks=SINGLE_TASK)).node_outputs["a"] == build_long_tool_result(
        tools.calls[0]
    )


async def test_large_input_keeps_the_prompt_prefix_stable_in_a_long_loop(start_agent, model, tools):
    model.set_response("before", "x" * 100_000)
    agent = await start_looping_agent(start_agent, model, tools, 40)
    session = await agent.run_session(tasks=[build_task("before"), build_task("a", "before")])
    del model.calls[: model.calls.index(model.get_calls("compaction")[0]) + 1]

    assert session.node_outputs["a"] == "Walked 40."
    assert count_prefix_changes(model) == len(model.get_calls("compaction")) < 8


async def test_context_window_smaller_than_configured_causes_only_one_error(
    start_agent, model, tools
):
    agent = await start_looping_agent(
        start_agent, model, tools, 40, llm_access={"default": {"context_window": 16_000}}
    )
    context_error = HttpErrorReply(400, "the context length is exceeded")
    model.set_response(
        "a", lambda call: context_error if len(call.text) > 20_000 else build_tool_loop(40)
    )

    assert (await agent.run_session(tasks=SINGLE_TASK)).node_outputs["a"] == "Walked 40."
    assert len(model.get_calls("task")) == 41 + 1 and model.get_calls("compaction")


async def test_truncated_compaction_notes_are_discarded(start_agent, model, tools):
    agent = await start_looping_agent(start_agent, model, tools, 20)
    model.set_response("compaction", ScriptedReply("Half of the", finish_reason="length"))
    session = await agent.run_session(tasks=SINGLE_TASK)

    assert (*get_outcome(session), len(model.get_calls("compaction"))) == ("completed", None, 3)
    assert "not_compacted" in [
        getattr(event, "code", "") for event in await agent.fetch_events(session.session_id)
    ]
    assert not any("Half of the" in call.text for call in model.get_calls("task"))


async def test_compaction_is_skipped_for_short_loops_and_when_disabled(start_agent, model, tools):
    agent = await start_looping_agent(start_agent, model, tools, 9)
    tools.set_response("read", "x" * 9000)
    await agent.run_session(tasks=SINGLE_TASK)
    agent = await start_looping_agent(
        start_agent, model, tools, 20, agent={"compaction": {"enabled": False}}
    )
    await agent.run_session(tasks=SINGLE_TASK)

    assert (len(tools.calls), model.get_calls("compaction")) == (29, [])
