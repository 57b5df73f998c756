"""Mock responses in each provider family's wire format, written from its API schema."""

import json
import struct
from zlib import crc32

from aiohttp import web

ARGUMENTS = {"key": "eu"}
TEXT_CHUNKS = ["All ", "done."]
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"}


def _build_sse_response(events):
    frames = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return web.Response(text="".join(frames), content_type="text/event-stream")


def build_openai_response(has_tool_call, is_streamed, is_complete):
    usage = {"prompt_tokens": 70, "completion_tokens": 30, "total_tokens": 100}
    common_fields = {"id": "c", "created": 1, "model": "m", "object": "chat.completion"}
    function = {"name": "read", "arguments": json.dumps(ARGUMENTS)}
    calls = [{"index": 0, "id": "call00001", "type": "function", "function": function}]
    finish_reason = "tool_calls" if has_tool_call else "stop"
    if not is_streamed:
        message = {"role": "assistant", "content": None if has_tool_call else "".join(TEXT_CHUNKS)}
        message |= {"tool_calls": calls} if has_tool_call else {}
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return web.json_response(common_fields | {"choices": [choice], "usage": usage})
    deltas = (
        [{"tool_calls": calls}]
        if has_tool_call
        else [{"content": text_chunk} for text_chunk in TEXT_CHUNKS]
    )
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    if is_complete:
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
        chunks.append({"choices": [], "usage": usage})
    return _build_sse_response(
        common_fields | {"object": "chat.completion.chunk"} | chunk for chunk in chunks
    )


def build_anthropic_response(has_tool_call, is_streamed, is_complete):
    tool_use = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": ARGUMENTS}
    block = tool_use if has_tool_call else {"type": "text", "text": "".join(TEXT_CHUNKS)}
    stop_reason = "tool_use" if has_tool_call else "end_turn"
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
    if not is_streamed:
        thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}] * has_tool_call
        usage = {"input_tokens": 70, "output_tokens": 30}
        result_fields = {"content": [*thinking, block], "stop_reason": stop_reason, "usage": usage}
        return web.json_response(message | result_fields)
    deltas = [{"type": "text_delta", "text": text_chunk} for text_chunk in TEXT_CHUNKS]
    if has_tool_call:
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(ARGUMENTS)}]
    initial_message = message | {"content": [], "usage": {"input_tokens": 70, "output_tokens": 1}}
    empty_block = block | ({"input": {}} if has_tool_call else {"text": ""})
    events = [
        {"type": "message_start", "message": initial_message},
        {"type": "content_block_start", "index": 0, "content_block": empty_block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
    ]
    final_events = [
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": stop_reason},
            "usage": {"output_tokens": 30},
        },
        {"type": "message_stop"},
    ]
    return _build_sse_response(events + final_events * is_complete)


def build_gemini_response(has_tool_call, is_streamed, is_complete):
    parts = [{"text": text_chunk} for text_chunk in TEXT_CHUNKS]
    if has_tool_call:
        parts = [
            {"functionCall": {"name": "read", "args": ARGUMENTS}, "thoughtSignature": "SIGNED"}
        ]

    def build_chunk(parts, is_last):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        usage = {"promptTokenCount": 70, "candidatesTokenCount": 30, "totalTokenCount": 100}
        if not is_last:
            return {"candidates": [candidate]}
        return {"candidates": [candidate | {"finishReason": "STOP"}], "usageMetadata": usage}

    if not is_streamed:
        return web.json_response(build_chunk(parts, True))
    return _build_sse_response(
        build_chunk([part], is_complete and part is parts[-1]) for part in parts
    )


def _build_aws_frame(event_type, payload):
    header_values = {
        ":event-type": event_type,
        ":content-type": "application/json",
        ":message-type": "event",
    }
    headers = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s",
            len(name),
            name.encode(),
            7,
            len(value),
            value.encode(),
        )
        for name, value in header_values.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    frame += struct.pack(">I", crc32(frame)) + headers + body
    return frame + struct.pack(">I", crc32(frame))


def build_bedrock_response(has_tool_call, is_streamed, is_complete):
    usage = {"usage": {"inputTokens": 70, "outputTokens": 30, "totalTokens": 100}}
    usage["metrics"] = {"latencyMs": 1}
    stop_reason = {"stopReason": "tool_use" if has_tool_call else "end_turn"}
    tool_use = {"toolUseId": "tooluse_1", "name": "read"}
    if not is_streamed:
        block = (
            {"toolUse": tool_use | {"input": ARGUMENTS}}
            if has_tool_call
            else {"text": "".join(TEXT_CHUNKS)}
        )
        output = {"output": {"message": {"role": "assistant", "content": [block]}}}
        return web.json_response(output | stop_reason | usage)
    block_index = {"contentBlockIndex": 0}
    events = [("messageStart", {"role": "assistant"})]
    deltas = [{"text": text_chunk} for text_chunk in TEXT_CHUNKS]
    if has_tool_call:
        events.append(("contentBlockStart", block_index | {"start": {"toolUse": tool_use}}))
        deltas = [{"toolUse": {"input": json.dumps(ARGUMENTS)}}]
    events += [("contentBlockDelta", block_index | {"delta": delta}) for delta in deltas]
    events += [
        ("contentBlockStop", block_index),
        ("messageStop", stop_reason),
        ("metadata", usage),
    ] * is_complete
    body = b"".join(_build_aws_frame(*event) for event in events)
    return web.Response(body=body, content_type="application/vnd.amazon.eventstream")


def build_responses_api_response(has_tool_call, is_streamed, is_complete):
    """Build a response of OpenAI's Responses API, which litellm uses for some reasoning models."""
    text = {"type": "output_text", "text": "".join(TEXT_CHUNKS), "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [text]}
    if has_tool_call:
        arguments = json.dumps(ARGUMENTS)
        item = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": arguments}
    item |= {"id": "i", "status": "completed"}
    common_fields = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    usage = {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}
    output = [REASONING_ITEM, item] if has_tool_call else [item]
    completed_response = common_fields | {"status": "completed", "output": output, "usage": usage}
    if not is_streamed:
        return web.json_response(completed_response)
    item_position = {"item_id": "i", "output_index": 0, "content_index": 0}
    delta_type, fragments = (
        ("function_call_arguments", [arguments]) if has_tool_call else ("output_text", TEXT_CHUNKS)
    )
    empty_item = item | ({"arguments": ""} if has_tool_call else {"content": []})
    events = [
        {"type": "response.created", "response": common_fields | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": empty_item},
        *(
            {"type": f"response.{delta_type}.delta", "delta": text_chunk} | item_position
            for text_chunk in fragments
        ),
    ]
    final_events = [
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": completed_response},
    ]
    return _build_sse_response(events + final_events * is_complete)


def build_response(path, body, has_tool_call=False, is_complete=True):
    """Build a response in the wire format that the request's `path` selects."""
    builders_by_path = {
        "/messages": build_anthropic_response,
        "enerateContent": build_gemini_response,
        "/converse": build_bedrock_response,
    }
    builders_by_path["/responses"] = build_responses_api_response
    builder = next(
        (builder for path_fragment, builder in builders_by_path.items() if path_fragment in path),
        build_openai_response,
    )
    return builder(has_tool_call, bool(body.get("stream")) or "stream" in path.lower(), is_complete)


# Fake credentials. The metadata service is disabled so that boto3 does not look up real ones.
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    # Must be the same in every test, because the region is cached per process.
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
