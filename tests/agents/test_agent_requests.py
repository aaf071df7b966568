"""Requests in the shapes that coding agents send, on all three APIs.

The model calls a tool while the context has more of a call's `ask` word than of its `done` word. So a call shows
that the text with the one reached the model, and an answer that the text with the other did.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from support import ROOT, STREAMED, Faults, wait_until
from support.agent_apis import APIS, ask, body_for, events, exchange, function, read, send

from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller
from pymoe.lab.samples.caller import ANSWER, Call

SHELL = Call("shell", {"command": "ls"}, "a listing")
PATCH = Call("apply_patch", {"input": '*** Begin "it"\n+a\\b'}, "was patched")
NESTED = Call("open_file", {"path": "a.txt"}, "was opened")
TWIN = Call("mail__shell", {"to": "me"}, "was sent")
CONTEXT = 2048
HYBRID = "qwen3.5"

every_api = pytest.mark.parametrize("api", APIS)
every_family = pytest.mark.parametrize("family", caller.FAMILIES)


def prose(characters, name):
    """Shares no prefix with that of another name."""
    return f"{name}: {samples.text() * 9}"[:characters]


def calls_of(*calls):
    return [(call.name, call.arguments) for call in calls]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    for name, family in caller.FAMILIES.items():
        caller.write(folder / name, family, [SHELL, PATCH, NESTED, TWIN], ROOT / "vendor/llama.cpp/models/templates")
    return lambda family: ["-m", folder / family, "-c", CONTEXT, "-t", 1, "-dev", "none", "--metrics"]


@pytest.fixture(scope="module")
def drive(fault_shim, tmp_path_factory):
    return Faults(fault_shim, tmp_path_factory.mktemp("faults"))


@pytest.fixture(autouse=True)
def mend_the_drive(drive):
    yield
    drive.set("")


@pytest.fixture(scope="module")
def servers(flags, drive, tmp_path_factory):
    variables = STREAMED | drive.variables | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    with ExitStack() as stack:
        yield {family: stack.enter_context(Server(flags(family), variables)) for family in caller.FAMILIES}


@every_family
@every_api
def test_a_call_its_result_and_a_second_turn(servers, family, api):
    turns = [("system", prose(600, api)), ("user", SHELL.ask)]
    first = ask(servers[family], api, turns, [SHELL])
    assert (first.text, first.calls) == ("", calls_of(SHELL))
    turns += [("call", SHELL)]
    second = ask(servers[family], api, turns, [SHELL])
    assert (second.text, second.calls) == (ANSWER, [])
    third = ask(servers[family], api, [*turns, ("assistant", ANSWER), ("user", SHELL.ask)], [SHELL])
    assert third.calls == calls_of(SHELL)
    assert min(second.reused, third.reused) > 0.95 * first.prompt


@every_family
@pytest.mark.parametrize(
    ("api", "role"), [*((api, "system") for api in APIS), ("chat", "developer"), ("responses", "developer")]
)
def test_a_late_instruction_reaches_the_model_and_keeps_the_prefix(servers, family, api, role):
    turns = [("system", prose(600, api + role)), ("user", "Hello.")]
    first = ask(servers[family], api, turns, [SHELL])
    assert first.text == ANSWER
    turns += [("assistant", ANSWER), (role, SHELL.ask), ("user", "Go on.")]
    second = ask(servers[family], api, turns, [SHELL])
    assert second.calls == calls_of(SHELL) and second.reused > 0.95 * first.prompt
    third = ask(servers[family], api, [*turns, ("call", SHELL), (role, PATCH.ask)], [SHELL, PATCH])
    assert third.calls == calls_of(PATCH)


@every_family
@every_api
def test_an_instruction_that_ends_the_first_request(servers, family, api):
    """As Claude Code sends its own."""
    turns = [("system", prose(600, f"last {api}")), ("user", "Hello."), ("system", prose(300, SHELL.ask))]
    first = ask(servers[family], api, turns, [SHELL])
    second = ask(servers[family], api, [*turns, ("call", SHELL)], [SHELL])
    assert first.calls == calls_of(SHELL)
    assert second.text == ANSWER and second.reused > 0.95 * first.prompt


@every_family
@pytest.mark.parametrize("place", range(3))
def test_each_of_several_leading_instructions_reaches_the_model(servers, family, place):
    """As Codex sends them."""
    texts = [SHELL.ask if i == place else "Be brief." for i in range(3)]
    body = body_for("responses", [("developer", texts[1]), ("developer", texts[2]), ("user", "Hello.")], [SHELL])
    stream = exchange(servers[family], "responses", body | {"instructions": texts[0]})
    assert read("responses", stream).calls == calls_of(SHELL)


def output_of(server, body):
    """The last item, which must be the same wherever a client may look for it."""
    stream = exchange(server, "responses", body)
    done = [event["item"] for event in stream if event.get("type") == "response.output_item.done"]
    assert done, stream
    added = [event["item"] for event in stream if event["type"] == "response.output_item.added"]
    whole = server.post(APIS["responses"], **body | {"stream": False})
    item = done[-1]
    assert stream[-1]["response"]["output"][-1] == item
    assert all(added[-1].get(key) == item.get(key) for key in ("type", "name", "namespace"))
    assert all(whole["output"][-1].get(key) == item.get(key) for key in item.keys() - {"id", "call_id"})
    return item


@every_family
def test_a_tool_in_a_namespace(servers, family):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", **function(NESTED)}]}]
    body = body_for("responses", [("user", NESTED.ask)]) | {"tools": tools}
    item = output_of(servers[family], body)
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "files", NESTED.name)
    assert json.loads(item["arguments"]) == NESTED.arguments
    body["input"] += [item, {"type": "function_call_output", "call_id": item["call_id"], "output": NESTED.done}]
    assert output_of(servers[family], body)["content"][0]["text"] == ANSWER


@every_family
def test_a_custom_tool(servers, family):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    tools = [{"type": "custom", "name": PATCH.name, "description": "Edits", "format": grammar}]
    body = body_for("responses", [("user", PATCH.ask)]) | {"tools": tools}
    item = output_of(servers[family], body)
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", PATCH.name, PATCH.arguments["input"])
    body["input"] += [item, {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": PATCH.done}]
    assert output_of(servers[family], body)["content"][0]["text"] == ANSWER


@pytest.mark.parametrize("content", [SHELL.ask, [{"type": "output_text", "text": SHELL.ask}]])
def test_responses_items_without_a_type(servers, content):
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": content}]
    body = body_for("responses", [("user", "Go on.")], [SHELL])
    stream = exchange(servers[HYBRID], "responses", body | {"input": turns + body["input"]})
    assert read("responses", stream).calls == calls_of(SHELL)


@every_api
def test_an_error_in_mid_stream_has_the_apis_own_form_and_the_cause(servers, drive, api):
    body = body_for(api, [("user", "Hello.")], most=CONTEXT - 100, ignore_eos=True)
    with closing(send(servers[HYBRID], api, body)) as connection:
        stream = events(connection.getresponse())
        assert len(list(islice(stream, 5))) == 5
        drive.set("eio")
        *_, last = stream
    assert "cannot read" in read(api, [last]).error["message"]
    assert last.get("type") == {"chat": None, "responses": "response.failed", "messages": "error"}[api]
    drive.set("")
    assert ask(servers[HYBRID], api, [("user", "Hello.")]).text == ANSWER


def test_events_flow_during_a_long_prompt_and_in_the_queue(servers, drive):
    """Six requests for four slots, while the drive stalls."""
    drive.set("stall")
    with ExitStack() as stack:
        streams = []
        start = time.monotonic()
        for i, api in enumerate([*APIS, *APIS]):
            body = body_for(api, [("user", prose(200, f"waiting {i}"))], sse_ping_interval=1)
            streams.append((api, stack.enter_context(closing(send(servers[HYBRID], api, body)))))
        streams = [(api, events(connection.getresponse())) for api, connection in streams]
        early = [list(islice(stream, 3)) for _, stream in streams]
        assert drive.stalled and time.monotonic() - start < 10
        drive.set("")
        for (api, stream), first in zip(streams, early, strict=True):
            assert read(api, [*first, *stream]).text == ANSWER


@pytest.mark.parametrize("family", [HYBRID, "qwen3-coder"])
def test_a_client_that_hangs_up_and_resends_keeps_the_finished_work(flags, family):
    with Server([*flags(family), "-b", 128], STREAMED | {"ONEBIT_MOE_PACE": "0.03"}) as server:
        for api in APIS:
            body = body_for(api, [("user", prose(2400, api))])
            before = server.counters()["prompt_tokens"]
            enough = before + 256
            with closing(send(server, api, body)):
                wait_until(lambda enough=enough: server.counters()["prompt_tokens"] >= enough, 10)
            reply = read(api, exchange(server, api, body))
            assert reply.text == ANSWER and reply.reused >= 256
            assert server.counters()["prompt_tokens"] - before <= reply.prompt


@pytest.mark.parametrize("family", caller.FAMILIES)
def test_prompts_that_together_overflow_the_context_all_finish(servers, family):
    def call(api):
        return ask(servers[family], api, [("user", prose(1200, f"{api} {SHELL.ask}"))], [SHELL])

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(call, APIS))
    assert [reply.error or reply.calls for reply in replies] == [calls_of(SHELL)] * 3
    assert sum(reply.prompt for reply in replies) > CONTEXT


@pytest.mark.parametrize("family", [HYBRID, "qwen3-coder"])
def test_replies_that_together_overflow_the_context_all_finish(servers, family):
    def ramble(api):
        turns = [("user", prose(900, f"{api} at length"))]
        return ask(servers[family], api, turns, most=300, ignore_eos=True, temperature=0)

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(ramble, APIS))
    alone = ramble("chat")
    assert [reply.error or (reply.made, reply.text) for reply in replies] == [(300, alone.text)] * 3
    assert sum(reply.prompt for reply in replies) < CONTEXT < sum(reply.prompt + reply.made for reply in replies)


@every_api
def test_a_request_that_can_never_fit_gets_the_error_that_makes_its_client_compact(servers, api):
    stream = exchange(servers[HYBRID], api, body_for(api, [("user", prose(4 * CONTEXT, api))]))
    error = read(api, stream).error
    assert "exceeds the available context size" in error["message"]
    if api == "responses":
        assert error["code"] == "context_length_exceeded"
    else:
        assert stream[0].get("status") == 400  # inside a stream, neither opencode nor Claude Code compacts
