"""The composition root: builds the engine, the worker and the maintenance loops from settings."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cortex_worker.base.errors import Unavailable
from cortex_worker.base.ids import generate_id
from cortex_worker.batches import queries as batch_queries
from cortex_worker.broker.app import build_embedded_app, build_fleet_app
from cortex_worker.broker.publisher import Broker
from cortex_worker.config.loader import ConfigSource, resolve_config
from cortex_worker.config.models import ModelConfig, Prices
from cortex_worker.config.redaction import Redactor, build_config_redactor
from cortex_worker.config.schema import CortexConfig
from cortex_worker.config.settings import (
    FleetUrls,
    Settings,
    read_secret,
    resolve_database_location,
    resolve_fleet_urls,
)
from cortex_worker.db.columns import Cipher
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.db.schema import open_database, require_current_schema
from cortex_worker.engine import DEV, FLEET, Engine, EngineContext, Hooks
from cortex_worker.learning.session_hook import learn_from_session
from cortex_worker.maintenance import flush_metrics, run_maintenance
from cortex_worker.memory.vector_search import VectorIndex
from cortex_worker.pubsub.base import LocalPubSub, PubSub
from cortex_worker.schedules import pinned_plans
from cortex_worker.schedules.config_sync import log_differences, store_config_schedules
from cortex_worker.schedules.definitions import validate_budget_and_schedules
from cortex_worker.sessions.event_stream import SessionPoller
from cortex_worker.teams.service import resolve_ant
from cortex_worker.worker.step_kinds import STEP_KINDS
lazy from cortex_worker.pubsub.redis import EventCipher, RedisPubSub
lazy from cortex_worker.worker.resources import open_resources
lazy from cortex_worker.worker.worker import Worker, run_remote_task_cleanup

log = logging.getLogger(__name__)
INTERRUPT_GRACE_SECONDS = 5  # For a worker inside another command's process.

_HOOKS = Hooks(
    on_session_finished=(learn_from_session, pinned_plans.pin_session_plan),
    on_session_reopened=batch_queries.reopen_batch,
    on_batch_status_changed=pinned_plans.pin_batch_plan,
    resolve_ant=resolve_ant,
)


@dataclass(frozen=True)
class WorkerOptions:
    queues: Sequence[str] = ()  # If empty, every queue in the config.
    concurrency: int = 200
    grace_seconds: float = 60
    # When set, ends the grace period of a drain early.
    force_stop: asyncio.Event = field(default_factory=asyncio.Event)
    # By session id: the event loop of the program that awaits the session. The session's async
    # handlers run on that loop.
    caller_loops: dict[str, asyncio.AbstractEventLoop] = field(default_factory=dict)


def _override_section(config: CortexConfig, section: str, **overrides: Any) -> CortexConfig:
    return config.copy_with_updates(
        lambda agent_config: {section: getattr(agent_config, section).model_copy(update=overrides)}
    )


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    config: CortexConfig
    redact: Redactor

    @classmethod
    def load(
        cls, settings: Settings, source: ConfigSource | None = None, model: str | None = None
    ) -> Self:
        config = resolve_config(source or settings.config, model)
        if mode := settings.interaction_mode:
            config = _override_section(config, "agent", interaction_mode=mode)
        if storage_directory := settings.storage_path:
            config = _override_section(
                _override_section(config, "storage", base_path=storage_directory.resolve()),
                "sqlite",
                path=None,
            )
        return cls(settings, config, build_config_redactor(config, settings))

    def copy_with_mock_model(self, function: Callable[..., Any]) -> Self:
        """Return an embedded copy in which `function` replaces every model."""
        zero_prices = Prices(input=0, output=0)
        mock_model = ModelConfig(
            provider="custom", model="mock", function=function, prices=zero_prices
        )

        def build_mock_overrides(config: CortexConfig) -> dict[str, Any]:
            llm_access = config.llm_access
            providers = dict.fromkeys(llm_access.providers, mock_model)
            roles = {role: name for role, name in llm_access.roles.items() if role != "embedding"}
            models = {
                "default": llm_access.default and mock_model,
                "providers": providers,
                "roles": roles,
            }
            return {"llm_access": llm_access.model_copy(update=models)}

        return replace(
            self, config=self.config.copy_with_updates(build_mock_overrides)
        ).copy_as_embedded()

    def copy_as_embedded(self) -> Self:
        """Return a copy that uses the config's SQLite file and ignores the fleet's URLs."""
        config = _override_section(
            _override_section(self.config, "redis", enabled=False), "sqlite", enabled=True
        )
        settings = self.settings.model_copy(update={"database_url": None, "redis_url": None})
        return replace(self, settings=settings, config=config)

    @property
    def fleet(self) -> FleetUrls | None:
        return resolve_fleet_urls(self.settings, self.config)

    def validate_config(self) -> None:
        """Raise ConfigError if the budget or a schedule is invalid. Opens no connection."""
        validate_budget_and_schedules(EngineContext(self.config, FLEET))

    def _build_cipher(self) -> Cipher:
        history = self.config.history
        if not history.encryption_enabled:
            return Cipher()
        encryption_keys = read_secret(
            history.encryption_key_env_var, "a key from `openssl rand -base64 32`"
        )
        return Cipher([key.strip() for key in encryption_keys.split(",")])

    async def connect_database(self) -> Database:
        database_location = resolve_database_location(self.settings, self.config)
        return await open_database(
            database_location, self._build_cipher(), self.config.sqlite.wal_mode
        )

    @asynccontextmanager
    async def open_engine(self, embedded_name: str | None = None) -> AsyncIterator[Engine]:
        """Yield an engine, and close its connections on exit.

        An embedded engine runs the sessions whose owner is `embedded_name`. The default is a unique
        name, so that the engine runs only the sessions that it created.
        """
        config, prefix = self.config, self.config.redis.key_prefix
        pubsub: PubSub
        if fleet := self.fleet:
            owner, app = FLEET, build_fleet_app(fleet.redis_url, prefix)
            cipher = self._build_cipher()
            keys = (
                EventCipher(cipher.encrypt, cipher.decrypt)
                if config.history.encryption_enabled
                else None
            )
            pubsub = RedisPubSub(fleet.redis_url, prefix, keys)
        else:
            owner, app, pubsub = (
                embedded_name or generate_id(),
                build_embedded_app(),
                LocalPubSub(prefix),
            )
        async with AsyncExitStack() as stack:
            db = await self.connect_database()
            broker = Broker(app, {kind: spec.celery_task_name for kind, spec in STEP_KINDS.items()})
            for resource in (db, pubsub, broker):
                stack.push_async_callback(resource.close)
            engine = Engine(
                config, owner, db, pubsub, broker, _HOOKS, SessionPoller(db), VectorIndex(db)
            )
            stack.push_async_callback(flush_metrics, engine)
            yield engine

    @asynccontextmanager
    async def run_worker(self, engine: Engine, options: WorkerOptions) -> AsyncIterator[Worker]:
        """Yield a started worker, and drain it on exit.

        The worker's modules are lazy imports, so a process that runs no steps never loads them.
        """
        async with (
            open_resources(
                self.config, self.redact, engine.pubsub, options.caller_loops
            ) as resources,
            run_remote_task_cleanup(engine.db, resources.remotes)
            if resources.remotes
            else nullcontext(),
        ):
            worker = Worker(
                engine, resources, options.queues or self.config.queues, options.concurrency
            )
            await worker.start()
            try:
                yield worker
            finally:
                await worker.drain(options.grace_seconds, options.force_stop)

    @asynccontextmanager
    async def run_embedded_worker(
        self, engine: Engine, options: WorkerOptions
    ) -> AsyncIterator[None]:
        """Run an embedded engine's worker and maintenance loops until the context exits."""
        async with self.run_worker(engine, options), run_maintenance(engine):
            yield

    @asynccontextmanager
    async def open_serving_engine(
        self, with_worker: bool, owner: str | None = DEV
    ) -> AsyncIterator[Engine]:
        """Yield the engine of a long-running process, with its maintenance loops started.

        An embedded engine fires schedules only if `owner` is `DEV`.
        """
        async with self.open_engine(owner) as engine, AsyncExitStack() as stack:
            validate_budget_and_schedules(engine)
            should_fire_schedules = engine.owner in (FLEET, DEV)
            try:
                await require_current_schema(engine.db)
            except Unavailable as error:
                log.warning("Waiting for the database. %s", error)
            if engine.owner == DEV:
                await retry_while_unavailable(
                    lambda: store_config_schedules(engine, self.config.schedules)
                )
            if should_fire_schedules:
                await log_differences(engine)
            await stack.enter_async_context(
                run_maintenance(engine, is_serving=should_fire_schedules)
            )
            if with_worker:
                await stack.enter_async_context(
                    self.run_worker(engine, WorkerOptions(grace_seconds=INTERRUPT_GRACE_SECONDS))
                )
            yield engine
