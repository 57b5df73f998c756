"""Query execution. PostgreSQL and SQLite differ only in the abstract methods."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice
from typing import Any, ClassVar

from sqlalchemy import Dialect

from cortex_worker.base.errors import Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.db.group_commit import GroupCommitter
from cortex_worker.db.query import Query, Row, compile_query

log = logging.getLogger(__name__)
QueryCall = tuple[Query, Mapping[str, Any]]  # A query and its arguments.
Rows = Sequence[Sequence[Any]]
_ROWS_PER_CHUNK = 250


def _take_chunk(rows: Iterator[list[Any]]) -> list[list[Any]]:
    """Take up to `_ROWS_PER_CHUNK` rows, stopping after one with a large value such as a file."""
    chunk = []
    for row in islice(rows, _ROWS_PER_CHUNK):
        chunk.append(row)
        if any(isinstance(value, str) and len(value) > 2**20 for value in row):
            break
    return chunk


class Connection(ABC):
    dialect: ClassVar[Dialect]
    cipher: Cipher

    @abstractmethod
    async def execute(self, sql: str, values: Sequence[Any] = ()) -> Rows: ...

    @abstractmethod
    async def execute_many(self, sql: str, rows: Rows) -> None: ...

    @abstractmethod
    async def begin(self, lock: int | None) -> None: ...

    async def run_all(self, calls: Sequence[QueryCall]) -> list[list[Row]]:
        """Run `calls` in order. PostgreSQL runs them in one round trip."""
        return [await self.run(query, **arguments) for query, arguments in calls]

    async def run(self, query: Query, /, **arguments: Any) -> list[Row]:
        first_statement, *links = compile_query(query, self.dialect)
        raw_rows = await self.execute(
            first_statement.sql, first_statement.encode(arguments, self.cipher)
        )
        rows = [first_statement.decode(row, self.cipher) for row in raw_rows]
        for link in links if rows else ():
            if raw_rows:
                raw_rows = await self.execute(
                    link.sql, link.encode(arguments | rows[0], self.cipher)
                )
            rows[0] |= link.decode(
                raw_rows[0] if raw_rows else [None] * len(link.columns), self.cipher
            )
        return rows

    async def run_each(self, query: Query, argument_sets: Iterable[Mapping[str, Any]]) -> None:
        """Run `query` once for each of `argument_sets`, discarding results. Requires a transaction.

        The statements may be pipelined with a later statement, which then raises their errors.
        """
        [statement] = compile_query(query, self.dialect)
        encoded_rows = (statement.encode(arguments, self.cipher) for arguments in argument_sets)
        rows = _take_chunk(encoded_rows)
        while rows:
            await self.execute_many(statement.sql, rows)
            if rows := _take_chunk(encoded_rows):  # The server runs the previous chunk meanwhile.
                # Waits for that chunk, and yields to the event loop.
                await self.execute("SELECT 1")


class Database(ABC):
    dialect: ClassVar[Dialect]
    begin_snapshot_sql: ClassVar[str]
    rejected_row_errors: ClassVar[tuple[type[Exception], ...]]  # Such as constraint violations.

    def __init__(self) -> None:
        self.group_committer = GroupCommitter()

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Acquire a connection for the block. Raise Unavailable for any transient error."""

    @abstractmethod
    def clone(self) -> Database:
        """Return a new instance for the same database, for use on another event loop."""

    @abstractmethod
    async def fetch_revision(self) -> str | None:
        """Return the revision of the last applied migration, or None if there is none."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def truncate_wal(self) -> None:
        """Remove old copies of deleted rows from the write-ahead log, where a client can."""

    @asynccontextmanager
    async def transaction(self, lock: int | None = None) -> AsyncIterator[Connection]:
        """Open a transaction. Transactions with the same `lock` are serialized."""
        async with self.connect() as connection:
            await connection.begin(lock)
            yield connection
            await connection.execute("COMMIT")

    @asynccontextmanager
    async def open_snapshot(self) -> AsyncIterator[Connection]:
        """Open a transaction that reads one consistent snapshot and has no idle timeout."""
        async with self.connect() as connection:
            await connection.execute(self.begin_snapshot_sql)
            yield connection
            await connection.execute("COMMIT")

    async def run(self, query: Query, /, **arguments: Any) -> list[Row]:
        if len(compile_query(query, self.dialect)) > 1:
            return (await self.run_atomically([(query, arguments)]))[0]
        async with self.connect() as connection:
            return await connection.run(query, **arguments)

    async def run_all(self, calls: Sequence[QueryCall]) -> list[list[Row]]:
        async with self.connect() as connection:
            return await connection.run_all(calls)

    async def run_atomically(self, calls: Sequence[QueryCall]) -> list[list[Row]]:
        async with self.transaction() as tx:
            return await tx.run_all(calls)


QueryRunner = Database | Connection


async def retry_while_unavailable[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """Call `attempt` until it stops raising Unavailable, with exponential backoff.

    There is no timeout, so a computed result is not lost during a database outage.
    """
    delay_seconds = 0.05
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            log.debug("Retrying after an error: %s", error)
        await asyncio.sleep(delay_seconds)
        delay_seconds = min(delay_seconds * 2, 1)
