"""Runs the `cortex` command as an operator does: the API and each worker in its own process."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from harness.servers import ManagedProcess, find_unused_port
from harness.waiting import wait_until

CORTEX_EXECUTABLE = Path(sys.executable).with_name("cortex")
API_TOKEN = "token-of-the-test-fleet"
UNFINISHED_STATUSES = ("queued", "running", "waiting")


def _deep_merge(base, overrides):
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _deep_merge(base.get(key), value) for key, value in overrides.items()}


def write_config(directory, model, tools=None, work=None, **overrides):
    """Write cortex.yaml in `directory`, with `overrides` merged in, and return its path.

    The config has one task type, named "work"; the `work` argument adds keys to it.
    """
    config = {
        "agent": {"name": "Tester", "description": "Does as it is told."},
        "llm_access": {"default": model.config},
        "tool_servers": {"kit": tools.config} if tools else {},
        "task_types": [{"name": "work", "retry": {"backoff_initial_ms": 1}, **(work or {})}],
    }
    path = directory / "cortex.yaml"
    path.write_text(yaml.safe_dump(_deep_merge(config, overrides), sort_keys=False))
    return path


def build_clean_environment(**variables):
    excluded_prefixes = ("CORTEX_", "ANTHROPIC_", "OPENAI_")
    return {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    } | variables


def run_cortex(directory, *arguments, **variables):
    return subprocess.run(
        [CORTEX_EXECUTABLE, *arguments],
        cwd=directory,
        env=build_clean_environment(**variables),
        input="",
        capture_output=True,
        text=True,
        timeout=120,
    )


class FleetApiClient(httpx.Client):
    def __init__(self, url, token=API_TOKEN):
        headers = {"Authorization": f"Bearer {token}"}
        super().__init__(base_url=f"{url}/v1", headers=headers, timeout=60, trust_env=False)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.get("/ready").is_success

    def get_json(self, path, **params):
        return self.get(path, params=params).raise_for_status().json()

    def submit_session(self, request="Report.", **fields):
        response = self.post("/sessions", json={"request": request, **fields})
        return response.raise_for_status().json()["session_id"]

    def wait_for_session(self, session_id, timeout_seconds=45):
        session = self.get_json(f"/sessions/{session_id}", wait=timeout_seconds)
        assert session["status"] not in UNFINISHED_STATUSES, session
        return session

    def stream_events(self, session_id, after=0):
        url, headers = f"/sessions/{session_id}/events", {"Last-Event-ID": str(after)}
        with self.stream("GET", url, headers=headers) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line[5:])


class Fleet:
    def __init__(self, directory, database_url, redis_url, command=CORTEX_EXECUTABLE):
        self.command = command
        self.directory, self.port, self.processes = directory, find_unused_port(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.api = FleetApiClient(self.url)
        self.variables = {
            "CORTEX_DATABASE_URL": database_url,
            "CORTEX_REDIS_URL": redis_url,
            "CORTEX_API_TOKENS": f"{API_TOKEN}:read,write",
        }

    def spawn_process(self, *arguments):
        log_path = self.directory / f"{arguments[0]}-{len(self.processes)}.log"
        environment = build_clean_environment(**self.variables)
        self.processes.append(
            ManagedProcess(
                [self.command, *arguments], log_path, cwd=self.directory, env=environment
            )
        )
        return self.processes[-1]

    def start_api(self):
        self.api_process = self.spawn_process("api", "--port", self.port)
        wait_until(self.api.is_ready, 60)

    def add_worker(self, *options):
        worker = self.spawn_process("worker", *options)
        wait_until(
            lambda: worker.poll() is not None or "consumes from" in worker.log_path.read_text(), 60
        )
        assert worker.poll() is None, worker.log_path.read_text()
        return worker

    def close(self):
        self.api.close()
        for process in self.processes:
            process.kill_group()
