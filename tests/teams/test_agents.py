import importlib
import json
import sys
from pathlib import Path

import pytest

from cortex_worker import CortexBuilder, CortexFramework
from cortex_worker.base.errors import ConfigError, InvalidRequest
from cortex_worker.config.functions import load_object
from cortex_worker.config.loader import load_config
from cortex_worker.models.schedules import ScheduleSpec
from cortex_worker.testing import MockLLMClient, ToolUse
from harness.fleet import run_cortex, write_config
from harness.model import build_task, build_tool_call
from tests.conftest import embedded_only
from tests.running_agent import get_outcome
from tests.teams.conftest import NO_VALIDATION, get_calling_agent, write_agent

ROUTING_CONFIG = {"agents": "agents", "task_types": None}
PLANNER_CONFIG = """\
agent: {name: Planner, description: Plans.}
task_types: [{name: work, tool_servers: [kit]}]
"""


def write_planner(extra_yaml=""):
    path = Path("agents/planner/cortex.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(PLANNER_CONFIG + extra_yaml)


async def test_request_without_an_agent_is_routed_by_description(start_agent, model, agent_scripts):
    write_agent("poet", "Rhyme always.", **NO_VALIDATION), write_planner()
    agent = await start_agent(**ROUTING_CONFIG)
    model.queue_responses("router", {"agent": "bard"}, {"agent": "poet"}, {"agent": "Planner"})
    poet_session = await agent.run_session("A poem.", thread_id="chat")
    assert (poet_session.agent, poet_session.response, poet_session.validation_report) == (
        "poet",
        "poet says so.",
        None,
    )
    assert [call.role for call in model.calls] == ["router", "router", "task"]
    assert "- poet: Knows about poet." in model.calls[0].text
    assert "Rhyme always." in model.calls[2].text and not model.calls[2].tools
    assert "Routed to poet." in str(await agent.fetch_events(poet_session.session_id))

    planner_session = await agent.run_session("Now a report.", thread_id="chat")
    assert (planner_session.agent, planner_session.status, len(planner_session.tasks)) == (
        "Planner",
        "completed",
        3,
    )
    assert "poet says so." in model.get_calls("router")[-1].text
    assert planner_session.validation_report.passed and "read" in model.get_calls("a")[0].tools

    await agent.run_session("Another.", agent="poet", thread_id="chat")
    assert len(model.get_calls("router")) == 3 and "User: A poem." in model.calls[-1].text


@embedded_only
async def test_unroutable_requests_and_unknown_agents_are_rejected(
    start_agent, model, agent_scripts
):
    write_agent("poet"), write_planner()
    agent = await start_agent(**ROUTING_CONFIG)
    with pytest.raises(InvalidRequest, match=r"No agent is named 'poett'.*poet"):
        await agent.submit_session(agent="poett")
    with pytest.raises(InvalidRequest, match="Set `agent` to that agent's name"):
        await agent.submit_session(tasks=[build_task("t")])
    with pytest.raises(InvalidRequest, match="`pin_plan`"):
        spec = ScheduleSpec(cron="0 3 * * *", request="Go.", pin_plan=True)
        await agent.services.schedules.put("nightly", spec)
    spec_with_agent = ScheduleSpec(cron="0 3 * * *", request="Go.", agent="poet")
    assert (await agent.services.schedules.put("nightly", spec_with_agent)).agent == "poet"
    model.set_response("router", {"agent": "nobody"})
    assert get_outcome(await agent.run_session()) == ("failed", "no_route")
    batch_id = await agent.submit_batch(2, tasks=None, agent="poet", report="Sum up.")
    batch = await agent.wait_for_batch(batch_id)
    assert [result.response for result in await agent.fetch_batch_results(batch_id)] == [
        "poet says so."
    ] * 2
    assert batch.status == "completed" and len(model.get_calls("synthesis")) == 1


@embedded_only
async def test_agents_have_separate_modules_and_share_the_teams_model(start_agent, agent_scripts):
    for name in ("left", "right"):
        agent_directory = write_agent(name, tools=["own_tools:side"], model="fast").parent
        (agent_directory / "own_tools.py").write_text(f"def side() -> str:\n    return '{name}'\n")
        agent_scripts[name] = lambda call: "".join(call.results) or build_tool_call("side")
    provider_config = (await start_agent(workers=0)).runtime.config.llm_access.default.model_dump(
        exclude_unset=True
    )
    providers = {"fast": provider_config | {"model": "quick", "requests_per_minute": 4}}
    agent = await start_agent(
        llm_access={"providers": providers}, **ROUTING_CONFIG, **NO_VALIDATION
    )
    left_session, right_session = (
        await agent.run_session(agent="left"),
        await agent.run_session(agent="right"),
    )
    assert (left_session.response, right_session.response) == ("left", "right")
    assert list(left_session.token_usage.by_model) == ["local/quick"]
    session_id = await agent.submit_session(agent="left")
    async for event in agent.services.sessions.events(session_id):
        if getattr(event, "code", None) == "postponed":
            break
    else:
        pytest.fail("The fifth call was not deferred by requests_per_minute=4.")


@pytest.mark.parametrize(
    ("write_files", "expected_error"),
    [
        (lambda: write_planner("storage: {base_path: here}"), r"planner/cortex.yaml:3: storage: "),
        (lambda: write_planner("validation: {treshold: 1}"), r"cortex.yaml:3: .*'threshold'"),
        (lambda: write_agent("a", handoffs=["b"]), r"AGENTS.md:3: handoffs: no other agent .* 'b'"),
        (lambda: write_agent("a", handoff=["b"]), r"AGENTS.md:3: handoff: .*'handoffs'"),
        (lambda: write_agent("a", tool_servers="kitt"), ":3: tool_servers: 'kitt' is not defined"),
        (
            lambda: write_agent("a", model="gemini-x"),
            ":3: model: the value takes .* gemini/gemini-x",
        ),
        (
            lambda: write_agent("a", tools="Read, Grep"),
            ":3: tools.0: expected a function name as `module:function`",
        ),
        (lambda: write_agent("a", retry={"max_attempts": 0}), ":4: retry.max_attempts: "),
        (lambda: write_agent("a", concurrency=5), ":2: concurrency: "),
        (lambda: write_agent("a", description=None), "AGENTS.md:2: description: .* required"),
        (
            lambda: write_agent("a", "Body.", instructions="Key."),
            ":3: instructions: .*Remove the key or the body",
        ),
        (
            lambda: write_agent("a", task_types=[{"name": "t"}]),
            ":3: task_types: .* defines one task type",
        ),
        (lambda: write_agent("a").write_text("# Notes"), ":1: .*`description: What it is for.`"),
        (lambda: write_agent("a", concurrency={"max_concurrent_sessions": 1}), "whole team"),
        (lambda: [write_agent("a", agent="b"), write_agent("b", agent="a")], "form a cycle"),
        (lambda: [write_agent("a"), write_agent("b", name="A")], "duplicate agent name"),
        (lambda: [write_planner(), write_agent("planner")], "Remove one of the two files"),
        (
            lambda: Path("agents/empty").mkdir(parents=True),
            "no subdirectory of .* has a cortex.yaml",
        ),
        (lambda: None, r"cortex.yaml:\d+: agents: .*No such file"),
    ],
)
def test_invalid_team_config_is_rejected_with_the_file_location(
    tmp_path, model, tools, write_files, expected_error
):
    write_files()
    with pytest.raises(ConfigError, match=expected_error):
        load_config(write_config(tmp_path, model, tools, **ROUTING_CONFIG))


def test_front_matter_accepts_the_syntax_of_other_products(tmp_path, model):
    write_agent("a", tools="one:look, two.more:send", handoffs="b", model="inherit")
    write_agent("b")
    agent_config = load_config(write_config(tmp_path, model, **ROUTING_CONFIG)).team["a"]
    assert (agent_config.task_types[0].tools, agent_config.agent.handoffs) == (
        ("one:look", "two.more:send"),
        ("b",),
    )
    assert agent_config.llm_access.default.model == "stand-in"


def test_standalone_agent_requires_a_model():
    with pytest.raises(ConfigError, match=r"AGENTS.md:1: this .* requires a model: set `model`"):
        load_config(write_agent("a"))


def test_namespace_package_is_imported_once_unless_shadowed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    for side in ("left", "right"):
        Path(side, "bare_folder").mkdir(parents=True)
        Path(side, "bare_folder/kit.py").write_text(f"SIDE = ['{side}']")
    left_value, right_value = (
        load_object("bare_folder.kit:SIDE", tmp_path / directory) for directory in ("left", "right")
    )
    assert left_value is importlib.import_module("bare_folder.kit").SIDE and right_value == [
        "right"
    ]


def test_agent_on_another_provider_inherits_no_base_url_or_api_key(tmp_path, model):
    write_agent("a", model="openai/gpt-5.5"), write_agent("b", model="local/small")
    team = load_config(write_config(tmp_path, model, **ROUTING_CONFIG)).team
    openai_config, local_config = (team[name].llm_access.default for name in "ab")
    assert (openai_config.base_url, local_config.base_url, local_config.model) == (
        None,
        model.server.url,
        "small",
    )


def test_cli_lists_and_runs_agents_and_ants(tmp_path, model, tools, agent_scripts):
    write_agent("poet", tool_servers=["kit"], ant_colony=True), write_planner()
    write_config(tmp_path, model, tools, **ROUTING_CONFIG, **NO_VALIDATION)

    def get_command_output(*arguments):
        process = run_cortex(tmp_path, *arguments)
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert [line.split()[:2] for line in get_command_output("agents").splitlines()[1:]] == [
        ["Tester", "routes"],
        ["Planner", "planned"],
        ["poet", "static"],
    ]
    Path("cases.csv").write_text("request,expected\nRain.,poet\n")
    assert "1 of 1" in get_command_output("eval", "cases.csv", "--agent=poet")
    get_command_output("ants", "hatch", "haiku", "Be brief.", "--agent=poet", "--tool=kit/read")
    assert get_command_output("run", "--agent=haiku", "Rain.") == "haiku says so.\n"
    assert get_calling_agent(call := model.calls[-1]) == "haiku" and list(call.tools) == ["read"]
    stopped_ant = json.loads(get_command_output("ants", "stop", "haiku", "--json"))
    assert (stopped_ant["status"], stopped_ant["sessions"]) == ("stopped", {"completed": 1})


def test_a_team_can_be_built_in_python(tmp_path):
    lead_builder = CortexBuilder("Lead").llm("local", "none").storage(tmp_path)
    lead_builder.configure(agent={"handoffs": ["Counter"]})
    counter_builder = CortexBuilder("Counter", "Counts words.").configure(
        agent={"synthesise": False}
    )
    counter_builder.node(lambda task: len(task.request.split()), name="count")
    llm = MockLLMClient(
        {"answer": [ToolUse("ask_Counter", request="a b c"), lambda call: call.text]}
    )
    with CortexFramework(config=lead_builder.member(counter_builder), llm=llm) as framework:
        assert framework.run_session_sync("ana", "Count.").node_outputs["answer"].endswith("\n3")
