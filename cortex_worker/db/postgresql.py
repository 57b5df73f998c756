"""The PostgreSQL backend: a pool of connections in libpq's pipeline mode, through `psycopg.pq`.

A statement whose rows are not needed is sent with the next statement whose rows are. psycopg's
cursors are bypassed, because they use three times the CPU per statement.
"""

import asyncio
import os
import select
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.db.connection import Connection, Database, QueryCall, Rows
from cortex_worker.db.query import LOCK_TIMEOUT_SECONDS, POSTGRESQL, Row, compile_query

# The server aborts the transaction of a stalled client, which releases its locks.
_BEGIN = ("BEGIN", "SET LOCAL idle_in_transaction_session_timeout = 3000")


class PipelineConnection(Connection):
    dialect = POSTGRESQL

    def __init__(self, raw: psycopg.AsyncConnection[Any], cipher: Cipher) -> None:
        self.cipher, self._raw, self._pq = cipher, raw, raw.pgconn
        self._transformer = Transformer(raw)
        self._prepared_names: dict[str, bytes] | None = None
        self.is_new = True
        self._has_pending_results = False
        self._error: psycopg.OperationalError | None = None
        self._loop, self._socket_ready = asyncio.get_running_loop(), asyncio.Event()
        # libpq silently closes its socket on an error.
        self._socket = os.dup(self._pq.socket)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._loop.add_reader(self._socket, self._read_socket)
        self._pq.enter_pipeline_mode()

    @property
    def is_reusable(self) -> bool:
        idle = self._pq.transaction_status == TransactionStatus.IDLE
        return idle and not self._has_pending_results and not self._error

    async def detect_pooler(self) -> None:
        """Enable prepared statements, unless the connection goes through a pooler.

        A pooler reports a synthetic process id. Behind a pooler, a statement name could refer to
        another client's statement.
        """
        self.is_new = False
        [[pid]] = await self.execute("SELECT pg_backend_pid()")
        self._prepared_names = {} if pid == self._pq.backend_pid else None

    async def begin(self, lock: int | None) -> None:
        for sql in _BEGIN:
            self._queue_statement(sql, ())
        if lock:
            self._queue_statement("SELECT pg_advisory_xact_lock($1::bigint)", [lock])

    async def execute_many(self, sql: str, rows: Rows) -> None:
        for values in rows:
            self._queue_statement(sql, values)

    async def execute(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        return (await self._execute_all([(sql, values)]))[0]

    async def run_all(self, calls: Sequence[QueryCall]) -> list[list[Row]]:
        cipher = self.cipher
        compiled = [(compile_query(query, POSTGRESQL)[0], arguments) for query, arguments in calls]
        results = await self._execute_all(
            [
                (statement.sql, statement.encode(arguments, cipher))
                for statement, arguments in compiled
            ]
        )
        return [
            [statement.decode(row, cipher) for row in rows]
            for (statement, _), rows in zip(compiled, results, strict=True)
        ]

    async def _execute_all(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> list[Rows]:
        pq = self._pq
        # Prepare first, so that the last results belong to `statements`.
        for sql, _ in statements:
            self._prepare_statement(sql)
        for sql, values in statements:
            self._queue_statement(sql, values)
        pq.pipeline_sync()
        while pq.flush():
            self._loop.add_writer(self._socket, self._socket_ready.set)
            await self._wait_for_socket()
            self._loop.remove_writer(self._socket)
        results = []
        while True:
            while pq.is_busy() or self._error:
                await self._wait_for_socket()
            if (result := pq.get_result()) is None:
                continue
            if result.status == ExecStatus.PIPELINE_SYNC:
                break
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            results.append(result)
        self._has_pending_results = False
        return [self._load_rows(result) for result in results[-len(statements) :]]

    def _load_rows(self, result: PGresult) -> Rows:
        if not result.ntuples:
            return ()
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)

    def _prepare_statement(self, sql: str) -> bytes | None:
        self._has_pending_results = True
        if self._prepared_names is None:
            return None
        if (name := self._prepared_names.get(sql)) is None:
            name = self._prepared_names[sql] = b"cortex%d" % len(self._prepared_names)
            self._pq.send_prepare(name, sql.encode())
        return name

    def _queue_statement(self, sql: str, values: Sequence[Any]) -> None:
        text_values = self._transformer.dump_sequence(values, [PyFormat.TEXT] * len(values))
        if name := self._prepare_statement(sql):
            self._pq.send_query_prepared(name, text_values)
        else:
            self._pq.send_query_params(sql.encode(), text_values)

    async def _wait_for_socket(self) -> None:
        if self._error:
            raise self._error
        self._socket_ready.clear()
        await self._socket_ready.wait()

    def _read_socket(self) -> None:
        """Consume available input. This also detects the server closing an idle connection."""
        try:
            self._pq.consume_input()
            # After a TCP reset uvloop calls this once, and the server's final message precedes it.
            while self._poller.poll(0):
                self._pq.consume_input()
        except psycopg.OperationalError as error:
            self._error = error
            self._loop.remove_reader(self._socket)
        self._socket_ready.set()

    def close(self) -> None:
        """Close the connection, which rolls back any open transaction."""
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        os.close(self._socket)
        self._pq.finish()


MAX_CONNECTIONS = 8
_DEFAULT_OPTIONS = {
    "application_name": "cortex",
    "client_encoding": "utf8",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
# A read-only server was demoted by a failover. libpq's own errors have no subclass.
_TRANSIENT_ERRORS = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)
# No server timeout covers a client that stalls in the middle of a round trip.
_TERMINATE_STALLED_CLIENTS = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user
  AND application_name = current_setting('application_name')
  AND state = 'active' AND wait_event_type = 'Client'
  AND state_change < now() - interval '{LOCK_TIMEOUT_SECONDS - 1} s'
  AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted)
"""


def build_connection_options(url: str) -> dict[str, Any]:
    try:
        return _DEFAULT_OPTIONS | conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise ConfigError("CORTEX_DATABASE_URL is not a valid PostgreSQL URL.") from None


def build_unavailable_error(error: Exception) -> Unavailable:
    return Unavailable(f"The database is unavailable: {' '.join(str(error).split())}")


class Postgres(Database):
    """A pool that connects on demand.

    psycopg_pool would mask an outage by waiting and backing off.
    """

    dialect = POSTGRESQL
    begin_snapshot_sql = "BEGIN ISOLATION LEVEL REPEATABLE READ"
    rejected_row_errors = (psycopg.IntegrityError, psycopg.DataError)

    def __init__(self, url: str, cipher: Cipher) -> None:
        super().__init__()
        self._url, self._cipher = url, cipher
        self._options = build_connection_options(url)
        self._idle_connections: list[PipelineConnection] = []
        self._connection_slots = asyncio.Semaphore(MAX_CONNECTIONS)

    def clone(self) -> Database:
        return Postgres(self._url, self._cipher)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        async with self._connection_slots:
            connection = await self._acquire_connection()
            try:
                if connection.is_new:
                    await connection.detect_pooler()
                yield connection
            except psycopg.Error as error:
                if isinstance(error, psycopg.errors.LockNotAvailable):
                    await self._terminate_stalled_clients()
                if isinstance(error, _TRANSIENT_ERRORS) or type(error) is psycopg.DatabaseError:
                    raise build_unavailable_error(error) from error
                raise
            finally:
                if connection.is_reusable:
                    self._idle_connections.append(connection)
                else:
                    connection.close()

    async def run_atomically(self, calls: Sequence[QueryCall]) -> list[list[Row]]:
        return await self.run_all(calls)  # One round trip is one transaction.

    async def _terminate_stalled_clients(self) -> None:
        with suppress(psycopg.Error):
            async with await psycopg.AsyncConnection.connect(**self._options) as connection:
                await connection.execute(_TERMINATE_STALLED_CLIENTS)

    async def _acquire_connection(self) -> PipelineConnection:
        while self._idle_connections:
            connection = self._idle_connections.pop()
            if connection.is_reusable:
                return connection
            connection.close()
        try:
            raw = await psycopg.AsyncConnection.connect(autocommit=True, **self._options)
        except psycopg.OperationalError as error:
            raise build_unavailable_error(error) from error
        return PipelineConnection(raw, self._cipher)

    async def fetch_revision(self) -> str | None:
        try:
            async with self.connect() as connection:
                rows = await connection.execute("SELECT version_num FROM alembic_version")
        except psycopg.errors.UndefinedTable:
            return None
        return str(rows[0][0]) if rows else None

    async def truncate_wal(self) -> None:
        """Do nothing: the server's vacuum and checkpoints remove old row versions."""

    async def close(self) -> None:
        await self.group_committer.close()
        while self._idle_connections:
            self._idle_connections.pop().close()
