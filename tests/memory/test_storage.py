"""Erasing, encryption, retention and export."""

import asyncio

import pytest
from cryptography.fernet import Fernet

from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin.storage import prune_database
from cortex_worker.base.errors import NotFound
from cortex_worker.db.tables import metadata
from cortex_worker.memory.queries import facts
from cortex_worker.models.audit import AuditFilter
from cortex_worker.models.common import UserScope
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor
from cortex_worker.services import Services
from tests.conftest import embedded_only
from tests.db.test_export_import import export_lines
from tests.memory.facts import (
    MEMORY_ENABLED,
    build_embedding_config,
    build_fact,
    capture_facts,
    fetch_fact_texts,
    run_and_get_prompt,
)
from tests.running_agent import RunningAgent

ANA_SCOPE = UserScope(user_id="ana")


async def dump_database(agent):
    return str([await agent.execute_sql(f"SELECT * FROM {table}") for table in metadata.tables])


async def test_erased_facts_leave_no_stored_copy_and_are_recorded_in_the_ledger(
    start_agent, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(facts, "ERASE_CHUNK_SIZE", 2)
    agent = await start_agent(memory=MEMORY_ENABLED, llm_access=build_embedding_config(model))
    model.queue_responses("memory", "SECRET, but not JSON.")
    await capture_facts(agent, model, build_fact("pin", "SECRET one."))
    capture_session = await capture_facts(
        agent, model, build_fact("pin", "SECRET two."), *(build_fact(key, "MORE.") for key in "xyz")
    )
    await capture_facts(agent, model, build_fact("pin", "Bob's own."), user_id="bob")
    memory, fact_id = agent.services.memory, capture_session.memory.captured[0]
    with pytest.raises(NotFound):
        await Services(agent.engine, Actor("bob", "bob")).memory.erase(fact_id, UserScope())
    assert "SECRET" in await run_and_get_prompt(agent, model) and "SECRET" in await dump_database(
        agent
    )

    assert (await memory.erase(fact_id, ANA_SCOPE)).erased == 2
    database_contents = await asyncio.to_thread(
        lambda: [path.read_bytes() for path in tmp_path.glob("*/cortex.db*")]
    )
    assert "SECRET" not in await dump_database(agent) + await run_and_get_prompt(
        agent, model, "Pin?"
    ) + str(database_contents)
    assert (await memory.erase_all(ANA_SCOPE)).erased == 3
    for table in ("facts", "fact_words", "fact_vectors"):
        assert await agent.execute_sql(f"SELECT DISTINCT user_id FROM {table}") == [("bob",)]
    audit_entries = (await agent.services.reports.ledger(AuditFilter(subject="memory:ana"))).data
    assert [
        (audit_entry.action, audit_entry.detail["erased"]) for audit_entry in audit_entries
    ] == [("memory.erase", count) for count in (1, 2, 2)]


@embedded_only
async def test_encrypted_facts_are_searchable_after_key_rotation_and_import(
    database_url, redis, start_agent, model, tmp_path, monkeypatch
):
    old_key, new_key = Fernet.generate_key().decode(), Fernet.generate_key().decode()
    config = {"memory": MEMORY_ENABLED, "llm_access": build_embedding_config(model)}
    encrypted_config = config | {"history": {"encryption_enabled": True}}
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", old_key)
    old_key_agent = await start_agent(**encrypted_config)
    await capture_facts(
        old_key_agent, model, build_fact("private_key", "PRIVATE melon.", "entity", "PRIVATE")
    )
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", f"{new_key},{old_key}")
    new_key_agent = await start_agent(**encrypted_config)
    await capture_facts(
        new_key_agent, model, build_fact("private_key", "PRIVATE melons.", "entity", "PRIVATE")
    )
    assert "private" not in (await dump_database(new_key_agent)).lower()
    assert await fetch_fact_texts(new_key_agent, query="melon") == ["PRIVATE melons."]

    urls = {"database_url": database_url, "redis_url": redis.url}
    fleet = await RunningAgent.open(old_key_agent.stack, tmp_path / "cortex.yaml", urls, workers=1)
    await admin_storage.import_database(
        fleet.engine.db, SYSTEM_ACTOR, await export_lines(new_key_agent.engine.db), "f", True
    )
    assert "Before that: PRIVATE melon." in await run_and_get_prompt(fleet, model, "Lemons?")
    assert await fetch_fact_texts(fleet, query="melon") == ["PRIVATE melons."]
    keyless_agent = await start_agent(**config, workers=0)
    # The keyword digests cannot be matched without the encryption key.
    assert not await fetch_fact_texts(keyless_agent, query="melon")


@embedded_only
async def test_fact_is_pruned_with_its_last_source_session_unless_outlives_history_is_set(
    start_agent, model
):
    agent = await start_agent(memory=MEMORY_ENABLED)
    expired_sessions = [
        await capture_facts(agent, model, build_fact("a", "Once."), build_fact("b", "Twice."))
    ]
    await capture_facts(agent, model, build_fact("b", "Twice."))
    agent = await start_agent(memory=MEMORY_ENABLED | {"outlives_history": True})
    lasting_facts = (build_fact("c", "Lasting."), build_fact("d", "Of the thread.", "thread"))
    expired_sessions.append(await capture_facts(agent, model, *lasting_facts, thread_id="one"))
    session_ids = tuple(session.session_id for session in expired_sessions)
    await agent.execute_sql(f"UPDATE sessions SET finished_at = 1 WHERE id IN {session_ids}")
    await agent.execute_sql(f"UPDATE sessions SET finished_at = 9e9 WHERE id NOT IN {session_ids}")

    assert (await prune_database(agent.engine.db, SYSTEM_ACTOR, 0)).sessions == 2
    assert await fetch_fact_texts(agent) == ["Lasting.", "Twice."]
