"""A scripted model that implements OpenAI's chat API and records every call."""

import asyncio
import hashlib
import json
import re
import time
from dataclasses import dataclass, field

from aiohttp import web

from harness.web import ResponseScript, WebServer

USAGE = {"prompt_tokens": 70, "completion_tokens": 30}


def build_task(id, *depends_on, type="work", instruction=None):
    instruction = instruction or f"Do {id}."
    return {"id": id, "type": type, "instruction": instruction, "depends_on": list(depends_on)}


def build_scores(score=0.9, feedback=""):
    return {"intent_match": score, "completeness": score, "coherence": score, "feedback": feedback}


def build_embeddings_response(texts):
    """Embed `texts` so that anagrams get the same vector: `lemon` matches `melon`."""
    data = []
    for index, text in enumerate(texts):
        words = ("".join(sorted(word)) for word in re.findall(r"\w{4,}", text.lower()))
        word_vectors = [
            [byte - 127.5 for byte in hashlib.sha512(word.encode()).digest()] for word in words
        ]
        data.append(
            {"index": index, "embedding": [*map(sum, zip(*word_vectors, strict=True))] or [0] * 64}
        )
    usage = {"prompt_tokens": 7, "total_tokens": 7}
    return web.json_response({"object": "list", "model": "stand-in", "data": data, "usage": usage})


@dataclass
class ScriptedReply:
    text: str | None = None
    calls: list = field(default_factory=list)  # (tool name, arguments) pairs.
    finish_reason: str | None = None


def build_tool_call(tool, **arguments):
    return ScriptedReply(calls=[(tool, arguments)])


@dataclass
class HttpErrorReply:
    status: int
    message: str = "refused by the script"
    headers: dict = field(default_factory=dict)


@dataclass
class StreamedReply:
    """Streams exactly `deltas`. Without a `finish_reason`, the stream ends prematurely."""

    deltas: list
    finish_reason: str | None = None


@dataclass
class Disconnect:
    """Aborts the connection without a response."""


@dataclass
class RecordedModelCall:
    session: str
    role: str
    task: str | None
    headers: dict
    body: dict
    received_at: float = field(default_factory=time.time)
    answered_at: float | None = None

    @property
    def text(self):
        contents = (message.get("content") or "" for message in self.body["messages"])
        return "\n".join(
            content if isinstance(content, str) else content[0]["text"] for content in contents
        )

    @property
    def results(self):
        return [
            message["content"] for message in self.body["messages"] if message["role"] == "tool"
        ]

    @property
    def tools(self):
        return {tool["function"]["name"]: tool["function"] for tool in self.body.get("tools", ())}


class ScriptedModel(ResponseScript):
    """Responses are scripted by task id or by role.

    By default, a task whose instruction is `Call TOOL.` calls that tool and then answers.
    """

    def __init__(self):
        super().__init__()
        self.plan = [build_task("a"), build_task("b"), build_task("c", "a", "b")]
        self.calls, self.latency = [], lambda: 0
        self.server = WebServer(self._handle_request)
        self.config = {"provider": "local", "model": "stand-in", "base_url": self.server.url}

    def get_calls(self, key):
        """Return the recorded calls whose role or task id is `key`."""
        return [call for call in self.calls if key in (call.role, call.task)]

    def build_default_response(self, call):
        if call.role == "embedding":
            return build_embeddings_response(call.body["input"])
        if call.role == "task":
            tool_instruction = re.search(r"Your task:\nCall (\S+)\.", call.text)
            if tool_instruction and not call.results:
                return build_tool_call(tool_instruction[1], key=f"{call.session}/{call.task}")
            return f"{call.task} is done."
        return {
            "planner": {"tasks": self.plan},
            "synthesis": "The answer.",
            "validation": build_scores(),
            "gate": {"passed": True, "reason": ""},
            "condense": "Notes.",
            "compaction": "Notes on the turns.",
            "steering": "Try another way.",
            "memory": {"facts": []},
        }[call.role]

    async def _handle_request(self, request):
        caller_headers = (
            request.headers.get(f"X-Cortex-{name}") for name in ("Session", "Role", "Task")
        )
        call = RecordedModelCall(*caller_headers, dict(request.headers), await request.json())
        self.calls.append(call)
        keys = (call.task, call.role) if call.role == "task" else (call.role,)
        response = await self.resolve_response(call, keys, self.build_default_response)
        await asyncio.sleep(self.latency())
        call.answered_at = time.time()
        match response:
            case HttpErrorReply():
                body = {"error": {"message": response.message}}
                return web.json_response(body, status=response.status, headers=response.headers)
            case Disconnect():
                request.transport.abort()
                return web.Response()
            case StreamedReply():
                return _build_stream_response(response)
            case web.Response():
                return response
            case dict() | list():
                response = ScriptedReply(json.dumps(response))
            case str():
                response = ScriptedReply(response)
        return _build_completion_response(response, call.body.get("stream"))


def _build_completion_response(reply, should_stream):
    tool_calls = [
        {
            "id": f"id{index}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
            },
        }
        for index, (name, arguments) in enumerate(reply.calls)
    ]
    finish_reason = reply.finish_reason or ("tool_calls" if tool_calls else "stop")
    if should_stream:
        text_deltas = [{"content": word} for word in re.findall(r"\S+\s*|\s+", reply.text or "")]
        tool_call_deltas = [
            {"tool_calls": [call | {"index": index}]} for index, call in enumerate(tool_calls)
        ]
        return _build_stream_response(StreamedReply(text_deltas + tool_call_deltas, finish_reason))
    message = {"role": "assistant", "content": reply.text, "tool_calls": tool_calls or None}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return web.json_response({"model": "stand-in", "choices": [choice], "usage": USAGE})


def _build_stream_response(stream):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in stream.deltas]
    if stream.finish_reason:
        chunks.append(
            {"choices": [{"index": 0, "delta": {}, "finish_reason": stream.finish_reason}]}
        )
        chunks.append({"choices": [], "usage": USAGE})
    lines = [*map(json.dumps, chunks), *["[DONE]"] * bool(stream.finish_reason)]
    body = "".join(f"data: {line}\n\n" for line in lines)
    return web.Response(text=body, content_type="text/event-stream")
