"""Streamed logits against resident ones, bit for bit, on the same device."""

import logging
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from support import (
    DEVICES,
    GPUS,
    PROMPT,
    TINY,
    assert_exact,
    assert_streamed,
    is_software,
    run_batches,
    tokens_for,
    wait_until,
)

import pymoe
from pymoe import programs, system
from pymoe.lab import quality, samples
from pymoe.lab.quality import identical
from pymoe.models import lookup

# Tokens for each batch size. Software Vulkan takes seconds for one token of the real model, and has a
# high cost for each pass.
LENGTHS = {1: 6, 4: 8, 8: 16, 9: 18, 512: 512}
FEW_PASSES = {1: 6, 4: 8, 8: 16, 9: 18, 512: 40}
SHORT = {1: 4, 4: 4, 8: 8, 9: 9}


def run(model, tokens, lengths):
    return {batch: model.logits(tokens[:length], batch) for batch, length in lengths}


@cache
def resident(path, device, lengths):
    with pymoe.Model(path, device=device, context=512) as model:
        tokens = model.tokenize(samples.text())
        return tokens, run(model, tokens, lengths)


def check(path, device, slots, lengths):
    tokens, expected = resident(path, device, tuple(lengths.items()))
    with pymoe.Model(path, pymoe.Stream(slots=slots), device, context=512) as model:
        for batch, logits in run(model, tokens, lengths.items()).items():
            scores = quality.compare(logits, expected[batch], tokens[: len(logits)])
            assert scores.exact, f"batches of {batch}"
            assert np.isfinite(logits).all() and scores.perplexity == scores.reference_perplexity
    assert_streamed(model.stats, device, evictions=slots != "100%")
    return scores


@pytest.mark.parametrize("slots", [2, TINY["used"], "25%", "60%", "100%"])
@pytest.mark.parametrize("device", DEVICES)
def test_synthetic_model(tiny, device, slots):
    check(tiny, device, slots, FEW_PASSES if device == "Vulkan0" and isinstance(slots, int) else LENGTHS)


@pytest.mark.parametrize("slots", [2, "10%", "25%", "75%", "100%"])
def test_real_model_on_cpu(granite, slots):
    assert check(granite, "CPU", slots, LENGTHS).perplexity < 10  # it is a working model, too


@pytest.mark.parametrize("device", GPUS)
def test_real_model_on_a_gpu(granite, device):
    """lavapipe would take an hour over every batch, so it gets those in the next test."""
    check(granite, device, "25%", {1: 3} if is_software(device) else LENGTHS)


def test_real_layers_on_vulkan_in_every_batch(granite, tmp_path):
    """Only the last rows of the longest, since the head is most of the work. They attend to all the others."""
    path, later = tmp_path / "two-layers.gguf", ",".join(map(str, range(2, 24)))
    command = [programs.path("llama-quantize"), "--prune-layers", later, granite, path, "COPY"]
    subprocess.run(command, check=True, capture_output=True)
    results = []
    for stream in (None, pymoe.Stream(slots="50%")):
        with pymoe.Model(path, stream, "Vulkan0", context=512) as model:
            tokens = model.tokenize(samples.text())
            rows = [model.logits(tokens[:batch], batch) for batch in (4, 8, 9)]
            results.append(np.concatenate([*rows, model.logits(tokens[:512], 512, skip=510)[510:]]))
    assert identical(*results) and np.isfinite(results[0]).all() and results[0].std(axis=1).all()
    assert_streamed(model.stats, "Vulkan0")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [4, 8, 32])
def test_several_sequences(tiny, device, batch):
    sequences = [tokens_for(8, seed=seed) for seed in range(4)]
    with (
        pymoe.Model(tiny, device=device, sequences=4) as a,
        pymoe.Model(tiny, pymoe.Stream(slots="40%"), device, sequences=4) as b,
    ):
        assert identical(b.parallel_logits(sequences, batch), a.parallel_logits(sequences, batch))
    assert_streamed(b.stats, device)
    assert b.stats.handovers == 32 // batch * TINY["layers"]  # one for all the sequences of a batch


MODES = [{"policy": name} for name in ("lru", "lfu", "slru", "g-lru", "g-lfu", "arc", "lru2", "w-tinylfu")]
MODES += [{"per_layer": True}, {"prefetch": 0}, {"overlap": False}, {"max_batch": 0}, {"max_batch": 64}]
MODES += [{"engine": "threads"}, {"io": 1, "chunk_kb": 1}, {"chunk_kb": 0}, {"staging": True}, {"subst": 0}]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_every_mode(tiny, device, mode, caplog):
    stats = assert_exact(tiny, pymoe.Stream(slots="40%", **mode), device, PROMPT[:10], (1, 10))
    usual = "overlapped" if system.WINDOWS else "uring"
    assert stats.engine == mode.get("engine", "threads" if "with threads instead" in caplog.text else usual)
    if mode.get("prefetch") == 0:
        assert stats.prefetched == stats.prefetch_hits == 0


@pytest.mark.parametrize("device", DEVICES)
def test_predicted_experts(tiny, device):
    with (
        pymoe.Model(tiny, device=device, context=256) as reference,
        pymoe.Model(tiny, pymoe.Stream(slots="40%", prefetch=3), device, context=256) as streamed,
    ):
        expected = run_batches(reference, PROMPT[:10], (1, 10))

        def decodes_with_a_hit():
            assert identical(run_batches(streamed, PROMPT[:10], (1, 10)), expected)
            return streamed.stats.prefetch_hits > 0

        # No token waits for the predictor's thread, so on busy cores a short run can end without it.
        wait_until(decodes_with_a_hit, 120)
    assert_streamed(streamed.stats, device, path=tiny)


@pytest.mark.parametrize(("slots", "repack"), [(2, True), ("25%", True), ("100%", None)])
def test_repacked_slots_equal_the_repacked_resident_model(granite, slots, repack, caplog):
    lengths = SHORT.items()
    tokens, plain = resident(granite, "CPU", tuple(lengths))
    with (
        caplog.at_level(logging.INFO, "pymoe"),
        pymoe.Model(granite, None, "CPU", context=512, repack=True) as reference,
        pymoe.Model(granite, pymoe.Stream(slots, repack=repack), "CPU", context=512, repack=True) as streamed,
    ):
        expected, logits = run(reference, tokens, lengths), run(streamed, tokens, lengths)
    assert ", repacked" in caplog.text and not identical(expected[1], plain[1])
    assert all(identical(logits[batch], expected[batch]) for batch in SHORT)
    assert_streamed(streamed.stats, "CPU", evictions=slots != "100%")


@pytest.mark.parametrize(("slots", "repack", "allowed"), [("50%", None, True), ("100%", 0, True), ("100%", 1, False)])
def test_slots_keep_the_files_layout(tiny, slots, repack, allowed, caplog):
    with caplog.at_level(logging.INFO, "pymoe"):
        pymoe.Model(tiny, pymoe.Stream(slots, repack=repack), "CPU", repack=allowed).close()
    assert "streaming with" in caplog.text and ", repacked" not in caplog.text


@pytest.mark.parametrize("staging", [False, True])
@pytest.mark.parametrize("device", GPUS)
def test_ram_tier(tiny, device, staging):
    tiered = assert_exact(tiny, pymoe.Stream(slots="25%", ram="3M", staging=staging, warm=False), device)
    plain = assert_exact(tiny, pymoe.Stream(slots="25%", warm=False), device)
    assert tiered.ram_hits > 0 and tiered.bytes_read < plain.bytes_read


@pytest.mark.parametrize("device", DEVICES)
def test_one_corrupt_expert_is_noticed(tiny, tmp_path, device):
    corrupt = shutil.copy(tiny, tmp_path)
    part = lookup.inspect(tiny)["size_classes"][0]["parts"][0]
    with open(corrupt, "r+b") as file:
        file.seek(part["offset"] + 3 * part["bytes"] + 16)  # past the first block's scales
        file.write(bytes(64))
    with pytest.raises(AssertionError):
        assert_exact(corrupt, pymoe.Stream(slots="50%"), device, PROMPT, (40,), reference=tiny)
    assert_exact(corrupt, pymoe.Stream(slots="50%"), device, PROMPT, (40,))


@pytest.mark.parametrize("slots", [2, "25%", "100%"])
def test_a_batch_reads_each_expert_at_most_once(tiny, slots):
    facts = lookup.inspect(tiny)
    with pymoe.Model(tiny, pymoe.Stream(slots=slots), "cpu") as model:
        assert model.stats.bytes_read == 0
        model.logits(tokens_for(512))
    padding = 3 * 4096 * facts["total_experts"]  # each part is read in whole blocks
    assert 0.8 * facts["expert_bytes"] < model.stats.bytes_read <= facts["expert_bytes"] + padding


@pytest.mark.parametrize(("device", "rule"), [("CPU", "next"), ("CPU", "light"), *((gpu, "next") for gpu in GPUS)])
def test_substitution_saves_reads_and_says_so(tiny, device, rule, caplog):
    runs = {}
    for ratio in (0, 0.3, 1):
        stream = pymoe.Stream(slots="50%", subst=ratio, subst_rule=rule, prefetch=0, warm=False)
        with pymoe.Model(tiny, stream, device) as model:
            runs[ratio] = model.logits(PROMPT[:24], 1), model.stats
    assert "not exact" in caplog.text
    assert runs[0.3][1].substituted > 0 and runs[0.3][1].misses < runs[0][1].misses
    assert runs[0.3][1].handovers == runs[0][1].handovers
    assert not identical(runs[0.3][0], runs[0][0])
    assert runs[1][1].substituted == 0  # no runner-up scores as high as a winner
    np.testing.assert_allclose(runs[1][0], runs[0][0], atol=0.2)  # a GPU rounds the unfused top-k differently
