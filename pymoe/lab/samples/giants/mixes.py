"""The quant mixes that the giants are run in, at about four bits a weight.

A mix gives a matrix's type from its name within its layer, the layer (None outside them) and the number of layers.
"""

from collections.abc import Callable

import gguf
from gguf import GGMLQuantizationType as Type

Mix = Callable[[str, int | None, int], Type]
# llama-quantize's choices for rows that are not whole blocks of 256.
FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
FLASH_NEXT_WIDE_DOWN, FLASH_NEXT_WIDE_UP = (2, 4, 30, 46, 47), (2,)  # layers


def type_of(mix: Mix, name: str, columns: int, layers: int) -> Type:
    if name.startswith("blk."):
        _, layer, part = name.split(".", 2)
        kind = mix(part, int(layer), layers)
    else:
        kind = mix(name, None, layers)
    return FALLBACKS[kind] if columns % gguf.GGML_QUANT_SIZES[kind][0] else kind


def q4_k_m(name: str, layer: int | None, layers: int) -> Type:
    """llama-quantize's: wider values and downs in the first and last eighth of the layers, and in a third between."""
    if layer is None:
        return Type.Q6_K if name == "output" else Type.Q4_K
    first = max(1, layers // 8)  # a short cut has one too
    wider = layer < first or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return Type.Q6_K if wider and (name == "attn_v" or name.startswith("ffn_down")) else Type.Q4_K


def mxfp4_moe(name: str, layer: int | None, layers: int) -> Type:
    """llama-quantize's, which keeps experts that were published in MXFP4 as they are."""
    return Type.MXFP4 if name.endswith("_exps") else Type.Q8_0


def q4_k_xl(name: str, layer: int | None, layers: int) -> Type:
    """Unsloth's UD-Q4_K_XL, without the few layers that it widens in each model."""
    if not name.endswith("_exps"):
        return Type.Q8_0
    return Type.Q5_K if name == "ffn_down_exps" else Type.Q4_K


def flash_next_q4_k_xl(name: str, layer: int | None, layers: int) -> Type:
    """With those of Qwen3.8-Flash-Next. llama-quantize leaves its indexer as it was published."""
    if name == "per_layer_token_embd":
        return Type.IQ4_NL
    if name.startswith("indexer."):
        return Type.BF16
    if name == "ffn_down_exps" and layer in FLASH_NEXT_WIDE_DOWN:
        return Type.Q8_0
    if name in ("ffn_gate_exps", "ffn_up_exps") and layer in FLASH_NEXT_WIDE_UP:
        return Type.Q5_K
    return q4_k_xl(name, layer, layers)
