"""What the tests add to a model."""

import gguf
import numpy as np

from support import TINY

TINY_EXPERTS = dict.fromkeys(("blk.0.ffn_up_exps", "blk.1.ffn_down_exps"), (256, 256))


def start_copy(source, path, changed=None):
    """A reader, and a writer with its metadata. With another number of blocks, the last one's values are repeated."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        value = (changed or {}).get(name, field.contents())
        if not name.startswith("GGUF.") and name != "general.architecture" and value not in ([], ""):
            per_layer = changed and isinstance(value, list) and len(value) == 2
            writer.add_key_value(name, [*value, value[-1]] if per_layer else value, field.types[0], field.types[-1])
    return reader, writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def drop_scales(source, path):
    """Upstream's writer gives every weight a scale, which keeps the fusions with biases away."""
    reader, writer = start_copy(source, path)
    for tensor in reader.tensors:
        if not tensor.name.endswith("scale"):
            writer.add_tensor(tensor.name, tensor.data)
    finish(writer)


def add_mtp_head(source, path, scales=True):
    """Appends a copy of the last block as a draft head; upstream's writer makes none."""
    reader, writer = start_copy(source, path, {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1})
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
        if tensor.name.startswith("blk.1.") and (scales or not tensor.name.endswith("scale")):
            writer.add_tensor(tensor.name.replace("blk.1.", "blk.2."), tensor.data)
    writer.add_tensor("blk.2.nextn.eh_proj.weight", np.eye(256, 512, dtype=np.float32))
    for norm in ("enorm", "hnorm"):
        writer.add_tensor(f"blk.2.nextn.{norm}.weight", np.ones(256, np.float32))
    finish(writer)


def write_lora(path, architecture="qwen3moe", experts=TINY["experts"], rank=32, shapes=TINY_EXPERTS):
    """`shapes` has the rows and columns of one expert, by tensor."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, (rows, columns) in shapes.items():
        writer.add_tensor(f"{name}.weight.lora_a", random.standard_normal((experts, rank, columns), np.float32) / 4)
        writer.add_tensor(f"{name}.weight.lora_b", random.standard_normal((experts, rows, rank), np.float32) / 4)
    finish(writer)
