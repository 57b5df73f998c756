"""The graph in process, with checkpoints in PostgreSQL."""

import os
from uuid import uuid4

import lines
import uvloop
from graph import graph
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool


async def run_session(request):
    thread_config = {"configurable": {"thread_id": str(uuid4())}}
    return await graph.ainvoke({"request": request}, thread_config, durability="sync")


async def main():
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(os.environ["DATABASE_URL"], max_size=20, kwargs=options) as pool:
        graph.checkpointer = AsyncPostgresSaver(pool)
        await graph.checkpointer.setup()
        await lines.serve_sessions(run_session)


uvloop.run(main())
