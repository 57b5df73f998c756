import json

import pytest

from cortex_worker.base.errors import Conflict, InvalidRequest, NotFound
from cortex_worker.models.common import UserScope
from cortex_worker.models.identity import Actor
from cortex_worker.models.teams import AntFilter, Hatching
from cortex_worker.services import Services
from harness.model import build_task, build_tool_call
from harness.waiting import wait_until_async
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.teams.conftest import NO_VALIDATION, STATIC_AGENT_CONFIG, fetch_child_sessions

COLONY_CONFIG = {"ant_colony": {"enabled": True, "max_ants_per_user": 2}, **NO_VALIDATION}


def build_hatching(name="reader", **overrides):
    return Hatching(**{"name": name, "description": "Only read.", "tools": ["read"]} | overrides)


async def test_ant_is_limited_to_its_tools_private_to_its_user_and_stoppable(
    start_agent, model, tools
):
    agent = await start_agent(agent={"instructions": "Be kind."}, **COLONY_CONFIG)
    ana_ants, bo_ants = (Services(agent.engine, Actor(name, name)).ants for name in ("ana", "bo"))
    assert (await ana_ants.hatch(build_hatching())).status == "idle"
    model.queue_responses(
        "answer",
        build_tool_call("send"),
        build_tool_call("read"),
        "Read.",
        hold := BlockedResponse(),
    )
    session = await agent.run_session(agent="reader", user_id="ana")
    assert (session.ant, session.agent, session.response) == ("reader", None, "Read.")
    assert [call.name for call in tools.calls] == ["read"] and list(model.calls[0].tools) == [
        "read"
    ]
    assert "Be kind.\n\nOnly read." in model.calls[0].text

    assert (await bo_ants.find()).data == []
    with pytest.raises(NotFound):
        await bo_ants.stop("reader")
    with pytest.raises(InvalidRequest, match="No agent is named 'reader'"):
        await agent.submit_session(agent="reader", user_id="bo")

    await agent.submit_session(agent="reader", user_id="ana")
    await wait_until_async(lambda: hold.blocked_count)
    assert [ant.status for ant in (await ana_ants.find()).data] == ["working"]
    assert (await ana_ants.stop("reader")).sessions == {"completed": 1, "cancelled": 1}
    with pytest.raises(Conflict, match="has been stopped"):
        await agent.submit_session(agent="reader", user_id="ana")
    assert (await ana_ants.hatch(build_hatching())).status == "idle"


@embedded_only
async def test_ant_cannot_exceed_its_parents_permissions(start_agent, model, tools):
    with pytest.raises(InvalidRequest, match=r"ant_colony\.enabled"):
        await (await start_agent(workers=0)).services.ants.hatch(build_hatching())
    agent = await start_agent(
        tool_servers={"kit": {"permissions": {"deny": ["send"]}}}, **COLONY_CONFIG
    )
    ants = agent.services.ants
    for invalid_hatching, expected_error in (
        (build_hatching(tools=["other/read"]), "no tool server 'other'"),
        (build_hatching("tester"), "named 'tester' already"),
        (build_hatching(type="wrok"), "'work'"),
    ):
        with pytest.raises(InvalidRequest, match=expected_error):
            await ants.hatch(invalid_hatching)
    await ants.hatch(build_hatching(tools=["send"])), await ants.hatch(build_hatching("second"))
    with pytest.raises(Conflict, match="may have 2 ants"):
        await ants.hatch(build_hatching("third"))
    assert (await agent.run_session(agent="reader")).tasks[0].error.code == "unknown_tool"
    assert not model.calls


@embedded_only
async def test_task_creates_an_ant_for_one_request(start_agent, model):
    hatch_arguments = {"name": "scout", "description": "Look.", "request": "Find it."}
    model.queue_responses(
        "t",
        *(
            build_tool_call("hatch_ant", **hatch_arguments, tools=[name])
            for name in ("raed", "read")
        ),
    )
    model.set_response("t", lambda call: " | ".join(call.results))
    agent = await start_agent(**COLONY_CONFIG)
    session = await agent.run_session(tasks=[build_task("t")], user_id="ana")
    error_text, answer = session.node_outputs["t"].split(" | ")
    assert "no tool 'raed'" in error_text and answer == "answer is done."
    assert list(model.get_calls("answer")[0].tools) == ["read"]
    [child] = await fetch_child_sessions(agent, session.session_id)
    [listed_ant] = (await agent.services.ants.find(AntFilter(user_id="ana"))).data
    assert (listed_ant.name, listed_ant.hatched_by) == (child.ant, session.session_id)
    status = await agent.services.ants.status(child.ant, UserScope(user_id="ana"))
    assert status.sessions == {"completed": 1} and status.tools == ("kit/read",)


HATCH_CALL = build_tool_call(
    "hatch_ant", name="scout", description="Look.", tools=[], request="Find it."
)


@embedded_only
async def test_resume_does_not_run_a_stopped_ant_until_it_is_recreated(start_agent, model):
    model.set_response("t", lambda call: "".join(call.results) or HATCH_CALL)
    model.queue_responses("answer", hold := BlockedResponse())
    agent = await start_agent(**COLONY_CONFIG)
    session_id, ants = await agent.submit_session(tasks=[build_task("t")]), agent.services.ants
    await wait_until_async(lambda: hold.blocked_count)
    [scout_ant] = (await ants.find()).data
    await ants.stop(scout_ant.name)
    resumed_session = await agent.resume_session(await agent.wait_for_session(session_id))
    assert resumed_session.tasks[0].error.code == "ant_stopped" and len(model.calls) == 2
    await ants.hatch(build_hatching(scout_ant.name))
    assert (await agent.resume_session(resumed_session)).node_outputs == {"t": "answer is done."}


def list_towns(task):
    return ["Oslo"]


@embedded_only
async def test_ant_does_not_inherit_for_each_or_output_schema_from_the_creating_task(
    start_agent, model
):
    model.set_response(
        "each[0]", lambda call: {"found": call.results[0]} if call.results else HATCH_CALL
    )
    for_each_type = {"name": "each", "for_each": "towns", "output_schema": {"required": ["found"]}}
    task_types = [{"name": "towns", "handler": f"{__name__}:list_towns"}, for_each_type]
    agent = await start_agent(task_types=task_types, agent=STATIC_AGENT_CONFIG, **COLONY_CONFIG)
    assert json.loads((await agent.run_session()).response) == [{"found": "answer is done."}]
