"""Group commit: writes to many sessions share one transaction, its round trips and its commit."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any

from cortex_worker.base.errors import Unavailable

type CommitFunction[T, R] = Callable[
    [list[T]], Awaitable[Sequence[R]]
]  # Returns one result per item, in order.
_PendingWrites = list[tuple[Any, asyncio.Future[Any]]]
# Each write takes a lock, and PostgreSQL allocates 64 per connection by default.
MAX_GROUP_SIZE = 64
MAX_COMMIT_WAIT_SECONDS = 0.05


class GroupCommitter:
    """Commits the first write immediately, and groups the writes that arrive during that commit."""

    def __init__(self) -> None:
        # Returns the minimum time between the starts of two commits.
        self.get_interval_seconds: Callable[[], float] = lambda: 0
        self._pending_writes: dict[CommitFunction[Any, Any], _PendingWrites] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit[T, R](self, commit: CommitFunction[T, R], item: T) -> R:
        """Return the result of `commit` for `item`. `commit` must be atomic and safe to repeat."""
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        if commit not in self._pending_writes:
            self._pending_writes[commit] = []
            self._start_task(self._drain_queue, commit)
        self._pending_writes[commit].append((item, future))
        return await future

    def _start_task(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Task[None]:
        # An empty context, so that the task does not inherit one caller's log fields.
        task = asyncio.create_task(function(*arguments), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain_queue(self, commit: CommitFunction[Any, Any]) -> None:
        pending_writes = self._pending_writes[commit]
        while pending_writes:
            group, pending_writes[:MAX_GROUP_SIZE] = pending_writes[:MAX_GROUP_SIZE], []
            commit_task = self._start_task(self._commit_group, commit, group)
            if len(group) < MAX_GROUP_SIZE and (interval_seconds := self.get_interval_seconds()):
                await asyncio.sleep(interval_seconds)
            # A large or lock-blocked commit delays the next only briefly.
            if not commit_task.done():
                await asyncio.wait([commit_task], timeout=MAX_COMMIT_WAIT_SECONDS)
        del self._pending_writes[commit]

    async def _commit_group(self, commit: CommitFunction[Any, Any], group: _PendingWrites) -> None:
        try:
            results = await commit([item for item, _ in group])
        except Exception as error:  # noqa: BLE001 - It is set on the callers' futures.
            if len(group) > 1 and not isinstance(error, Unavailable):
                # Retry each write separately, so that only the invalid one fails.
                await asyncio.gather(*(self._commit_group(commit, [write]) for write in group))
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(group, results, strict=True):
                if not future.done():
                    future.set_result(result)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
