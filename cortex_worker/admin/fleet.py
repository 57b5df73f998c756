"""The fleet service: the caller's identity, workers, demand, metrics and readiness."""

from cortex_worker.base.errors import Forbidden
from cortex_worker.db.schema import require_current_schema
from cortex_worker.engine import BaseService
from cortex_worker.models.common import Page
from cortex_worker.models.identity import Scope
from cortex_worker.models.reports import Caller
from cortex_worker.models.resources import FleetResource
from cortex_worker.models.sessions import Scaling, Worker
from cortex_worker.sessions.admission import count_demand
from cortex_worker.sessions.queries import workers
from cortex_worker.webhooks.dispatcher import get_signing_secret
lazy from cortex_worker.admin.metrics import render_metrics


class FleetService(BaseService, FleetResource):
    async def caller(self) -> Caller:
        actor, config = self._actor, self._engine.config
        return Caller(
            user_id=actor.user_id,
            scopes=sorted(actor.scopes),
            is_operator=actor.is_operator,
            agent_name=config.agent.name,
            agent_description=config.agent.description,
            max_file_bytes=config.file_input.max_bytes,
        )

    async def workers(self) -> Page[Worker]:
        self._actor.require_operator()
        return Page(data=await workers.fetch_accepting_workers(self._db, self._engine.owner))

    async def scaling(self, queue: str | None = None) -> Scaling:
        self._actor.require_operator()
        return Scaling(demand=await count_demand(self._engine, queue))

    async def metrics(self) -> bytes:
        self._actor.require_operator()
        return await render_metrics(self._engine)

    async def webhook_secret(self) -> str:
        """Return the user's signing secret.

        It can forge webhooks, so the `write` scope is required.
        """
        if self._actor.user_id is None:
            raise Forbidden("A service's webhooks are signed with the operator's own secret.")
        self._actor.require_scope(Scope.WRITE)
        return get_signing_secret(self._engine.config, self._actor.user_id)

    async def require_ready(self) -> None:
        """Check only the database, because submissions are accepted without Redis."""
        await require_current_schema(self._db)
