"""Sampling, stop strings and chats in Python."""

import math
import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from support import PROMPT, ROOT

import pymoe
from pymoe.api.native_reply import NativeReply
from pymoe.api.sampling import text_until
from pymoe.lab.bench.server import Server
from pymoe.native.libllama import lib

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


@pytest.mark.parametrize(("temperature", "top_p", "seed"), [(0.7, 1, 0), (5, 0.9, 3), (100, 0.3, 7)])
def test_a_seed_gives_what_top_p_the_temperature_and_a_draw_give(model, temperature, top_p, seed):
    """The releases sampled with those three alone, so the server's other stages must change nothing while off."""
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_top_p(top_p, 1))
    lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_temp(temperature))
    lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_dist(seed))
    with mock.patch.object(NativeReply, "pick", lambda _, context: lib.llama_sampler_sample(chain, context, -1)):
        plain = list(model.generate(PROMPT[:2], 24))
    lib.llama_sampler_free(chain)
    assert list(model.generate(PROMPT[:2], 24, temperature, seed, top_p=top_p)) == plain
    assert plain != list(model.generate(PROMPT[:2], 24))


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
def test_a_chat_has_the_tokens_that_the_server_gives_it(tiny, tmp_path, name):
    path = with_template(tiny, tmp_path, (TEMPLATES / f"{name}.jinja").read_text())
    thoughtful = [*CHAT[:2], CHAT[2] | {"reasoning_content": "A greeting."}, CHAT[3]]
    with open_model(path) as model, Server(["-m", path, "-c", 256, "-t", 1, "-dev", "none"]) as server:
        for chat in (CHAT, thoughtful, [*CHAT, CHAT[0], CHAT[3]], CHAT[:3]):
            prompt = server.post("/apply-template", messages=chat)["prompt"]
            assert model.chat_prompt(chat) == prompt
            assert model.chat_tokens(chat) == server.post("/tokenize", content=prompt, add_special=True)["tokens"]


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen3-Coder", "ibm-granite-granite-4.0"])
def test_no_tools_leave_the_prompt_as_it_is(tiny, tmp_path, name):
    def prompt_of(**options):
        with mock.patch.object(model, "_start", return_value=iter(())) as start:
            model.chat([*CHAT, CHAT[0], CHAT[3]], **options)
        prompt = start.call_args.args[0]
        return model.tokenize(prompt) if isinstance(prompt, str) else prompt

    with open_model(with_template(tiny, tmp_path, (TEMPLATES / f"{name}.jinja").read_text())) as model:
        assert prompt_of() == prompt_of(tools=[]) != []


def test_a_template_that_refuses_is_quoted(tiny, tmp_path):
    path = with_template(tiny, tmp_path, "{{ raise_exception('no system messages') }}")
    with open_model(path) as model, pytest.raises(pymoe.InputError, match="no system"):
        model.chat(CHAT)


def test_a_real_model_answers_a_chat(granite):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of Italy?"}]
    with open_model(granite) as model:
        pieces = list(model.chat(chat))
    assert "Rome" in "".join(pieces) and len(pieces) < 64
