"""Fetch IBM's Granite 3.1 1B-A400M and make a GGUF of it in the cache folder.

Upstream's converter needs torch, gigabytes of download for one model whose tensors only need
renaming, splitting and the rotary permutation.
"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from pymoe import programs
from pymoe.errors import Error
from pymoe.models.hub import client
from pymoe.system.files import drafting, require_room, writing
from pymoe.system.folders import cache_folder

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"


def read_bf16(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor's raw 16-bit words; numpy has no bfloat16 for the safetensors package to return."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            yield name, data[start + first : start + last].view("<u2").reshape(entry["shape"])


def renamed_tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, words in read_bf16(folder / "model.safetensors"):
        kind = name.split(".")[-2]
        if kind == "input_linear":
            for part, half in zip(("gate", "up"), np.split(words, 2, axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
        elif kind != "lm_head":  # tied to the embedding
            if kind in rotary_heads:
                words = words.reshape(rotary_heads[kind], 2, -1, words.shape[1]).swapaxes(1, 2).reshape(words.shape)
            yield str(names.get_name(name, try_suffixes=(".weight",))), words


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens, types = [""] * size, [gguf.TokenType.NORMAL] * size
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]], types[added["id"]] = added["content"], gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def convert(folder: Path, out: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(out, "granitemoe")
    writer.add_name("Granite 3.1 1B-A400M Instruct")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    add_vocabulary(writer, folder, config["vocab_size"])
    for name, words in renamed_tensors(folder, config):
        if words.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, (words.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(name, words, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fetch(quant: str = "Q4_K_M") -> Path:
    """The model's path, after downloading, converting and quantizing it if this is the first time."""
    target = cache_folder() / "models" / f"granite-moe-{quant}.gguf"
    if target.exists():
        return target
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    client.spare_the_proxy()
    with client.reaching(REPO):
        # The library would take a mirror's password from HF_ENDPOINT, and quote it in its warnings.
        endpoint, wanted = client.endpoint(), ["*.json", "*.txt", "model.safetensors"]
        headers = client.credentials(endpoint)
        folder = Path(snapshot_download(REPO, allow_patterns=wanted, endpoint=endpoint, headers=headers))
    with drafting(target) as narrow:
        wide = narrow.with_name("bf16.gguf")
        convert(folder, wide)
        done = subprocess.run(
            [programs.path("llama-quantize"), wide, narrow, quant],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            require_room(narrow.parent)
            raise Error(f"cannot quantize to {quant}: {done.stderr[-300:]}")
    return target
