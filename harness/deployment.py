"""An isolated deployment: mock servers, Redis, PostgreSQL and the API. No worker is started."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from harness.fleet import CORTEX_EXECUTABLE, Fleet, run_cortex, write_config
from harness.model import ScriptedModel
from harness.servers import PostgresServer, RedisServer, execute_sql, get_cpu_seconds
from harness.tools import ScriptedToolServer


class LocalDeployment(ExitStack):
    def __init__(self, command=CORTEX_EXECUTABLE, **overrides):
        super().__init__()
        with ExitStack() as stack:

            def close_on_exit(resource):
                return stack.enter_context(closing(resource))

            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.model, self.tools = ScriptedModel(), ScriptedToolServer()
            close_on_exit(self.model.server), close_on_exit(self.tools.server)
            self.redis, self.postgres = (
                close_on_exit(RedisServer()),
                close_on_exit(PostgresServer()),
            )
            self.database_url = self.postgres.url()
            self.fleet = close_on_exit(
                Fleet(self.directory, self.database_url, self.redis.url, command)
            )
            write_config(self.directory, self.model, self.tools, **overrides)
            assert run_cortex(self.directory, "migrate", **self.fleet.variables).returncode == 0
            self.fleet.start_api()
            self.api = self.fleet.api
            self.push(stack.pop_all())

    def count_unfinished_sessions(self):
        return execute_sql(
            self.database_url, "SELECT count(*) FROM sessions WHERE finished_at IS NULL"
        )[0][0]

    def get_total_cpu_seconds(self):
        """Return the CPU time of the API, the workers, Redis, PostgreSQL and their descendants.

        The mock servers are excluded.
        """
        running_processes = [process for process in self.fleet.processes if process.poll() is None]
        return get_cpu_seconds([*running_processes, self.redis.process, self.postgres.process])
