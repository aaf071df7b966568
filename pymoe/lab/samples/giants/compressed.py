"""deepseek4: a window beside compressed attention, hyper-connections, and first layers that route by the token.

A cut keeps the share of the layers that route so, and of those with a window alone, rounded up. Otherwise they would
be half of a short one, whose routes would be much easier to foresee than the model's.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from pymoe.lab.samples.giants.cut import Cut
from pymoe.lab.samples.limits import Rule
from pymoe.lab.samples.synthetic import Keys, Tensor

INDEXED_RATIO = 4  # such a layer has an indexer, and its compressors' stretches overlap


class Compressed(Cut):
    def _kept(self, layers: int) -> int:
        return math.ceil(layers * self.layers / self.giant.sizes["layers"])

    @property
    def hashed(self) -> int:
        return self._kept(self.facts["hash_layer_count"])

    @property
    def ratios(self) -> list[int]:
        ratios = self.facts["attention.compress_ratios"]
        return ratios[ratios.count(0) - self._kept(ratios.count(0)) :][: self.layers]

    def rules(self) -> Iterator[Rule]:
        groups = self.facts["attention.output_group_count"]
        yield "layers", any(self.ratios), "at least 2"  # llama.cpp needs a compressed one
        yield "kv_heads", self.g["kv_heads"] == 1, "1 with compressed attention"
        yield "heads", self.heads % groups == 0, f"a multiple of {groups}"

    def keys(self) -> Keys:
        return super().keys() | {"hash_layer_count": self.hashed, "attention.compress_ratios": self.ratios}

    def mixer(self, name: str, rows: int, scales: int) -> Iterator[Tensor]:
        yield self.normal(f"{name}_fn", rows, self.facts["hyper_connection.count"] * self.embd)
        yield self.normal(f"{name}_base", rows)
        yield self.filled(f"{name}_scale.weight", scales)

    def compressor(self, name: str, width: int, ratio: int) -> Iterator[Tensor]:
        rows = 2 * width if ratio == INDEXED_RATIO else width
        yield from (self.quantized(f"{name}_compressor_{n}", rows, self.embd) for n in ("kv", "gate"))
        yield self.normal(f"{name}_compressor_ape", ratio, rows)
        yield self.norm(f"{name}_compressor", width)

    def attention(self, blk: str, ratio: int) -> Iterator[Tensor]:
        head, query = self.facts["attention.key_length"], self.facts["attention.q_lora_rank"]
        groups, rank = (self.facts[f"attention.output_{n}"] for n in ("group_count", "lora_rank"))
        yield self.normal(blk + "attn_sinks", self.heads)
        yield self.quantized(blk + "attn_q_a", query, self.embd)
        yield self.norm(blk + "attn_q_a", query)
        yield self.quantized(blk + "attn_q_b", self.heads * head, query)
        yield self.quantized(blk + "attn_kv", head, self.embd)
        yield self.norm(blk + "attn_kv_a", head)
        yield self.quantized(blk + "attn_output_a", groups * rank, self.heads * head // groups)
        yield self.quantized(blk + "attn_output_b", self.embd, groups * rank)
        if ratio:
            yield from self.compressor(blk + "attn", head, ratio)
        if ratio == INDEXED_RATIO:
            heads, width = (self.facts[f"attention.indexer.{n}"] for n in ("head_count", "key_length"))
            yield self.quantized(blk + "indexer.proj", heads, self.embd)
            yield self.quantized(blk + "indexer.attn_q_b", heads * width, query)
            yield from self.compressor(blk + "indexer", width, ratio)

    def experts_by_token(self, layer: int) -> np.ndarray:
        if self.routes is not None:
            return self.routes[self.steps(), layer].astype(np.int32)
        # Neighbours in a shuffled order, so that a token's experts differ.
        vocab, experts, used = (self.g[n] for n in ("vocab", "experts", "used"))
        places = self.rng.integers(experts, size=(vocab, 1)) + np.arange(used)
        return self.rng.permutation(experts).astype(np.int32)[places % experts]

    def layer(self, layer: int, blk: str) -> Iterator[Tensor]:
        streams = self.facts["hyper_connection.count"]
        for part in ("attn", "ffn"):
            yield self.norm(blk + part, self.embd)
            yield from self.mixer(f"{blk}hc_{part}", (2 + streams) * streams, scales=3)
        yield from self.attention(blk, self.ratios[layer])
        if layer < self.hashed:
            shape = self.g["vocab"], self.g["used"]
            yield blk + "ffn_gate_tid2eid.weight", shape, Type.I32, partial(self.experts_by_token, layer)
        else:
            yield self.routing_bias(blk + "exp_probs_b")
        yield from self.experts(layer, blk)
        yield from self.feed_forward(blk, "_shexp", self.ff, self.embd)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.mixer("output_hc", self.facts["hyper_connection.count"], scales=1)
        yield from super().tensors()
