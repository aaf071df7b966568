"""The giants' figures, which are those of the config.json in each `source`, a repository on Hugging Face.

They were read from public copies of those files, and from listings of the headers of GGUFs made from them.
"""

from dataclasses import dataclass

from pymoe.lab.samples.giants import mixes
from pymoe.lab.samples.synthetic import Keys

SIGMOID, SQRT_SOFTPLUS = 2, 4  # llama.cpp's numbers for the gating functions


@dataclass(frozen=True)
class Giant:
    source: str
    architecture: str
    mix: mixes.Mix
    sizes: dict[str, int]  # what flags can change. `layers` are those with experts
    keys: Keys  # the rest, as a GGUF names it


def yarn(factor: float, original_context: int) -> Keys:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context,
    }


def shared_and_scaled(gating: int, scale: float) -> Keys:
    """One shared expert, and routed ones whose weights add up to `scale`."""
    return {
        "expert_shared_count": 1,
        "expert_gating_func": gating,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


def indexer(heads: int, top_k: int) -> Keys:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": top_k,
    }


def head(width: int, rotated: int, base: float) -> Keys:
    return {
        "attention.key_length": width,
        "attention.value_length": width,
        "rope.dimension_count": rotated,
        "rope.freq_base": base,
    }


ONE_GROUP = {"expert_group_count": 1, "expert_group_used_count": 1}

GIANTS = {
    "qwen3.8-flash-next": Giant(
        "Qwen/Qwen3.8-Flash-Next",  # by Alibaba's Qwen team. `hybrid` has the figures that its own models share
        "qwen4exp",
        mixes.flash_next_q4_k_xl,
        dict(layers=48, embd=2560, ff=640, experts=512, used=10, heads=24, kv_heads=2, vocab=248320, context=262144),
        {
            **head(256, rotated=64, base=1e7),
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.group_count": 16,
            "ssm.time_step_rank": 48,
            "hyper_connection.low_rank": 320,
            "ple.layers": [1],
        },
    ),
    "deepseek-v4-flash": Giant(
        "deepseek-ai/DeepSeek-V4-Flash",  # by DeepSeek
        "deepseek4",
        mixes.mxfp4_moe,
        dict(layers=43, embd=4096, ff=2048, experts=256, used=6, heads=64, kv_heads=1, vocab=129280, context=1048576),
        {
            **head(512, rotated=64, base=1e4),
            **yarn(16.0, 65536),
            **indexer(heads=64, top_k=512),
            **shared_and_scaled(SQRT_SOFTPLUS, 1.5),
            "hash_layer_count": 3,
            "swiglu_clamp_exp": 10.0,
            "attention.q_lora_rank": 1024,
            "attention.output_group_count": 8,
            "attention.output_lora_rank": 1024,
            "attention.sliding_window": 128,
            "attention.compress_ratios": [0, 0, *[4, 128] * 20, 4],
            "attention.compress_rope_freq_base": 160000.0,
            "hyper_connection.count": 4,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
        },
    ),
    "glm-5": Giant(
        "zai-org/GLM-5",  # by Z.ai
        "glm-dsa",
        mixes.q4_k_xl,  # inferred from the file of GLM-5.2, which has the same shapes
        dict(layers=75, embd=6144, ff=2048, experts=256, used=8, heads=64, kv_heads=1, vocab=154880, context=202752),
        {
            **indexer(heads=32, top_k=2048),
            **shared_and_scaled(SIGMOID, 2.5),
            **ONE_GROUP,
            "leading_dense_block_count": 3,
            "feed_forward_length": 12288,
            "attention.q_lora_rank": 2048,
            "attention.kv_lora_rank": 512,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": 64,
            "rope.freq_base": 1e6,
        },
    ),
    "kimi-k2": Giant(
        "moonshotai/Kimi-K2-Instruct",  # by Moonshot AI
        "deepseek2",
        mixes.q4_k_m,
        dict(layers=60, embd=7168, ff=2048, experts=384, used=8, heads=64, kv_heads=1, vocab=163840, context=131072),
        {
            **yarn(32.0, 4096),
            **shared_and_scaled(SIGMOID, 2.827),
            **ONE_GROUP,
            "leading_dense_block_count": 1,
            "feed_forward_length": 18432,
            "attention.q_lora_rank": 1536,
            "attention.kv_lora_rank": 512,
            "attention.key_length_mla": 192,
            "attention.value_length_mla": 128,
            "rope.dimension_count": 64,
            "rope.freq_base": 5e4,
            "rope.scaling.yarn_log_multiplier": 0.1,
        },
    ),
    "minimax-m2": Giant(
        "MiniMaxAI/MiniMax-M2",  # by MiniMax
        "minimax-m2",
        mixes.q4_k_m,
        dict(layers=62, embd=3072, ff=1536, experts=256, used=8, heads=48, kv_heads=8, vocab=200064, context=196608),
        {**head(128, rotated=64, base=5e6), "expert_gating_func": SIGMOID},
    ),
    "gpt-oss-120b": Giant(
        "openai/gpt-oss-120b",  # by OpenAI
        "gpt-oss",
        mixes.mxfp4_moe,
        dict(layers=36, embd=2880, ff=2880, experts=128, used=4, heads=64, kv_heads=8, vocab=201088, context=131072),
        {
            **head(64, rotated=64, base=150000.0),
            **yarn(32.0, 4096),
            "attention.sliding_window": 128,
            "attention.layer_norm_rms_epsilon": 1e-5,
        },
    ),
}
FLASH_NEXT_TABLE_BYTES = 320_001_536 * 90  # rows of 160 IQ4_NL weights
