"""The synthetic models in F32, so narrow that a conversation's state takes tens of KB.

Every expert is used, so no rounding can change a route: other batches give the same probabilities to about 1e-5.
"""

from functools import partial
from unittest import mock

import gguf
import numpy as np

from pymoe.lab.samples import hybrid, synthetic
from support import CHAT_FLAGS, adapters

GEOMETRY = dict(layers=4, embd=32, ff=128, experts=4, used=4, heads=2, kv_heads=1, vocab=300)
HEAD, WINDOW = 16, 32
PERIOD = 1021  # of the weights, so that they compress. It is prime, so that no two rows of a matrix are alike
ARCHITECTURES = {"plain": "qwen3moe", "windowed": "mellum", "hybrid": "qwen4exp"}
FLAGS = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", *CHAT_FLAGS, "-t", 1, "-dev", "none", "--no-repack"]


def finish(writer, plan, seed):
    """In place of synthetic.finish. It keeps the shapes, which are too narrow for quantized blocks."""
    rng = np.random.default_rng(seed)
    pool = rng.standard_normal(PERIOD).astype(np.float16).astype(np.float32)
    for name, shape, kind, make in plan:
        if len(shape) == 1 and kind == gguf.GGMLQuantizationType.F32:
            weights = make() * (2 if "attn_q_norm" in name else 1)  # sharper attention, so that a wrong cell shows
        else:
            scale = 1 if "token_embd" in name else 2.0 ** -round(np.log2(shape[-1]) / 2)
            weights = np.resize(np.roll(pool, rng.integers(PERIOD)), shape) * np.float32(scale)
        writer.add_tensor(name, weights)
    if sections := writer.kv_data[0].get("qwen4exp.rope.dimension_sections"):
        sections.value = [HEAD // 4, HEAD // 8, HEAD // 8, 0]
    adapters.finish(writer)
    writer.close()


def write(folder, seed=0):
    """As KIND.gguf, for each kind in ARCHITECTURES."""
    folder.mkdir(exist_ok=True)
    table = hybrid.Table(2, GEOMETRY["embd"] // 2, 1024, np.random.default_rng(0))
    with (
        mock.patch.multiple(synthetic, HEAD=HEAD, finish=partial(finish, seed=seed)),
        mock.patch.multiple(hybrid, HEAD=HEAD, table_of=lambda *_: table),
    ):
        synthetic.write(folder / "plain.gguf", GEOMETRY | {"layers": 2})
        synthetic.write(folder / "windowed.gguf", GEOMETRY, window=WINDOW)
        hybrid.write(folder / "hybrid.gguf", GEOMETRY, table_bytes=0)


def write_lora(path, kind):
    shapes = {"blk.0.ffn_up_exps": (GEOMETRY["ff"], GEOMETRY["embd"])}
    adapters.write_lora(path, ARCHITECTURES[kind], GEOMETRY["experts"], 4, shapes)
