"""Work that shares a transaction with a state change, but must never prevent that change.

On PostgreSQL a failed statement aborts the transaction, so catching its exception is not enough:
the whole transaction is rolled back, and retried without the work that failed.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from cortex_worker.db.connection import Connection, Database

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 2  # The second attempt covers a transient error, such as a deadlock.


class OptionalWork:
    """Counts the failures of each piece of optional work across the retries of one transaction."""

    def __init__(self) -> None:
        self.failure_counts: Counter[str] = Counter()

    async def run[T](
        self, tx: Connection, description: str, work: Callable[[], Awaitable[T]]
    ) -> T | None:
        """Return the result of `work`, or None if it is skipped. `description` identifies it."""
        if self.failure_counts[description] >= MAX_ATTEMPTS:
            return None
        await _flush_writes(tx)
        try:
            result = await work()
            await _flush_writes(tx)
        except Exception:
            self.failure_counts[description] += 1
            if self.failure_counts[description] == MAX_ATTEMPTS:
                log.exception("%s failed %d times and is skipped", description, MAX_ATTEMPTS)
            raise
        return result


async def run_transaction[T](
    db: Database, body: Callable[[Connection, OptionalWork], Awaitable[T]]
) -> T:
    """Run `body` in a transaction, and again after each failure of its optional work."""
    optional_work = OptionalWork()
    while True:
        failure_count = optional_work.failure_counts.total()
        try:
            async with db.transaction() as tx:
                return await body(tx, optional_work)
        except Exception:
            if optional_work.failure_counts.total() == failure_count:
                raise


async def _flush_writes(tx: Connection) -> None:
    """Raise the error of any pipelined write now, so that it is attributed to the right work."""
    await tx.execute("SELECT 1")
