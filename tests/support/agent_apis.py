"""One conversation in the shape of each API, and each API's stream read back into one shape."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, pairwise

APIS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    prompt: int = 0
    reused: int = 0
    made: int = 0
    error: dict | None = None


def schema_of(call):
    properties = {name: {"type": "string"} for name in call.arguments}
    return {"type": "object", "properties": properties, "required": list(properties)}


def function(call):
    return {"name": call.name, "description": "A tool", "parameters": schema_of(call)}


def items(api, role, content):
    """The role "call" stands for a `Call`, the thought before it and its result."""
    if role != "call":
        kind = "text" if api != "responses" else "output_text" if role == "assistant" else "input_text"
        typed = {"type": "message"} if api == "responses" else {}
        return [typed | {"role": role, "content": [{"type": kind, "text": content}]}]
    named = {"name": content.name, "arguments": json.dumps(content.arguments)}
    if api == "chat":
        calls = [{"id": "c1", "type": "function", "function": named}]
        return [
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c1", "content": content.done},
        ]
    if api == "responses":
        return [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c1", **named},
            {"type": "function_call_output", "call_id": "c1", "output": content.done},
        ]
    use = {"type": "tool_use", "id": "c1", "name": content.name, "input": content.arguments}
    return [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": content.done}]},
    ]


def body_for(api, turns, tools=(), most=32, **options):
    """`turns` are (role, content). `options` are llama-server's own."""
    if api == "messages":
        system, turns = ({"system": turns[0][1]}, turns[1:]) if turns[0][0] == "system" else ({}, turns)
    listed = [item for turn in turns for item in items(api, *turn)]
    if api == "chat":
        body = {"messages": listed, "max_tokens": most, "stream_options": {"include_usage": True}, **options}
        body["tools"] = [{"type": "function", "function": function(call)} for call in tools]
    elif api == "responses":
        body = {"input": listed, "max_output_tokens": most, **options}
        body["tools"] = [{"type": "function", **function(call)} for call in tools]
    else:
        body = {"messages": listed, "max_tokens": most, "extra_params": options, **system}
        body["tools"] = [{"name": call.name, "input_schema": schema_of(call)} for call in tools]
    return body | {"model": "local", "stream": True}


def send(server, api, body, timeout=20):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    connection.request("POST", APIS[api], json.dumps(body), {"Content-Type": "application/json"})
    return connection


def events(response):
    """Comments are not events. A refusal counts as one."""
    if response.status != 200:
        yield json.load(response) | {"status": response.status}
    for before, line in pairwise(chain([b""], response)):
        if line.startswith(b"data: {"):
            data = json.loads(line.removeprefix(b"data: "))
            # Anthropic's clients go by the event's name.
            yield {"type": "error", "error": data.get("error", data)} if before == b"event: error\n" else data


def read_chat(reply, stream):
    deltas = [choice["delta"] for event in stream for choice in event["choices"]]
    reply.text = "".join(delta.get("content") or "" for delta in deltas)
    if parts := [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]:
        reply.calls = [(parts[0]["name"], json.loads("".join(part.get("arguments", "") for part in parts)))]
    usage = stream[-1]["usage"]
    reply.prompt, reply.made = usage["prompt_tokens"], usage["completion_tokens"]
    reply.reused = usage["prompt_tokens_details"]["cached_tokens"]


def read_responses(reply, stream):
    assert [event["type"] for event in stream].count("response.created") == 1
    assert stream[0]["type"] == "response.created" and stream[0]["response"]["id"] == stream[-1]["response"]["id"]
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    reply.text = "".join(part["text"] for item in done if item["type"] == "message" for part in item["content"])
    reply.calls = [(item["name"], json.loads(item["arguments"])) for item in done if item["type"] == "function_call"]
    usage = stream[-1]["response"]["usage"]
    reply.prompt, reply.made = usage["input_tokens"], usage["output_tokens"]
    reply.reused = usage["input_tokens_details"]["cached_tokens"]


def read_messages(reply, stream):
    start, *middle, end, stop = (event for event in stream if event["type"] != "ping")
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    assert all(event["type"].startswith("content_block_") for event in middle)
    deltas = [event["delta"] for event in middle if "delta" in event]
    reply.text = "".join(delta.get("text", "") for delta in deltas)
    if names := [event["content_block"]["name"] for event in middle if "name" in event.get("content_block", {})]:
        reply.calls = [(names[0], json.loads("".join(delta.get("partial_json", "") for delta in deltas)))]
    usage = start["message"]["usage"] | end["usage"]
    reply.reused, reply.made = usage["cache_read_input_tokens"], usage["output_tokens"]
    reply.prompt = usage["input_tokens"] + reply.reused


def read(api, stream):
    stream = list(stream)
    reply = Reply(error=stream[-1].get("error") or stream[-1].get("response", {}).get("error"))
    if not reply.error:
        {"chat": read_chat, "responses": read_responses, "messages": read_messages}[api](reply, stream)
    return reply


def exchange(server, api, body):
    with closing(send(server, api, body)) as connection:
        return list(events(connection.getresponse()))


def ask(server, api, turns, tools=(), **options):
    return read(api, exchange(server, api, body_for(api, turns, tools, **options)))
