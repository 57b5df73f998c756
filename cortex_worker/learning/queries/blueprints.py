"""SQL for blueprints. A version is immutable, and has its own copy of its lessons."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Double, and_, delete, func, insert, select

from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.query import (
    NOW,
    Query,
    Row,
    bind_arg,
    bind_column,
    bind_columns,
    match_columns,
)
from cortex_worker.db.tables import blueprints, lessons
from cortex_worker.models.learning import (
    MAX_STORED_VERSIONS,
    SHARED_USER_ID,
    BlueprintKey,
    BlueprintVersion,
    Lesson,
)
from cortex_worker.sessions.queries import locking

_blueprint_columns, _lesson_columns, _version_columns = (
    blueprints.c,
    lessons.c,
    blueprints.alias().c,
)
_max_version = select(func.max(_version_columns.version)).where(
    _version_columns.type == _blueprint_columns.type,
    _version_columns.user_id == _blueprint_columns.user_id,
)
_is_newest = _blueprint_columns.version == _max_version.scalar_subquery()
_select_versions = (
    select(blueprints, _lesson_columns.text, _lesson_columns.session_id)
    .outerjoin_from(blueprints, lessons)
    .order_by(
        _blueprint_columns.user_id,
        _blueprint_columns.type,
        _blueprint_columns.version.desc(),
        _lesson_columns.position,
    )
)
_HISTORY = Query(
    _select_versions.where(*match_columns(_blueprint_columns.type, _blueprint_columns.user_id))
)
_NEWEST_VERSIONS = Query(
    _select_versions.where(*match_columns(_blueprint_columns.user_id), _is_newest)
)
_EFFECTIVE_VERSIONS = Query(
    _select_versions.where(
        and_(
            *match_columns(_blueprint_columns.type),
            _blueprint_columns.user_id.in_(
                [
                    bind_column(_blueprint_columns.user_id),
                    bind_column(_blueprint_columns.user_id, "all"),
                ]
            ),
        ),
        _blueprint_columns.version
        == _max_version.where(
            _version_columns.created_at <= bind_arg("at", Double)
        ).scalar_subquery(),
    )
)
_INSERT_VERSION = Query(
    insert(blueprints).values(
        bind_columns(blueprints, _blueprint_columns.keys()) | {"created_at": NOW}
    )
)
_INSERT_LESSON = Query(insert(lessons).values(bind_columns(lessons, _lesson_columns.keys())))
_DELETE_OLD_VERSIONS = Query(
    delete(blueprints).where(
        *match_columns(_blueprint_columns.type, _blueprint_columns.user_id),
        _blueprint_columns.version <= bind_column(_blueprint_columns.version),
    )
)


def _build_versions(rows: list[Row]) -> list[BlueprintVersion]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["user_id"], row["type"], row["version"]].append(row)
    return [
        BlueprintVersion(
            **group[0] | {"user_id": user_id or None},
            lessons=[Lesson(**row) for row in group if row["text"] is not None],
        )
        for (user_id, *_), group in groups.items()
    ]


async def fetch_history(db: QueryRunner, blueprint_key: BlueprintKey) -> list[BlueprintVersion]:
    """Return the blueprint's versions, newest first."""
    return _build_versions(await db.run(_HISTORY, **blueprint_key._asdict()))


async def fetch_newest_versions(db: QueryRunner, user_id: str) -> dict[str, BlueprintVersion]:
    """Return the newest version of each of the user's blueprints, by task type."""
    return {
        version.type: version
        for version in _build_versions(await db.run(_NEWEST_VERSIONS, user_id=user_id))
    }


async def fetch_effective_versions(
    db: Database, blueprint_key: BlueprintKey, timestamp: float
) -> list[BlueprintVersion]:
    """Return only the shared blueprint and the user's blueprint, as they were at `timestamp`."""
    return _build_versions(
        await db.run(
            _EFFECTIVE_VERSIONS, **blueprint_key._asdict(), all=SHARED_USER_ID, at=timestamp
        )
    )


async def lock_blueprints(tx: Connection, user_id: str) -> dict[str, BlueprintVersion]:
    """Take the lock required to add a version for `user_id`, and return the newest versions."""
    await tx.run_all([locking.build_lock_call([f"blueprints of {user_id}"])])
    return await fetch_newest_versions(tx, user_id)


async def add_version(
    tx: Connection,
    blueprint_key: BlueprintKey,
    previous_version: BlueprintVersion | None,
    version_lessons: Sequence[Lesson],
    cause: str,
) -> int:
    version = previous_version.version + 1 if previous_version else 1
    key = blueprint_key._asdict() | {"version": version}
    await tx.run_each(_INSERT_VERSION, [key | {"cause": cause}])
    await tx.run_each(
        _INSERT_LESSON,
        (key | dict(lesson, position=position) for position, lesson in enumerate(version_lessons)),
    )
    await tx.run_each(_DELETE_OLD_VERSIONS, [key | {"version": version - MAX_STORED_VERSIONS}])
    return version
