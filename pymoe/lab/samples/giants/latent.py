"""deepseek2 and glm-dsa: latent attention, leading dense layers and a shared expert. glm-dsa adds an indexer."""

from collections.abc import Iterator

from pymoe.lab.samples.giants.cut import Cut
from pymoe.lab.samples.limits import Rule
from pymoe.lab.samples.synthetic import Keys, Tensor

LITE_LAYERS = 26, 27  # llama.cpp takes a deepseek2 with so many for DeepSeek-V2-Lite, whose attention differs


class Latent(Cut):
    @property
    def dense_ff(self) -> int:
        """So many experts wide as in the real model."""
        return self.facts["feed_forward_length"] // self.giant.sizes["ff"] * self.ff

    def rules(self) -> Iterator[Rule]:
        yield "kv_heads", self.g["kv_heads"] == 1, "1 with latent attention"
        if self.giant.architecture == "deepseek2":
            lite = " nor ".join(str(layers - self.leading) for layers in LITE_LAYERS)
            yield "layers", self.layers not in LITE_LAYERS, f"neither {lite}, which llama.cpp takes for another model"

    def keys(self) -> Keys:
        latent = self.facts["attention.kv_lora_rank"]
        return super().keys() | {
            "block_count": self.layers,
            "feed_forward_length": self.dense_ff,
            "attention.key_length": latent + self.facts["rope.dimension_count"],
            "attention.value_length": latent,
        }

    def attention(self, blk: str) -> Iterator[Tensor]:
        query, latent = (self.facts[f"attention.{n}_lora_rank"] for n in ("q", "kv"))
        key, value = (self.facts[f"attention.{n}_length_mla"] for n in ("key", "value"))
        rotated = self.facts["rope.dimension_count"]
        yield self.quantized(blk + "attn_q_a", query, self.embd)
        yield self.norm(blk + "attn_q_a", query)
        yield self.quantized(blk + "attn_q_b", self.heads * key, query)
        yield self.quantized(blk + "attn_kv_a_mqa", latent + rotated, self.embd)
        yield self.norm(blk + "attn_kv_a", latent)
        yield self.quantized(blk + "attn_k_b", self.heads, latent, key - rotated)
        yield self.quantized(blk + "attn_v_b", self.heads, value, latent)
        yield self.quantized(blk + "attn_output", self.embd, self.heads * value)

    def indexer(self, blk: str) -> Iterator[Tensor]:
        heads, width = (self.facts[f"attention.indexer.{n}"] for n in ("head_count", "key_length"))
        yield self.quantized(blk + "indexer.attn_q_b", heads * width, self.facts["attention.q_lora_rank"])
        yield self.quantized(blk + "indexer.attn_k", width, self.embd)
        yield self.norm(blk + "indexer.k", width)
        yield self.bias(blk + "indexer.k_norm", width)
        yield self.normal(blk + "indexer.proj", heads, self.embd)

    def layer(self, layer: int, blk: str) -> Iterator[Tensor]:
        yield from (self.norm(blk + n, self.embd) for n in ("attn", "ffn"))
        yield from self.attention(blk)
        if self.giant.architecture == "glm-dsa":
            yield from self.indexer(blk)
        if layer < self.leading:
            yield from self.feed_forward(blk, "", self.dense_ff, self.embd)
        else:
            yield self.routing_bias(blk + "exp_probs_b")
            yield from self.experts(layer, blk)
            yield from self.feed_forward(blk, "_shexp", self.ff, self.embd)
