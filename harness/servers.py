"""Disposable Redis and PostgreSQL servers, and helpers for programs, ports and processes."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import redis

from harness.waiting import wait_until


class NotInstalledError(Exception):
    pass


def find_program(name):
    directories = [
        Path(__file__).parents[1] / ".tools/bin",
        Path("/usr/sbin"),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
    ]
    if path := shutil.which(
        name, path=os.pathsep.join([*map(str, directories), os.environ["PATH"]])
    ):
        return path
    raise NotInstalledError(f"{name} is not installed")


def require_bubblewrap():
    """Raise `NotInstalledError` unless bwrap can create namespaces.

    Ubuntu ships bwrap, but forbids unprivileged user namespaces by default.
    """
    command = [find_program("bwrap"), "--unshare-all", "--ro-bind", "/", "/", "true"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise NotInstalledError(
            f"bubblewrap cannot create namespaces on this host: {result.stderr.strip()}"
        )


def find_unused_port():
    """Return a free port below the ephemeral range, so that a server can restart on it."""
    for _ in range(1000):
        port = 10_000 + int.from_bytes(os.urandom(2)) % 20_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def is_port_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class ManagedProcess(subprocess.Popen):
    """A subprocess in its own process group, with its output appended to `log_path`."""

    def __init__(self, command, log_path=os.devnull, **options):
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log_file:
            super().__init__(
                [str(argument) for argument in command],
                **{"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file} | options,
                process_group=0,
            )

    def kill_group(self):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class RedisServer:
    """Persistence is disabled, so the server is empty after a restart."""

    def __init__(self, *options):
        self._executable, self.port, self._options = (
            find_program("redis-server"),
            find_unused_port(),
            options,
        )
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)
        self.start()

    def start(self):
        options = ["--port", self.port, "--bind", "127.0.0.1", "--save", "", *self._options]
        self.process = ManagedProcess([self._executable, *options], cwd=tempfile.gettempdir())
        wait_until(lambda: is_port_open(self.port))

    def stop(self):
        self.process.kill_group()

    def close(self):
        self.client.close()
        self.stop()


class PostgresServer:
    def __init__(self, *options):
        self._options = options
        initdb, self._executable = find_program("initdb"), find_program("postgres")
        self.port, self._database_numbers = find_unused_port(), itertools.count()
        self.data_directory = tempfile.mkdtemp(prefix="cortex-postgres-")
        # PostgreSQL refuses to run as root.
        self._user_options = {"user": "postgres"} if os.geteuid() == 0 else {}
        if self._user_options:
            shutil.chown(self.data_directory, "postgres")
        options = [
            "--auth=trust",
            "--username=cortex",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]
        assert (
            ManagedProcess(
                [initdb, *options, self.data_directory], cwd="/", **self._user_options
            ).wait()
            == 0
        )
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://cortex@127.0.0.1:{self.port}/{database}"

    def create_database(self, template="template0"):
        name = f"db{next(self._database_numbers)}"
        execute_sql(self.url(), f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def start(self):
        def is_ready():
            with suppress(psycopg.OperationalError):
                return execute_sql(self.url(), "SELECT 1")

        options = [
            "-D",
            self.data_directory,
            "-p",
            self.port,
            "-h",
            "127.0.0.1",
            "-k",
            self.data_directory,
        ]
        self.process = ManagedProcess(
            [self._executable, *options, *self._options], cwd="/", **self._user_options
        )
        wait_until(is_ready, 60)

    def stop(self):
        """Simulate a crash: skip the checkpoint and drop every connection."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.data_directory)


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def get_cpu_seconds(processes):
    """Return the CPU time of `processes` and their descendants, running or exited."""
    roots = [psutil.Process(process.pid) for process in processes]
    while True:
        # Retry if a descendant exits, because its CPU time moves to its parent.
        with suppress(psutil.NoSuchProcess):
            process_tree = [
                process for root in roots for process in (root, *root.children(recursive=True))
            ]
            return sum(sum(process.cpu_times()[:4]) for process in process_tree)
        assert all(root.is_running() for root in roots), "a measured process has exited"
