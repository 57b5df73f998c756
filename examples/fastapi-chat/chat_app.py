"""A custom chat backend. Run it in a directory with a cortex.yaml: uvicorn chat_app:app

The `user` parameter is not authenticated. In a real app, take it from your authentication layer.
"""

import asyncio
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.sse import EventSourceResponse

from cortex_worker import CortexFramework

framework = CortexFramework("cortex.yaml")


@asynccontextmanager
async def lifespan(_):
    async with framework:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/chat", response_class=EventSourceResponse)
async def chat(user: str, message: str):
    events = asyncio.Queue()
    session_task = asyncio.create_task(
        framework.run_session(user, message, events, thread_id="chat")
    )
    # End the stream even if the request is rejected.
    session_task.add_done_callback(lambda _: events.put_nowait(None))
    while event := await events.get():
        yield event
    await session_task


@app.post("/clarify")
def clarify(user: str, clarification_id: str, answer: str):
    return {"resolved": framework.resolve_task_clarification(clarification_id, answer, user)}


@app.get("/resumable")
async def resumable(user: str):
    return await framework.get_resumable_sessions(user)
