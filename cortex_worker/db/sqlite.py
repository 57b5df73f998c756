"""The SQLite backend, which runs on a dedicated thread. Several processes may share the file."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.db.columns import Cipher
from cortex_worker.db.connection import Connection, Database, Rows
from cortex_worker.db.query import SQLITE

_TRANSIENT_ERROR_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
)


class _Connection(Connection):
    dialect = SQLITE

    def __init__(self, path: Path, cipher: Cipher) -> None:
        self.cipher = cipher
        self.thread = ThreadPoolExecutor(1, "cortex-sqlite")
        self.raw = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
        self.raw.execute("PRAGMA foreign_keys = ON")
        self.raw.execute("PRAGMA secure_delete = ON")  # Overwrites deleted content.

    def run_on_thread[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.thread, function)

    async def execute(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        return await self.run_on_thread(lambda: self.raw.execute(sql, values).fetchall())

    async def execute_many(self, sql: str, rows: Rows) -> None:
        await self.run_on_thread(lambda: [self.raw.execute(sql, row).fetchall() for row in rows])

    async def begin(self, lock: int | None) -> None:
        await self.execute("BEGIN IMMEDIATE")


class Sqlite(Database):
    dialect = SQLITE
    begin_snapshot_sql = "BEGIN"
    rejected_row_errors = (sqlite3.IntegrityError, OverflowError)

    def __init__(self, path: Path, cipher: Cipher) -> None:
        super().__init__()
        self._path = path
        try:
            # The directory is often inside a Git repository.
            if not path.parent.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                (path.parent / ".gitignore").write_text("*\n")
            # Closing any descriptor of an open file releases the process's locks on it.
            if not path.exists():
                path.touch(mode=0o600)
            self._connection = _Connection(path, cipher)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"Cannot open the database {path}: {error}") from error
        self._connection_lock = asyncio.Lock()

    def clone(self) -> Database:
        return Sqlite(self._path, self._connection.cipher)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        connection = self._connection
        async with self._connection_lock:
            try:
                yield connection
            except BaseException as error:
                connection.thread.submit(connection.raw.rollback)
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in _TRANSIENT_ERROR_CODES:
                    raise Unavailable(f"The database is unavailable: {error}") from error
                if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY):
                    raise ConfigError(f"Cannot use the database {self._path}: {error}") from error
                raise

    async def set_journal_mode(self, should_use_wal: bool) -> None:
        async with self.connect() as connection:
            await connection.execute(
                f"PRAGMA journal_mode = {'WAL' if should_use_wal else 'DELETE'}"
            )

    async def truncate_wal(self) -> None:
        async with self.connect() as connection:
            await connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    async def fetch_revision(self) -> str | None:
        async with self.connect() as connection:
            table_exists_sql = "SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"
            if not await connection.execute(table_exists_sql):
                return None
            rows = await connection.execute("SELECT version_num FROM alembic_version")
        return str(rows[0][0]) if rows else None

    async def close(self) -> None:
        await self.group_committer.close()
        await self._connection.run_on_thread(self._connection.raw.close)
        self._connection.thread.shutdown()
