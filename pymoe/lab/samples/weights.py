"""Declares a synthetic model's tensors. None is made until it is written."""

from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType as Type

from pymoe.lab.samples import synthetic
from pymoe.lab.samples.synthetic import Tensor


class Weights:
    """A name is without its `.weight`, except for `filled`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def quantized(self, name: str, *shape: int, kind: Type = Type.Q4_K) -> Tensor:
        return f"{name}.weight", shape, kind, lambda: synthetic.random_blocks(self.rng, shape, kind)

    def normal(self, name: str, *shape: int) -> Tensor:
        return f"{name}.weight", shape, Type.F32, lambda: self.rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5

    def filled(self, name: str, count: int, value: float = 1) -> Tensor:
        return name, (count,), Type.F32, lambda: np.full(count, value, np.float32)

    def norm(self, name: str, count: int) -> Tensor:
        return self.filled(f"{name}_norm.weight", count)

    def feed_forward(
        self, blk: str, suffix: str, ff: int, embd: int, *experts: int, kind: Type = Type.Q4_K
    ) -> Iterator[Tensor]:
        yield from (self.quantized(f"{blk}ffn_{n}{suffix}", *experts, ff, embd, kind=kind) for n in ("gate", "up"))
        yield self.quantized(f"{blk}ffn_down{suffix}", *experts, embd, ff, kind=kind)
