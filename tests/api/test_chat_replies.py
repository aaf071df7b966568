"""`Model.chat` with tools, a response format and samplers."""

import json
import math
from contextlib import ExitStack

import pytest
from support import PROMPT, ROOT
from support.agent_apis import function

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller
from pymoe.lab.samples.caller import ANSWER, THOUGHT, Call

SHELL = Call("shell", {"command": "ls"}, "a listing")
TOOLS = [{"type": "function", "function": function(SHELL)}]
HELLO = [{"role": "user", "content": "Hi"}]
ASKING = [{"role": "user", "content": SHELL.ask}]
every_family = pytest.mark.parametrize("family", caller.FAMILIES)


def open_model(path):
    return pymoe.Model(path, pymoe.Stream(slots="100%", warm=False), "cpu", threads=1, context=2048)


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    for name, family in caller.FAMILIES.items():
        caller.write(folder / name, family, [SHELL], ROOT / "vendor/llama.cpp/models/templates")
    with ExitStack() as stack:
        yield {name: stack.enter_context(open_model(folder / name)) for name in caller.FAMILIES}


@pytest.fixture(scope="module")
def model(tiny):
    with open_model(tiny) as opened:
        yield opened


@every_family
def test_a_tool_is_called_and_its_result_reaches_the_model(callers, family):
    reply = callers[family].chat(ASKING, tools=TOOLS)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == (SHELL.name, SHELL.arguments, "tool_calls")
    assert reply.content == "" and reply.reasoning.strip() == ("" if family == "qwen3-coder" else THOUGHT)
    history = json.loads(json.dumps([*ASKING, reply.message, call.result(SHELL.done)]))
    for options in ({"tools": TOOLS, "reuse": True}, {}):
        answer = callers[family].chat(history, **options)
        assert "".join(answer) == answer.content == ANSWER
        assert (answer.tool_calls, answer.finish_reason) == ([], "stop")


@every_family
def test_a_reply_that_is_cut_anywhere_gives_no_partial_call_and_can_be_sent_back(callers, family):
    for most in range(len(caller.FAMILIES[family].reply(SHELL))):
        reply = callers[family].chat(ASKING, most, tools=TOOLS)
        assert reply.finish_reason == "length"
        assert [call.arguments for call in reply.tool_calls] in ([], [SHELL.arguments])
        callers[family].chat([*ASKING, reply.message, *HELLO], tools=TOOLS).close()


def test_a_call_can_be_forced_or_forbidden(callers):
    chat = callers["qwen3-coder"].chat
    assert chat(HELLO, tools=TOOLS).content == ANSWER
    assert chat(ASKING, 16, tools=TOOLS, tool_choice="none").tool_calls == []
    other = {"type": "function", "function": {"name": "other"}}
    assert chat(HELLO, 16, tools=TOOLS, tool_choice="required").finish_reason != "stop"
    assert [call.name for call in chat(ASKING, 16, tools=[*TOOLS, other]).tool_calls] == [SHELL.name]
    assert SHELL.name not in [
        call.name for call in chat(ASKING, 16, tools=[*TOOLS, other], tool_choice=other).tool_calls
    ]


def test_a_stop_string_ends_a_parsed_reply(callers):
    chat = callers["qwen3.5"].chat
    reply = chat(HELLO, tools=TOOLS, stop=[" all", "absent"])
    assert (list(reply), reply.finish_reason) == (["That is"], "stop")
    assert chat(HELLO, tools=TOOLS, stop="all. And").content == ANSWER


def test_a_plain_chat_is_still_the_raw_text(callers):
    model = callers["qwen3.5"]
    pieces = list(model.generate(model.chat_prompt(HELLO)))
    reply = model.chat(HELLO)
    assert next(reply) == pieces[0] == THOUGHT and list(reply) == pieces[1:]
    assert reply.message == {"role": "assistant", "content": "".join(pieces)} and reply.finish_reason == "stop"
    assert model.chat(HELLO, 1).finish_reason == "length"


def test_an_unfinished_reply_does_not_pass_for_a_whole_one(callers):
    chat = callers["qwen3.5"].chat
    overtaken, closed = chat(ASKING, tools=TOOLS), chat(ASKING, tools=TOOLS)
    closed.close()
    for reply, cause in ((overtaken, "something else"), (overtaken, "before its end"), (closed, "before its end")):
        with pytest.raises(pymoe.Error, match=cause):
            _ = reply.tool_calls


def test_a_real_model_keeps_to_a_schema(granite, caplog):
    fields = {"capital": {"type": "string", "maxLength": 20}, "is_in_europe": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    question = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Italy's capital?"}]
    with open_model(granite) as model:
        reply = model.chat(question, 64, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        answer = json.loads(reply.content)
        model.chat(question, tools=TOOLS).close()
    assert "come back as text" in caplog.text
    assert list(answer) == list(fields) and "Rom" in answer["capital"] and isinstance(answer["is_in_europe"], bool)


def test_the_samplers_are_the_servers(model, tiny):
    cases = [
        {"top_k": 3},
        {"min_p": 0.9},
        {"typical_p": 0.2},
        {"top_n_sigma": 0.5},
        {"top_k": 3, "repeat_penalty": 3, "repeat_last_n": 8},
        {"top_k": 3, "presence_penalty": -9},
        {"top_k": 3, "frequency_penalty": -9},
        {"xtc_probability": 1, "xtc_threshold": 0.001},
        {"mirostat": 2, "mirostat_tau": 1},
        {"logit_bias": {PROMPT[0]: 50}},
    ]
    basics = {"temperature": 1, "seed": 7, "top_p": 1}
    texts = ["".join(model.generate(PROMPT[:4], 12, **basics, **case)) for case in [{}, *cases]]
    assert len(set(texts)) == len(texts)
    assert "".join(model.generate(PROMPT[:4], 12, **basics, top_k=0)) == texts[0]
    with Server(["-m", tiny, "-c", 256, "-t", 1, "-dev", "none", "--no-repack"]) as server:
        for case, text in zip(cases, texts[1:], strict=True):
            body = {"top_k": 0, "min_p": 0, "cache_prompt": False} | basics | case
            theirs = server.post("/completion", prompt=PROMPT[:4], n_predict=12, **body)["content"]
            assert theirs.replace("\ufffd", "") == text.replace("\ufffd", ""), case  # each marks bad bytes its own way


def test_a_token_can_be_banned(model):
    best = int(model.logits(PROMPT[:2])[-1].argmax())
    assert list(model.generate(PROMPT[:2], 1, logit_bias={best: -math.inf})) != list(model.generate(PROMPT[:2], 1))


@pytest.mark.parametrize(
    "option",
    [
        {"top_k": -1},
        {"top_k": 1.5},
        {"min_p": math.nan},
        {"repeat_penalty": 0},
        {"logit_bias": {10**9: 1}},
        {"logit_bias": [1]},
        {"tools": TOOLS[0]},
        {"tools": [function(SHELL)]},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {1}}}]},
        {"tool_choice": "required"},
        {"tool_choice": "sometimes", "tools": TOOLS},
        {"tool_choice": {"type": "function", "function": {"name": "absent"}}, "tools": TOOLS},
        {"response_format": "json"},
        {"response_format": {"type": "object", "properties": {}}},
        {"stop": "", "tools": TOOLS},
        {"temperature": "1", "tools": TOOLS},
    ],
)
def test_a_bad_argument_is_refused_at_the_call(callers, option):
    with pytest.raises(pymoe.InputError, match=next(iter(option))):
        callers["qwen3-coder"].chat(HELLO, **option)


def test_other_mistakes(callers, model):
    chat = callers["qwen3-coder"].chat
    with pytest.raises(TypeError, match="topk"):
        chat(HELLO, topk=1)
    with pytest.raises(pymoe.InputError, match="schema"):
        chat(HELLO, response_format={"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}})
    with pytest.raises(pymoe.InputError, match="takes no tools"):
        model.chat(HELLO, tools=TOOLS)
    with pytest.raises(pymoe.InputError, match="grammar does not fit"):  # it has no control tokens for its template
        model.chat(HELLO, response_format={"type": "json_object"})
