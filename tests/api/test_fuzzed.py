import json
import subprocess

from harness.fleet import API_TOKEN, CORTEX_EXECUTABLE


def test_schemathesis_finds_no_server_error(fleet, tmp_path):
    """With no worker and no webhook secret, no generated request is executed or sent anywhere."""
    fleet.start_api()
    fleet.api.put("/schedules/0", json={"cron": "0 0 1 1 *", "request": "Go."}).raise_for_status()
    (tmp_path / "schemathesis.toml").write_text("[parameters]\nwait = 0\n")
    command = [
        *(CORTEX_EXECUTABLE.with_name("schemathesis"), "run", f"{fleet.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {API_TOKEN}", "--checks", "not_a_server_error"),
        *("--phases", "coverage,fuzzing", "--max-examples", "15", "--generation-deterministic"),
        *("--exclude-operation-id", "follow_events", "--suppress-health-check", "all"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    lines = fleet.api_process.log_path.read_text().splitlines()
    statuses = [json.loads(line).get("status", 0) for line in lines]

    assert result.returncode == 0, result.stdout[-6000:]
    assert len(statuses) > 1000 and 202 in statuses and max(statuses) < 500
