"""The job as a DBOS workflow in process, with a step for each call."""

import os

import calls
import job
import lines
import uvloop
from dbos import DBOS

DBOS(
    config={
        "name": "job",
        "system_database_url": os.environ["DATABASE_URL"],
        "log_level": "WARNING",
    }
)
call_model, call_tool = DBOS.step()(calls.call_model), DBOS.step()(calls.call_tool)


@DBOS.workflow()
async def run_task(request, task, inputs):
    """Use a child workflow, because steps are replayed in order within their workflow."""
    return await job.run_task(request, task, inputs, call_model, call_tool)


@DBOS.workflow()
async def run_session(request):
    return await job.run_session(request, call_model, run_task)


DBOS.launch()
uvloop.run(lines.serve_sessions(run_session))
