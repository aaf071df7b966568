"""The synthetic models with the shapes of large public ones."""

import math
import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import STREAMED, assert_exact, call, call_json, light_flags, tokens_for

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import giants, routes, synthetic
from pymoe.lab.samples.giants import blocks
from pymoe.lab.samples.synthetic import FIRST
from pymoe.models import lookup
from pymoe.native.traces import Trace

GIB = 1 << 30
SMALL = dict(layers=4, embd=256, ff=256, experts=16, used=4, heads=8, vocab=600)
OWN = {"qwen3.8-flash-next": dict(ff=160, table_bytes=1 << 20), "gpt-oss-120b": dict(embd=288, ff=288)}
# Billions of weights, and GiB. GLM-5.2 has GLM-5's shapes, and its file has 6 GiB more in a draft head.
PUBLISHED = {
    "qwen3.8-flash-next": (176.9, 103.7),
    "deepseek-v4-flash": (284, None),
    "glm-5": (744, 429),
    "kimi-k2": (1030, 578),
    "minimax-m2": (228.69, None),
    "gpt-oss-120b": (116.8, 59.02),
}
each_giant = pytest.mark.parametrize("name", giants.GIANTS)


def write_small(folder, name, **changes):
    giants.write(path := folder / "model.gguf", name, **SMALL | OWN.get(name, {}) | changes)
    return path


def tensors_of(name, **sizes):
    """Without a file, whose vocabulary would take the gguf library seconds to read."""
    return {tensor[0]: tensor[1:3] for tensor in giants.cut_of(name, sizes).tensors()}


@each_giant
def test_a_cut_replays_its_routes(tmp_path, name):
    path, trace = write_small(tmp_path, name, routes="generated"), tmp_path / "trace.tsv"
    facts = lookup.inspect(path)
    steps = facts.replay_tokens
    assert (facts.architecture, facts.layers) == (giants.GIANTS[name].architecture, SMALL["layers"])
    walk = np.arange(steps - 20, steps + 10) % steps  # through the replay's end
    with Server(light_flags(path), STREAMED | {"ONEBIT_MOE_TRACE": str(trace)}) as server:
        reply = server.complete([FIRST + int(walk[0])], len(walk))
        server.stop()
    assert reply["tokens"] == (FIRST + (walk + 1) % steps).tolist()
    expected = routes.generate(steps, SMALL["layers"], SMALL["experts"], SMALL["used"])
    assert np.array_equal(Trace(trace).routes()[-len(walk) :], expected[walk])


@each_giant
def test_a_cut_is_exact_when_streamed(tmp_path, name):
    assert_exact(write_small(tmp_path, name), pymoe.Stream(slots="25%"), tokens=tokens_for(6), batches=(1, 6))


@each_giant
def test_experts_differ_and_a_wrong_one_shows(tmp_path, name):
    path = write_small(tmp_path, name)
    other = shutil.copy(path, tmp_path / "other.gguf")
    stacks = [tensor.data for tensor in gguf.GGUFReader(other, "r+").tensors if tensor.name.endswith("_exps.weight")]
    assert len({matrix.tobytes() for stack in stacks for matrix in stack}) == 3 * SMALL["layers"] * SMALL["experts"]
    stacks[0][:] = np.roll(stacks[0], 1, axis=0)
    del stacks  # a load refuses a file that is open for writing
    logits = []
    for each in (path, other):
        with pymoe.Model(each, device="CPU", context=256, threads=1) as model:
            logits.append(model.logits(tokens_for(4)))
    assert np.abs(logits[0] - logits[1]).mean() > 0.01 * logits[0].std()


@each_giant
def test_a_header_alone_has_the_published_size(tmp_path, name):
    path, (billions, gib) = tmp_path / "model.gguf", PUBLISHED[name]
    call_json("sample", "synthetic", path, "--geometry", name, "--header-only", "--routes", "generated")
    facts, sizes = lookup.inspect(path), giants.GIANTS[name].sizes
    assert sum(math.prod(shape) for shape, _ in tensors_of(name).values()) == pytest.approx(billions * 1e9, rel=0.005)
    assert facts.weight_bytes == giants.weight_bytes(name) == pytest.approx(path.stat().st_size, rel=1e-3)
    assert gib is None or facts.weight_bytes == pytest.approx(gib * GIB, rel=0.005)
    assert (facts.layers, facts.experts, facts.replay_tokens) == (sizes["layers"], sizes["experts"], sizes["embd"])
    assert path.stat().st_blocks * 512 < 32 << 20


@pytest.mark.parametrize("flags", [[], ["--table", "1M", "--mtp"], ["--geometry", "kimi-k2"]], ids=str)
def test_a_header_alone_is_the_whole_files(tmp_path, flags):
    sizes = [part for key, value in SMALL.items() for part in (f"--{key}", value)]
    for name, more in (("whole", []), ("header", ["--header-only"])):
        call_json("sample", "synthetic", tmp_path / name, "--routes", "generated", *sizes, *flags, *more)
    whole, header = ((tmp_path / name).read_bytes() for name in ("whole", "header"))
    start = gguf.GGUFReader(tmp_path / "whole").data_offset
    assert header == whole[:start] + bytes(len(whole) - start)


def test_a_header_alone_can_be_planned(tmp_path):
    giants.write(path := tmp_path / "model.gguf", "kimi-k2", header_only=True)
    assert call_json("plan", path)


@each_giant
def test_a_cut_of_six_has_every_kind_of_tensor(name):
    def kinds(tensors):
        return {(name.split(".", 2)[-1], *rest) for name, rest in tensors.items()}

    assert kinds(tensors_of(name, layers=6)) == kinds(tensors_of(name))


def test_a_cut_keeps_the_share_of_layers_that_route_by_the_token():
    tables = [sum("tid2eid" in name for name in tensors_of("deepseek-v4-flash", layers=n)) for n in (6, 20, 43)]
    assert tables == [1, 2, 3]


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K, Type.Q5_0, Type.Q8_0], ids=lambda kind: kind.name)
def test_one_hot_blocks_hold_nothing_else(kind):
    values = gguf.dequantize(blocks.one_hot_blocks(kind, 4000), kind)
    np.testing.assert_allclose(values, 4000 * np.eye(len(values)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", [*synthetic.BLOCK_SCALES, Type.MXFP4, Type.BF16], ids=lambda kind: kind.name)
def test_random_blocks_have_the_given_size(kind):
    data = synthetic.random_blocks(np.random.default_rng(0), (256, 256), kind, 0.01)
    values = gguf.dequantize(data.reshape(256, -1), kind)
    assert values.std() == pytest.approx(0.01, rel=0.25) and abs(values.mean()) < 0.001


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("kimi-k2 --mtp", "--mtp does not go with --geometry kimi-k2"),
        ("gpt-oss-120b --window 8", "--window does not go"),
        ("qwen3.8-flash-next --dense 1G", "--dense does not go"),
        ("glm-5 --table 1G", "--table does not go"),
        ("qwen3.8-flash-next --table 1K", "a table for a model 2560 wide"),
        ("qwen3.8-flash-next --layers 3", "--layers must be at least 4"),
        ("qwen3.8-flash-next --embd 288", "--embd must be a multiple of 256"),
        ("kimi-k2 --layers 61", "--layers must be at most the model's 60"),
        ("kimi-k2 --layers 26", "--layers must be neither 25 nor 26"),
        ("glm-5 --kv-heads 2", "--kv-heads must be 1"),
        ("deepseek-v4-flash --heads 4", "--heads must be a multiple of 8"),
        ("minimax-m2 --heads 4", "--kv-heads must be a divisor"),
        ("minimax-m2 --ff 100", "--ff must be a multiple of 32"),
        ("minimax-m2 --experts 4", "--used must be at most --experts"),
        ("gpt-oss-120b --used 17", "--used must be at most 16"),
        ("gpt-oss-120b --vocab 259", "--vocab must be above 259"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, flags, message):
    done = call("sample", "synthetic", tmp_path / "model.gguf", "--header-only", "--geometry", *flags.split())
    assert done.returncode == 2 and message in done.stderr and not list(tmp_path.glob("*.gguf*"))
