"""The synchronous client. Each method wraps the async method of the same name and signature."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, Self

from cortex_api.client import AsyncClient, resources
from cortex_api.client.transport import RETRY_FOR_SECONDS
from cortex_worker.base.loop_thread import LoopThread


class _BlockingWrapper:
    def __init__(self, inner: object, thread: LoopThread) -> None:
        self._inner, self._thread = inner, thread


def _wrap_coroutine[**P, T](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call_method(self: _BlockingWrapper, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.run_coroutine(method(self._inner, *args, **kwargs))

    return call_method


def _wrap_async_iterator[**P, T](
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @wraps(method)
    def iterate_items(self: _BlockingWrapper, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        # The event loop closes this generator if the caller does not exhaust it.
        items = method(self._inner, *args, **kwargs)

        async def fetch_next_item() -> list[T]:
            async for item in items:
                return [item]
            return []

        while next_items := self._thread.run_coroutine(fetch_next_item()):
            yield next_items[0]

    return iterate_items


class Sessions(_BlockingWrapper):
    submit = _wrap_coroutine(resources.Sessions.submit)
    get = _wrap_coroutine(resources.Sessions.get)
    find = _wrap_coroutine(resources.Sessions.find)
    summary = _wrap_coroutine(resources.Sessions.summary)
    task = _wrap_coroutine(resources.Sessions.task)
    threads = _wrap_coroutine(resources.Sessions.threads)
    cancel = _wrap_coroutine(resources.Sessions.cancel)
    resume = _wrap_coroutine(resources.Sessions.resume)
    answer = _wrap_coroutine(resources.Sessions.answer)
    report = _wrap_coroutine(resources.Sessions.report)
    file = _wrap_coroutine(resources.Sessions.file)
    events = _wrap_async_iterator(resources.Sessions.events)


class Agents(_BlockingWrapper):
    find = _wrap_coroutine(resources.Agents.find)


class Ants(_BlockingWrapper):
    hatch = _wrap_coroutine(resources.Ants.hatch)
    find = _wrap_coroutine(resources.Ants.find)
    status = _wrap_coroutine(resources.Ants.status)
    stop = _wrap_coroutine(resources.Ants.stop)


class Batches(_BlockingWrapper):
    submit = _wrap_coroutine(resources.Batches.submit)
    upload = _wrap_coroutine(resources.Batches.upload)
    preview = _wrap_coroutine(resources.Batches.preview)
    get = _wrap_coroutine(resources.Batches.get)
    find = _wrap_coroutine(resources.Batches.find)
    items = _wrap_coroutine(resources.Batches.items)
    pause = _wrap_coroutine(resources.Batches.pause)
    resume = _wrap_coroutine(resources.Batches.resume)
    retry = _wrap_coroutine(resources.Batches.retry)
    cancel = _wrap_coroutine(resources.Batches.cancel)
    results = _wrap_async_iterator(resources.Batches.results)


class Schedules(_BlockingWrapper):
    put = _wrap_coroutine(resources.Schedules.put)
    change = _wrap_coroutine(resources.Schedules.change)
    get = _wrap_coroutine(resources.Schedules.get)
    find = _wrap_coroutine(resources.Schedules.find)
    remove = _wrap_coroutine(resources.Schedules.remove)
    next = _wrap_coroutine(resources.Schedules.next)
    read_cron = _wrap_coroutine(resources.Schedules.read_cron)
    ticks = _wrap_coroutine(resources.Schedules.ticks)
    pause = _wrap_coroutine(resources.Schedules.pause)
    resume = _wrap_coroutine(resources.Schedules.resume)
    unpin = _wrap_coroutine(resources.Schedules.unpin)
    trigger = _wrap_coroutine(resources.Schedules.trigger)
    backfill = _wrap_coroutine(resources.Schedules.backfill)


class Deltas(_BlockingWrapper):
    review = _wrap_coroutine(resources.Deltas.review)
    get = _wrap_coroutine(resources.Deltas.get)
    apply = _wrap_coroutine(resources.Deltas.apply)
    rollback = _wrap_coroutine(resources.Deltas.rollback)


class Blueprints(_BlockingWrapper):
    find = _wrap_coroutine(resources.Blueprints.find)
    history = _wrap_coroutine(resources.Blueprints.history)
    get = _wrap_coroutine(resources.Blueprints.get)
    put = _wrap_coroutine(resources.Blueprints.put)
    rollback = _wrap_coroutine(resources.Blueprints.rollback)


class Reports(_BlockingWrapper):
    ledger = _wrap_coroutine(resources.Reports.ledger)
    replay = _wrap_coroutine(resources.Reports.replay)
    stats = _wrap_coroutine(resources.Reports.stats)
    activity = _wrap_coroutine(resources.Reports.activity)
    summary = _wrap_coroutine(resources.Reports.summary)
    work = _wrap_coroutine(resources.Reports.work)


class Memory(_BlockingWrapper):
    find = _wrap_coroutine(resources.Memory.find)
    search = _wrap_coroutine(resources.Memory.search)
    timeline = _wrap_coroutine(resources.Memory.timeline)
    changes = _wrap_coroutine(resources.Memory.changes)
    erase = _wrap_coroutine(resources.Memory.erase)
    erase_all = _wrap_coroutine(resources.Memory.erase_all)


class Fleet(_BlockingWrapper):
    workers = _wrap_coroutine(resources.Fleet.workers)
    caller = _wrap_coroutine(resources.Fleet.caller)
    scaling = _wrap_coroutine(resources.Fleet.scaling)
    metrics = _wrap_coroutine(resources.Fleet.metrics)
    webhook_secret = _wrap_coroutine(resources.Fleet.webhook_secret)
    require_alive = _wrap_coroutine(resources.Fleet.require_alive)
    require_ready = _wrap_coroutine(resources.Fleet.require_ready)


class Client(_BlockingWrapper):
    """A synchronous client of the HTTP API. Errors are raised as `CortexError`.

    `url` and `token` default to CORTEX_API_URL and CORTEX_API_TOKEN.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for_seconds: float = RETRY_FOR_SECONDS,
    ) -> None:
        self._async_client = inner = AsyncClient(url, token, retry_for_seconds=retry_for_seconds)
        super().__init__(inner, thread := LoopThread())
        self.sessions = Sessions(inner.sessions, thread)
        self.batches = Batches(inner.batches, thread)
        self.schedules = Schedules(inner.schedules, thread)
        self.reports = Reports(inner.reports, thread)
        self.agents, self.ants = Agents(inner.agents, thread), Ants(inner.ants, thread)
        self.fleet = Fleet(inner.fleet, thread)
        self.delta = Deltas(inner.delta, thread)
        self.blueprints = Blueprints(inner.blueprints, thread)
        self.memory = Memory(inner.memory, thread)

    run = _wrap_coroutine(AsyncClient.run)

    def close(self) -> None:
        self._thread.run_coroutine(self._async_client.aclose())
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
