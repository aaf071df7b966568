"""Chat files, as people and other programs write them."""

import json

import pytest
from support import call, call_json

from pymoe import InputError
from pymoe.lab.chats import read_chat

CLEAN = [{"role": "user", "content": "Hi"}, {"role": "user", "content": "Bye"}]


def said(role, content):
    return {"role": role, "content": content}


def write(folder, content, name="chat.txt"):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


@pytest.mark.parametrize(
    "content",
    [
        "Hi\nBye",
        "\ufeff Hi \r\n\r\nBye\t\r\n",
        '[ "Hi", "Bye" ]',
        '\n[\r\n\t"Hi",\r\n\t"Bye"\r\n]',
        '{ "model": "any", "messages": ["Hi", "Bye"] }',
        "\n".join(map(json.dumps, CLEAN)),
        [said("User", "Hi"), said(" USER ", "Bye")],
        [said("user", [{"type": "text", "text": "Hi"}]), said("user", [{"type": "input_text", "text": "Bye"}])],
        [said("system", None), said("user", "Hi"), said("assistant", None), said("user", "Bye"), said("user", [])],
    ],
)
def test_the_same_chat(tmp_path, content):
    assert read_chat(write(tmp_path, content)) == CLEAN


@pytest.mark.parametrize("line", ["[INST] Hi", "[1] Hi", "{name}, hi", '"Hi"'])
def test_a_line_that_only_resembles_json_is_a_turn(tmp_path, line):
    assert read_chat(write(tmp_path, line)) == [said("user", line)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[ "Hi",\n"Bye", ]', "line 2"),
        ("['Hi', 'Bye']", "looks like JSON"),
        ("[" * 100_000, "nested"),
        (["Hi", 7], "turn 2 is neither"),
        ({"prompt": "Hi"}, "turn 1 is neither"),
        ([said("Usr", "Hi")], 'role "Usr"'),
        ([said(None, "Hi")], "role null"),
        ([said("user", 7)], "not text"),
        ([said("user", [{"type": "image_url", "image_url": {}}])], "not text"),
        ([said("assistant", None) | {"tool_calls": [{}]}], "tool call"),
        ("H\0i\0", "NUL"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_chat_is_explained(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_chat(write(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([said("user", "Hi"), said("Assistant", "Hello")], "nothing to answer"),
        ([said("system", "Be brief")], "nothing to answer"),
        ([], "no turns"),
    ],
)
def test_a_chat_that_would_decode_nothing_is_refused(tiny, tmp_path, content, cause):
    done = call("trace", "-m", tiny, "--chat", write(tmp_path, content), "-o", tmp_path / "out")
    assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "out").exists()


def test_answered_turns_after_the_last_open_one_are_traced(tiny, tmp_path):
    def trace(*turns):
        flags = ["--chat", write(tmp_path, turns), "-o", tmp_path / "out", "-n", 3, "--device", "cpu"]
        return call_json("trace", "-m", tiny, *flags)

    short, long = trace("Hi"), trace("Hi", "Bye", said("assistant", "Farewell"))
    assert long["prompt_tokens"] > short["prompt_tokens"] and long["decode_tokens"] == short["decode_tokens"] > 0
