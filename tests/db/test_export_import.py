import io
import re

import pytest
from cryptography.fernet import Fernet

from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin import tokens
from cortex_worker.admin.queries import export as export_queries
from cortex_worker.base.errors import ConfigError, Conflict, InvalidRequest
from cortex_worker.db.columns import Cipher
from cortex_worker.db.schema import open_database
from cortex_worker.db.tables import metadata
from cortex_worker.models.identity import SYSTEM_ACTOR, Grant
from cortex_worker.models.schedules import ScheduleSpec
from cortex_worker.models.sessions import TaskReport
from harness.model import build_task
from tests.conftest import embedded_only
from tests.running_agent import RunningAgent

TASK_TYPES = [{"name": "work"}, {"name": "sign", "capability_hint": "external"}]
SPECIAL_CHARACTER_TEXT = "PRIVATE \x00 \u2028 é 🙂"


async def export_lines(db):
    await admin_storage.export_database(db, SYSTEM_ACTOR, output := io.StringIO())
    return output.getvalue().splitlines()


def test_every_table_is_exported_or_derivable():
    assert metadata.tables.keys() - export_queries.EXPORTED_TABLES.keys() == {
        "lanes",
        "workers",
        "rounds",
        "holds",
        "totals",
        "fact_words",
    }


@embedded_only
async def test_sessions_exported_from_sqlite_resume_on_a_fleet(
    start_agent, tmp_path, database_url, redis, monkeypatch
):
    monkeypatch.setenv("CORTEX_ENCRYPTION_KEY", Fernet.generate_key().decode())
    source_agent = await start_agent(task_types=TASK_TYPES, history={"encryption_enabled": True})
    completed_session = await source_agent.run_session(
        SPECIAL_CHARACTER_TEXT, metadata={"k": SPECIAL_CHARACTER_TEXT}
    )
    waiting_session_id = await source_agent.submit_session(
        tasks=[build_task("a"), build_task("s", "a", type="sign")]
    )
    await source_agent.wait_for_session_state(
        waiting_session_id, lambda session: session.status == "waiting"
    )
    await source_agent.services.schedules.put(
        "job", ScheduleSpec(cron="0 0 1 1 *", request=SPECIAL_CHARACTER_TEXT)
    )
    await tokens.create_token(
        source_agent.engine.db, SYSTEM_ACTOR, Grant(user_id="ana", scopes=["read"])
    )
    idle_agent = await RunningAgent.open(
        source_agent.stack, tmp_path / "cortex.yaml", {}, workers=0
    )
    batch_id = await idle_agent.submit_batch(
        3, items=[{"request": SPECIAL_CHARACTER_TEXT, "custom_id": SPECIAL_CHARACTER_TEXT[:7]}]
    )
    lines = await export_lines(source_agent.engine.db)
    urls = {"database_url": database_url, "redis_url": redis.url}
    target_agent = await RunningAgent.open(
        source_agent.stack, tmp_path / "cortex.yaml", urls, workers=1
    )
    await admin_storage.import_database(
        target_agent.engine.db, SYSTEM_ACTOR, lines, "file", is_for_fleet=True
    )
    await target_agent.services.sessions.report(
        waiting_session_id, "s", TaskReport(status="done", evidence="Yes.")
    )

    assert "PRIVATE" not in "".join(lines)
    assert await target_agent.wait_for_session(completed_session.session_id) == completed_session
    assert await target_agent.fetch_events(
        completed_session.session_id
    ) == await source_agent.fetch_events(completed_session.session_id)
    assert (
        (await target_agent.wait_for_session(waiting_session_id)).status
        == (await target_agent.wait_for_batch(batch_id)).status
        == "completed"
    )
    assert (await target_agent.services.schedules.get("job")).request == SPECIAL_CHARACTER_TEXT
    assert await tokens.list_tokens(target_agent.engine.db) == await tokens.list_tokens(
        source_agent.engine.db
    )
    with pytest.raises(ConfigError, match="key that this process does not have"):
        keyless_db = await open_database(tmp_path / "other.db", Cipher())
        source_agent.stack.push_async_callback(keyless_db.close)
        await admin_storage.import_database(
            keyless_db, SYSTEM_ACTOR, lines, "file", is_for_fleet=False
        )


async def test_import_is_lossless_and_atomic(start_agent, tmp_path):
    agent = await start_agent()
    # Produces more than one page of events.
    await agent.wait_for_batch(await agent.submit_batch(25))
    lines = await export_lines(agent.engine.db)
    db = await open_database(tmp_path / "other.db", Cipher())
    agent.stack.push_async_callback(db.close)
    for corrupted_lines, expected_message in [
        (lines[:-1], "is truncated"),
        (lines[:-2] + lines[-1:], "lost"),
        (lines + lines, "added"),
        ([*lines[:5], lines[5][:50]], "file:6: the line is not JSON"),
        ([lines[0], lines[1].replace('"total": 25', '"total": "x"')], "file:2: total"),
        ([lines[0], lines[1].replace('"total": 25', f'"total": {10**30}')], "file:2: total"),
        ([lines[0], lines[1].replace('"id": "', '"id": "\\ud800')], "file:2: id"),
        ([lines[0], re.sub(r'(looked_at": )[^,]+', r"\1NaN", lines[1])], "file:2: looked_at"),
        (['{"format": "cortex-export", "version": 2}'], "newer"),
    ]:
        with pytest.raises(InvalidRequest, match=expected_message):
            await admin_storage.import_database(
                db, SYSTEM_ACTOR, corrupted_lines, "file", is_for_fleet=False
            )
    await admin_storage.import_database(
        db, SYSTEM_ACTOR, lines, "file", is_for_fleet=agent.engine.owner == "fleet"
    )

    assert set(lines[:-1]) < set(await export_lines(db))
    with pytest.raises(Conflict, match="Nothing was imported"):
        await admin_storage.import_database(
            agent.engine.db, SYSTEM_ACTOR, lines, "file", is_for_fleet=False
        )
