"""Sampling, stop strings and chats in Python."""

import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support import PROMPT, ROOT

import pymoe
from pymoe.api.sampling import text_until
from pymoe.lab.bench.server import Server

TEMPLATES = ROOT / "vendor/llama.cpp/models/templates"
CHAT = [
    {"role": role, "content": content}
    for role, content in [("developer", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Is 1 < 2?")]
]


def open_model(path, **options):
    return pymoe.Model(path, pymoe.Stream(slots="100%", warm=False), "cpu", threads=1, **{"context": 256} | options)


@pytest.fixture(scope="module")
def model(tiny):
    with open_model(tiny) as opened:
        yield opened


def with_template(tiny, folder, source):
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", tiny, folder / "chat.gguf"]
    subprocess.run([*command, "--chat-template", source], check=True, capture_output=True)
    return folder / "chat.gguf"


@pytest.mark.parametrize(
    ("stops", "pieces", "expected"),
    [
        (["END"], [b"a E", b"N", b"D b", b"c"], ["a ", "", ""]),
        (["END"], [b"a E", b"Nx", b"E"], ["a ", "ENx", "", "E"]),
        (["aab"], [b"a", b"a", b"a", b"b"], ["", "", "a", ""]),
        (["c", "b"], [b"abc"], ["a"]),
        (["é"], [b"caf\xc3", b"\xa9s"], ["caf", ""]),
    ],
)
def test_no_part_of_a_stop_string_is_yielded(stops, pieces, expected):
    assert list(text_until(stops, pieces)) == expected


def test_a_stop_string_ends_the_work(model):
    pieces = list(model.generate(PROMPT, 12, 5))
    text, stop = "".join(pieces), "".join(pieces[4:7])
    before = model.stats.decode_tokens
    assert "".join(model.generate(PROMPT, 12, 5, stop=stop)) == text[: text.index(stop)]
    assert model.stats.decode_tokens - before <= 6
    assert "".join(model.generate(PROMPT, 12, 5, stop=["not in the text"])) == text


def test_top_p_keeps_the_likeliest_tokens(model):
    def first_tokens(top_p):
        return Counter("".join(model.generate(PROMPT[:1], 1, 100, seed, top_p=top_p)) for seed in range(40))

    weights = np.exp(model.logits(PROMPT[:1])[0].astype(float))
    best, second, third = np.sort(weights / weights.sum())[::-1][:3]
    assert list(first_tokens(0)) == list(model.generate(PROMPT[:1], 1))
    assert len(first_tokens(best + second + third / 2)) == 3 < len(first_tokens(1))


def test_a_seed_repeats(model):
    for seed in (1, 2**32 - 1, 2**70):
        first, again, other = (list(model.generate(PROMPT[:2], 8, 5, each)) for each in (seed, seed, seed + 1))
        assert first == again != other


@pytest.mark.parametrize(
    "option", [{"top_p": 1.5}, {"top_p": math.nan}, {"temperature": "1"}, {"seed": 0.5}, {"stop": ""}, {"stop": [2]}]
)
def test_a_bad_option_is_refused_at_the_call(model, option):
    with pytest.raises(pymoe.InputError, match=next(iter(option))):
        model.generate(PROMPT, **option)


@pytest.mark.parametrize("messages", [[], "Hi", CHAT[0], [{"role": "user"}], [{"role": "user", "content": 7}], None])
def test_bad_messages_are_refused(model, messages):
    with pytest.raises(pymoe.InputError, match="messages"):
        model.chat(messages)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "meta-llama-Llama-3.3-70B-Instruct"])
def test_a_chat_has_the_tokens_that_the_server_gives_it(tiny, tmp_path, name, caplog):
    path = with_template(tiny, tmp_path, (TEMPLATES / f"{name}.jinja").read_text())
    with open_model(path) as model, Server(["-m", path, "-c", 256, "-t", 1, "-dev", "none"]) as server:
        prompt = server.post("/apply-template", messages=CHAT)["prompt"]
        expected = server.post("/tokenize", content=prompt, add_special=True)["tokens"]
        assert model.tokenize(model.chat_prompt(CHAT)) == expected
    assert "template failed" not in caplog.text


def test_a_template_that_refuses_gives_way_to_its_family_or_is_explained(tiny, tmp_path, caplog):
    refusal = "{{ raise_exception('no system messages') }}"
    with open_model(with_template(tiny, tmp_path, f"<|im_start|>{refusal}")) as model:
        assert model.chat_prompt(CHAT).endswith("2?<|im_end|>\n<|im_start|>assistant\n")
    assert "no system messages" in caplog.text
    (tmp_path / "chat.gguf").unlink()
    with (
        open_model(with_template(tiny, tmp_path, refusal)) as model,
        pytest.raises(pymoe.InputError, match="no system"),
    ):
        model.chat(CHAT)


def test_a_real_model_answers_a_chat(granite):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of Italy?"}]
    with open_model(granite) as model:
        pieces = list(model.chat(chat))
    assert "Rome" in "".join(pieces) and len(pieces) < 64
