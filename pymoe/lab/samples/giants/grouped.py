"""minimax-m2 and gpt-oss: grouped-query attention, and no shared expert."""

from collections.abc import Iterator

from pymoe.lab.samples.giants.cut import Cut
from pymoe.lab.samples.synthetic import Tensor


class Grouped(Cut):
    def attention_shapes(self) -> dict[str, tuple[int, int]]:
        queries, keys = (self.g[n] * self.facts["attention.key_length"] for n in ("heads", "kv_heads"))
        return {
            "attn_q": (queries, self.embd),
            "attn_k": (keys, self.embd),
            "attn_v": (keys, self.embd),
            "attn_output": (self.embd, queries),
        }

    def layer(self, layer: int, blk: str) -> Iterator[Tensor]:
        yield self.norm(blk + "attn", self.embd)
        yield from (self.quantized(blk + name, *shape) for name, shape in self.attention_shapes().items())
        yield from self.experts(layer, blk)


class MiniMax(Grouped):
    def layer(self, layer: int, blk: str) -> Iterator[Tensor]:
        yield from (self.norm(blk + name, self.attention_shapes()[name][0]) for name in ("attn_q", "attn_k"))
        yield self.norm(blk + "ffn", self.embd)
        yield self.routing_bias(blk + "exp_probs_b")
        yield from super().layer(layer, blk)


class GptOss(Grouped):
    """Every matrix has a bias. llama.cpp gives every other layer the window."""

    def layer(self, layer: int, blk: str) -> Iterator[Tensor]:
        yield self.norm(blk + "post_attention", self.embd)
        yield self.normal(blk + "attn_sinks", self.heads)
        yield from (self.bias(blk + name, rows) for name, (rows, _) in self.attention_shapes().items())
        yield self.routing_bias(blk + "ffn_gate_inp")
        for part, rows in (("gate", self.ff), ("up", self.ff), ("down", self.embd)):
            yield self.bias(f"{blk}ffn_{part}_exps", self.g["experts"], rows)
        yield from super().layer(layer, blk)
