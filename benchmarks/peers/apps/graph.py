"""The job in LangGraph's functional API, with a checkpointed task for each call.

LangGraph writes a task's result while the next call runs. A StateGraph with a node for each call
would wait for the write, and costs more, so this form favours the peer.
"""

import calls
import job
from langgraph.func import entrypoint, task

call_model, call_tool = task(calls.call_model), task(calls.call_tool)


@task
async def run_task(request, step, inputs):
    """Use a separate LangGraph task, because calls are replayed in order within their parent."""
    return await job.run_task(request, step, inputs, call_model, call_tool)


@entrypoint()
async def graph(input):
    return await job.run_session(input["request"], call_model, run_task)
