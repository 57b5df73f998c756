"""Generates a long tool loop for the scripted model, and a large catalogue of tools."""

import itertools
import re

from harness.model import build_tool_call
from harness.tools import build_tool_definition

_VERBS = [
    "get",
    "list",
    "create",
    "update",
    "delete",
    "search",
    "export",
    "archive",
    "count",
    "tag",
]
_AREAS = ["billing", "sales", "support", "warehouse", "payroll"]
_ENTITIES = [
    "invoice",
    "customer",
    "order",
    "refund",
    "ticket",
    "pallet",
    "shift",
    "note",
    "user",
    "tax",
]


def build_tool_catalogue():
    """Return 500 tool definitions, with names such as `get_billing_invoice`."""
    return [
        build_tool_definition(f"{verb}_{area}_{entity}")
        | {"description": f"{verb.title()} the {entity} in the {area} system. It takes one key."}
        for area, entity, verb in itertools.product(_AREAS, _ENTITIES, _VERBS)
    ]


def build_tool_loop(turn_count, name="read"):
    """Return a response function that calls the tool `name` with the keys 1 to `turn_count`.

    The function is stateless: it reads the current turn from the prompt.
    """

    def respond(call):
        tool_call_messages = [
            message for message in call.body["messages"] if message.get("tool_calls")
        ]
        last_arguments = (
            tool_call_messages[-1]["tool_calls"][0]["function"]["arguments"]
            if tool_call_messages
            else "0"
        )
        completed_turns = int(re.search(r"\d+", last_arguments)[0])
        return (
            build_tool_call(name, key=str(completed_turns + 1))
            if completed_turns < turn_count
            else f"Walked {completed_turns}."
        )

    return respond


def build_long_tool_result(call):
    """Return a tool result of about 500 tokens."""
    return f"<fact {call.arguments['key']}> " + "Nothing else of note is on this page. " * 40
