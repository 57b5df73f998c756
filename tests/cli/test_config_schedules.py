"""Which commands and processes write the config's schedules to the database."""

import json
import sqlite3
from contextlib import closing

import pytest

from cortex_worker.base.errors import Conflict
from cortex_worker.config.settings import Settings
from cortex_worker.models.identity import Actor
from cortex_worker.models.schedules import ScheduleChange, ScheduleSpec, TickFilter
from cortex_worker.runtime import Runtime
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.schedules.config_sync import find_differences, sync_schedules
from cortex_worker.schedules.scheduler import process_schedules
from cortex_worker.services import Services
from harness.fleet import run_cortex, write_config
from harness.model import build_task
from harness.waiting import wait_until_async
from tests.conftest import embedded_only

YEARLY = {"cron": "0 0 1 1 *", "request": "Report."}
CHANGED = YEARLY | {"request": "Audit."}
OLD_SCHEDULES = {"changed": YEARLY, "removed": YEARLY}
NEW_SCHEDULES = {"added": YEARLY, "changed": CHANGED}


@pytest.fixture
def configure_schedules(tmp_path, model):
    return lambda schedules: write_config(tmp_path, model, schedules=schedules)


@pytest.fixture
def run_cli(tmp_path):
    def run_command(*arguments, expected_status=0, **variables):
        result = run_cortex(tmp_path, *arguments, **variables)
        assert result.returncode == expected_status, result.stderr
        return result

    return run_command


def read_rows(table="schedules"):
    with closing(sqlite3.connect("cortex_storage/cortex.db")) as connection:
        return connection.execute(f"SELECT * FROM {table}").fetchall()


def list_schedules(run_cli):
    page = json.loads(run_cli("schedules", "list", "--json").stdout)
    return {
        schedule["name"]: (schedule["request"], schedule["paused"]) for schedule in page["data"]
    }


def test_read_only_commands_write_no_schedule(configure_schedules, run_cli):
    configure_schedules(OLD_SCHEDULES)
    run_cli("migrate")
    expected = read_rows(), read_rows("ledger")
    configure_schedules(NEW_SCHEDULES)

    assert list_schedules(run_cli) == dict.fromkeys(
        ("added", "changed", "removed"), ("Report.", False)
    )
    result = run_cli("schedules", "next", "added", "--count", "2", "--json")
    assert len(json.loads(result.stdout)["data"]) == 2
    assert "The schedule changed differs" in result.stderr
    run_cli("schedules", "ticks", "added")
    checks = json.loads(run_cli("doctor", "--json", expected_status=1).stdout)["data"]
    assert sorted(
        (check["subject"], check["ok"]) for check in checks if "schedule" in check["subject"]
    ) == [(f"schedule {name}", False) for name in ("added", "changed", "removed")]
    assert (read_rows(), read_rows("ledger")) == expected


def test_pause_adds_only_its_schedule_and_trigger_updates_only_its_schedule(
    configure_schedules, run_cli
):
    configure_schedules(OLD_SCHEDULES)
    run_cli("schedules", "pause", "changed")
    [expected] = read_rows()
    configure_schedules(NEW_SCHEDULES)
    run_cli("schedules", "pause", "changed")
    assert read_rows() == [expected]

    tick = json.loads(run_cli("schedules", "trigger", "changed", "--json").stdout)
    session = json.loads(run_cli("sessions", "show", tick["session_id"], "--json").stdout)
    assert (session["request"], len(read_rows())) == ("Audit.", 1)


def test_migrate_applies_the_config_and_a_rollback_keeps_a_pause(configure_schedules, run_cli):
    configure_schedules(OLD_SCHEDULES)
    run_cli("migrate")
    run_cli("schedules", "pause", "removed")
    run_cli("schedules", "add", "manual", "--cron", YEARLY["cron"], "--request", "Report.")
    configure_schedules(NEW_SCHEDULES)

    assert run_cli("migrate").stderr.splitlines()[:3] == [
        f"The schedule {name} was {name}." for name in ("added", "changed", "removed")
    ]
    run_cli("doctor")
    configure_schedules(OLD_SCHEDULES)
    run_cli("migrate")
    assert list_schedules(run_cli) == {
        "changed": ("Report.", False),
        "manual": ("Report.", False),
        "removed": ("Report.", True),
    }


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"agent": "nobody"}, "nobody"),
        ({"plan": {"tasks": [build_task("t", type="unknown")]}}, "unknown"),
        ({"batch": {"file": "later.csv", "session_budget": {"usd": 1}}}, "price"),
    ],
)
@pytest.mark.parametrize("command", ["migrate", "dry-run"])
def test_invalid_schedule_fails_before_the_database_is_opened(
    configure_schedules, run_cli, tmp_path, command, fields, expected_message
):
    configure_schedules({"job": YEARLY | fields})
    message = run_cli(command, expected_status=2).stderr

    assert "schedules.job: " in message and expected_message in message
    assert not (tmp_path / "cortex_storage").exists()


def test_restarted_fleet_process_with_an_old_config_writes_no_schedule(
    configure_schedules, run_cli, fleet
):
    database = {"CORTEX_DATABASE_URL": fleet.variables["CORTEX_DATABASE_URL"]}
    for schedules in (OLD_SCHEDULES, NEW_SCHEDULES):
        configure_schedules(schedules)
        run_cli("migrate", **database)
    configure_schedules(OLD_SCHEDULES)
    fleet.start_api()
    worker = fleet.add_worker()
    stored = {
        schedule["name"]: schedule["request"]
        for schedule in fleet.api.get_json("/schedules")["data"]
    }

    assert stored == {"added": "Report.", "changed": "Audit."}
    assert worker.log_path.read_text().count("Run `cortex migrate`") == 3


async def test_embedded_server_neither_fires_nor_deletes_another_configs_schedule(
    configure_schedules,
):
    every_second = YEARLY | {"cron": "* * * * * *"}
    runtime = Runtime.load(
        Settings(), configure_schedules({"removed": every_second, "changed": YEARLY})
    )
    async with runtime.open_serving_engine(with_worker=False) as engine:
        schedules = Services(engine, Actor("tester")).schedules
        await schedules.put("manual", ScheduleSpec(**YEARLY))
    runtime = Runtime.load(
        Settings(), configure_schedules(NEW_SCHEDULES | {"added": every_second, "manual": CHANGED})
    )
    async with runtime.open_serving_engine(with_worker=False) as engine:
        schedules = Services(engine, Actor("tester")).schedules
        expected = await schedules.get("removed")

        async def has_two_ticks():
            return len((await schedules.ticks("added", TickFilter())).data) >= 2

        await wait_until_async(has_two_ticks)
        await process_schedules(engine)

        assert await schedules.get("removed") == expected
        assert (await schedules.get("changed")).request == "Audit."
        assert (await schedules.get("manual")).request == "Report."


async def test_stored_schedule_equals_its_config(start_agent):
    job = YEARLY | {
        "plan": {"tasks": [build_task("a"), build_task("b", "a")]},
        "budget": {"tokens": 1000},
        "metadata": {"tags": ["a", 1.5], "owner": {"name": None}},
    }
    engine = (await start_agent(workers=0, schedules={"job": job})).engine

    assert await find_differences(engine.db, engine.config) == []
    assert await sync_schedules(engine.db, engine.config) == []


@embedded_only
async def test_config_schedule_that_is_not_stored_cannot_be_edited(configure_schedules, urls):
    async with Runtime.load(
        Settings(**urls), configure_schedules({"job": YEARLY})
    ).open_engine() as engine:
        schedules = Services(engine, Actor("tester")).schedules
        for operation in (
            schedules.put("job", ScheduleSpec(**CHANGED)),
            schedules.change("job", ScheduleChange(overlap="queue")),
            schedules.remove("job"),
        ):
            with pytest.raises(Conflict, match="in the config"):
                await operation

        assert await schedule_queries.fetch_schedules(engine.db) == []
