"""A device's rates as the planner takes them, on shapes like a large model's. Run it with a device and threads."""

import json
import sys
from typing import Any

import numpy as np

from pymoe.native import libllama
from pymoe.native.facts import Part, SizeClass
from pymoe.native.libllama import lib
from pymoe.planning.expert_timing import Bench, time_experts

WIDTH, HIDDEN, TOP_K = 2048, 768, 8
PART_BYTES = WIDTH * HIDDEN * 144 // 256  # in Q4_K
HEAD, HEADS, KV_HEADS = 128, 16, 2
BUS_BYTES = 128 << 20
SECONDS = 0.15


def block(device: str, threads: int, experts: int, tokens: int, top_k: int = TOP_K) -> float:
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    parts = [Part("", "q4_K", lib.GGML_TYPE_Q4_K, *shape, PART_BYTES, 0, 0) for shape in shapes]
    return time_experts(SizeClass([], 3 * PART_BYTES, parts), experts, top_k, tokens, device, threads, SECONDS)


def attention_rate(device: str, threads: int, tokens: int, context: int) -> float:
    with Bench(device, threads) as bench:
        query = bench.tensor(lib.GGML_TYPE_F32, HEAD, tokens, HEADS)
        keys, values = (bench.tensor(lib.GGML_TYPE_F16, HEAD, context, KV_HEADS) for _ in range(2))
        mask = bench.tensor(lib.GGML_TYPE_F16, context, tokens)
        result = lib.ggml_flash_attn_ext(bench.context, query, keys, values, mask, HEAD**-0.5, 0, 0)
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
        if not lib.ggml_backend_supports_op(bench.backend, result):
            return 0
        graph = lib.ggml_new_graph(bench.context)
        lib.ggml_build_forward_expand(graph, result)
        bench.allocate()
        random = np.random.default_rng(0)
        bench.set(query, random.standard_normal((HEADS, tokens, HEAD), np.float32))
        bench.set(keys, random.standard_normal((KV_HEADS, context, HEAD), np.float32).astype(np.float16))
        seconds = bench.time(lambda: lib.ggml_backend_graph_compute(bench.backend, graph), SECONDS)
    return 4 * HEAD * HEADS * tokens * context / seconds


def bus_rate(device: str) -> float:
    kind = lib.ggml_backend_dev_host_buffer_type(libllama.devices()[device])
    if not (pinned := kind and lib.ggml_backend_buft_alloc_buffer(kind, BUS_BYTES)):
        return 0
    with Bench(device, 1) as bench:
        bench.cleanup.callback(lib.ggml_backend_buffer_free, pinned)
        tensor = bench.tensor(lib.GGML_TYPE_F32, BUS_BYTES // 4)
        bench.allocate()

        def upload() -> None:
            lib.ggml_backend_tensor_set_async(
                bench.backend, tensor, lib.ggml_backend_buffer_get_base(pinned), 0, BUS_BYTES
            )
            lib.ggml_backend_synchronize(bench.backend)

        return BUS_BYTES / bench.time(upload, SECONDS)


def measure(device: str, threads: int) -> dict[str, Any]:
    on_cpu = device == "CPU"
    # A batch's time is a line in the rows that each expert gets. One token takes many, to outweigh a launch.
    experts, few, many = (16, 4, 32) if on_cpu else (128, 16, 128)
    one = min(block(device, threads, 128, 1, 32) for _ in range(3))  # another program can only slow it
    short, long = (block(device, threads, experts, rows * experts // TOP_K) for rows in (few, many))
    per_row = max(long - short, long / 4) / (many - few)
    rates = {
        "memory_rate": 32 * 3 * PART_BYTES / one,
        "compute_rate": experts * 6 * WIDTH * HIDDEN / per_row,
        "batch_rate": experts * 3 * PART_BYTES / max(short - few * per_row, short / 10),
        "attention_rate": attention_rate(device, threads, *((128, 2048) if on_cpu else (1024, 16384))),
        "bus_rate": 0 if on_cpu else bus_rate(device),
    }
    return {name: float(f"{rate:.3g}") for name, rate in rates.items() if rate}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
