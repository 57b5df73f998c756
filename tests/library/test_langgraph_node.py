import shutil
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

from cortex_worker.models.sessions import Resumption
from harness.model import HttpErrorReply
from tests.running_agent import RunningAgent, get_outcome
from tests.test_docs import ROOT, use_model


async def test_replayed_graph_repeats_no_completed_model_call(model):
    """The graph is interrupted twice: by an outage in one branch, then by its token budget."""
    example_directory = Path(shutil.copytree(ROOT / "examples/langgraph-node", "example"))
    use_model(example_directory / "cortex.yaml", model)
    outages = [HttpErrorReply(503, headers={"Retry-After": "0"})]

    def build_reply(call):
        if "as a sceptic" in call.text and outages:
            return outages.pop()
        return "MORE" if "say only MORE" in call.text else f"Answer {model.calls.index(call)}."

    model.set_response("debate", build_reply)
    async with AsyncExitStack() as stack:
        agent = await RunningAgent.open(stack, example_directory / "cortex.yaml", {}, workers=1)
        stopped = await agent.run_session("Move?", budget={"tokens": 500})
        resumption = Resumption(budget={"tokens": 1_000_000})
        await agent.services.sessions.resume(stopped.session_id, resumption)
        completed = await agent.wait_for_session(stopped.session_id)

    assert get_outcome(stopped) == ("failed", "budget_exceeded")
    assert (stopped.token_usage.total_tokens, completed.status) == (500, "completed")
    call_counts = Counter(call.text for call in model.get_calls("debate"))
    assert sorted(call_counts.values()) == [1] * 7 + [2]  # Two rounds of four calls, and the 503.
    assert completed.token_usage.by_role["task"] == 800
    assert completed.node_outputs == {"debate": "Answer 8."}
