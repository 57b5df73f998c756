from pathlib import Path

import pytest
import yaml

from cortex_worker.models.sessions import SessionFilter
from harness.model import ScriptedReply

NO_VALIDATION = {"validation": {"enabled": False}}
TEAM_CONFIG = {"agents": "agents", **NO_VALIDATION}
STATIC_AGENT_CONFIG = {"execution_mode": "static", "synthesise": False}


def write_agent(name, body="", /, **fields):
    path = Path("agents", name, "AGENTS.md")
    path.parent.mkdir(parents=True, exist_ok=True)
    front_matter = yaml.safe_dump({"description": f"Knows about {name}.", **fields})
    path.write_text(f"---\n{front_matter}---\n{body}\n")
    return path


def write_parallel_agent(name, **left_overrides):
    """Replace the AGENTS.md of agent `name` with two parallel tasks, `left` and `right`."""
    task_types = [{"name": "left", **left_overrides}, {"name": "right", "human_in_loop": True}]
    config = {
        "agent": {"name": name, "description": "Two.", **STATIC_AGENT_CONFIG},
        "task_types": task_types,
    }
    Path("agents", name, "AGENTS.md").unlink()
    Path("agents", name, "cortex.yaml").write_text(yaml.safe_dump(config))


def get_calling_agent(call):
    """Return the name of the agent whose task made `call`."""
    return call.text.partition("You do one task for ")[2].partition(".")[0]


@pytest.fixture
def agent_scripts(model):
    """A mapping from agent name to scripted model response. Other agents get a default answer."""
    scripts = {}
    model.set_response(
        "answer",
        lambda call: scripts.get(get_calling_agent(call), f"{get_calling_agent(call)} says so."),
    )
    return scripts


def build_handoff_responder(*agent_names):
    """Return a responder that hands off to `agent_names` in parallel and joins their answers."""
    calls = [
        (f"ask_{agent_name}", {"request": f"Over to you, {agent_name}."})
        for agent_name in agent_names
    ]
    return lambda call: " ".join(call.results) or ScriptedReply(calls=calls)


async def fetch_child_sessions(agent, session_id):
    return (await agent.services.sessions.find(SessionFilter(parent_id=session_id))).data
