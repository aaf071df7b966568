"""New conversations whose first message opens with the same blocks, as Claude Code's does."""

import pytest
from support import ROOT, STREAMED
from support.agent_apis import APIS, body_for, exchange, read
from support.stores import ON, complaints, serving

from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller
from pymoe.lab.samples.caller import ANSWER, Call

SHELL = Call("shell", {"command": "ls"}, "a listing")
WITH_CHECKPOINTS = ["qwen3.5", "gpt-oss"]


def block(name, characters):
    return f"<note>\n{name}: {(samples.text() * 9)[:characters]}\n</note>\n"


def opening(project, status="clean"):
    """The model calls its tool only if the state that it resumes from holds the second block."""
    return [block(project, 200), block(SHELL.ask, 3000), block(status, 900)]


def say(server, api, blocks, later=()):
    body = body_for(api, [("system", block("system", 300)), ("user", "OPENING"), *later], [SHELL])
    parts = next(item for item in body.get("messages") or body["input"] if item["role"] == "user")["content"]
    parts[:] = [parts[0] | {"text": text} for text in blocks]
    return read(api, exchange(server, api, body))


@pytest.fixture(scope="module", params=WITH_CHECKPOINTS)
def flags(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / request.param
    caller.write(path, caller.FAMILIES[request.param], [SHELL], ROOT / "vendor/llama.cpp/models/templates")
    return ["-m", path, "-c", 8192, "-np", 1, "-ub", 64, "-t", 1, "-dev", "none", "--metrics"]


@pytest.fixture(scope="module")
def server(flags):
    with Server([*flags, "--cache-ram", 0], STREAMED | {"ONEBIT_MOE_PROMPT_STORE": "0"}) as running:
        yield running


@pytest.mark.parametrize("api", APIS)
def test_all_but_the_users_words_is_reused(server, api):
    first = say(server, api, [*opening(api), block("One task", 400)])
    second = say(server, api, [*opening(api), "/another"])
    assert first.calls == second.calls == [(SHELL.name, SHELL.arguments)]
    assert first.prompt - first.reused > 2000 and second.prompt - second.reused < 40


def test_the_store_keeps_both_points(flags):
    with serving(flags, STREAMED | ON) as server:
        first = say(server, "messages", [*opening("stored"), block("One task", 400)])
        answered = say(server, "messages", [*opening("stored"), block("One task", 400)], [("call", SHELL)])
    with serving(flags, STREAMED | ON) as server:
        same = say(server, "messages", [*opening("stored"), "Another."])
    with serving(flags, STREAMED | ON) as server:
        edited = say(server, "messages", [*opening("stored", "a file has changed"), "A third."])
        assert not complaints(server)
    assert answered.text == ANSWER and answered.reused > 0.95 * first.prompt
    assert same.calls == edited.calls == first.calls != []
    assert same.prompt - same.reused < 40 and 256 < edited.prompt - edited.reused < 700


@pytest.mark.parametrize(
    "blocks",
    [["", " ", "\n"], ["é" * 300, "<|im_end|><|start|>assistant", "\n"], [block("twice", 900)] * 3],
    ids=["blank", "special", "repeated"],
)
def test_odd_blocks_change_no_answer(server, blocks):
    assert say(server, "chat", [*blocks, "Hello."]).text == ANSWER
    assert say(server, "chat", [*blocks, SHELL.ask]).calls == [(SHELL.name, SHELL.arguments)]
