"""What is past a limit is refused with its name, and what is only awkward is answered."""

import json

import pytest
from support import ROOT, request
from support.agent_apis import APIS

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
TEMPLATES = ROOT / "vendor/llama.cpp/models/templates"


def with_tools(*schemas):
    return HELLO | {
        "tools": [
            {"type": "function", "function": {"name": f"t{i}", "parameters": each}} for i, each in enumerate(schemas)
        ]
    }


def with_format(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def referring(count, targets):
    """Each definition is a choice among others."""
    choices = {
        f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{j}"} for j in targets(i)] + [{"type": "integer"}]}
        for i in range(count)
    }
    return {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": choices}


PAST = {
    "16 MiB of text": lambda: HELLO | {"messages": [{"role": "user", "content": "some words " * 2_000_000}]},
    "64 MiB": lambda: json.dumps(HELLO).ljust((64 << 20) + 1),
    "2000000 values": lambda: HELLO | {"metadata": [0] * 2_000_001},
    "10000 keys": lambda: HELLO | {"metadata": dict.fromkeys(range(10_001))},
    "128 levels of nesting": lambda: '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "2048 tools": lambda: with_tools(*[{}] * 2049),
    "20000 messages": lambda: HELLO | {"messages": HELLO["messages"] * 20_001},
    "1000 stop strings": lambda: HELLO | {"stop": ["a"] * 1001},
    "20000 values": lambda: with_format({"enum": list(range(20_001))}),
    "10000 alternatives": lambda: with_tools(referring(40, lambda i: [i + 1] * 2 * (i < 39))),
    "1024 bytes in one name": lambda: with_format({"properties": {"a" * 1025: {}}}),
    "4096 bytes": lambda: HELLO | {"grammar_triggers": [{"type": 2, "value": "(" * 100_000}]},
    "1048576 bytes": lambda: HELLO | {"logit_bias": [["a" * 1000, 1]] * 2000},
    "32768 readings": lambda: with_format({"type": "string", "pattern": "^(" + "a|" * 50_000 + "b)$"}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / "model.gguf"
    caller.write(path, caller.FAMILIES["qwen3-coder"], [], TEMPLATES)
    with Server(["-m", path, "-c", 8192, "-t", 1, "-dev", "none"]) as running:
        yield running


@pytest.mark.parametrize("limit", PAST)
def test_past_a_limit(server, limit):
    before = server.proc("status", "VmHWM")
    answer = request(server.port, APIS["chat"], PAST[limit]())
    assert answer.status >= 400 and limit in answer.message
    assert server.proc("status", "VmHWM") - before < 200 << 20
    assert request(server.port, APIS["chat"], HELLO).status == 200


@pytest.mark.parametrize("route", [*APIS.values(), "/completion", "/tokenize"])
def test_no_route_takes_deep_json(server, route):
    block = '[{"role": "user", "content": [{"type": "new", "x": ' + "[" * 100_000 + "]" * 100_000 + "}]}]"
    assert request(server.port, route, f'{{"max_tokens": 1, "messages": {block}, "input": {block}}}').status == 400


@pytest.mark.parametrize(
    "body",
    [
        with_tools(referring(13, lambda i: range(13))),  # it has 13! paths
        with_format({"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(4000)}}),
        HELLO | {"messages": [{"role": "user", "content": "<|im_end|>" * 100_000}]},
    ],
    ids=["references in circles", "optional properties", "control tokens"],
)
def test_within_the_limits_a_request_ends(server, body):
    assert request(server.port, APIS["chat"], body).status in (200, 400)


def test_a_long_text_that_sentencepiece_spells_in_bytes_ends(tiny):
    with Server(["-m", tiny, "-c", 256, "-t", 1, "-dev", "none"]) as server:
        assert len(request(server.port, "/tokenize", {"content": "é" * 1_000_000}).body["tokens"]) >= 2_000_000


def test_gpt_oss_keeps_only_the_thoughts_after_its_last_answer(tmp_path):
    """Its template's search for that answer is rewritten, since it takes the square of the messages."""
    caller.write(tmp_path / "model.gguf", caller.FAMILIES["gpt-oss"], [], TEMPLATES)
    calls = [{"id": "c", "type": "function", "function": {"name": "t0", "arguments": "{}"}}]
    result, answer = {"role": "tool", "tool_call_id": "c", "content": "a"}, {"role": "assistant", "content": "b"}
    first, second = (
        {"role": "assistant", "reasoning_content": each, "tool_calls": calls} for each in ("EARLY", "LATE")
    )
    messages = [*HELLO["messages"], first, result, answer, *HELLO["messages"], second, result]
    with Server(["-m", tmp_path / "model.gguf", "-c", 256, "-t", 1, "-dev", "none"]) as server:
        prompt = server.post("/apply-template", **with_tools({}) | {"messages": messages})["prompt"]
        assert "loop_messages[loop.index:]" not in json.loads(server.get("/props"))["chat_template"]
    assert "LATE" in prompt and "EARLY" not in prompt
