"""SQL for reading steps with their outputs, which are the inputs of later steps."""

from collections.abc import Sequence

from sqlalchemy import select

from cortex_worker.db.connection import Database, QueryRunner
from cortex_worker.db.query import Query, match_any, match_columns
from cortex_worker.db.tables import steps
from cortex_worker.models.records import Step

_session_steps = select(steps).where(*match_columns(steps.c.session_id)).order_by(steps.c.position)
_ALL_STEPS = Query(_session_steps)
_STEPS_BY_NAME = Query(_session_steps.where(match_any(steps.c.name, "names")))


async def fetch_all_steps(db: Database, session_id: str) -> list[Step]:
    return [Step(**row) for row in await db.run(_ALL_STEPS, session_id=session_id)]


async def fetch_named_steps(db: QueryRunner, session_id: str, names: Sequence[str]) -> list[Step]:
    rows = await db.run(_STEPS_BY_NAME, session_id=session_id, names=list(names)) if names else []
    return [Step(**row) for row in rows]
