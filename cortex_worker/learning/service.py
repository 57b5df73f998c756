"""The services for learned task types (deltas) and blueprints.

Deltas and shared blueprints require an operator.
"""

from collections.abc import Sequence

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.base.text import suggest_name
from cortex_worker.db.connection import Connection, QueryRunner
from cortex_worker.engine import BaseService
from cortex_worker.learning.queries import blueprints as blueprint_queries
from cortex_worker.learning.queries import task_types as task_type_queries
from cortex_worker.learning.task_types import change_delta_state
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.common import Page, Paging, UserScope
from cortex_worker.models.identity import build_not_found_error
from cortex_worker.models.learning import (
    MAX_APPLIED_TYPES,
    MIN_PRINCIPALS_BY_CONFIDENCE,
    SHARED_USER_ID,
    BlueprintKey,
    BlueprintText,
    BlueprintVersion,
    Delta,
    DeltaApplication,
    DeltaSelection,
    DeltaState,
    Lesson,
    VersionSelection,
)
from cortex_worker.models.resources import BlueprintsResource, DeltaResource


class DeltaService(BaseService, DeltaResource):
    async def review(self, paging: Paging) -> Page[Delta]:
        self._actor.require_operator()
        return await task_type_queries.find_deltas(self._db, paging)

    async def get(self, name: str) -> Delta:
        self._actor.require_operator()
        return (await _require_deltas(self._db, [name]))[0]

    async def apply(self, choice: DeltaApplication) -> Page[Delta]:
        """Atomically apply `choice.names`, or else every staged type that has enough confidence."""
        self._actor.require_operator()
        if not self._engine.config.learning.enabled:
            raise Conflict("Applying learned types requires `learning.enabled: true`.")
        min_principals = MIN_PRINCIPALS_BY_CONFIDENCE[
            choice.min_confidence or ("low" if choice.names else "medium")
        ]
        async with self._db.transaction() as tx:
            await task_type_queries.lock_learned_types(tx)
            for delta in await _require_deltas(tx, choice.names):
                if delta.principals < min_principals:
                    raise Conflict(f"The confidence in {delta.name} is only {delta.confidence}.")
            applied_times = await task_type_queries.fetch_applied_times(tx)
            names = sorted(
                set(choice.names or await task_type_queries.find_eligible_types(tx, min_principals))
                - applied_times.keys()
            )
            if len(applied_times) + len(names) > MAX_APPLIED_TYPES:
                raise Conflict(
                    f"Applying {len(names)} more would exceed the limit of "
                    f"{MAX_APPLIED_TYPES} applied "
                    "types. Pass fewer `names`."
                )
            await change_delta_state(tx, self._actor, names, DeltaState.APPLIED)
            return Page(data=await task_type_queries.fetch_deltas(tx, names))

    async def rollback(self, choice: DeltaSelection) -> Page[Delta]:
        """Roll back `choice.names`, or else the types applied last.

        Running sessions are unaffected.
        """
        self._actor.require_operator()
        async with self._db.transaction() as tx:
            await task_type_queries.lock_learned_types(tx)
            applied_times = await task_type_queries.fetch_applied_times(tx)
            names = [delta.name for delta in await _require_deltas(tx, choice.names)] or [
                name
                for name, applied_at in applied_times.items()
                if applied_at == max(applied_times.values())
            ]
            if not names:
                raise Conflict("No learned type is applied.")
            await change_delta_state(tx, self._actor, names, DeltaState.ROLLED_BACK)
            return Page(data=await task_type_queries.fetch_deltas(tx, names))


async def _require_deltas(db: QueryRunner, names: Sequence[str]) -> list[Delta]:
    deltas = await task_type_queries.fetch_deltas(db, names)
    for name in set(names) - {delta.name for delta in deltas}:
        raise build_not_found_error(f"learned type {name}")
    return deltas


class BlueprintService(BaseService, BlueprintsResource):
    async def find(self, user_scope: UserScope) -> Page[BlueprintVersion]:
        """Return the newest version of each blueprint."""
        return Page(
            data=list(
                (
                    await blueprint_queries.fetch_newest_versions(
                        self._db, self._resolve_user_id(user_scope)
                    )
                ).values()
            )
        )

    async def history(self, type: str, user_scope: UserScope) -> Page[BlueprintVersion]:
        return Page(
            data=await _require_history(
                self._db, BlueprintKey(type, self._resolve_user_id(user_scope))
            )
        )

    async def get(self, type: str, choice: VersionSelection) -> BlueprintVersion:
        versions = (await self.history(type, choice)).data
        return versions[0] if choice.version is None else _require_version(versions, choice.version)

    async def put(self, type: str, text: BlueprintText) -> BlueprintVersion:
        blueprint_key, config = BlueprintKey(type, self._resolve_user_id(text)), self._engine.config
        if type not in config.task_types_by_name:
            raise InvalidRequest(
                f"There is no task type '{type}'; {suggest_name(type, config.task_types_by_name)}"
            )
        if type not in config.blueprint_type_names:
            message = (
                f"The task type '{type}' has no blueprint. "
                "A blueprint requires a type that a model runs, and `blueprint.enabled`."
            )
            raise InvalidRequest(message)
        async with self._db.transaction() as tx:
            latest_version = (
                await blueprint_queries.lock_blueprints(tx, blueprint_key.user_id)
            ).get(type)
            # An unchanged learned lesson keeps its `session_id`, so it is deleted with that
            # session.
            lessons_by_text = {
                lesson.text: lesson for lesson in (latest_version.lessons if latest_version else ())
            }
            lessons = [
                lessons_by_text.get(lesson_text, Lesson(text=lesson_text))
                for lesson_text in text.lessons
            ]
            return await self._add_version(tx, blueprint_key, latest_version, lessons, "set")

    async def rollback(self, type: str, choice: VersionSelection) -> BlueprintVersion:
        """Add a version with the lessons of `choice.version` (default: the previous version)."""
        blueprint_key = BlueprintKey(type, self._resolve_user_id(choice))
        async with self._db.transaction() as tx:
            await blueprint_queries.lock_blueprints(tx, blueprint_key.user_id)
            versions = await _require_history(tx, blueprint_key)
            version_number = versions[0].version - 1 if choice.version is None else choice.version
            lessons = _require_version(versions, version_number).lessons if version_number else []
            return await self._add_version(
                tx, blueprint_key, versions[0], lessons, f"rollback to {version_number}"
            )

    def _resolve_user_id(self, user_scope: UserScope) -> str:
        if user_scope.user_id is None and self._actor.is_operator:
            return SHARED_USER_ID
        return str(self._actor.resolve_user_filter(user_scope.user_id))

    async def _add_version(
        self,
        tx: Connection,
        blueprint_key: BlueprintKey,
        previous_version: BlueprintVersion | None,
        lessons: list[Lesson],
        cause: str,
    ) -> BlueprintVersion:
        version = await blueprint_queries.add_version(
            tx, blueprint_key, previous_version, lessons, cause
        )
        audit_fields = (
            f"blueprint.{cause.split()[0]}",
            f"blueprint:{blueprint_key.type}",
            blueprint_key.user_id or None,
        )
        await audit_queries.insert_entries(
            tx, AuditEntry.from_actor(self._actor, *audit_fields, version=version)
        )
        return (await blueprint_queries.fetch_newest_versions(tx, blueprint_key.user_id))[
            blueprint_key.type
        ]


async def _require_history(db: QueryRunner, blueprint_key: BlueprintKey) -> list[BlueprintVersion]:
    if versions := await blueprint_queries.fetch_history(db, blueprint_key):
        return versions
    description = (
        f"{blueprint_key.type} for {blueprint_key.user_id}"
        if blueprint_key.user_id
        else f"{blueprint_key.type} that is shared"
    )
    raise build_not_found_error(f"blueprint of {description}")


def _require_version(versions: list[BlueprintVersion], version_number: int) -> BlueprintVersion:
    for version in versions:
        if version.version == version_number:
            return version
    raise build_not_found_error(f"version {version_number} of this blueprint")
