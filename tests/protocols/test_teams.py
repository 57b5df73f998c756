"""Each agent of a team has its own A2A and AG-UI endpoints."""

import pytest
from a2a import types
from a2a.utils.errors import TaskNotFoundError

from harness.model import build_task, build_tool_call
from tests.api.conftest import get_status_and_error_code
from tests.conftest import embedded_only
from tests.protocols.test_a2a import connect_client, get_state_and_answer, send_message
from tests.protocols.test_ag_ui import AgUiClient


@embedded_only
async def test_a_member_is_served_by_its_name(start_agent_server, model, tmp_path):
    for name, extra_front_matter in [("sales-desk", "a2a: true\n"), ("private", "")]:
        (directory := tmp_path / "agents" / name).mkdir(parents=True)
        (directory / "AGENTS.md").write_text(
            f"---\ndescription: Helps.\n{extra_front_matter}---\nYou are {name}."
        )
    served = await start_agent_server(
        agent={"a2a": False, "handoffs": ["private"]}, agents="agents"
    )
    http, client = (
        await served.create_http_client(),
        await connect_client(served, path="/a2a/sales-desk"),
    )
    completed_task = await send_message(client, "Report.")

    assert get_state_and_answer(completed_task) == (
        types.TaskState.TASK_STATE_COMPLETED,
        "answer is done.",
    )
    assert "You are sales-desk." in model.get_calls("answer")[0].text
    for path in ("/a2a", "/a2a/private", "/a2a/nobody"):
        assert get_status_and_error_code(await http.get(f"{path}/.well-known/agent-card.json")) == (
            404,
            "not_found",
        )
        assert get_status_and_error_code(await http.post(path, json={})) == (404, "not_found")
    with pytest.raises(TaskNotFoundError):
        lead_session = await served.agent.run_session(tasks=[build_task("a")])
        await client.get_task(types.GetTaskRequest(id=lead_session.session_id))

    await AgUiClient(http, "/ag-ui/private").add_message("Report.").run_agent()
    assert "You are private." in model.get_calls("answer")[1].text
    assert (await AgUiClient(http, "/ag-ui/nobody").add_message("Hi.").post()).status_code == 404
    model.plan = [build_task("a")]
    model.queue_responses("a", build_tool_call("ask_private", request="Help."))
    ag_ui_client = AgUiClient(http).add_message("Report on more.")
    await ag_ui_client.run_agent(thread_id="other")
    assert ag_ui_client.message_contents == ["Report on more.", "answer is done.", "The answer."]
