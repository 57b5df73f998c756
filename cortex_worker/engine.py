"""`Engine`: the config, connections and hooks that all features of a process share."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel

from cortex_worker.broker.publisher import Broker
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.optional_work import OptionalWork
from cortex_worker.llm.catalogue import find_unpriced_model
from cortex_worker.models.batches import BatchRecord
from cortex_worker.models.identity import Actor
from cortex_worker.models.locked_session import LockedSession
from cortex_worker.models.states import BatchStatus
from cortex_worker.models.teams import AntSpec
from cortex_worker.pubsub.base import PubSub
from cortex_worker.telemetry.meter import Meter

if TYPE_CHECKING:
    from cortex_worker.memory.vector_search import VectorIndex
    from cortex_worker.sessions.event_stream import SessionPoller

FLEET = "fleet"
# The owner name of `cortex dev`. It is constant, so that a restarted process continues its
# unfinished sessions.
DEV = "dev"


type SessionHook = Callable[
    [Connection, OptionalWork, CortexConfig, LockedSession], Awaitable[None]
]


@dataclass(frozen=True)
class Hooks:
    """Calls from a lower layer into the features above it. `runtime.py` registers them.

    A hook that takes a `Connection` runs in its caller's transaction.
    """

    # Run in order, before the session's final events are added.
    on_session_finished: Sequence[SessionHook]
    # Runs when a finished batch item is resumed or retried. Takes the batch id, and the status that
    # the batch gets if it has already finished.
    on_session_reopened: Callable[[Connection, str, BatchStatus], Awaitable[None]]
    on_batch_status_changed: Callable[[Connection, OptionalWork, BatchRecord], Awaitable[None]]
    # Takes a user id and a name. Returns None if that user has no ant of that name.
    resolve_ant: Callable[[Engine, str, str], Awaitable[AntSpec | None]]


@dataclass(frozen=True)
class EngineContext:
    """The part of an engine that validates a submission. It needs no connection."""

    config: CortexConfig
    # The engine admits and recovers only sessions with this owner: `FLEET`, or the name of an
    # embedded engine.
    owner: str

    @cached_property
    def unpriced_model(self) -> str | None:
        unpriced_models = (
            find_unpriced_model(agent_config.llm_access.models)
            for agent_config in self.config.agent_configs
        )
        return next(filter(None, unpriced_models), None)

    def has_embedded_schedule(self, name: str) -> bool:
        """Return whether the engine is embedded and its config defines the schedule `name`.

        The schedule need not be stored in the database.
        """
        return self.owner != FLEET and name in self.config.schedules


@dataclass(frozen=True)
class Engine(EngineContext):
    db: Database
    pubsub: PubSub
    broker: Broker
    hooks: Hooks
    session_poller: SessionPoller
    vector_index: VectorIndex
    # Wakes the admission loop. Set when a session is queued or frees its slot.
    admission_due: asyncio.Event = field(default_factory=asyncio.Event)
    # Wakes the loop that runs `sessions/children.py`. Set when a child session stops running, or a
    # task starts to await one.
    child_sync_due: asyncio.Event = field(default_factory=asyncio.Event)
    meter: Meter = field(default_factory=Meter)


class BaseService:
    """Base class of each resource's service. Its methods run with the permissions of `actor`."""

    def __init__(self, engine: Engine, actor: Actor) -> None:
        self._engine, self._db, self._actor = engine, engine.db, actor

    def _scope_filters[Filter: BaseModel](self, filters: Filter) -> Filter:
        """Return a copy of `filters` with `user_id` restricted to the actor's permissions."""
        return filters.model_copy(
            update={"user_id": self._actor.resolve_user_filter(dict(filters)["user_id"])}
        )
