"""One layer's expert block on a ggml device: up and gate, the activation, then down."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from pymoe.errors import Error
from pymoe.native import libllama
from pymoe.native.facts import Facts, SizeClass
from pymoe.native.libllama import lib

MOST_BYTES = 512 << 20  # well past any CPU's or GPU's cache


def set_threads(device: Any, backend: Any, threads: int) -> None:
    if address := lib.ggml_backend_reg_get_proc_address(
        lib.ggml_backend_dev_backend_reg(device), b"ggml_backend_set_n_threads"
    ):
        ctypes.cast(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int))(backend, threads)


class Bench:
    """A backend with a few tensors, to time something on."""

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.cleanup = device, ExitStack()
        self.backend = lib.ggml_backend_dev_init(libllama.devices()[device], None)
        self.cleanup.callback(lib.ggml_backend_free, self.backend)
        set_threads(libllama.devices()[device], self.backend, threads)
        self.context = lib.ggml_init(
            lib.ggml_init_params(64 * lib.ggml_tensor_overhead() + lib.ggml_graph_overhead(), None, True)
        )
        self.cleanup.callback(lib.ggml_free, self.context)

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def tensor(self, kind: int, *shape: int) -> Any:
        return lib.ggml_new_tensor_4d(self.context, kind, *(*shape, 1, 1, 1)[:4])

    def allocate(self) -> None:
        """All the tensors so far, as zeros."""
        buffer = lib.ggml_backend_alloc_ctx_tensors(self.context, self.backend)
        if not buffer:
            raise Error(f"{self.device} has no room for one layer's experts")
        self.cleanup.callback(lib.ggml_backend_buffer_free, buffer)
        lib.ggml_backend_buffer_clear(buffer, 0)

    @staticmethod
    def set(tensor: Any, values: np.ndarray) -> None:
        lib.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)

    @staticmethod
    def time(run: Callable[[], object], seconds: float, prepare: Callable[[], object] = lambda: None) -> float:
        """The median."""
        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < seconds:  # the first run compiles kernels
            prepare()
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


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


def time_experts(
    kind: SizeClass,
    experts: int,
    top_k: int,
    tokens: int,
    device: str,
    threads: int,
    seconds: float,
    shards: Sequence[str] = (),
) -> float:
    """Seconds, over fresh random routes. Without `shards` the weights are blank."""
    random = np.random.default_rng(0)
    with Bench(device, threads) as bench:
        weights = [bench.tensor(part.type_id, part.columns, part.rows, experts) for part in kind.parts]
        inputs = bench.tensor(lib.GGML_TYPE_F32, kind.parts[0].columns, 1, tokens)
        ids = bench.tensor(lib.GGML_TYPE_I32, top_k, tokens)
        graph = build_block(bench.context, weights, inputs, ids)
        bench.allocate()
        bench.set(inputs, random.standard_normal((tokens, kind.parts[0].columns), np.float32))
        for tensor, part in zip(weights, kind.parts, strict=True) if shards else ():
            with open(shards[part.shard], "rb") as file:
                file.seek(part.offset)
                bench.set(tensor, np.frombuffer(file.read(part.bytes * experts), np.uint8))

        def route() -> None:
            bench.set(ids, np.ascontiguousarray(random.random((tokens, experts)).argsort()[:, :top_k], np.int32))

        return bench.time(lambda: lib.ggml_backend_graph_compute(bench.backend, graph), seconds, route)


def time_block(facts: Facts, device: str, threads: int) -> dict[str, Any]:
    """For one token, with the model's own weights."""
    size_class, top_k = max(facts.size_classes, key=lambda each: len(each.layers)), facts.top_k
    experts = max(top_k, min(facts.experts, MOST_BYTES // size_class.expert_bytes))
    median = time_experts(size_class, experts, top_k, 1, device, threads, seconds=0.5, shards=facts.shards)
    return {"device": device, "ms": median * 1000, "bytes_per_s": top_k * size_class.expert_bytes / median}
