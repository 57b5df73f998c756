import pytest

from harness.model import build_task, build_tool_call
from harness.servers import find_unused_port
from harness.tool_loops import build_tool_catalogue
from harness.tools import build_tool_definition
from harness.web import BlockedResponse
from tests.conftest import embedded_only
from tests.running_agent import get_outcome

pytestmark = embedded_only


async def test_planner_prompt_describes_tools_from_one_cached_listing(start_agent, model, tools):
    description = "Reads\n a figure. This sentence is left out."
    tool_definitions = [
        build_tool_definition("read") | {"description": description},
        build_tool_definition("wipe"),
    ]
    list_requests = []
    tools.get_tools_page = lambda _: list_requests.append(1) or {"tools": tool_definitions}
    server_config = {"description": "The warehouse.", "permissions": {"deny": ["wipe"]}}
    task_types = [{"name": "work"}, {"name": "think", "capability_hint": "llm_synthesis"}]
    agent = await start_agent(tool_servers={"kit": server_config}, task_types=task_types)
    await agent.run_session(), await agent.run_session()
    first_prompt, second_prompt = (call.text for call in model.get_calls("planner"))

    assert (
        "Server kit, for the types work. The warehouse.\n  read: Reads a figure\n" in first_prompt
    )
    assert (first_prompt, "wipe" in first_prompt, len(list_requests)) == (second_prompt, False, 1)


@pytest.mark.parametrize("failure_mode", ["hangs", "is down"])
async def test_unavailable_tool_server_does_not_block_planning(
    start_agent, model, tools, failure_mode
):
    tools.intercept = BlockedResponse()
    server_config = (
        tools.config
        if failure_mode == "hangs"
        else {"url": f"http://127.0.0.1:{find_unused_port()}/mcp"}
    )
    agent = await start_agent(
        agent={"capability_scout": {"timeout_seconds": 0.1}},
        tool_servers={"kit": server_config | {"description": "The warehouse."}},
        task_types=[{"name": "work", "capability_hint": "llm_synthesis"}, {"name": "fetch"}],
    )

    assert get_outcome(await agent.run_session()) == ("completed", None)
    assert "for the types fetch. The warehouse." in model.calls[0].text


async def test_relevant_subset_of_500_tools_is_offered_and_the_rest_are_searchable(
    start_agent, model, tools
):
    tools.tools = build_tool_catalogue()
    model.plan = [build_task("a", instruction="Count the invoices in billing.")]
    model.queue_responses(
        "a",
        build_tool_call("find_tools", query="zebra"),
        build_tool_call("find_tools", query="archiving warehouse pallets"),
        build_tool_call("archive_warehouse_pallet"),
        build_tool_call("delete_payroll_tax"),
    )
    server_config = {"permissions": {"deny": ["delete_*"]}}
    session = await (await start_agent(tool_servers={"kit": server_config})).run_session(
        "How many support tickets?"
    )
    planner_call, first_call, _, call_after_search, *_, last_call = model.calls[:-2]

    assert "count_support_ticket" in planner_call.text and "410 of its tools" in planner_call.text
    assert list(first_call.tools)[:2] == ["find_tools", "count_billing_invoice"]
    assert len(first_call.tools) == 21 and "archive_warehouse_pallet" not in first_call.tools
    assert call_after_search.results[1].startswith("archive_warehouse_pallet: Archive the pallet")
    assert list(call_after_search.tools)[:22] == [*first_call.tools, "archive_warehouse_pallet"]
    assert "No tool matches" in last_call.results[0] and "no tool named" in last_call.results[-1]
    assert not any(name.startswith("delete") for call in model.calls for name in call.tools)
    assert (session.status, len(tools.calls)) == ("completed", 1)


async def test_tool_selection_stays_bounded_and_keeps_tools_in_use(start_agent, model, tools):
    tools.tools = build_tool_catalogue()
    searches = [
        build_tool_call("find_tools", query=area) for area in ("sales", "support", "payroll")
    ]
    model.queue_responses(
        "a", *(turn for search in searches for turn in (build_tool_call("tag_billing_tax"), search))
    )
    await (await start_agent(agent={"capability_scout": {"max_tools": 9}})).run_session(
        tasks=[build_task("a")]
    )
    offered_tools = list(model.get_calls("a")[-1].tools)

    assert offered_tools[:2] == ["find_tools", "tag_billing_tax"]
    assert ["payroll" in name for name in offered_tools[2:]] == [True] * 8


async def test_few_tools_that_exceed_the_context_also_enable_search(start_agent, model, tools):
    tools.tools = [
        build_tool_definition(f"t{index}") | {"description": f"topic{index} " * 2000}
        for index in range(10)
    ]
    session = await (await start_agent()).run_session(
        tasks=[build_task("a", instruction="About topic7.")]
    )

    assert (session.status, list(model.calls[0].tools)) == ("completed", ["find_tools", "t7"])


async def test_capability_scout_can_be_disabled(start_agent, model, tools):
    tools.tools = build_tool_catalogue()[:60]
    await (await start_agent(agent={"capability_scout": {"enabled": False}})).run_session()

    assert ("billing" in model.calls[0].text, len(model.calls[1].tools)) == (False, 60)
