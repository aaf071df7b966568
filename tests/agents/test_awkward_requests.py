"""An agent resends its history, so no request may fail for what is in it. See test_agent_requests.py for the model."""

import base64
import http.client
import json
import socket
from contextlib import ExitStack, closing
from dataclasses import astuple
from itertools import pairwise

import pytest
from support import ROOT
from support.agent_apis import APIS, body_for, exchange, items, read
from support.projector import IMAGE_TOKENS, image, projector_flags, write_projector

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller
from pymoe.lab.samples.caller import ANSWER, Call

TEMPLATES = ROOT / "vendor/llama.cpp/models/templates"
SHELL = Call("shell", {"command": 'grep "a\\b" naïve.txt src/lib'}, "a listing")
COUNTING = {"chat": "/input_tokens", "responses": "/input_tokens", "messages": "/count_tokens"}
CONTEXT = 4096
NOTE = "[Not shown: "

every_api = pytest.mark.parametrize("api", APIS)
every_family = pytest.mark.parametrize("family", caller.FAMILIES)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


class Slow(caller.Family):
    """Takes many tokens for a call, so that it can be cut inside its name, a key, a value or an escape."""

    def reply(self, call):
        def chopped(token):
            starts = range(0, len(token) - 4, 7) if "command" in token else [0]  # shorter pieces are tokens already
            return [token[start:end] for start, end in pairwise([*starts, None])]

        return [piece for token in super().reply(call) for piece in chopped(token)]


class Watched(Server):
    """Keeps the prompts that reach the model."""

    def __init__(self, model, *flags):
        self.prompts = model.parent / f"prompts-{len(list(model.parent.iterdir()))}"
        self.prompts.mkdir()
        super().__init__(
            ["-m", model, "-c", CONTEXT, "-t", 1, "-dev", "none", "--log-prompts-dir", self.prompts, *flags]
        )

    def answer(self, route, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)) as connection:
            connection.request("POST", route, json.dumps(body | {"stream": False}))
            response = connection.getresponse()
            return response.status, json.load(response)

    def whole(self, api, body, suffix=""):
        status, reply = self.answer(APIS[api] + suffix, body)
        assert status == 200, reply
        return reply

    def prompt(self, api, body):
        """Also checks that counting its tokens agrees."""
        usage = self.whole(api, body | {"max_output_tokens" if api == "responses" else "max_tokens": 1})["usage"]
        tokens = sum(usage.get(key, 0) for key in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))
        assert self.whole(api, body, COUNTING[api])["input_tokens"] == tokens
        return max(self.prompts.iterdir()).read_text()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    for name, family in caller.FAMILIES.items():
        caller.write(folder / name, Slow(*astuple(family)), [SHELL], TEMPLATES)
    return folder


@pytest.fixture(scope="module")
def servers(models):
    with ExitStack() as stack:
        yield {family: stack.enter_context(Watched(models / family)) for family in caller.FAMILIES}


@pytest.fixture(scope="module")
def blind(servers):
    return servers["qwen3-coder"]


@pytest.fixture(scope="module")
def seeing(models):
    with Watched(models / "qwen3-coder", *projector_flags(write_projector(models / "eyes", caller.EMBD))) as server:
        yield server


def under(models, template):
    return Watched(models / "qwen3-coder", "--chat-template-file", TEMPLATES / template)


def history(body):
    return body.get("messages") or body["input"]


def lines_with(server, words):
    return [line for line in server.log().splitlines() if words in line]


def chat_reply(stream):
    deltas = [choice["delta"] for event in stream for choice in event["choices"]]
    message = {"role": "assistant"}
    for key in ("content", "reasoning_content"):
        message[key] = "".join(delta.get(key) or "" for delta in deltas) or None
    if parts := [call for delta in deltas for call in delta.get("tool_calls", [])]:
        arguments = "".join(part["function"].get("arguments", "") for part in parts)
        message["tool_calls"] = [parts[0] | {"function": parts[0]["function"] | {"arguments": arguments}}]
    return {"choices": [{"message": message, "finish_reason": stream[-2]["choices"][0]["finish_reason"]}]}


def responses_reply(stream):
    response = stream[-1]["response"]
    assert stream[-1]["type"] == f"response.{response['status']}"
    assert [event["item"] for event in stream if event["type"] == "response.output_item.done"] == response["output"]
    return response


def messages_reply(stream):
    blocks = {event["index"]: event["content_block"] for event in stream if "content_block" in event}
    for event in stream:
        if event["type"] == "content_block_delta":
            for key in event["delta"].keys() - {"type"}:
                blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
    for block in blocks.values():
        if block["type"] == "tool_use":
            block["input"] = block.pop("partial_json", "")
    return {"content": list(blocks.values()), "stop_reason": stream[-2]["delta"]["stop_reason"]}


def reply_to(server, api, body, stream):
    """In the form of one that is not streamed, as a plain client would put it together."""
    if not stream:
        return server.whole(api, body)
    events = exchange(server, api, body)
    return {"chat": chat_reply, "responses": responses_reply, "messages": messages_reply}[api](events)


def ending(api, reply):
    if api == "responses":
        return reply.get("incomplete_details", {}).get("reason", reply["status"])
    return reply["choices"][0]["finish_reason"] if api == "chat" else reply["stop_reason"]


def sent_back(api, reply):
    """The reply as history, and a result for each call in it."""
    if api == "chat":
        message = reply["choices"][0]["message"]
        ids = [call["id"] for call in message.get("tool_calls", [])]
        return [message], [{"role": "tool", "tool_call_id": each, "content": SHELL.done} for each in ids]
    if api == "responses":
        ids = [item["call_id"] for item in reply["output"] if "call_id" in item]
        return reply["output"], [{"type": "function_call_output", "call_id": i, "output": SHELL.done} for i in ids]
    ids = [block["id"] for block in reply["content"] if "id" in block]
    results = [{"type": "tool_result", "tool_use_id": each, "content": SHELL.done} for each in ids]
    return [{"role": "assistant", "content": reply["content"]}], [{"role": "user", "content": [r]} for r in results]


CUT = {"chat": "length", "responses": "max_output_tokens", "messages": "max_tokens"}


@every_family
@every_api
@streamed_or_not
def test_a_reply_cut_at_any_token_says_so_and_is_taken_back(servers, family, api, stream):
    server, cut_calls = servers[family], 0
    length = len(Slow(*astuple(caller.FAMILIES[family])).reply(SHELL))
    for most in range(1, length + 1):
        body = body_for(api, [("user", SHELL.ask)], [SHELL], most=most)
        reply = reply_to(server, api, body, stream)
        assert (ending(api, reply) == CUT[api]) == (most < length)
        if api == "responses":
            marked = [item.get("status") == "incomplete" for item in reply["output"]]
            assert (reply["status"] == "incomplete") == (most < length)
            assert not any(marked[:-1]) and marked[-1:] in ([], [most < length])
        said, results = sent_back(api, reply)
        cut_calls += bool(results) and most < length
        body = body_for(api, [("user", SHELL.ask)], [SHELL])
        history(body).extend(said + (results or items(api, "user", SHELL.done)))
        assert read(api, exchange(server, api, body)).text == ANSWER
    assert cut_calls >= 5


@every_family
@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    "arguments", ['{"a": "MARK', "", " ", None, "null", '["MARK"]', "7", '"{\\"a\\": \\"MARK\\"}"']
)
def test_arguments_that_are_no_object_reach_the_model(servers, family, api, arguments):
    body = body_for(api, [("user", "Hello."), ("call", SHELL)], [SHELL])
    call = history(body)[-2]
    (call["tool_calls"][0]["function"] if api == "chat" else call)["arguments"] = arguments
    prompt = servers[family].prompt(api, body)
    assert SHELL.done in prompt and ("MARK" in prompt) == ("MARK" in str(arguments))


@every_api
@streamed_or_not
def test_a_reply_that_fills_the_context_says_so(blind, api, stream):
    body = body_for(api, [("user", "1" * (CONTEXT - 60))], most=1000, ignore_eos=True)
    reply = reply_to(blind, api, body, stream)
    assert ending(api, reply) == (CUT | {"messages": "model_context_window_exceeded"})[api]
    assert api != "responses" or reply["incomplete_details"]["context_full"]


def test_a_reply_in_a_wrong_format_is_an_error_only_if_it_is_whole(models):
    with under(models, "openai-gpt-oss-120b.jinja") as server:
        for tools in ([], [SHELL]):
            cut = server.whole("chat", body_for("chat", [("user", "Hello.")], tools, most=1))["choices"][0]
            assert (cut["finish_reason"], cut["message"]) == ("length", {"role": "assistant", "content": ANSWER})
        _, whole = server.answer(APIS["chat"], body_for("chat", [("user", "Hello.")]))
        assert "does not match" in whole["error"]["message"]


def from_codex(kind, turns, **options):
    metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
    return body_for("responses", turns, **options) | {"client_metadata": metadata}


@pytest.mark.parametrize("room", [-100, 100])
def test_codex_is_told_to_compact_while_it_has_something_to_compact(blind, room):
    long, earlier = ("user", "1" * (CONTEXT - room)), [("user", "Hello."), ("assistant", ANSWER)]
    options = {"most": 1000, "ignore_eos": True}
    *_, told = exchange(blind, "responses", from_codex("turn", [*earlier, long], **options))
    assert (told["type"], told["response"]["end_turn"]) == ("response.completed", False)
    assert told["response"]["usage"]["total_tokens"] > 10**8
    for body in (from_codex("turn", [long], **options), body_for("responses", [*earlier, long], **options)):
        assert exchange(blind, "responses", body)[-1]["type"] == ("response.failed", "response.incomplete")[room > 0]
    no_room = exchange(blind, "responses", from_codex("compaction", [*earlier, long]))
    assert read("responses", no_room).error["code"] == "context_length_exceeded"


def test_codex_gets_a_summary_that_fills_the_context(blind):
    turns = [("user", "Hello."), ("assistant", ANSWER), ("user", "1" * (CONTEXT * 7 // 8 - 100))]
    *_, last = exchange(blind, "responses", from_codex("compaction", turns, most=1000, ignore_eos=True))
    assert last["type"] == "response.completed" and last["response"]["usage"]["total_tokens"] == CONTEXT


def encoded(data):
    return base64.b64encode(data).decode()


def picture(api, data, url=None):
    if api == "messages":
        source = {"type": "url", "url": url} if url else {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}
    url = url or f"data:image/png;base64,{data}"
    return (
        {"type": "image_url", "image_url": {"url": url}} if api == "chat" else {"type": "input_image", "image_url": url}
    )


def file(api, data, kind="text/plain"):
    if api == "messages":
        return {"type": "document", "title": "a.txt", "source": {"type": "base64", "media_type": kind, "data": data}}
    fields = {"filename": "a.txt", "file_data": f"data:{kind};base64,{data}"}
    return {"type": "file", "file": fields} if api == "chat" else {"type": "input_file", **fields}


def holding(api, place, *parts):
    """A conversation with these parts in the user's message, or in a tool's result."""
    body = body_for(api, [("user", "Look."), ("call", SHELL)], [SHELL])
    first, *_, last = history(body)
    if place == "user":
        first["content"] += parts
    else:
        result = last["content"][0] if api == "messages" else last
        result["output" if api == "responses" else "content"] = [first["content"][0], *parts]
    return body


every_place = pytest.mark.parametrize("place", ["user", "result"])


@every_family
@every_api
@every_place
def test_a_note_stands_in_for_what_the_model_cannot_read(servers, family, api, place):
    unique = f"{api} {place}".encode()
    parts = [
        picture(api, encoded(b"\x89PNG\0" + unique)),
        file(api, encoded(b"%PDF-1.4\n" + unique), "application/pdf"),
        file(api, encoded(b"PK\3\4" + unique), "application/zip"),
        {"type": "input_audio", "input_audio": {"format": "wav", "data": encoded(b"RIFF\0" + unique)}},
    ]
    before = len(lines_with(servers[family], "a note stands in"))
    prompt = servers[family].prompt(api, holding(api, place, *parts))
    assert prompt.count(NOTE) == len(parts) and "a recording" in prompt
    assert servers[family].prompt(api, holding(api, place, *parts)) == prompt
    assert len(lines_with(servers[family], "a note stands in")) == before + len(parts)


@every_api
def test_no_link_is_fetched_for_a_note(blind, api):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        links = {
            "chat": [{"type": "file", "file": {"file_id": "f1"}}],
            "responses": [{"type": "input_file", "file_url": url}, {"type": "input_image", "file_id": "f1"}],
            "messages": [
                {"type": "document", "source": {"type": "url", "url": url}},
                {"type": "image", "source": {"type": "file", "file_id": "f1"}},
            ],
        }[api]
        assert blind.prompt(api, holding(api, "result", picture(api, "", url), *links)).count(NOTE) == 1 + len(links)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@every_api
@every_place
def test_a_text_file_reads_the_same_however_it_was_saved(blind, api, place):
    words = "Café\nsecond line"
    saved = [words.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "latin-1")]
    saved += [words.replace("\n", "\r\n").encode(), b"\xfe\xff" + words.encode("utf-16-be")]
    (prompt,) = {blind.prompt(api, holding(api, place, file(api, encoded(data)))) for data in saved}
    assert words in prompt and "a.txt" in prompt and NOTE not in prompt


WORDS = [{"type": "text", "text": "the words"}]


@every_place
@pytest.mark.parametrize(
    ("api", "part"),
    [
        ("messages", {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "the words"}}),
        ("messages", {"type": "document", "source": {"type": "content", "content": WORDS}}),
        ("messages", {"type": "document", "source": {"type": "content", "content": "the words"}}),
        ("messages", {"type": "search_result", "source": "wiki", "title": "T", "content": WORDS}),
        ("responses", {"type": "input_file", "file_data": encoded(b"the words")}),
        ("responses", {"type": "input_file", "file_data": "data:text/plain,the%20words"}),
        ("chat", {"type": "file", "file": {"file_data": "the words"}}),
        ("chat", file("chat", encoded("the words 😀".encode("utf-16")), "video/mp2t")),
        *((api, {"type": "of_next_year", "found": ["the words"], "blob": "A" * 9000}) for api in APIS),
    ],
)
def test_a_documents_words_reach_the_model(blind, api, place, part):
    assert "the words" in blind.prompt(api, holding(api, place, part))


def test_items_of_other_kinds_reach_the_model(blind):
    body = body_for("responses", [("user", "Hello.")])
    body["input"] += [
        {"type": "web_search_call", "action": {"query": "first words"}},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "second words"}]},
        {"type": "local_shell_call_output", "output": "third words"},
    ]
    prompt = blind.prompt("responses", body)
    assert prompt.index("first words") < prompt.index("second words") < prompt.index("third words")


@every_api
@every_place
def test_a_model_with_a_projector_gets_every_image_that_decodes(seeing, api, place):
    def tokens(*parts):
        return seeing.whole(api, holding(api, place, *parts), COUNTING[api])["input_tokens"]

    good = picture(api, image())
    assert IMAGE_TOKENS <= tokens(good) - tokens() < IMAGE_TOKENS + 4
    attached = file(api, image(), "image/x-portable-pixmap")
    assert NOTE not in seeing.prompt(api, holding(api, place, good, attached))
    missing = picture(api, "", "file://nowhere.png")
    assert seeing.prompt(api, holding(api, place, missing, good)).count(NOTE) == 1
    for broken in (encoded(b"no image"), encoded(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")):
        assert tokens(picture(api, broken), good) - tokens(good) > 20
        assert tokens(picture(api, broken), good) - tokens(picture(api, broken)) == IMAGE_TOKENS
        assert seeing.prompt(api, holding(api, place, picture(api, broken), good))
    assert lines_with(seeing, "could not be decoded")


def taking(x, **more):
    return {"type": "object", "properties": {"x": x, "n": {"type": "integer", "enum": [71]}}, **more}


BAD_SCHEMAS = {
    "long": taking({"type": "array", "items": {"type": "string", "minLength": 2001}, "maxItems": 3}),
    "many": taking({"type": "array", "items": {"type": "integer"}, "maxItems": 2000}),
    "root": taking({"$ref": "#"}),
    "target": taking({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"type": "array", "minItems": 9999}}}),
    "boolean": taking(True),
    "python": taking({"type": "float"}),
    "pattern": taking({"type": "array", "items": {"type": "string", "pattern": "^(a$"}}),
    "text": "none",
}


def with_tools(api, body, schemas):
    for name, schema in schemas.items():
        function = {"name": name, "parameters": schema}
        forms = {"chat": {"type": "function", "function": function}, "responses": {"type": "function", **function}}
        body["tools"].append(forms.get(api, {"name": name, "input_schema": schema}))
    return body


@every_family
def test_a_schema_that_does_not_compile_blocks_no_other_and_is_logged_once(servers, family):
    server = servers[family]
    unanchored = taking({"type": "array", "items": {"type": "string", "pattern": "a+"}})
    for api in APIS:
        body = with_tools(api, body_for(api, [("user", SHELL.ask)], [SHELL]), BAD_SCHEMAS | {"free": unanchored})
        assert read(api, exchange(server, api, body)).calls == [(SHELL.name, SHELL.arguments)]
    assert all(len(lines_with(server, f'tool "{name}"')) == 1 for name in BAD_SCHEMAS)
    assert len(lines_with(server, "is loosened")) == len(BAD_SCHEMAS) and not lines_with(server, "::=")
    assert len(lines_with(server, "pattern a+")) == 1


def test_only_the_constraint_at_fault_is_lost_and_the_model_still_reads_it(models):
    good = taking({"type": "integer", "enum": [83]})
    body = with_tools("chat", body_for("chat", [("user", "Hello.")], most=1), BAD_SCHEMAS | {"good": good})
    with Watched(models / "qwen3-coder") as server:
        grammar = server.whole("chat", body | {"verbose": True})["__verbose"]["generation_settings"]["grammar"]
        assert grammar.count('("71")') == len(BAD_SCHEMAS) and '("83")' in grammar and "{0,2}" in grammar
        assert '"#/$defs/a/minItems"' in lines_with(server, 'tool "target"')[0]
        assert "2001" in server.prompt("chat", body)


STRICT = """{% if enable_thinking %}{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No such effort: ' + effort) }}{% endif %}
Effort {{ effort }}.{% else %}Effort off.{% endif %}"""
LENIENT = "Effort {{ reasoning_effort if reasoning_effort | default('') in ['low', 'high'] else 'default' }}."


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        (STRICT, {"none": "off", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        (LENIENT, {"minimal": "low", "medium": "default", "high": "high", "xhigh": "high"}),
    ],
    ids=["strict", "lenient"],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest(models, tmp_path, opening, expected):
    (tmp_path / "template").write_text(opening + (TEMPLATES / "Qwen3.5-4B.jinja").read_text())
    with under(models, tmp_path / "template") as server:
        for asked, used in expected.items():
            for api, way in [
                ("chat", {"reasoning_effort": asked}),
                ("chat", {"chat_template_kwargs": {"reasoning_effort": asked}}),
                ("responses", {"reasoning": {"effort": asked}}),
                ("messages", {"output_config": {"effort": asked}}),
            ]:
                assert f"Effort {used}." in server.prompt(api, body_for(api, [("user", "Hello.")]) | way)
        assert len(lines_with(server, "no reasoning effort 'minimal'")) == 1


@pytest.mark.parametrize("template", ["mistralai-Ministral-3-14B-Reasoning-2512.jinja", "GLM-4.6.jinja"])
def test_a_template_that_is_strict_about_turns_and_parts(models, template):
    with under(models, template) as server:
        for api in APIS:
            assert NOTE in server.prompt(api, holding(api, "result", picture(api, image())))
            twice = server.prompt(api, body_for(api, [("user", "First."), ("user", "Second.")]))
            assert twice.index("First.") < twice.index("Second.")
            body = body_for(api, [("user", "Hello."), ("call", SHELL), ("user", "Go on.")], [SHELL])
            assert all(words in server.prompt(api, body) for words in (SHELL.done, "Go on."))
            del history(body)[-2]
            assert "Go on." in server.prompt(api, body)
        beside = body_for("messages", [("user", "Hello."), ("call", SHELL)], [SHELL])
        history(beside)[-1]["content"].append(file("messages", encoded(b"the words")))
        assert all(words in server.prompt("messages", beside) for words in (SHELL.done, "the words"))


USER = {"role": "user", "content": "Hello."}


@pytest.mark.parametrize(
    ("api", "body", "cause"),
    [
        ("messages", {}, "'messages' is required"),
        ("chat", {"messages": [{"content": "Hello."}]}, "Missing 'role'"),
        ("chat", {"messages": [USER], "tools": [{"type": "function"}]}, "Missing tool function"),
        ("chat", {"messages": [USER], "json_schema": {"type": "float"}}, "unrecognized type float"),
        ("chat", {"messages": [USER], "reasoning_format": "mine"}, "reasoning format: mine"),
        ("responses", {"input": [USER], "tools": [{"type": "function"}]}, "'name'"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "No user query"),
        ("messages", {"messages": [{"role": "user", "content": [{"text": "Hello."}]}]}, "needs a 'type'"),
    ],
)
def test_a_clients_mistake_is_a_400_with_the_cause(servers, api, body, cause):
    for route in (APIS[api], APIS[api] + COUNTING[api]):
        status, reply = servers["qwen3.5"].answer(route, body)
        assert status == 400 and cause in reply["error"]["message"]
