"""The server in a long prompt: its checkpoints, its progress, and a client that leaves."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    ALWAYS_DRAFTS,
    CHAT_FLAGS,
    TINY,
    ask,
    ask_chat,
    letters,
    light_flags,
    progress_of,
    tokens_for,
    wait_until,
)
from support.adapters import add_mtp_head

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import hybrid, synthetic
from pymoe.models import lookup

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
    facts = lookup.inspect(model)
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


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_two_prompts_at_once_take_one_pass_with_all_their_checkpoints(models, kind):
    flags = [*light_flags(models[kind]), "-np", 2, "-b", 1024, "-ub", 64]
    prompts, replies = [tokens_for(300, seed=1), tokens_for(230, seed=2)], []
    for variables in ({}, STREAMED):
        with Server(flags, variables) as server:
            both = [reply["completion_probabilities"] for reply in server.complete(prompts, 1, n_probs=5)]
            counters = server.counters()
            replies.append([both, *(ask(server, prompt[:-20] + tokens_for(30), 1) for prompt in prompts)])
    assert replies[0] == replies[1] and all(reply.reused > 150 for reply in replies[0][1:])
    assert_one_pass(counters, models[kind])


def test_a_prompt_beside_an_answer_takes_one_pass(models):
    flags = [*light_flags(models["hybrid"]), "-np", 2, "-b", 1024, "-ub", 64]
    with ThreadPoolExecutor() as pool, Server(flags, STREAMED) as server:
        answer = pool.submit(server.complete, tokens_for(4), 1000)
        wait_until(lambda: server.counters()["decode_tokens"], 30)
        server.complete(tokens_for(300, seed=1), 1)
        assert not answer.done()
        assert server.counters()["one_pass_tokens"] == 300


@pytest.mark.parametrize("draft", ["head", "model"])
def test_checkpoints_beside_a_draft_cost_no_further_pass(architectures, tmp_path, draft):
    """Then an edit goes back to one, which must hold the draft's state too."""
    model = architectures / "qwen35moe-moe.gguf"
    drafting = ["-md", model, "--spec-type", "draft-simple"]
    if draft == "head":
        add_mtp_head(model, model := tmp_path / "mtp.gguf")
        drafting = ["--spec-type", "draft-mtp"]
    flags = [*light_flags(model), "-c", 256, "-ub", 16, *drafting, "--spec-draft-p-min", 0]
    first, replies = tokens_for(90, 100), []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "75%", "ONEBIT_MOE_ONE_PASS": "always"}):
        with Server(flags, variables | ALWAYS_DRAFTS) as server:
            answers = [server.complete(prompt, 12, n_probs=3) for prompt in (first, first[:80] + first[:30])]
            counters, log = server.counters(), server.log()
        drafts = [[each["timings"].get(key) for key in ("cache_n", "draft_n", "draft_n_accepted")] for each in answers]
        replies.append([drafts, *(each["completion_probabilities"] for each in answers)])
    assert replies[0] == replies[1] and drafts[1][0] == 70 and drafts[1][1]
    assert counters["one_pass_tokens"] >= 90 + 40 and counters["evictions"] > 0 and "further pass" not in log


def test_a_checkpoint_that_costs_a_pass_is_logged_once(models):
    with Server([*light_flags(models["hybrid"]), "-b", 200, "-ub", 64], STREAMED) as server:
        ask(server, tokens_for(150), 1)
        assert server.log().count("a further pass: --batch-size is no multiple") == 1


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


def test_a_head_that_is_fed_in_pieces_guesses_as_after_whole_batches(architectures, tmp_path):
    add_mtp_head(architectures / "qwen35moe-moe.gguf", model := tmp_path / "mtp.gguf")
    flags = [*light_flags(model), "-c", 256, "-ub", 16, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0, "-v"]
    guesses = []
    for batch, variables in ((64, {}), (256, {}), (4096, {"ONEBIT_MOE_SLOTS": "75%"})):  # a piece has 64 tokens
        with Server([*flags, "-c", max(256, batch), "-b", batch], variables | ALWAYS_DRAFTS) as server:
            server.complete(tokens_for(200, 100), 12)
            server.stop()
            guesses.append(re.findall(r"draft candidate.*", server.log()))
    assert len(guesses[0]) > 20 and guesses[0] == guesses[1] == guesses[2]
