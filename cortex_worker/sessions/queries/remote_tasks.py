"""SQL for the open tasks of remote agents, which must be cancelled when their step finishes."""

from sqlalchemy import and_, delete, select
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Database
from cortex_worker.db.query import NOW, Query, bind_columns, match_any, match_columns
from cortex_worker.db.tables import remote_tasks, steps
from cortex_worker.models.remote import OpenRemoteTask

_remote_task_columns, _step_columns = remote_tasks.c, steps.c
_INSERT_TASK = Query(
    insert(remote_tasks)
    .values(bind_columns(remote_tasks, OpenRemoteTask._fields))
    .on_conflict_do_nothing()
)
_DELETE_TASK = Query(delete(remote_tasks).where(*match_columns(*_remote_task_columns)))
_ORPHANED_TASKS = Query(
    select(remote_tasks, (NOW - _step_columns.finished_at).label("seconds"))
    .join(
        steps,
        and_(
            _step_columns.session_id == _remote_task_columns.session_id,
            _step_columns.name == _remote_task_columns.step,
        ),
    )
    .where(match_any(_remote_task_columns.agent, "agents"), _step_columns.finished_at.is_not(None))
    .order_by(_step_columns.finished_at.desc())
    .limit(100)
)


async def insert_task(db: Database, task: OpenRemoteTask) -> None:
    await db.run(_INSERT_TASK, **task._asdict())


async def delete_task(db: Database, task: OpenRemoteTask) -> None:
    await db.run(_DELETE_TASK, **task._asdict())


async def fetch_orphaned_tasks(
    db: Database, agents: list[str]
) -> list[tuple[float, OpenRemoteTask]]:
    """Return the open tasks whose step has finished, each with the seconds since it finished."""
    return [
        (row.pop("seconds"), OpenRemoteTask(**row))
        for row in await db.run(_ORPHANED_TASKS, agents=agents)
    ]
