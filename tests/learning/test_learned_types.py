import asyncio
import json

import pytest

from cortex_worker.admin.storage import prune_database
from cortex_worker.base.errors import ConfigError, Conflict, Forbidden, NotFound
from cortex_worker.models.audit import AuditFilter
from cortex_worker.models.common import Paging
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor, Principal, Scope
from cortex_worker.models.learning import DeltaApplication, DeltaSelection
from cortex_worker.services import Services
from harness.model import HttpErrorReply, ScriptedReply, build_scores, build_task, build_tool_call
from harness.tools import build_tool_definition
from tests.conftest import embedded_only

ALWAYS_LEARN = {"enabled": True, "complexity_threshold": 0}


@pytest.fixture(autouse=True)
def _default_plan(model):
    model.plan = [build_task("a", instruction="Call read.")]


async def run_and_get_learning_event(agent, user_id, request="Report.", **fields):
    session = await agent.run_session(request, user_id=user_id, **fields)
    events = await agent.fetch_events(session.session_id)
    [event] = [candidate for candidate in events if candidate.type == "learning"]
    assert events[-1].type == "session_end"
    return event


async def fetch_review_summary(agent):
    learned_types = (await agent.services.delta.review(Paging())).data
    return [
        (learned_type.state, learned_type.confidence, learned_type.principals)
        for learned_type in learned_types
    ]


@embedded_only
async def test_confidence_counts_users_and_an_applied_type_reaches_the_planner(start_agent, model):
    agent = await start_agent(learning=ALWAYS_LEARN)
    delta, config_path = agent.services.delta, agent.runtime.config.directory / "cortex.yaml"
    original_config = config_path.read_bytes()
    [type_name] = (await run_and_get_learning_event(agent, "ana")).staged_tasks
    await run_and_get_learning_event(
        agent, "ana", principal=Principal.agent("aide", Principal.from_user_id("ana"))
    )
    await run_and_get_learning_event(agent, "bo")
    assert await fetch_review_summary(agent) == [("staged", "low", 2)]
    assert not (await delta.apply(DeltaApplication())).data
    await run_and_get_learning_event(agent, "cy")
    assert await fetch_review_summary(agent) == [("staged", "medium", 3)]
    with pytest.raises(Conflict, match="only medium"):
        await delta.apply(DeltaApplication(names=[type_name], min_confidence="high"))
    await asyncio.gather(
        run_and_get_learning_event(agent, "di"), run_and_get_learning_event(agent, "ed")
    )
    assert not any(type_name in json.dumps(call.body) for call in model.calls)

    await delta.apply(DeltaApplication(min_confidence="high"))
    model.queue_responses("planner", {"tasks": [build_task("a", type=type_name)]})
    [executed_task] = (await agent.run_session(user_id="flo")).tasks
    assert await fetch_review_summary(agent) == [("applied", "high", 5)]
    assert f"- {type_name}: A task of the type work" in model.get_calls("planner")[-1].text
    assert (executed_task.type, executed_task.only_tools, executed_task.status) == (
        "work",
        ("kit/read",),
        "completed",
    )
    assert list(model.get_calls("a")[-1].tools) == ["read"]

    await delta.rollback(DeltaSelection())
    await agent.run_session()
    audit_entries = (await agent.services.reports.ledger(AuditFilter(subject="delta"))).data
    assert type_name not in json.dumps(model.get_calls("planner")[-1].body)
    assert [audit_entry.action for audit_entry in audit_entries] == [
        "delta.rollback",
        "delta.apply",
    ]
    assert {call.role for call in model.calls} == {"planner", "task", "synthesis", "validation"}
    assert config_path.read_bytes() == original_config


async def test_type_is_auto_applied_once_and_never_after_a_rollback(start_agent):
    agent = await start_agent(learning=ALWAYS_LEARN | {"auto_apply_delta": True})
    events = await asyncio.gather(
        *(run_and_get_learning_event(agent, user_id) for user_id in ("ana", "bo", "cy"))
    )
    assert sorted(event.action for event in events) == ["applied", "staged", "staged"]

    await agent.services.delta.rollback(DeltaSelection())
    assert (await run_and_get_learning_event(agent, "di")).action == "skipped_nothing_new"
    assert not (await agent.services.delta.apply(DeltaApplication())).data
    await prune_database(agent.engine.db, SYSTEM_ACTOR, days=0)
    assert await fetch_review_summary(agent) == [("rolled_back", "low", 0)]


@embedded_only
async def test_only_a_complex_and_well_validated_session_stages_a_type(start_agent, model, tools):
    agent = await start_agent(learning={"enabled": True, "validation_threshold": 0.85})
    assert (await run_and_get_learning_event(agent, "ana")).action == "skipped_complexity"
    instructions = {"a": "Call read.", "b": "Call read.", "c": "Call send."}
    model.plan = [
        build_task(task_id, *"ab" * (task_id == "c"), instruction=instructions[task_id])
        for task_id in instructions
    ]
    model.plan.append(build_task("d", "c"))
    model.queue_responses("validation", build_scores(0.8))
    assert (await run_and_get_learning_event(agent, "ana")).action == "skipped_validation"
    model.queue_responses("d", HttpErrorReply(400))
    assert (await run_and_get_learning_event(agent, "ana")).action == "skipped_incomplete"
    await agent.wait_for_batch(await agent.submit_batch(1, tasks=model.plan, user_id="ana"))
    assert not await fetch_review_summary(agent)

    event = await run_and_get_learning_event(agent, "ana")
    assert (event.complexity_score, event.validation_score) == (0.7833, 0.9)
    assert [name.partition("-")[0] for name in event.staged_tasks] == ["work.read", "work.send"]
    await prune_database(agent.engine.db, SYSTEM_ACTOR, days=0)
    assert not await fetch_review_summary(agent)


@embedded_only
async def test_no_session_text_reaches_another_user_even_if_every_model_leaks(
    start_agent, model, tools
):
    agent = await start_agent(
        learning=ALWAYS_LEARN | {"auto_apply_delta": True, "auto_apply_min_confidence": "low"},
        blueprint={"enabled": True},
    )
    model.queue_responses("planner", {"tasks": [build_task("SECRET", instruction="SECRET")]})
    model.queue_responses(
        "task",
        build_tool_call("SECRET"),
        build_tool_call("read", key="SECRET"),
        build_tool_call("read", key="SECRET 2"),
    )
    model.queue_responses("task", "SECRET")
    model.queue_responses("synthesis", "SECRET")
    model.queue_responses("validation", build_scores(feedback="SECRET"))
    tools.queue_responses(
        "read", {"isError": True, "content": [{"type": "text", "text": "SECRET"}]}, "SECRET"
    )
    event = await run_and_get_learning_event(agent, "ana", "SECRET", metadata={"SECRET": "SECRET"})
    assert event.applied_tasks and event.updated_blueprints
    model.plan = [build_task("a", type=event.applied_tasks[0], instruction="Call read.")]
    model.calls.clear()
    for user_id in ("bo", "Ana", "ana ", "%", None):
        assert (await agent.run_session(user_id=user_id)).status == "completed"

    assert not any("SECRET" in json.dumps(call.body) for call in model.calls)
    await agent.run_session(user_id="ana")
    assert "SECRET" in model.get_calls("a")[-1].text


@embedded_only
async def test_forged_row_grants_no_tool_and_runs_no_command(start_agent, model, tools):
    tools.tools.append(build_tool_definition("wipe"))
    agent = await start_agent(
        learning=ALWAYS_LEARN,
        tool_servers={"kit": {"permissions": {"deny": ["wipe"]}}},
        task_types=[
            {"name": "work"},
            {"name": "think", "capability_hint": "llm_synthesis"},
            {"name": "post", "tool": "send"},
        ],
    )
    for index, (base_type, tool_id) in enumerate(
        [("work", "kit/wipe"), ("think", "kit/send"), ("post", "kit/send"), ("gone", "kit/send")]
    ):
        await agent.execute_sql(
            "INSERT INTO learned_types VALUES "
            f"('{index}', '{base_type}', '[\"{tool_id}\"]', 'applied', 0)"
        )
    type_names = [
        learned_type.name for learned_type in (await agent.services.delta.review(Paging())).data
    ]
    model.plan = [build_task("w", type=type_names[0]), build_task("t", type=type_names[1])]
    for task_id in "wt":
        model.queue_responses(
            task_id, ScriptedReply(calls=[("wipe", {})] + [("send", {})] * (task_id == "t"))
        )

    assert (await agent.run_session()).status == "completed"
    assert [name in model.get_calls("planner")[0].text for name in type_names] == [
        True,
        True,
        False,
        False,
    ]
    assert [list(model.get_calls(task_id)[0].tools) for task_id in "wt"] == [["read", "send"], []]
    assert not tools.calls


@embedded_only
async def test_learned_type_satisfies_dependencies_on_its_base_and_a_staged_type_can_be_tried(
    start_agent, model
):
    task_types = [{"name": "work"}, {"name": "sum", "depends_on": ["work"]}]
    agent = await start_agent(learning=ALWAYS_LEARN, task_types=task_types)
    [type_name] = (await run_and_get_learning_event(agent, "ana")).staged_tasks
    model.plan = [build_task("a", type=type_name), build_task("b", "a", type="sum")]

    assert (await agent.run_session(try_types=[type_name])).status == "completed"
    assert (await agent.run_session()).error.code == "invalid_plan"
    assert "no learned type nope" in (await agent.run_session(try_types=["nope"])).error.message
    with pytest.raises(NotFound):
        await agent.services.delta.apply(DeltaApplication(names=[type_name, "nope"]))
    assert await fetch_review_summary(agent) == [("staged", "low", 1)]
    agent.services = Services(agent.engine, Actor("ana", "ana", {Scope.READ, Scope.WRITE}))
    delta = agent.services.delta
    for forbidden_call in (
        agent.submit_session(try_types=[type_name]),
        delta.review(Paging()),
        delta.get(type_name),
        delta.apply(DeltaApplication(names=[type_name])),
        delta.rollback(DeltaSelection(names=[type_name])),
    ):
        with pytest.raises(Forbidden):
            await forbidden_call


@embedded_only
async def test_disabled_learning_accesses_no_learning_table(start_agent):
    agent = await start_agent()
    for table in ("sightings", "learned_types", "lessons", "blueprints"):
        await agent.execute_sql(f"DROP TABLE {table}")
    session = await agent.run_session(user_id="ana")

    assert session.status == "completed"
    assert "learning" not in [event.type for event in await agent.fetch_events(session.session_id)]
    with pytest.raises(
        ConfigError, match=r"`learning\.enabled` requires `validation\.enabled: true`"
    ):
        await start_agent(learning=ALWAYS_LEARN, validation={"enabled": False})
