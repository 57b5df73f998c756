"""Generates a release's sample data: a database, its export, and the API's responses for it.

    python -m tests.stored.sample

The database has a row of every type. Run this once for each release that changes the stored format.
Never modify the directory of an earlier release.
"""

import asyncio
import json
import os
import socket
import sqlite3
import tempfile
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from pathlib import Path

from aiohttp import web

from cortex_worker.admin import storage as admin_storage
from cortex_worker.models.identity import SYSTEM_ACTOR
from harness.fleet import write_config
from harness.model import HttpErrorReply, ScriptedModel, build_task, build_tool_call
from harness.tools import ScriptedToolServer
from harness.waiting import wait_until_async
from harness.web import WebServer
from tests.api.conftest import ApiClient
from tests.running_agent import RunningAgent

ENVIRONMENT_VARIABLES = {
    "CORTEX_ENCRYPTION_KEY": "A" * 43 + "=",
    "CORTEX_WEBHOOK_SECRET": "whsec_" + "A" * 44,
}
UNICODE_TEXT = "Øresund \x00 \u2028 🙂"
HELPER_AGENT_MARKDOWN = (
    "---\ndescription: Asks back.\nhuman_in_loop: true\nvalidation: false\n---\n"
)


def write_sample_config(directory, model, tools, is_encrypted=True):
    (directory / "agents/helper").mkdir(parents=True, exist_ok=True)
    (directory / "agents/helper/AGENTS.md").write_text(HELPER_AGENT_MARKDOWN)
    return write_config(
        directory,
        model,
        tools,
        agents="agents",
        task_types=[{"name": "work"}, {"name": "handoff", "agent": "helper"}],
        llm_access={"providers": {"small": model.config}, "roles": {"embedding": "small"}},
        history={"encryption_enabled": is_encrypted},
        learning={"enabled": True, "complexity_threshold": 0},
        webhooks={"allowed_networks": ["127.0.0.0/8"]},
        **{key: {"enabled": True} for key in ("memory", "blueprint", "ant_colony")},
    )


def ask_user_then_echo(call):
    return "".join(call.results) or build_tool_call("ask_user", question="Which?")


async def populate_database(agent, api, model, webhook_url):
    def build_memory_response(text):
        return {"facts": [{"scope": "user", "entity": "", "key": "home", "text": text}]}

    model.queue_responses(
        "memory", build_memory_response("Lives in Lund."), build_memory_response("Lives in Malmö.")
    )
    model.queue_responses("broken", HttpErrorReply(400))
    model.set_response("answer", ask_user_then_echo)
    session_fields = {"user_id": "ana", "thread_id": "chat", "metadata": {"note": UNICODE_TEXT}}
    await agent.run_session(
        UNICODE_TEXT,
        files=[{"name": "å.txt", "content": UNICODE_TEXT.encode()[:9]}],
        **session_fields,
    )
    await agent.run_session(
        tasks=[build_task("a"), build_task("broken", "a")],
        webhook_url=webhook_url,
        **session_fields,
    )
    waiting_session_id = await agent.submit_session(
        tasks=[build_task("a"), build_task("h", "a", type="handoff")], **session_fields
    )
    await agent.wait_for_session_state(
        waiting_session_id, lambda session: session.status == "waiting"
    )
    await agent.wait_for_batch(await agent.submit_batch(2, user_id="ana"))
    await api.create_user_headers("ana")
    schedule_spec = {"cron": "0 3 29 2 *", "request": "Report on {date}.", "pin_plan": True}
    for method, path, body in (
        ("PUT", "schedules/nightly", schedule_spec),
        ("POST", "schedules/nightly/trigger", None),
        ("POST", "schedules/nightly/pause", None),
        ("PUT", "blueprints/work", {"lessons": ["Give the unit."]}),
        ("POST", "ants", {"name": "terse", "description": UNICODE_TEXT, "user_id": "ana"}),
    ):
        (await api.request(method, f"/v1/{path}", json=body)).raise_for_status()

    async def has_finished_tick():
        return await agent.execute_sql(
            "SELECT 1 FROM ticks WHERE state NOT IN ('waiting', 'running')"
        )

    await wait_until_async(has_finished_tick)


async def fetch_api_responses(agent, api):
    paths = ["schedules/nightly", "schedules/nightly/ticks", "stats?by=user", "delta", "blueprints"]
    paths += ["memory?user_id=ana&history=true", "memory/search?user_id=ana&query=lives"]
    paths += ["ants?user_id=ana", "threads?user_id=ana", "ledger?user_id=ana"]
    for (row_id,) in await agent.execute_sql("SELECT id FROM sessions"):
        paths += [f"sessions/{row_id}", f"sessions/{row_id}/replay"]
    for (row_id,) in await agent.execute_sql("SELECT id FROM batches"):
        paths += [f"batches/{row_id}", f"batches/{row_id}/items"]
    return {path: (await api.get(f"/v1/{path}")).raise_for_status().json() for path in paths}


async def respond_unavailable(_):
    return web.Response(status=503)


async def generate_sample(output_directory):
    socket.gethostname = lambda: "host"
    os.environ.update(ENVIRONMENT_VARIABLES)
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, tools, webhook_server = (
            ScriptedModel(),
            ScriptedToolServer(),
            WebServer(respond_unavailable),
        )
        model.plan = [build_task("a", instruction="Call read.")]
        async with AsyncExitStack() as plaintext_stack:
            plaintext_agent = await RunningAgent.open(
                plaintext_stack, write_sample_config(directory, model, tools, False), {}, 1
            )
            await plaintext_agent.run_session(UNICODE_TEXT, user_id="bo")
        async with AsyncExitStack() as encrypted_stack:
            agent = await RunningAgent.open(
                encrypted_stack, write_sample_config(directory, model, tools), {}, 1
            )
            await populate_database(
                agent,
                await encrypted_stack.enter_async_context(ApiClient(agent)),
                model,
                webhook_server.url,
            )
        agent = await RunningAgent.open(stack, directory / "cortex.yaml", {}, workers=0)
        await agent.services.batches.pause(await agent.submit_batch(1, user_id="ana"))
        api_responses = await fetch_api_responses(
            agent, await stack.enter_async_context(ApiClient(agent))
        )
        output_directory.mkdir()
        (output_directory / "answers.json").write_text(
            json.dumps(api_responses, separators=(",", ":")) + "\n"
        )
        with closing(sqlite3.connect(directory / "cortex_storage/cortex.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(output_directory / "cortex.db")])
        with (output_directory / "export.jsonl").open("w") as export_file:
            await admin_storage.export_database(agent.engine.db, SYSTEM_ACTOR, export_file)


if __name__ == "__main__":
    asyncio.run(generate_sample(Path(__file__).with_name(version("cortex-worker"))))
