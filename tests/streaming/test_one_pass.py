"""A batch of several micro-batches goes through the layers once."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from support import (
    ALWAYS_DRAFTS,
    GPUS,
    TINY,
    Faults,
    ask,
    assert_streamed,
    letters,
    light_flags,
    server_flags,
    tokens_for,
    wait_until,
)
from support.adapters import add_mtp_head, write_lora
from support.projector import IMAGE_TOKENS, image, projector_flags, with_image, write_projector

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.lab.quality import identical
from pymoe.lab.samples import synthetic
from pymoe.models import lookup
from pymoe.native.libllama import lib
from pymoe.system.http_client import StatusError

SIZES = {"context": 256, "batch": 128, "micro_batch": 16}
PROMPT = tokens_for(100)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "deep.gguf"
    synthetic.write(path, TINY | {"layers": 12})
    return path


def test_each_missing_expert_is_read_once(deep):
    with pymoe.Model(deep, device="cpu", **SIZES) as resident:
        expected = resident.logits(PROMPT)
    passes = {}
    for one_pass in (None, False):
        with pymoe.Model(deep, pymoe.Stream("25%", warm=False, one_pass=one_pass), "cpu", **SIZES) as model:
            assert identical(model.logits(PROMPT), expected)
        assert_streamed(model.stats, "CPU")
        assert model.stats.prompt_tokens + model.stats.decode_tokens == len(PROMPT)
        passes[one_pass] = model.stats.bytes_read / lookup.inspect(deep).expert_bytes
    assert passes[None] < 1.15 < 3 < passes[False]  # whole blocks add a tenth to parts this small


@pytest.mark.parametrize(
    ("device", "settings"), [("CPU", {}), *product(GPUS, ({"ram": "3M"}, {"device": "cpu"}))], ids=str
)
def test_two_sequences_and_the_tokens_after(tiny, device, settings):
    sequences, logits = [tokens_for(38, seed=seed) for seed in range(2)], []
    # Model cannot keep resident experts on the CPU under a GPU, so there the reference has a slot for each.
    reference = pymoe.Stream("100%", **settings) if "device" in settings else None
    for stream in (reference, pymoe.Stream("75%", warm=False, **settings)):
        with pymoe.Model(tiny, stream, device, context=256, batch=74, micro_batch=32, sequences=2) as model:
            logits.append(model.parallel_logits(sequences, skip=30))
    assert identical(*logits)
    assert model.stats.one_pass_tokens == 74 and model.stats.evictions > 0
    assert (model.stats.offloaded_prompts > 0) == ("device" in settings)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(("spare", "stays"), [(0, 0), (2, 0.3), (8, 1)])
def test_what_is_live_stays_in_the_slots_that_a_gpu_can_spare(tmp_path, device, spare, stays):
    """With two in each bank, the rest goes by way of the trays. The second prompt meets what the first has left."""
    synthetic.write(path := tmp_path / "m.gguf", TINY | {"experts": 32, "used": 2})
    sizes, prompts = {"context": 512, "batch": 512, "micro_batch": 16}, [tokens_for(320), tokens_for(40, seed=1)]
    with pymoe.Model(path, None, device, **sizes) as resident:
        expected = [resident.logits(prompt) for prompt in prompts]
    with pymoe.Model(path, pymoe.Stream(2 * (32 + 4 + spare), warm=False, ram="3M"), device, **sizes) as model:
        assert identical(model.logits(prompts[0]), expected[0])
        stats = model.stats
        assert identical(model.logits(prompts[1]), expected[1])
    assert_streamed(stats, device)
    assert stats.one_pass_tokens == 320 and stats.passed_through > 0
    live = 2 * TINY["layers"] * 320 * 2 * TINY["embd"] * 4
    assert live * stays <= stats.shelved_bytes and (stats.shelved_bytes > 0) == (stays > 0)
    assert stats.shelved_bytes + stats.carried_bytes > live and (stats.shelved_bytes >= live) == (stays == 1)


def test_both_copies_of_the_streams_count_as_live(hybrid, caplog):
    with pymoe.Model(hybrid, pymoe.Stream("50%"), "cpu", context=4096, batch=4096, micro_batch=256) as model:
        next(model.generate(tokens_for(4090), 1), None)
    assert model.stats.one_pass_tokens >= 4090 and "further pass" not in caplog.text


def test_too_few_slots_fall_back_with_one_line(tiny, caplog):
    with pymoe.Model(tiny, device="cpu", **SIZES) as resident:
        expected = resident.logits(PROMPT)
    with pymoe.Model(tiny, pymoe.Stream(TINY["experts"] - 1), "cpu", **SIZES) as model:
        assert identical(model.logits(PROMPT), expected) and identical(model.logits(PROMPT), expected)
    assert model.stats.one_pass_tokens == 0
    assert caplog.text.count("for every micro-batch: the slots cannot hold") == 1


@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        (["--backend-sampling"], {}, "a backend sampler"),
        ([], {"ONEBIT_MOE_MAX_BATCH": "16"}, "--ubatch-size is no more than"),
        ([], {"ONEBIT_MOE_TRACE": "routes.bin"}, "ONEBIT_MOE_TRACE"),
    ],
    ids=["sampler", "small", "trace"],
)
def test_every_other_fall_back_has_its_line(tiny, tmp_path, monkeypatch, flags, variables, reason):
    monkeypatch.chdir(tmp_path)
    with Server([*light_flags(tiny), "-ub", 16, *flags], {"ONEBIT_MOE_SLOTS": "50%"} | variables) as server:
        for seed in range(2):
            server.complete(tokens_for(60, seed=seed), 1)
        assert server.counters()["one_pass_tokens"] == 0
        assert server.log().count(f"for every micro-batch: {reason}") == 1


def test_a_prompt_that_uses_few_experts_reads_few(tmp_path):
    path, geometry = tmp_path / "wide.gguf", TINY | {"layers": 8, "experts": 64, "used": 2}
    synthetic.write(path, geometry)
    stream = pymoe.Stream("25%", warm=False, prefetch=0)
    with pymoe.Model(path, stream, "cpu", context=512, batch=512, micro_batch=32) as model:
        model.logits([300, 301] * 256)
    assert model.stats.one_pass_tokens == 512
    assert 0 < model.stats.bytes_read < 0.25 * lookup.inspect(path).expert_bytes


def test_two_vulkan_devices_take_one_pass(tmp_path):
    """The context is long enough for a mask to be kept as bands."""
    synthetic.write(path := tmp_path / "m.gguf", TINY | {"layers": 8})
    flags = [*light_flags(path), "-dev", "Vulkan0,Vulkan1", "-ts", "4,5", "-b", 512, "-ub", 32]
    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "75%", "ONEBIT_MOE_WARM": "0"}):
        with Server(flags, variables | {"GGML_VK_VISIBLE_DEVICES": "0,0"}) as server:
            replies.append(ask(server, tokens_for(300), 2))
            counters, log = server.counters(), server.log()
    assert replies[0] == replies[1]
    assert counters["one_pass_tokens"] == 300 and counters["evictions"] > 0
    assert "Vulkan0" in log and "Vulkan1" in log


@pytest.mark.parametrize("name", ["gpt-oss", "jamba", "qwen35moe", "qwen4exp", "deepseek4", "deepseek41", "inkling2"])
def test_windows_that_reuse_cells_recurrent_state_and_an_edited_prompt(architectures, name):
    flags = [*server_flags(architectures / f"{name}-moe.gguf"), "-np", 1, "-b", 1024, "-ub", 64]
    flags += ["--override-kv", f"{name}.context_length=int:1024"]
    first = tokens_for(700, 100)
    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_ONE_PASS": "always"}):
        with Server(flags, variables) as server:
            prompts = (first, first[:660] + tokens_for(250, 100, seed=5))
            replies.append([server.complete(prompt, 4, n_probs=5)["completion_probabilities"] for prompt in prompts])
            counters = server.counters()
    assert replies[0] == replies[1]
    assert counters["one_pass_tokens"] > 700 and counters["evictions"] > 0


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("one_pass", ["1", "always"])
def test_experts_in_the_middle_of_an_update_of_state(architectures, device, one_pass):
    """The first of all cuts precedes the GPU's part. Without flash attention even a short mask is kept in bands."""
    flags = [*server_flags(architectures / "inkling2-moe.gguf", device), "-np", 1, "-ub", 16, "-fa", "off"]
    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_ONE_PASS": one_pass}):
        with Server([*flags, "--no-warmup"], variables) as server:
            replies.append(server.complete(tokens_for(52, 100), 1, n_probs=5)["completion_probabilities"])
            counters = server.counters()
    assert replies[0] == replies[1]
    assert counters["one_pass_tokens"] >= 48 and counters["evictions"] > 0


@pytest.mark.parametrize("kind", ["lora", "mtp"])
def test_with_an_adapter_or_a_draft_head(tiny, architectures, tmp_path, kind):
    extra, prompt = tmp_path / "extra.gguf", tokens_for(90, 100)
    if kind == "lora":
        write_lora(extra)
        flags = [*server_flags(tiny), "--lora", extra]
    else:
        add_mtp_head(architectures / "qwen35moe-moe.gguf", extra)
        flags = [*server_flags(extra), "--spec-type", "draft-mtp", "--spec-draft-p-min", 0]

    def ask(server):
        reply = server.complete(prompt, 6, n_probs=3)
        return reply["completion_probabilities"], reply["timings"].get("draft_n_accepted")

    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "75%", "ONEBIT_MOE_ONE_PASS": "always"}):
        with Server([*flags, "-np", 1, "-ub", 16], variables | ALWAYS_DRAFTS) as server:
            replies.append(ask(server))
            counters = server.counters()
    assert replies[0] == replies[1]
    assert counters["one_pass_tokens"] > 0 and counters["evictions"] > 0


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_an_image_takes_one_pass(request, tmp_path, model):
    """The text around it is shorter than a micro-batch."""
    flags = [*light_flags(request.getfixturevalue(model)), "-ub", 16]
    flags += projector_flags(write_projector(tmp_path / "projector.gguf"))
    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "50%"}):
        with Server(flags, variables) as server:
            prompts = [with_image(server, letters(4), image(seed), letters(4)) for seed in range(2)]
            replies.append([ask(server, prompt, cache_prompt=False) for prompt in prompts])
            counters = server.counters()
    assert replies[0] == replies[1] and replies[0][0] != replies[0][1]
    assert counters["one_pass_tokens"] >= 2 * IMAGE_TOKENS and counters["evictions"] > 0


def test_embeddings(tiny):
    vectors = []
    for stream in (None, pymoe.Stream("50%")):
        with pymoe.Model(tiny, stream, "cpu", **SIZES) as model:
            lib.llama_set_embeddings(model._context, True)
            model.logits(PROMPT)
            rows = lib.llama_get_embeddings(model._context)
            vectors.append(np.ctypeslib.as_array(rows, (len(PROMPT), TINY["embd"])).copy())
    assert identical(*vectors) and vectors[0].std(axis=1).all()
    assert model.stats.one_pass_tokens == len(PROMPT) and model.stats.evictions > 0


def test_a_read_error_leaves_the_context_usable(architectures, fault_shim, tmp_path):
    faults, prompt = Faults(fault_shim, tmp_path), tokens_for(100, 100)
    flags = [*server_flags(architectures / "jamba-moe.gguf"), "-np", 1, "-ub", 16]
    with Server(flags, {}) as server:
        expected = server.complete(prompt, 4, n_probs=5)["completion_probabilities"]
    with Server(flags, faults.variables | {"ONEBIT_MOE_SLOTS": "75%", "ONEBIT_MOE_ONE_PASS": "always"}) as server:
        faults.set("eio")
        with pytest.raises(StatusError) as failure:
            server.complete(prompt, 4)
        assert "Input/output error" in failure.value.said
        faults.set("none")
        assert server.complete(prompt, 4, n_probs=5)["completion_probabilities"] == expected


def test_progress_shows_and_sigterm_ends_a_long_prompt(deep, tmp_path):
    """At this pace the prompt would take over twenty seconds."""
    flags = [*server_flags(deep), "-np", 1, "-ub", 16]
    with Server(flags, {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_PACE": "0.001"}) as server, ThreadPoolExecutor() as pool:
        before = server.counters()["prompt_tokens"]
        request = pool.submit(server.complete, tokens_for(500), 1)
        wait_until(lambda: server.counters()["prompt_tokens"] > before, 30)
        assert server.counters()["prompt_tokens"] < 400
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert request.exception() is not None
    assert list(tmp_path.glob("cache/pymoe/hot/*.txt"))
