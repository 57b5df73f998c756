"""Starts each system with its own servers and mocks. `run_session` returns the job's answer."""

import json
import socket
import tempfile
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import httpx

from benchmarks.peers.install import install_conda_package, install_cortex, install_peer
from harness.deployment import LocalDeployment
from harness.model import ScriptedModel
from harness.servers import (
    ManagedProcess,
    PostgresServer,
    RedisServer,
    find_unused_port,
    is_port_open,
)
from harness.tools import ScriptedToolServer
from harness.waiting import wait_until

APPS_DIRECTORY = Path(__file__).with_name("apps")
REQUEST = "Report."


class Cortex:
    label = "Cortex Worker"

    def __init__(self, stack, transport, environments):
        provider = {"direct": "local", "litellm": "hosted_vllm"}[transport]
        models = {"default": {"provider": provider}}
        deployment = stack.enter_context(
            LocalDeployment(install_cortex(environments), llm_access=models)
        )
        deployment.fleet.add_worker()
        self.model, self.tools, self.api = deployment.model, deployment.tools, deployment.api
        self.processes = [
            *deployment.fleet.processes,
            deployment.redis.process,
            deployment.postgres.process,
        ]

    def run_session(self):
        session = self.api.wait_for_session(self.api.submit_session(REQUEST))
        assert session["status"] == "completed", session
        return session["response"]


class Peer:
    """Runs an app from `apps/`. An app without an API is called through `lines.py`."""

    def __init__(self, stack, transport, environments):
        self.stack, self.environments, self.processes = stack, environments, []
        self.python, self.port = install_peer(environments, *self.packages), find_unused_port()
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model, self.tools = ScriptedModel(), ScriptedToolServer()
        stack.callback(self.model.server.close)
        stack.callback(self.tools.server.close)
        # Inherit no environment variables, so that none of the caller's can enable a peer's
        # tracing.
        self.variables = {
            "HOME": str(self.directory),
            "PYTHONPATH": str(APPS_DIRECTORY),
            "PORT": str(self.port),
            "MODEL_URL": self.model.server.url,
            "TOOLS_URL": self.tools.config["url"],
            "TRANSPORT": transport,
            "LANGSMITH_TRACING": "false",
            "LITELLM_MODE": "PRODUCTION",
            # Otherwise, importing litellm calls GitHub.
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        }
        self.start()

    def register_server(self, server):
        self.processes.append(self.stack.enter_context(closing(server)).process)
        return server

    def spawn_process(self, command, port, **variables):
        log_path = self.directory / f"{port}.log"
        process = ManagedProcess(
            command, log_path, cwd=self.directory, env=self.variables | variables
        )
        self.stack.callback(process.kill_group)
        self.processes.append(process)
        wait_until(lambda: process.poll() is not None or is_port_open(port), 90)
        assert process.poll() is None, log_path.read_text()

    def start(self):
        database = self.register_server(PostgresServer()).url()
        self.spawn_process([self.python, "-m", self.app], self.port, DATABASE_URL=database)

    def run_session(self):
        with socket.create_connection(("127.0.0.1", self.port), 60) as connection:
            connection.sendall(f"{REQUEST}\n".encode())
            line = connection.makefile().readline()
        assert line, (self.directory / f"{self.port}.log").read_text()
        return json.loads(line)["answer"]


class Aegra(Peer):
    label, packages = "Aegra", ("aegra-api", "httptools")

    def start(self):
        listen_options = ["--host", "127.0.0.1", "--port", self.port, "--no-access-log"]
        self.spawn_process(
            [self.python, "-m", "uvicorn", "aegra_api.main:app", *listen_options],
            self.port,
            AEGRA_CONFIG=str(APPS_DIRECTORY / "aegra.json"),
            DATABASE_URL=self.register_server(PostgresServer()).url(),
            REDIS_URL=self.register_server(RedisServer()).url,
            REDIS_BROKER_ENABLED="true",
            N_JOBS_PER_WORKER="25",
            ENV_MODE="PRODUCTION",
            LOG_LEVEL="WARNING",
        )
        api = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)
        self.api = self.stack.enter_context(api)

    def run_session(self):
        """Stream the final value, because /runs/wait polls for completion only every 2 s."""
        request_body = {
            "assistant_id": "job",
            "input": {"request": REQUEST},
            "stream_mode": "values",
        }
        events = (
            self.api.post(f"/threads/{uuid4()}/runs/stream", json=request_body)
            .raise_for_status()
            .text
        )
        _, separator, remainder = events.rpartition("event: values\ndata: ")
        assert separator, events
        return json.loads(remainder.partition("\n")[0])["answer"]


class LangGraph(Peer):
    label, app = "LangGraph, in process", "on_langgraph"
    packages = ("langgraph", "langgraph-checkpoint-postgres", "psycopg[binary]")


class Dbos(Peer):
    label, app, packages = "DBOS, in process", "on_dbos", ("dbos",)


class Temporal(Peer):
    label, packages = "Temporal, dev server", ("temporalio",)

    def start(self):
        cli = install_conda_package(self.environments, "temporalio-cli", "1.7.0", "temporal")
        port = find_unused_port()
        listen_options = ["--ip", "127.0.0.1", "--port", port, "--headless"]
        # Without a database file, the dev server persists nothing.
        storage_options = ["--db-filename=db", "--sqlite-pragma=journal_mode=WAL"]
        # At the default polling rate, a single session takes four times as long.
        poll_option = "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000"
        server = [cli, "server", "start-dev", *listen_options, *storage_options, poll_option]
        self.spawn_process(server, port, TEMPORAL_VERSION_CHECK_DISABLED="1")
        worker_command = [self.python, "-m", "on_temporal"]
        self.spawn_process(worker_command, self.port, TEMPORAL_ADDRESS=f"127.0.0.1:{port}")


SYSTEMS = {
    "cortex": Cortex,
    "aegra": Aegra,
    "langgraph": LangGraph,
    "dbos": Dbos,
    "temporal": Temporal,
}
