"""A vision projector with random weights, and images for it."""

import base64
import json

import gguf
import numpy as np

from support import TINY

SIDE, PATCH, WIDTH = 32, 4, 64
IMAGE_TOKENS = (SIDE // PATCH) ** 2


def write_projector(path, embd=TINY["embd"], seed=0):
    """Janus's, whose image tokens attend causally and so may span micro-batches. `embd` is the text model's."""
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed)
    writer.add_string("clip.projector_type", "janus_pro")
    writer.add_bool("clip.has_vision_encoder", True)
    for key, value in {
        "image_size": SIDE,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": 2 * WIDTH,
        "projection_dim": embd,
        "block_count": 1,
        "attention.head_count": 1,
    }.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {
        "v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH),
        "v.position_embd.weight": (IMAGE_TOKENS, WIDTH),
        **{f"v.blk.0.attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")},
        **{f"v.blk.0.ln{i}.{name}": (WIDTH,) for i in (1, 2) for name in ("weight", "bias")},
        "v.blk.0.ffn_up.weight": (2 * WIDTH, WIDTH),
        "v.blk.0.ffn_down.weight": (WIDTH, 2 * WIDTH),
        "mm.0.weight": (WIDTH, WIDTH),
        "mm.0.bias": (WIDTH,),
        "mm.1.weight": (embd, WIDTH),
        "mm.1.bias": (embd,),
    }
    for name, shape in shapes.items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def projector_flags(path):
    return ["--mmproj", path, "--no-mmproj-offload"]


def image(seed=0):
    """Noise, as a PPM file in base64."""
    pixels = np.random.default_rng(seed).bytes(3 * SIDE * SIDE)
    return base64.b64encode(f"P6\n{SIDE} {SIDE}\n255\n".encode() + pixels).decode()


def with_image(server, before, picture, after):
    """A prompt for /completion."""
    marker = json.loads(server.get("/props"))["media_marker"]
    return {"prompt_string": before + marker + after, "multimodal_data": [picture]}
