"""A scripted agent, served by the official A2A SDK."""

from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.requests import Request

from harness.web import ResponseScript


class RemoteAgent(AgentExecutor, ResponseScript):
    """Responses are scripted under the key `message`.

    A response is either the text that completes the task, or a (TaskUpdater method name, text)
    pair.
    """

    def __init__(self, url):
        super().__init__()
        self.messages, self.cancelled, self.requests = [], [], []
        self.intercept = None  # Optional hook whose response replaces the server's.
        self.card = types.AgentCard(
            name="Remote",
            description="Obeys.",
            version="1",
            supported_interfaces=[
                types.AgentInterface(
                    url=f"{url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
                )
            ],
            capabilities=types.AgentCapabilities(),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[types.AgentSkill(id="obey", name="Obey", description="Obeys.", tags=["obey"])],
        )
        self.handler = DefaultRequestHandler(self, InMemoryTaskStore(), self.card)
        routes = create_agent_card_routes(self.card) + create_jsonrpc_routes(self.handler, "/rpc")
        self._app = Starlette(routes=routes)

    async def __call__(self, scope, receive, send):
        self.requests.append(request := Request(scope))
        app = (self.intercept and await self.intercept(request)) or self._app
        await app(scope, receive, send)

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        response = await self.resolve_response(context.message, ["message"], "Done afar.")
        if isinstance(response, tuple):
            await getattr(updater, response[0])(new_text_message(response[1]))
            return
        await updater.add_artifact([types.Part(text=response[:4]), types.Part(text=response[4:])])
        await updater.add_artifact([types.Part(raw=b"a,b", filename="../table.csv")])
        await updater.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()
