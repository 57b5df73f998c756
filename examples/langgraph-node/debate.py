"""A LangGraph graph as one code node: three personas argue in parallel until a judge decides.

The node's `TaskContext` is the graph's context, and every model call goes through it. The graph
therefore needs no checkpointer: on a rerun, each completed call returns its stored response.
"""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send

from cortex_worker import TaskContext

PERSONAS, MAX_ROUNDS = ("an optimist", "a sceptic", "an accountant"), 2


class DebateState(TypedDict):
    question: str
    arguments: Annotated[list[str], operator.add]
    verdict: str


class TurnState(DebateState):
    persona: str


def format_transcript(state: DebateState) -> str:
    return "\n\n".join([state["question"], *state["arguments"]])


def has_rounds_left(state: DebateState) -> bool:
    return len(state["arguments"]) < MAX_ROUNDS * len(PERSONAS)


async def generate_argument(turn: TurnState, runtime: Runtime[TaskContext]):
    argument = await runtime.context.llm(
        format_transcript(turn), system=f"Argue briefly, as {turn['persona']}."
    )
    return {"arguments": [f"Says {turn['persona']}: {argument}"]}


async def judge_debate(state: DebateState, runtime: Runtime[TaskContext]):
    continue_instruction = (
        " If it is too early for one, say only MORE." if has_rounds_left(state) else ""
    )
    return {
        "verdict": await runtime.context.llm(
            format_transcript(state), system=f"Give a verdict.{continue_instruction}"
        )
    }


def route_next_round(state: DebateState):
    should_continue = state["verdict"].strip(" .\n") in ("", "MORE") and has_rounds_left(state)
    return (
        [Send("generate_argument", {**state, "persona": persona}) for persona in PERSONAS]
        if should_continue
        else END
    )


graph = (
    StateGraph(DebateState, context_schema=TaskContext)
    .add_node(generate_argument)
    .add_node(judge_debate)
    .add_conditional_edges(START, route_next_round)
    .add_edge("generate_argument", "judge_debate")
    .add_conditional_edges("judge_debate", route_next_round)
    .compile()
)


async def run(ctx: TaskContext) -> str:
    initial_state = {"question": ctx.request, "arguments": [], "verdict": ""}
    return (await graph.ainvoke(initial_state, context=ctx))["verdict"]
