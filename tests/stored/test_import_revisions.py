"""Importing an export whose schema revision is not the database's."""

import io
import json
import shutil
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import cortex_worker
from cortex_worker.admin import storage as admin_storage
from cortex_worker.admin.queries import export as export_queries
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.db.columns import Cipher
from cortex_worker.db.schema import HEAD, open_database
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.config_sync import sync_schedules
from harness.fleet import run_cortex, write_config
from harness.model import build_task
from tests.stored.sample import ENVIRONMENT_VARIABLES

EXPORT = Path(__file__).parent / "0.1.0/export.jsonl"
NEXT_REVISION = f"{int(HEAD) + 1:04}"
EXTENDED_TABLES = ("sessions", "facts", "schedules", "spending")
ADDED_COLUMNS = """[
    sa.Column("label", sa.Text),
    sa.Column("weight", sa.Integer, nullable=False, server_default="7"),
]"""
MIGRATION = f"""
import sqlalchemy as sa
from alembic import op

revision, down_revision = "{NEXT_REVISION}", "{HEAD}"

def upgrade():
    op.create_table("notes", sa.Column("id", sa.Text, primary_key=True))
    for table in {EXTENDED_TABLES}:
        for column in {ADDED_COLUMNS}:
            op.add_column(table, column)
"""
DECLARATIONS = f"""
import sqlalchemy as sa

Table("notes", metadata, Column("id", Text, primary_key=True))
for table in {EXTENDED_TABLES}:
    for column in {ADDED_COLUMNS}:
        metadata.tables[table].append_column(column)
"""


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    """A copy of the package with one more migration, as a value for PYTHONPATH."""
    directory = tmp_path_factory.mktemp("next_release")
    package = shutil.copytree(Path(cortex_worker.__file__).parent, directory / "cortex_worker")
    (package / f"db/migrations/versions/{NEXT_REVISION}_notes.py").write_text(MIGRATION)
    for name, addition in {
        "db/tables.py": DECLARATIONS,
        "admin/queries/export.py": 'EXPORTED_TABLES["notes"] = tables.metadata.tables["notes"]\n',
    }.items():
        with (package / name).open("a") as file:
            file.write(addition)
    return str(directory)


def read_rows(lines):
    records = map(json.loads, lines)
    return [(record["table"], record["row"]) for record in records if "table" in record]


def test_released_export_imports_into_a_schema_with_added_columns_and_tables(
    next_release, tmp_path, model, urls
):
    write_config(tmp_path, model, history={"encryption_enabled": True})
    variables = ENVIRONMENT_VARIABLES | {"PYTHONPATH": next_release}
    if urls:
        variables["CORTEX_DATABASE_URL"] = urls["database_url"]
    for arguments in (["migrate"], ["import", EXPORT], ["export", "next.jsonl"]):
        result = run_cortex(tmp_path, *arguments, **variables)
        assert result.returncode == 0, result.stderr
    lines = (tmp_path / "next.jsonl").read_text().splitlines()
    rows = read_rows(lines)
    expected_counts = Counter(table for table, _ in read_rows(EXPORT.read_text().splitlines()))
    expected_counts["ledger"] += 1

    assert json.loads(lines[0])["revision"] == NEXT_REVISION
    assert Counter(table for table, _ in rows) == expected_counts
    assert {(row["label"], row["weight"]) for name, row in rows if name in EXTENDED_TABLES} == {
        (None, 7)
    }

    (tmp_path / "damaged.jsonl").write_text("\n".join(lines).replace(', "weight": 7', "", 1))
    result = run_cortex(
        tmp_path,
        "import",
        "damaged.jsonl",
        **ENVIRONMENT_VARIABLES,
        PYTHONPATH=next_release,
        CORTEX_STORAGE_PATH="other",
    )
    assert result.returncode == 2 and "has no column 'weight'" in result.stderr


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ('"version": 1', f'"version": 1, "revision": "{NEXT_REVISION}"', "newer Cortex"),
        ('"version": 1', '"version": 1, "revision": ["0001"]', "schema revision"),
        ('"table": "ants"', '"table": "notes"', "no table 'notes'"),
        ('"stopped_at": null', '"stopped_at": null, "label": 1', "unknown column 'label'"),
        (', "stopped_at": null', "", "has no column 'stopped_at'"),
    ],
)
async def test_newer_or_damaged_export_imports_nothing(
    tmp_path, old_text, new_text, expected_message
):
    lines = EXPORT.read_text().replace(old_text, new_text, 1).splitlines()
    db = await open_database(
        tmp_path / "new.db", Cipher([ENVIRONMENT_VARIABLES["CORTEX_ENCRYPTION_KEY"]])
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(db.close)
        with pytest.raises(InvalidRequest, match=expected_message):
            await admin_storage.import_database(
                db, SYSTEM_ACTOR, lines, "export", is_for_fleet=False
            )

        assert [row async for row in export_queries.export_rows(db)] == []


async def test_import_restores_the_pause_and_pin_of_a_schedule_that_migrate_stored(
    start_agent, tmp_path, model
):
    model.plan = [build_task("t")]
    job = {"cron": "0 0 1 1 *", "request": "Report.", "pin_plan": True}
    source = await start_agent(schedules={"job": job})
    await source.wait_for_session((await source.services.schedules.trigger("job")).session_id)
    expected = await source.services.schedules.pause("job")
    await admin_storage.export_database(source.engine.db, SYSTEM_ACTOR, output := io.StringIO())
    db = await open_database(tmp_path / "new.db", Cipher())
    source.stack.push_async_callback(db.close)
    await sync_schedules(db, source.engine.config)
    await admin_storage.import_database(
        db, SYSTEM_ACTOR, output.getvalue().splitlines(), "export", is_for_fleet=False
    )
    [restored] = await schedule_queries.fetch_schedules(db)

    assert expected.pin and (restored.paused, restored.pin) == (True, expected.pin)
