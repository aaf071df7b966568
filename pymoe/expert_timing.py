"""One layer's expert block on a ggml device: up and gate, the activation, then down."""

import ctypes
import os
import statistics
import time
from contextlib import ExitStack
from typing import Any

import numpy as np

from pymoe import native
from pymoe.errors import Error
from pymoe.facts import Facts
from pymoe.native import lib

MOST_BYTES = 512 << 20  # well past any CPU's or GPU's cache


def set_threads(device: Any, backend: Any, threads: int) -> None:
    if address := lib.ggml_backend_reg_get_proc_address(
        lib.ggml_backend_dev_backend_reg(device), b"ggml_backend_set_n_threads"
    ):
        ctypes.cast(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int))(backend, threads)


def build_block(context: Any, weights: list[Any], inputs: Any, ids: Any) -> Any:
    *first, down = weights
    outputs = [lib.ggml_mul_mat_id(context, tensor, inputs, ids) for tensor in first]
    if len(outputs) == 2:
        hidden = lib.ggml_swiglu_split(context, *outputs)
    else:  # fused gate and up, or no gate
        hidden = (lib.ggml_swiglu if outputs[0].contents.ne[0] > down.contents.ne[0] else lib.ggml_relu)(
            context, outputs[0]
        )
    graph = lib.ggml_new_graph(context)
    lib.ggml_build_forward_expand(graph, lib.ggml_mul_mat_id(context, down, hidden, ids))
    return graph


def time_block(
    facts: Facts, device: str, threads: int, tokens: int = 1, real_weights: bool = True, seconds: float = 0.5
) -> dict[str, Any]:
    """The median over fresh random routes. Without `real_weights`, the file's tensor data is not touched."""
    size_class = max(facts.size_classes, key=lambda each: len(each.layers))
    top_k, random = facts.top_k, np.random.default_rng(0)
    # For a batch, fewer experts and tokens in proportion give each expert the rows that it would have had.
    experts = max(
        top_k, min(facts.experts, (MOST_BYTES if tokens == 1 else MOST_BYTES // 8) // size_class.expert_bytes)
    )
    tokens = max(1, tokens * experts // facts.experts)
    with ExitStack() as cleanup:
        backend = lib.ggml_backend_dev_init(native.devices()[device], None)
        cleanup.callback(lib.ggml_backend_free, backend)
        set_threads(native.devices()[device], backend, threads)
        context = lib.ggml_init(
            lib.ggml_init_params(64 * lib.ggml_tensor_overhead() + lib.ggml_graph_overhead(), None, True)
        )
        cleanup.callback(lib.ggml_free, context)
        weights = [lib.ggml_new_tensor_3d(context, p.type_id, p.columns, p.rows, experts) for p in size_class.parts]
        values = random.standard_normal((tokens, size_class.parts[0].columns), np.float32)
        inputs = lib.ggml_new_tensor_3d(context, lib.GGML_TYPE_F32, values.shape[1], 1, tokens)
        ids = lib.ggml_new_tensor_2d(context, lib.GGML_TYPE_I32, top_k, tokens)
        graph = build_block(context, weights, inputs, ids)
        buffer = lib.ggml_backend_alloc_ctx_tensors(context, backend)
        if not buffer:
            raise Error(f"{device} has no room for one layer's experts")
        cleanup.callback(lib.ggml_backend_buffer_free, buffer)
        lib.ggml_backend_buffer_clear(buffer, 0)
        lib.ggml_backend_tensor_set(inputs, values.ctypes.data, 0, values.nbytes)
        for tensor, part in zip(weights, size_class.parts, strict=True) if real_weights else ():
            with open(facts.shards[part.shard], "rb") as file:
                data = os.pread(file.fileno(), part.bytes * experts, part.offset)
            lib.ggml_backend_tensor_set(tensor, data, 0, len(data))

        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < seconds:  # the first run compiles kernels
            route = np.ascontiguousarray(random.random((tokens, experts)).argsort()[:, :top_k], np.int32)
            lib.ggml_backend_tensor_set(ids, route.ctypes.data, 0, route.nbytes)
            start = time.perf_counter()
            lib.ggml_backend_graph_compute(backend, graph)
            times.append(time.perf_counter() - start)
    median = statistics.median(times[1:])
    return {"device": device, "ms": median * 1000, "bytes_per_s": tokens * top_k * size_class.expert_bytes / median}
