"""Services for the agents that a request can name: team members, and each user's ants."""

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import Conflict, InvalidRequest, NotFound
from cortex_worker.base.text import suggest_name
from cortex_worker.engine import BaseService, Engine
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.common import Page, UserScope, build_view
from cortex_worker.models.resources import AgentsResource, AntsResource
from cortex_worker.models.teams import AgentCard, Ant, AntFilter, AntSpec, AntStatus, Hatching
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.teams import queries as ant_queries


async def resolve_ant(engine: Engine, user_id: str, name: str) -> AntSpec | None:
    """Implement the `resolve_ant` hook. Raise Conflict if the ant has been stopped."""
    try:
        ant = await ant_queries.fetch_ant(engine.db, user_id, name)
    except NotFound:
        return None
    if ant.stopped_at or not engine.config.get_agent_config(ant.agent).ant_colony.enabled:
        raise Conflict(f"The ant '{ant.name}' has been stopped.", code="ant_stopped")
    return build_view(AntSpec, ant)


class AgentService(BaseService, AgentsResource):
    async def find(self) -> Page[AgentCard]:
        """List the team's agents, lead agent first."""
        return Page(
            data=[
                build_view(
                    AgentCard,
                    member.agent,
                    routes=member.is_router,
                    task_types=list(member.task_types_by_name),
                )
                for member in self._engine.config.agent_configs
            ]
        )


class AntService(BaseService, AntsResource):
    async def hatch(self, hatching: Hatching) -> Ant:
        """Create an ant, replacing any ant of the same user with the same name."""
        user_id, spec = self._actor.resolve_user_id(hatching.user_id), build_view(AntSpec, hatching)
        max_ants = self._validate_spec(spec)
        async with self._db.transaction(lock=ant_queries.ANTS_LOCK_ID) as tx:
            if len({*await ant_queries.list_active_names(tx, user_id), spec.name}) > max_ants:
                message = (
                    f"A user may have {max_ants} ants (ant_colony.max_ants_per_user). Stop one."
                )
                raise Conflict(message, code="too_many_ants")
            await ant_queries.upsert_ant(tx, user_id, spec)
            await audit_queries.insert_entries(
                tx, AuditEntry.from_actor(self._actor, "ant.hatch", f"ant:{spec.name}", user_id)
            )
            return await ant_queries.fetch_ant(tx, user_id, spec.name)

    async def find(self, filters: AntFilter = AntFilter()) -> Page[Ant]:
        return await ant_queries.list_ants(
            self._db, self._actor.resolve_user_id(filters.user_id), filters.limit, filters.cursor
        )

    async def status(self, name: str, user_scope: UserScope = UserScope()) -> AntStatus:
        ant = await ant_queries.fetch_ant(
            self._db, self._actor.resolve_user_id(user_scope.user_id), name
        )
        return AntStatus(
            **dict(ant),
            sessions=await ant_queries.count_sessions_by_status(self._db, ant.user_id, name),
        )

    async def stop(self, name: str, user_scope: UserScope = UserScope()) -> AntStatus:
        """Stop the ant, which then rejects new requests, and cancel its unfinished sessions."""
        user_id = self._actor.resolve_user_id(user_scope.user_id)
        async with self._db.transaction() as tx:
            if await ant_queries.stop_ant(tx, user_id, name):
                await audit_queries.insert_entries(
                    tx, AuditEntry.from_actor(self._actor, "ant.stop", f"ant:{name}", user_id)
                )
        cancel_mutation = mutations.wrap_with_audit(self._actor, "cancel", mutations.cancel_session)
        await advance_sessions(
            self._engine,
            await ant_queries.list_unfinished_session_ids(self._db, user_id, name),
            cancel_mutation,
        )
        return await self.status(name, user_scope)

    def _validate_spec(self, spec: AntSpec) -> int:
        """Validate `spec`, and return the parent agent's `max_ants_per_user`.

        Tool names are not validated, because only a worker can list a server's tools.
        """
        lead = self._engine.config
        parent = lead.require_agent_config(spec.agent)
        if not parent.ant_colony.enabled:
            raise InvalidRequest(f"{parent.agent.name} has no ants: set `ant_colony.enabled`.")
        if any(spec.name.lower() == member.agent.name.lower() for member in lead.agent_configs):
            raise InvalidRequest(f"An agent of the team is named '{spec.name}' already.")
        [task] = parent.build_ant_plan(spec).tasks
        servers = [
            *parent.get_server_names(parent.task_types_by_name[task.type]),
            "python",
            "builtin",
        ]
        for server, slash, _ in (tool.partition("/") for tool in spec.tools):
            if slash and server not in servers:
                hint = suggest_name(server, servers)
                message = f"The parent agent has no tool server '{server}'; {hint}"
                raise InvalidRequest(message, code="unknown_tool")
        return parent.ant_colony.max_ants_per_user
