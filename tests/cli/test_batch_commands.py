import csv
import json
import signal

import pytest

from harness.fleet import (
    API_TOKEN,
    CORTEX_EXECUTABLE,
    build_clean_environment,
    run_cortex,
    write_config,
)
from harness.model import HttpErrorReply, build_task
from harness.servers import ManagedProcess
from harness.waiting import wait_until
from harness.web import BlockedResponse

INPUT_ARGUMENTS = ("stores.csv", "--template", "Report on {store}.", "--id-column", "store")


@pytest.fixture(autouse=True)
def _stores_csv(tmp_path, model):
    model.plan = [build_task("a")]
    (tmp_path / "stores.csv").write_text("store\nOslo\nBern\nRome\n")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_batch_run_resumes_unfinished_items(tmp_path, model, signal_number):
    write_config(tmp_path, model, agent={"concurrency": {"max_concurrent_sessions": 1}})
    hold = BlockedResponse()
    model.set_response("a", lambda call: hold if "Bern" in call.text else "Done.")
    arguments = ("batch", "run", *INPUT_ARGUMENTS, "-o", "out.csv")
    first_process = ManagedProcess(
        [CORTEX_EXECUTABLE, *arguments], cwd=tmp_path, env=build_clean_environment()
    )
    wait_until(lambda: hold.blocked_count, 60)
    first_process.send_signal(signal_number)
    assert first_process.wait(60) != 0
    hold.release()
    result = run_cortex(tmp_path, *arguments)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))

    assert result.returncode == 0 and "from where it stopped" in result.stderr
    assert [(row["custom_id"], row["status"]) for row in rows] == [
        (store, "completed") for store in ("Oslo", "Bern", "Rome")
    ]
    assert len(model.calls) == 3 * 4 + 1


def test_batch_run_reports_the_outage_while_retrying(tmp_path, model):
    write_config(tmp_path, model)
    model.set_response("planner", HttpErrorReply(503))
    run = ManagedProcess(
        [CORTEX_EXECUTABLE, "batch", "run", *INPUT_ARGUMENTS], "log", env=build_clean_environment()
    )
    try:
        wait_until(lambda: "after: local/stand-in answered 503" in run.log_path.read_text(), 60)
    finally:
        run.kill_group()


def test_embedded_batch_exits_1_on_a_failed_item_and_retry_completes_it(tmp_path, model):
    write_config(tmp_path, model)
    model.set_response("a", lambda call: HttpErrorReply(400) if "Bern" in call.text else "Done.")
    result = run_cortex(
        tmp_path, "batch", "run", *INPUT_ARGUMENTS, "-o", "out", "--report", "Sum up.", "--json"
    )
    batch_id = json.loads(result.stdout)["batch_id"]

    def list_output_files():
        return sorted(path.name for path in (tmp_path / "out").iterdir())

    assert result.returncode == 1
    assert list_output_files() == ["1-Oslo.md", "2-Bern.failed.txt", "3-Rome.md", "report.md"]
    assert "tasks_failed" in run_cortex(tmp_path, "report", "failed").stdout
    model.clear_responses()
    assert run_cortex(tmp_path, "batch", "retry", batch_id).returncode == 0
    assert run_cortex(tmp_path, "batch", "results", batch_id, "-o", "out").returncode == 0
    assert run_cortex(tmp_path, "batch", "watch", batch_id).stderr == ""
    assert "2-Bern.md" in list_output_files() and len(list_output_files()) == 4


def test_invalid_row_is_reported_before_anything_is_queued(tmp_path, model):
    write_config(tmp_path, model)
    (tmp_path / "stores.csv").write_text("store\nOslo\nOslo\n")
    result = run_cortex(tmp_path, "batch", "submit", *INPUT_ARGUMENTS)

    assert (result.returncode, result.stderr) == (
        2,
        "stores.csv:3: duplicate custom_id 'Oslo' (first used at stores.csv:2)\n",
    )
    assert json.loads(run_cortex(tmp_path, "batch", "list", "--json").stdout)["data"] == []


@pytest.fixture
def run_remote_cli(fleet, tmp_path, model):
    """A function that runs a command through the fleet's API and returns its standard output."""
    task_types = [{"name": "work"}, {"name": "sign", "capability_hint": "external"}]
    write_config(tmp_path, model, task_types=task_types)
    fleet.start_api()

    def run_command(*arguments, expected_status=0):
        result = run_cortex(
            tmp_path, *arguments, CORTEX_API_URL=fleet.url, CORTEX_API_TOKEN=API_TOKEN
        )
        assert result.returncode == expected_status, result.stderr
        return result.stdout.strip()

    return run_command


def test_batch_control_commands_work_through_the_api(run_remote_cli):
    batch_id = run_remote_cli(
        "batch", "submit", *INPUT_ARGUMENTS, "--key", "k", "--label", "team=x"
    )
    assert (
        run_remote_cli("batch", "submit", *INPUT_ARGUMENTS, "--key", "k", "--label", "team=x")
        == batch_id
    )
    assert run_remote_cli("batch", "pause", batch_id).startswith("paused")
    assert run_remote_cli("batch", "resume", batch_id).startswith("running")
    assert run_remote_cli("batch", "cancel", batch_id).startswith("cancelled")
    assert run_remote_cli("batch", "retry", batch_id).startswith("running")


def test_result_and_report_commands_work_through_the_api(run_remote_cli, fleet):
    batch_id = run_remote_cli("batch", "submit", *INPUT_ARGUMENTS, "--label", "team=x")
    fleet.api.post(f"/batches/{batch_id}/cancel").raise_for_status()
    fleet.api.post(f"/batches/{batch_id}/retry").raise_for_status()
    fleet.add_worker()
    assert run_remote_cli("batch", "watch", batch_id).startswith(
        "completed: 3 completed; 1,200 tokens"
    )
    first_result, *_ = map(json.loads, run_remote_cli("batch", "results", batch_id).splitlines())
    assert "batch.retry by service:1" in run_remote_cli("replay", first_result["session_id"])
    assert run_remote_cli("report", "summary", "--by", "team").split()[-3:] == ["x", "3", "3"]
    assert "local/stand-in" in run_remote_cli("stats", "--by", "model,user")
    assert "batch.cancel" in run_remote_cli("ledger", "--subject", batch_id)


def test_schedule_commands_work_through_the_api(run_remote_cli, fleet, model):
    fleet.add_worker()
    add_arguments = ("schedules", "add", "job", "--cron", "0 6 1 1 *", "--timezone", "Asia/Tokyo")
    run_remote_cli(*add_arguments, "--request", "{store} on {date}", "--batch", "stores.csv")
    assert "2031-01-01 06:00:00 JST" in run_remote_cli(
        "schedules", "next", "job", "--after", "2030-06-01"
    )
    assert "2025" in run_remote_cli(
        "schedules", "backfill", "job", "--from", "2025-01-01", "--to", "2025-01-01"
    )
    wait_until(lambda: any("Rome on 2025-01-01" in call.text for call in model.calls))
    assert "paused" in run_remote_cli("schedules", "pause", "job")
    assert json.loads(run_remote_cli("schedules", "trigger", "job", "--json"))["batch_id"]
    assert "2024-12-31 21:00:00 UTC" in run_remote_cli("schedules", "ticks", "job")
    run_remote_cli("schedules", "remove", "job")
    run_remote_cli("schedules", "resume", "job", expected_status=1)


def test_task_report_works_through_the_api_and_token_commands_do_not(run_remote_cli, fleet):
    fleet.add_worker()
    session_id = fleet.api.submit_session(plan={"tasks": [build_task("s", type="sign")]})
    wait_until(lambda: fleet.api.get_json("/reports/open")["data"])
    run_remote_cli("tasks", "report", session_id, "s", "done", "--evidence", "Signed.")
    assert fleet.api.wait_for_session(session_id)["node_outputs"] == {"s": "Signed."}
    run_remote_cli("token", "list", expected_status=2)


def test_tokens_and_backups_need_only_the_database(tmp_path, model, database_url):
    write_config(tmp_path, model)
    session_id = json.loads(run_cortex(tmp_path, "run", "--json", "Go.").stdout)["session_id"]
    secret = run_cortex(tmp_path, "token", "create", "--user", "ana").stdout.strip()
    backup = tmp_path / run_cortex(tmp_path, "storage", "backup").stdout.strip()

    def run_on_target_database(*arguments):
        return run_cortex(tmp_path, *arguments, CORTEX_DATABASE_URL=database_url)

    assert backup.stat().st_mode & 0o077 == 0 and backup.read_bytes().startswith(b"\x1f\x8b")
    assert "sessions: 1" in run_on_target_database("storage", "restore", backup).stderr
    assert run_on_target_database("import", backup).returncode == 1
    assert run_on_target_database("token", "revoke", secret).returncode == 0
    assert json.loads(run_on_target_database("token", "list", "--json").stdout)["data"][0][
        "revoked_at"
    ]
    assert session_id in run_on_target_database("export").stdout
    assert (
        json.loads(run_on_target_database("storage", "prune", "--days", "0", "--json").stdout)[
            "sessions"
        ]
        == 1
    )


@pytest.mark.parametrize(
    ("arguments", "expected_prefix"),
    [
        (["--priority", "99"], "--priority 99: "),
        (["--budget-usd", "-1"], "--budget-usd -1.0: "),
        (["--webhook-url", "ftp://user:secret@host"], "--webhook-url: "),
    ],
)
def test_invalid_option_is_named_as_typed(tmp_path, model, arguments, expected_prefix):
    write_config(tmp_path, model)
    result = run_cortex(tmp_path, "batch", "submit", *INPUT_ARGUMENTS, *arguments)

    assert result.returncode == 2 and result.stderr.startswith(expected_prefix)
    assert "secret" not in result.stderr


def test_reused_key_is_named_as_typed(tmp_path, model):
    write_config(tmp_path, model)
    arguments = ("batch", "submit", *INPUT_ARGUMENTS, "--key", "monday")
    assert run_cortex(tmp_path, *arguments).returncode == 0
    result = run_cortex(tmp_path, *arguments, "--priority", "1")

    assert result.returncode == 1 and result.stderr.startswith("--key 'monday' was already used")
