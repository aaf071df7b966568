"""What the giants' architectures have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from pymoe.errors import InputError
from pymoe.lab.samples import limits, synthetic
from pymoe.lab.samples.giants import blocks, mixes
from pymoe.lab.samples.giants.facts import Giant
from pymoe.lab.samples.synthetic import FIRST, Keys, Tensor
from pymoe.lab.samples.weights import Weights

BLOCK = 32  # weights, in the narrowest types
MOST_USED = 16  # llama.cpp's graph has room for so many in each architecture
SMALLEST_POOL = 4096  # blocks
EMBEDDING = 16000  # drowns what the layers add to a replayed step. Four streams of it still add up to an F16
BIAS = 0.01  # the usual size of a random one


class Cut(Weights, ABC):
    """A giant with some sizes changed, or none. Setting `routes` makes it replay them, as `synthetic` describes."""

    def __init__(self, giant: Giant, sizes: dict[str, int], table_bytes: int | None, seed: int) -> None:
        super().__init__(np.random.default_rng(seed))
        if unknown := sizes.keys() - giant.sizes.keys():
            raise InputError(f"a geometry has no {', '.join(sorted(unknown))}")
        self.giant, self.facts, self.table_bytes = giant, giant.keys, table_bytes
        self.g = g = giant.sizes | sizes
        self.embd, self.ff, self.heads = g["embd"], g["ff"], g["heads"]
        self.leading: int = self.facts.get("leading_dense_block_count", 0)
        self.layers = self.leading + g["layers"]
        self.routes: np.ndarray | None = None
        limits.check(
            g,
            *self.rules(),
            ("embd", self.embd % BLOCK == 0, f"a multiple of {BLOCK}"),
            ("ff", self.ff % BLOCK == 0, f"a multiple of {BLOCK}"),
            ("layers", g["layers"] <= giant.sizes["layers"], f"at most the model's {giant.sizes['layers']}"),
            ("used", g["used"] <= MOST_USED, f"at most {MOST_USED}"),
        )
        matrices = 3 * self.layers * (g["experts"] + 2)  # of one shape, at most
        self._pools = blocks.Pools(self.rng, max(SMALLEST_POOL, g["vocab"], matrices))

    def rules(self) -> Iterator[limits.Rule]:
        yield from ()

    def keys(self) -> Keys:
        return {"feed_forward_length": self.ff} | self.facts

    @abstractmethod
    def layer(self, layer: int, blk: str) -> Iterator[Tensor]: ...

    def tensors(self) -> Iterator[Tensor]:
        yield from self.vocabulary()
        yield self.norm("output", self.embd)
        for layer in range(self.layers):
            yield from self.layer(layer, f"blk.{layer}.")

    def quantized(self, name: str, *shape: int, kind: Type = Type.Q4_K) -> Tensor:
        """The mix overrules `kind`."""
        kind = mixes.type_of(self.giant.mix, name, shape[-1], self.layers)
        return f"{name}.weight", shape, kind, partial(self._pools.take, shape, kind)

    def bias(self, name: str, *shape: int) -> Tensor:
        return f"{name}.bias", shape, Type.F32, lambda: self.rng.standard_normal(shape, np.float32) * BIAS

    def routing_bias(self, name: str) -> Tensor:
        """Any but zeros would change a replay's routes."""
        experts = self.g["experts"]
        return self.bias(name, experts) if self.routes is None else self.filled(f"{name}.bias", experts, 0)

    def steps(self) -> np.ndarray:
        """Of the replay, by token."""
        assert self.routes is not None
        return (np.arange(self.g["vocab"]) - FIRST) % len(self.routes)

    def vocabulary(self) -> Iterator[Tensor]:
        embeddings, output = (self.quantized(name, self.g["vocab"], self.embd) for name in ("token_embd", "output"))
        if self.routes is None:
            yield from (embeddings, output)
            return
        before = np.full(self.g["vocab"], -1)
        before[FIRST:][: len(self.routes)] = np.roll(np.arange(len(self.routes)), 1)
        yield *embeddings[:3], partial(blocks.one_hot, self.steps(), self.embd, embeddings[2], EMBEDDING)
        yield *output[:3], partial(blocks.one_hot, before, self.embd, output[2], 1)

    def experts(self, layer: int, blk: str) -> Iterator[Tensor]:
        """The routed ones, and their router."""
        name, shape, kind, make = self.normal(blk + "ffn_gate_inp", self.g["experts"], self.embd)
        if self.routes is not None:
            make = partial(synthetic.replaying_router, self.g, self.routes[:, layer - self.leading])
        yield name, shape, kind, make
        yield from self.feed_forward(blk, "_exps", self.ff, self.embd, self.g["experts"])
