"""The job as one Temporal workflow with an activity for each call, and its worker and client."""

import os
from datetime import timedelta
from functools import partial
from uuid import uuid4

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    import calls
    import job
    import lines
    import uvloop
    from temporalio.client import Client
    from temporalio.worker import Worker


def build_activity_caller(name):
    timeout = timedelta(minutes=1)
    return lambda *args: workflow.execute_activity(name, args=args, start_to_close_timeout=timeout)


@workflow.defn
class SessionWorkflow:
    @workflow.run
    async def run(self, request):
        call_model, call_tool = (
            build_activity_caller("call_model"),
            build_activity_caller("call_tool"),
        )
        return await job.run_session(
            request, call_model, partial(job.run_task, call_model=call_model, call_tool=call_tool)
        )


async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])

    async def run_session(request):
        return await client.execute_workflow(
            SessionWorkflow.run, request, id=str(uuid4()), task_queue="job"
        )

    activities = [activity.defn(calls.call_model), activity.defn(calls.call_tool)]
    async with Worker(client, task_queue="job", workflows=[SessionWorkflow], activities=activities):
        await lines.serve_sessions(run_session)


if __name__ == "__main__":  # The workflow sandbox imports this file again.
    uvloop.run(main())
