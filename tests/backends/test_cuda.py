"""Every family of CUDA kernels, on every type that experts come in. It needs a card: see docs/dev/testing.md."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import HAS_CUDA, TINY, assert_streamed, call_json, server_flags, tokens_for
from support.adapters import drop_scales

import pymoe
from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.lab.quality import identical
from pymoe.lab.samples import synthetic
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.libllama import lib

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="there is no CUDA device")

SMALL_BLOCKS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
LARGE_BLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"]
LARGE_BLOCKS += ["IQ3_S", "IQ4_XS"]
TWINS = {*SMALL_BLOCKS, *LARGE_BLOCKS} - {"F32", "F16", "BF16", "Q4_1", "IQ1_S", "IQ1_M"}
SHAPES = {
    "stream-k": {"experts": 32, "embd": 512},  # too few of down's tiles to fill the card
    "whole-tiles": {"experts": 128, "ff": 512},  # and rows long enough for few-row MMQ
    "ragged": {"experts": 32, "ff": 288},  # rows that end inside a tile, and columns that the kernels read past
    "shared": {"shared": True},
}
CASES = [*product(SMALL_BLOCKS + LARGE_BLOCKS, ("stream-k", "whole-tiles")), *product(SMALL_BLOCKS, ["ragged"])]
CASES += product(("Q4_K", "Q8_0"), ["shared"])
FUSED = [("gpt-oss", "mxfp4"), ("gpt-oss", "f16"), ("qwen35moe", "q4_0"), ("qwen35moe", "nvfp4")]
# Tokens for each batch size. A graph is captured the second time that it runs, and replayed from the third.
LENGTHS = {1: 6, 2: 8, 5: 20, 6: 6, 7: 7, 8: 8, 13: 52, 24: 24, 37: 37, 100: 100, 512: 512}
IN_PASSES = {1: 2, 5: 5, 13: 13, 37: 37, 100: 100}


def random_experts(rng, shape, kind):
    """A few of upstream's own blocks, in random order: quantizing them all would take minutes."""
    values = rng.standard_normal((16, 256), np.float32) * np.float32(0.04)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    pool, weights = np.empty((values.size // block, size), np.uint8), np.ones(256, np.float32)
    floats = [np.ctypeslib.as_ctypes(array.ravel()) for array in (values, weights)]
    lib.ggml_quantize_chunk(kind, floats[0], pool.ctypes.data, 0, 16, 256, floats[1])
    run = max(1, 32 // block)
    pool = pool.reshape(-1, run * size)
    return pool[rng.integers(len(pool), size=np.prod(shape) // block // run)]


def shared_expert(rng, layer, kind, ff, embd):
    """As large as a routed one, so that one launch takes both."""
    yield f"blk.{layer}.ffn_gate_inp_shexp.weight", (embd,), Type.F32, lambda: np.full(embd, 0.01, np.float32)
    for part, shape in (("gate", (ff, embd)), ("up", (ff, embd)), ("down", (embd, ff))):
        yield f"blk.{layer}.ffn_{part}_shexp.weight", shape, kind, partial(random_experts, rng, shape, kind)


def write_model(path, kind, geometry):
    rng, geometry = np.random.default_rng(0), TINY | {"layers": 2} | geometry
    tensors = [
        (name, shape, kind, partial(random_experts, rng, shape, kind)) if len(shape) == 3 else (name, shape, own, make)
        for name, shape, own, make in synthetic.tensors(geometry, None, rng)
    ]
    writer = synthetic.start(path, "qwen2moe" if "shared" in geometry else "qwen3moe", geometry, None)
    if "shared" in geometry:
        writer.add_expert_shared_feed_forward_length(geometry["ff"])
        tensors = [tensor for tensor in tensors if not re.search("attn_[qk]_norm", tensor[0])]
        tensors += [t for layer in range(2) for t in shared_expert(rng, layer, kind, geometry["ff"], geometry["embd"])]
    synthetic.finish(writer, tensors)


def check(path, vocabulary=TINY["vocab"], lengths=LENGTHS):
    facts, tokens = lookup.inspect(path), tokens_for(512, vocabulary)

    def run(stream, lengths):
        with pymoe.Model(path, stream, "CUDA0", context=512) as model:
            return {batch: model.logits(tokens[:length], batch) for batch, length in lengths.items()}, model

    expected = run(None, lengths)[0]
    assert all(np.isfinite(logits).all() and logits.std() > 0 for logits in expected.values())
    few = {batch: length for batch, length in lengths.items() if batch <= 8}
    half, whole = f"{facts.expert_bytes // 2}B", f"{facts.expert_bytes}B"
    has_twin = {part["type"].upper() for each in facts["size_classes"] for part in each["parts"]} <= TWINS
    for slots, ram, cpu_share, sizes in (
        (len(facts["size_classes"]), None, None, IN_PASSES),
        ("30%", half, None, lengths),
        ("30%", half, 0, few),
        ("30%", whole, 1, few),
        ("60%", None, None, lengths),
        ("100%", None, None, lengths),
    ):
        found, model = run(pymoe.Stream(slots, ram=ram, cpu_share=cpu_share, warm=False), sizes)
        wrong = [batch for batch, logits in found.items() if not identical(logits, expected[batch][: len(logits)])]
        assert not wrong, f"with {slots} slots and a share of {cpu_share}"
        assert_streamed(model.stats, "CUDA0", evictions=slots != "100%")
        assert (model.stats.ram_hits > 0) == bool(ram)
        assert (model.stats.cpu_computed > 0) == (has_twin and bool(ram) and cpu_share != 0)


@pytest.mark.parametrize(("kind", "shape"), CASES)
def test_every_type_and_kernel(tmp_path, kind, shape):
    write_model(path := tmp_path / "model.gguf", Type[kind], SHAPES[shape])
    check(path)
    path.unlink()


def write_fused(architectures, path, name, kind):
    source = architectures / f"{name}-moe.gguf"
    if kind != "nvfp4":  # the one type whose scales are fused
        drop_scales(source, source := path.with_suffix(".plain"))
    command = [programs.path("llama-quantize"), "--tensor-type", f"ffn_.*_(exps|shexp)={kind}"]
    subprocess.run([*command, source, path, "Q8_0"], check=True, capture_output=True)


@pytest.mark.parametrize(("name", "kind"), FUSED)
def test_fusions_with_biases_and_scales(architectures, tmp_path, name, kind):
    write_fused(architectures, path := tmp_path / "model.gguf", name, kind)
    assert {part["type"] for part in lookup.inspect(path)["size_classes"][0]["parts"]} == {kind}
    check(path, 100, {batch: length for batch, length in LENGTHS.items() if batch <= 100})


def test_every_twin_has_this_card_s_bits():
    compared = libllama.call("compare_twin", "CUDA0")["cpu_twin"]
    assert {each["type"].upper() for each in compared} == TWINS | {"Q2_0"}
    assert not [each for each in compared if each["differing"] or each["tokens"] < 5]


def test_graphs_are_captured_and_replayed(tiny):
    variables = {"ONEBIT_MOE_SLOTS": "50%", "GGML_CUDA_GRAPH_DEBUG": "1"}
    with Server([*server_flags(tiny, "CUDA0"), "-v"], variables) as server:
        server.complete([300], 16)
        assert server.counters()["evictions"] > 0
    assert "warmup complete" in server.log() and len(re.findall(r"CUDA Graph id \d+ reused", server.log())) > 8


def test_a_stopped_server_goes_on_with_the_same_answer_and_an_idle_one_spins_no_core(tiny):
    with Server(server_flags(tiny, "CUDA0"), {}) as resident:
        expected = resident.complete([300], 200, n_probs=1)["completion_probabilities"]
    variables = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_RAM": "1G", "ONEBIT_MOE_CPU_SHARE": "1"}
    with Server(server_flags(tiny, "CUDA0"), variables) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, [300], 200, n_probs=1)
        while not answer.done():
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(0.1)
            server.process.send_signal(signal.SIGCONT)
            time.sleep(0.02)
        assert answer.result()["completion_probabilities"] == expected
        assert server.counters()["cpu_computed"] > 0

        def ticks():
            return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

        time.sleep(0.5)
        before = ticks()
        time.sleep(1)
        assert ticks() - before < 0.2 * os.sysconf("SC_CLK_TCK")


def test_cuda_is_the_default_and_its_card_counts_once(tiny):
    assert libllama.default_device() == "CUDA0"
    assert not set(libllama.backends_of_card("CUDA0")[1:]) & set(libllama.gpus())
    assert len(libllama.call("machine", None)["gpus"]) == len(libllama.gpus())
    assert call_json("verify", "-m", tiny, "--tokens", 8)["stats"]["device"].startswith("CUDA0")
