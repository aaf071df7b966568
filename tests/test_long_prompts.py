"""The server in a long prompt: its checkpoints, its progress, and a client that leaves."""

import pytest
from support import CHAT_FLAGS, TINY, ask, ask_chat, letters, light_flags, progress_of, tokens_for, wait_until

from pymoe import hub
from pymoe.bench.server import Server
from pymoe.samples import hybrid, synthetic

DEEP = TINY | {"layers": 8}
STREAMED = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0", "ONEBIT_MOE_PREFETCH": "0"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Deep enough that a quarter of the experts is two whole layers."""
    paths = {kind: tmp_path_factory.mktemp(kind) / "deep.gguf" for kind in ("plain", "hybrid", "windowed")}
    synthetic.write(paths["plain"], DEEP)
    hybrid.write(paths["hybrid"], DEEP, table_bytes=1 << 20)
    synthetic.write(paths["windowed"], DEEP, window=32)
    return paths


def assert_one_pass(counters, model):
    """Reads are whole blocks, which adds up to a block to each of an expert's three parts."""
    facts = hub.inspect(model)
    assert counters["bytes_read"] <= 1.1 * (facts.expert_bytes + facts.layers * facts.experts * 3 * 4096)
    assert counters["one_pass_tokens"] > 0 and counters["evictions"] > 0


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_checkpoints_near_the_end_cost_no_further_pass(models, kind):
    """They lie 4 and 68 tokens before the end. The window moves on, and then each edit goes back to one."""
    flags, first = [*light_flags(models[kind]), "-b", 1024, "-ub", 64], tokens_for(600)
    with Server(flags) as resident, Server(flags, STREAMED) as server:
        assert ask(server, first, 1) == ask(resident, first, 1)
        counters = server.counters()
        for kept, seed in ((600, 1), (598, 2), (560, 3)):
            prompt = first[:kept] + tokens_for(260, seed=seed)
            expected = ask(resident, prompt, 1)
            assert ask(server, prompt, 1) == expected
            assert kept == 600 or kept - 32 < expected.reused < kept
    assert_one_pass(counters, models[kind])


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_checkpoints_at_user_messages_cost_no_further_pass(models, kind):
    """The first message is so far back that a window's cells have been used again."""
    flags = [*light_flags(models[kind]), *CHAT_FLAGS, "-b", 1024, "-ub", 64]
    system, history = letters(150), [letters(150, seed=1), letters(100, seed=2)]
    with Server(flags) as resident, Server(flags, STREAMED) as server:
        turns = [*history, letters(300, seed=3)]
        assert ask_chat(server, system, *turns, count=1) == ask_chat(resident, system, *turns, count=1)
        counters = server.counters()
        for kept in (history, []):
            expected = ask_chat(resident, system, *kept, letters(20, seed=4))
            assert ask_chat(server, system, *kept, letters(20, seed=4)) == expected
            assert expected.reused >= len(system) + sum(map(len, kept))
    assert_one_pass(counters, models[kind])


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_the_batch_of_a_client_that_left_is_finished_and_reused(models, faults, kind):
    flags, prompt = [*light_flags(models[kind]), "-b", 256, "-ub", 32], tokens_for(330)
    with Server(flags) as resident:
        expected = ask(resident, prompt)
    with Server(flags, STREAMED | faults.variables | {"ONEBIT_MOE_IO": "8"}) as server:
        faults.set("slow")
        with progress_of(server, prompt):
            wait_until(lambda: server.counters()["bytes_read"], 30)
        wait_until(lambda: "cancel task" in server.log(), 30)
        assert server.counters()["prompt_tokens"] < 256  # so the batch is still running
        faults.set("")
        assert ask(server, prompt) == expected._replace(reused=256)
        counters = server.counters()
    assert counters["prompt_tokens"] <= len(prompt)
    assert counters["one_pass_tokens"] >= 256 and counters["evictions"] > 0


def test_progress_is_reported_within_a_batch(models, faults):
    flags, total = [*light_flags(models["plain"]), "-b", 256, "-ub", 32], 256
    with Server(flags, STREAMED | faults.variables) as server:
        faults.set("slow")
        with progress_of(server, tokens_for(total)) as events:
            early = next(event for event in events if event["processed"])
            during = server.counters()
            wait_until(lambda: server.counters()["prompt_tokens_done"] != during["prompt_tokens_done"], 30)
            later = server.counters()
            faults.set("")
            processed = [early["processed"], *(event["processed"] for event in events)]
        after = server.counters()
    assert early["total"] == total and early["processed"] < total
    assert processed == sorted(processed) and processed[-1] == total
    assert 0 < during["prompt_tokens_done"] < later["prompt_tokens_done"] < total
    assert all(gauges["prompt_tokens_done"] + gauges["prompt_tokens_left"] == total for gauges in (during, later))
    assert after["prompt_tokens_left"] == 0 and after["one_pass_tokens"] == total
