"""Write a tiny MoE model that calls a tool when asked to, and answers once it has seen the result.

A call is due while its `ask` word occurs in the context more often than its `done` word, which only the tool's
result should hold. So the model answers only if the result reached it and its state from earlier turns is intact.

Each reply is a short chain of tokens. A token's embedding is one-hot, and the output head gives a large logit to
whatever may follow it. Where several may, the last layer's attention decides: it averages over the words above and
the reply's pieces so far, which counts them. The tokenizer never produces a piece, so old replies are not counted.
All other weights are random and faint: they move the logits, but never the choice.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np

THOUGHT = "Let me see."
ANSWER = "That is all."
EMBD, HEAD, FF, EXPERTS, USED, STATE = 128, 64, 32, 16, 2, 16
ANY, ALWAYS = 0, HEAD - 1  # features: a token without one of its own, and every token. Counts land above HEAD
NORMED = (EMBD / 2) ** 0.5  # a feature after an RMS norm, since an embedding has two
FAINT = 1e-4
BOS = "<|begin|>"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, str]
    done: str

    @property
    def ask(self) -> str:
        return f"ASK_{self.name}"


@dataclass(frozen=True)
class Family:
    architecture: str
    template: str  # in upstream's models/templates
    controls: tuple[str, ...]  # the last one ends an answer
    tags: tuple[str, ...] = ()  # special tokens that show as text

    def reply(self, call: Call | None) -> list[str]:
        if self.architecture == "gpt-oss":
            thought = ["<|channel|>", "analysis", "<|message|>", THOUGHT, "<|end|>", "<|start|>", "assistant"]
            if call is None:
                return [*thought, "<|channel|>", "final", "<|message|>", ANSWER, "<|return|>"]
            recipient = f"commentary to=functions.{call.name} json"
            return [*thought, "<|channel|>", recipient, "<|message|>", json.dumps(call.arguments), "<|call|>"]
        thought = [THOUGHT, "</think>", "\n\n"] if "</think>" in self.tags else []
        if call is None:
            return [*thought, ANSWER, "<|im_end|>"]
        body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in call.arguments.items())
        return [*thought, "<tool_call>", f"\n<function={call.name}>\n{body}</function>\n", "</tool_call>", "<|im_end|>"]


CHATML = ("<|im_start|>", "<|im_end|>")
TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
# Each in its real architecture: recurrent layers, plain attention and a sliding window.
FAMILIES = {
    "qwen3.5": Family("qwen35moe", "Qwen3.5-4B.jinja", CHATML, (*TOOL_TAGS, "<think>", "</think>")),
    "qwen3-coder": Family("qwen3moe", "Qwen3-Coder.jinja", CHATML, TOOL_TAGS),
    "gpt-oss": Family("gpt-oss", "openai-gpt-oss-120b.jinja", HARMONY),
}


class Script:
    """The replies as tokens, and the weights that follow from them."""

    def __init__(self, family: Family, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.replies = [family.reply(call) for call in (None, *calls)]
        self.controls = [BOS, *family.controls]
        self.words = [word for call in calls for word in (call.ask, call.done)]
        self.tags = [*family.tags, *self.words]
        self.said = list(dict.fromkeys(token for reply in self.replies for token in reply))
        self.pieces = [token for token in self.said if token not in self.controls + self.tags]
        self.feature = {token: 1 + i for i, token in enumerate([BOS, *self.words, *self.said])}
        if len(self.feature) >= ALWAYS:
            raise ValueError(f"{len(calls)} calls are more than the model has room for")

    def keys(self) -> np.ndarray:
        """Along the one dimension that RoPE all but leaves alone."""
        out = np.zeros((HEAD, EMBD))
        out[-1, ALWAYS] = -1
        out[-1, [self.feature[token] for token in (BOS, *self.words, *self.pieces)]] = 2
        return out

    def logit(self, token: str) -> np.ndarray:
        """Counts come divided by their sum, so they weigh against that of BOS, which is one."""
        row = np.zeros(EMBD)
        counts = row[HEAD:]
        steps = (step for reply in self.replies for step in pairwise(["", *reply]))
        row[[self.feature.get(before, ANY) for before, after in steps if after == token]] = 100
        if all(token in reply for reply in self.replies):
            counts[self.feature[BOS]] = 10
            counts[self.feature[token]] = -20  # not twice
        elif token in self.replies[0]:
            counts[self.feature[BOS]] = 1
        else:
            for call, reply in zip(self.calls, self.replies[1:], strict=True):
                counts[[self.feature[call.ask], self.feature[call.done]]] = (2, -2) if token in reply else 0
        return row * 200  # certain at any usual temperature


def read_vocabulary(path: Path) -> tuple[list[str], list[str]]:
    """The ordinary tokens and the merges of a real model."""
    fields = gguf.GGUFReader(path).fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type", "merges"))
    return [token for token, kind in zip(tokens, kinds, strict=True) if kind == gguf.TokenType.NORMAL], merges


def add_vocabulary(
    w: gguf.GGUFWriter, script: Script, last: str, real: tuple[list[str], list[str]] | None = None
) -> list[str]:
    """Bytes and pairs of letters, at two characters or so a token. Returns the tokens, the script's as plain text."""
    spelling = gguf.vocab.bytes_to_unicode()
    pairs = ["".join(pair) for pair in product(ascii_lowercase, repeat=2)]
    merges = [*map(tuple, pairs), *((spelling[ord(" ")], rest) for rest in (*pairs, *ascii_lowercase))]
    plain = [*spelling.values(), *map("".join, merges)]
    plain, rules = real or (plain, [" ".join(merge) for merge in merges])
    pieces = ["".join(spelling[byte] for byte in piece.encode()) for piece in script.pieces]
    if real and (taken := set(pieces).intersection(plain)):
        raise ValueError(f"that vocabulary produces {sorted(taken)}, which only a reply may hold")
    groups = {
        gguf.TokenType.NORMAL: plain + pieces,
        gguf.TokenType.CONTROL: script.controls,
        gguf.TokenType.USER_DEFINED: script.tags,
    }
    tokens = [token for group in groups.values() for token in group]
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("qwen2")
    w.add_token_list(tokens)
    w.add_token_types([kind for kind, group in groups.items() for _ in group])
    w.add_token_merges(rules)
    w.add_bos_token_id(tokens.index(BOS))
    w.add_eos_token_id(tokens.index(last))
    w.add_add_bos_token(True)
    return [*plain, *script.pieces, *script.controls, *script.tags]


def layer(architecture: str, counter: Script | None, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    def noise(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape) / shape[-1] ** 0.5

    hybrid, oss = architecture == "qwen35moe", architecture == "gpt-oss"
    yield "attn_norm.weight", np.ones(EMBD)
    yield "post_attention_norm.weight" if hybrid or oss else "ffn_norm.weight", np.ones(EMBD)
    if hybrid and not counter:
        yield "attn_qkv.weight", noise(3 * STATE, EMBD)
        yield "attn_gate.weight", noise(STATE, EMBD)
        yield "ssm_conv1d.weight", noise(3 * STATE, 4)
        yield from ((f"ssm_{name}.weight", noise(1, EMBD)) for name in ("alpha", "beta"))
        yield from {"ssm_dt.bias": np.zeros(1), "ssm_a": np.full(1, -0.01), "ssm_norm.weight": np.ones(STATE)}.items()
        yield "ssm_out.weight", noise(EMBD, STATE) * FAINT
    else:
        q, k, v, out = noise(HEAD, EMBD), noise(HEAD, EMBD), noise(HEAD, EMBD), noise(EMBD, HEAD) * FAINT
        if counter:
            q = np.outer(np.eye(HEAD)[-1], np.eye(EMBD)[ALWAYS]) * 2
            k, v, out = counter.keys() * 2, np.eye(HEAD, EMBD) / NORMED, np.eye(EMBD, HEAD, -HEAD)
        yield "attn_q.weight", np.vstack([q, 0 * q]) if hybrid else q  # the lower half gates the output
        yield from {"attn_k.weight": k, "attn_v.weight": v, "attn_output.weight": out}.items()
        if oss:
            yield from {"attn_sinks.weight": np.zeros(1), "attn_output.bias": np.zeros(EMBD)}.items()
        else:
            yield from ((f"attn_{name}_norm.weight", np.full(HEAD, 2 if counter else 1)) for name in "qk")
    for name, shape in {"gate": (FF, EMBD), "up": (FF, EMBD), "down": (EMBD, FF)}.items():
        scale = FAINT if name == "down" else 1
        yield f"ffn_{name}_exps.weight", noise(EXPERTS, *shape) * scale
        if oss:
            yield f"ffn_{name}_exps.bias", np.zeros((EXPERTS, shape[0]))
        if hybrid:
            yield f"ffn_{name}_shexp.weight", noise(*shape) * scale
    yield "ffn_gate_inp.weight", noise(EXPERTS, EMBD)
    if oss:
        yield "ffn_gate_inp.bias", np.zeros(EXPERTS)
    if hybrid:
        yield "ffn_gate_inp_shexp.weight", noise(EMBD)


def add_geometry(w: gguf.GGUFWriter) -> None:
    w.add_block_count(2)
    w.add_context_length(131072)
    w.add_embedding_length(EMBD)
    w.add_feed_forward_length(FF)
    w.add_expert_feed_forward_length(FF)
    w.add_expert_count(EXPERTS)
    w.add_expert_used_count(USED)
    w.add_head_count(1)
    w.add_head_count_kv(1)
    w.add_key_length(HEAD)
    w.add_value_length(HEAD)
    w.add_rope_freq_base(1e12)
    w.add_layer_norm_rms_eps(1e-9)
    if w.arch == "gpt-oss":
        w.add_sliding_window(128)
    if w.arch == "qwen35moe":
        w.add_rope_dimension_count(HEAD // 4)
        w.add_rope_dimension_sections([3, 3, 2, 0])
        w.add_full_attention_interval(2)
        w.add_ssm_conv_kernel(4)
        w.add_ssm_inner_size(STATE)
        w.add_ssm_state_size(STATE)
        w.add_ssm_time_step_rank(1)
        w.add_ssm_group_count(1)


def write(
    path: str | Path,
    family: Family,
    calls: Sequence[Call],
    templates: Path,
    vocabulary: tuple[list[str], list[str]] | None = None,
) -> None:
    """`templates` is the folder that holds the family's chat template. A real vocabulary gives prompts real lengths."""
    script, rng = Script(family, calls), np.random.default_rng(0)
    w = gguf.GGUFWriter(path, family.architecture)
    add_geometry(w)
    w.add_chat_template((templates / family.template).read_text(encoding="utf-8"))
    tokens = add_vocabulary(w, script, family.controls[-1], vocabulary)

    embedding = rng.standard_normal((len(tokens), EMBD)) * FAINT  # so that the state depends on every token
    embedding[:, ALWAYS] = 1
    embedding[range(len(tokens)), [script.feature.get(token, ANY) for token in tokens]] = 1
    head = np.zeros_like(embedding)
    for token in script.said:
        head[tokens.index(token)] = script.logit(token)
    tensors = {"token_embd.weight": embedding, "output_norm.weight": np.ones(EMBD), "output.weight": head}
    for i, counter in enumerate((None, script)):
        tensors |= {f"blk.{i}.{name}": data for name, data in layer(family.architecture, counter, rng)}
    for name, data in tensors.items():
        w.add_tensor(name, data.astype(np.float32))
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()
