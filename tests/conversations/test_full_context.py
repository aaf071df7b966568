"""Seats share one context, and a batch that finds no cells is retried."""

import os

import numpy as np
import pytest
from support import STREAMED, TINY, ask, light_flags, tokens_for
from support.stores import ON

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic
from pymoe.native.libllama import lib

RETRIED = "failed to find free space"
OTHER_BATCHING = 0.1  # other batches alone move a log-probability by up to 0.035


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    """Every token uses every expert, so routing hides nothing."""
    path = tmp_path_factory.mktemp("window") / "window.gguf"
    synthetic.write(path, TINY | {"layers": 8, "experts": 4}, window=64)
    return path


def prompt_of(count, seed):
    return [1, *tokens_for(count - 1, seed=seed)]


def flags_for(model, seats, context, batch, micro_batch):
    return [*light_flags(model), "-np", seats, "-kvu", "-c", context, "-b", batch, "-ub", micro_batch]


def gap(one, other):
    first, second = dict(one.probabilities[0]), dict(other.probabilities[0])
    return max((abs(first[token] - second[token]) for token in first.keys() & second.keys()), default=np.inf)


def test_a_sliding_window_answers_the_same_in_a_context_that_has_filled(window):
    prompts = [prompt_of(count, seed) for seed, count in enumerate((700, 467, 467, 467))]
    prompts[3][:350] = prompts[0][:350]
    with Server(flags_for(window, 3, 1536, 330, 33)) as server:
        first = [ask(server, prompt, 1, cache_prompt=False) for prompt in prompts]
        again = [ask(server, prompt, 1, cache_prompt=False) for prompt in prompts]
    assert RETRIED in server.log()
    assert max(map(gap, first, again)) < OTHER_BATCHING < gap(first[0], first[1])


def test_the_logits_of_a_text_need_no_room_for_a_draft_in_the_ring(window, monkeypatch):
    def logits():
        with pymoe.Model(window, None, "CPU", context=1024, batch=250, micro_batch=32) as model:
            return model.logits(prompt_of(750, 0), 250)

    expected, small_ring = logits(), lib.llama_context_default_params()
    small_ring.swa_full = False
    monkeypatch.setattr(lib, "llama_context_default_params", lambda: small_ring)
    assert (logits().argmax(1) == expected.argmax(1)).mean() > 0.9


def replies_of(flags, variables, requests):
    with Server(flags, variables) as server:
        replies = [ask(server, prompt, 2, **options) for prompt, options in requests]
        counters = server.counters()
    if "ONEBIT_MOE_SLOTS" in variables:
        assert counters["one_pass_tokens"] > 0 and counters["misses"] > 0 and counters["evictions"] > 0
    return replies, server.log()


def test_one_pass_is_exact_when_a_batch_meets_a_full_context(window):
    flags, requests = flags_for(window, 2, 1024, 512, 32), []
    for count in (326, 340):
        requests += [(prompt_of(700, count), {"id_slot": 0}), (prompt_of(count, 1 + count), {"id_slot": 1})]
    expected, log = replies_of(flags, {}, requests)
    assert RETRIED in log
    assert replies_of(flags, STREAMED | {"ONEBIT_MOE_SLOTS": "50%"}, requests)[0] == expected


@pytest.mark.parametrize("seed", range(4 * int(os.environ.get("MOE_TEST_ROUNDS", 1))))
def test_streamed_equals_resident_in_random_shared_contexts(window, hybrid, tmp_path, seed):
    random = np.random.default_rng(seed)
    micro_batch, context = int(random.choice([16, 32, 33])), int(random.choice([768, 1024]))
    batch = micro_batch * int(random.integers(3, 12))
    flags = flags_for((window, hybrid)[seed // 2 % 2], random.integers(2, 4), context, batch, micro_batch)
    # Together they overflow the context.
    requests = [(prompt_of(int(0.6 * context), 8 * seed + 6 + seat), {"id_slot": seat}) for seat in (0, 1)]
    for number in range(4):
        prompt = prompt_of(int(random.integers(260, 0.6 * context)), 8 * seed + number)
        if random.random() < 0.5:
            earlier = requests[random.integers(len(requests))][0]
            prompt = (
                (earlier + prompt[1:40]) if random.random() < 0.5 else (earlier[: len(prompt) // 2] + prompt[1:200])
            )
        requests.append((prompt, {"cache_prompt": bool(random.random() < 0.8)}))

    def store(name):
        return ON | {"XDG_CACHE_HOME": str(tmp_path / name)} if seed % 2 else {}

    expected, log = replies_of(flags, store("resident"), requests)
    assert "purging" in log
    assert replies_of(flags, store("streamed") | STREAMED | {"ONEBIT_MOE_SLOTS": "50%"}, requests)[0] == expected
