import asyncio
import io
import re

import pytest
from cryptography.fernet import Fernet

from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin.storage import prune_database
from cortex_worker.base.errors import Forbidden, InvalidRequest, NotFound
from cortex_worker.models.common import UserScope
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor, Scope
from cortex_worker.models.learning import BlueprintText, VersionSelection
from cortex_worker.services import Services
from harness.model import build_task, build_tool_call
from tests.conftest import embedded_only, fleet_only
from tests.running_agent import RunningAgent

ENABLED = {"enabled": True}
ANA_LATEST_VERSION = VersionSelection(user_id="ana")


@pytest.fixture(autouse=True)
def _failing_first_tool_call(model, tools):
    """Script each task's first tool call to use the request as `key`, which the tool rejects."""

    def respond_to_task(call):
        request = re.search(r"for context.*\n(.*)", call.text)[1]
        return [build_tool_call("read", key=request), build_tool_call("read", key="right"), "{}"][
            len(call.results)
        ]

    def handle_read(call):
        key = call.arguments["key"]
        return {"isError": key != "right", "content": [{"type": "text", "text": f"No {key}."}]}

    model.plan = [build_task("a")]
    model.set_response("task", respond_to_task)
    tools.set_response("read", handle_read)


async def fetch_lesson_texts(agent, version_choice=ANA_LATEST_VERSION):
    return [
        lesson.text
        for lesson in (await agent.services.blueprints.get("work", version_choice)).lessons
    ]


@embedded_only
async def test_corrected_error_becomes_a_lesson_for_the_same_users_next_task(start_agent, model):
    agent = await start_agent(work={"blueprint": True, "validation_notes": "Has a total."})
    model.queue_responses("gate", {"passed": False, "reason": "The total is missing."})
    await agent.run_session("sale", user_id="ana")
    model.calls.clear()
    await agent.run_session("sale", user_id="ana")
    [version] = (await agent.services.blueprints.history("work", UserScope(user_id="ana"))).data

    assert [lesson.text for lesson in version.lessons] == [
        "The tool 'read' on 'kit' once failed: No sale.\n"
        'It had been called with {"key": "sale"}\nIt then answered to {"key": "right"}',
        "An earlier result was turned down: The output was rejected: The total is missing.",
    ]
    assert all(lesson.text in model.get_calls("a")[0].text for lesson in version.lessons)


@embedded_only
async def test_no_lesson_is_learned_from_a_batch_an_anonymous_caller_or_a_transient_error(
    start_agent, tools
):
    agent = await start_agent(blueprint=ENABLED)
    await agent.wait_for_batch(await agent.submit_batch(1, tasks=[build_task("a")], user_id="ana"))
    await agent.run_session("sale")
    tools.queue_responses("read", {"isError": True, "content": []})
    await agent.run_session("right", user_id="ana")

    assert len(tools.calls) == 6 and await agent.execute_sql("SELECT * FROM blueprints") == []


@fleet_only
async def test_concurrent_sessions_lose_no_lesson_and_manual_lessons_are_kept(start_agent):
    agent = await start_agent(blueprint=ENABLED)
    manual_lessons = [f"Rule {index}." for index in range(15)]
    await agent.services.blueprints.put(
        "work", BlueprintText(user_id="ana", lessons=manual_lessons)
    )
    await asyncio.gather(*(agent.run_session(f"k{index}", user_id="ana") for index in range(5)))
    lessons_at_limit = await fetch_lesson_texts(agent)
    await agent.run_session("last", user_id="ana")
    lessons_after_eviction = await fetch_lesson_texts(agent)

    assert (
        len(set(lessons_at_limit)) == 20
        and lessons_after_eviction[:-1] == manual_lessons + lessons_at_limit[16:]
        and "No last." in lessons_after_eviction[-1]
    )
    await agent.services.blueprints.put(
        "work", BlueprintText(user_id="ana", lessons=lessons_after_eviction)
    )
    await prune_database(agent.engine.db, SYSTEM_ACTOR, days=0)
    assert await fetch_lesson_texts(agent) == manual_lessons
    assert (
        await fetch_lesson_texts(agent, VersionSelection(user_id="ana", version=6))
        == manual_lessons
    )


@embedded_only
async def test_versions_roll_back_and_tokens_access_only_their_own_blueprints(start_agent, model):
    agent = await start_agent(blueprint=ENABLED | {"auto_update": False})
    operator_blueprints = agent.services.blueprints
    ana_blueprints = Services(
        agent.engine, Actor("ana", "ana", {Scope.READ, Scope.WRITE})
    ).blueprints
    for lesson in ("Use euros.", "Use yen."):
        await operator_blueprints.put("work", BlueprintText(lessons=[lesson]))
    await ana_blueprints.put("work", BlueprintText(lessons=["Be brief."]))
    restored_version = await operator_blueprints.rollback("work", VersionSelection())

    async def run_and_find_keywords(user_id):
        await agent.run_session(user_id=user_id)
        return [
            keyword
            for keyword in ("euros", "yen", "brief")
            if keyword in model.get_calls("a")[-1].text
        ]

    assert (restored_version.version, restored_version.cause, restored_version.user_id) == (
        3,
        "rollback to 1",
        None,
    )
    assert (await run_and_find_keywords("ana"), await run_and_find_keywords("bo")) == (
        ["euros", "brief"],
        ["euros"],
    )
    assert [blueprint.user_id for blueprint in (await ana_blueprints.find(UserScope())).data] == [
        "ana"
    ]
    assert (await ana_blueprints.rollback("work", VersionSelection())).lessons == []
    with pytest.raises(Forbidden):
        await ana_blueprints.get("work", VersionSelection(user_id="bo"))
    with pytest.raises(Forbidden):
        await ana_blueprints.put("work", BlueprintText(user_id="bo", lessons=[]))
    with pytest.raises(NotFound, match="version 9"):
        await operator_blueprints.rollback("work", VersionSelection(version=9))
    with pytest.raises(InvalidRequest, match="no task type 'wrok'"):
        await operator_blueprints.put("wrok", BlueprintText(lessons=[]))


@embedded_only
async def test_learned_data_is_encrypted_and_included_in_an_export(
    start_agent, tmp_path, database_url, redis, monkeypatch
):
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", Fernet.generate_key().decode())
    learning_config = ENABLED | {"complexity_threshold": 0}
    source_agent = await start_agent(
        blueprint=ENABLED, learning=learning_config, history={"encryption_enabled": True}
    )
    await source_agent.run_session("PRIVATE\0", user_id="ana")
    await admin_storage.export_database(
        source_agent.engine.db, SYSTEM_ACTOR, export_buffer := io.StringIO()
    )
    urls = {"database_url": database_url, "redis_url": redis.url}
    target_agent = await RunningAgent.open(
        source_agent.stack, tmp_path / "cortex.yaml", urls, workers=0
    )
    await admin_storage.import_database(
        target_agent.engine.db,
        SYSTEM_ACTOR,
        export_buffer.getvalue().splitlines(),
        "f",
        is_for_fleet=True,
    )

    assert (
        "PRIVATE" not in export_buffer.getvalue()
        and "No PRIVATE\0." in (await fetch_lesson_texts(target_agent))[0]
    )
    assert await target_agent.execute_sql("SELECT user_id FROM sightings") == [("ana",)]
