"""By hand: python ci/checks/check_table.py MODEL --memory SIZE

A cold prompt whose per-layer embedding table is larger than the memory left, against the same prompt with the
table loaded whole. Both stream their experts through the same slots. `pymoe sample synthetic --table SIZE`
writes such a model.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from pymoe import Stream, system
from pymoe.commands import number
from pymoe.doctor.storage import cached_bytes
from pymoe.lab.bench.model import leave_only
from pymoe.lab.bench.server import Server
from pymoe.lab.samples.hybrid import TABLE
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.terminal.display import size, spread, table

TARGET = 0.95


@dataclass(frozen=True)
class Run:
    tok_s: float
    table_bytes: int
    cached_bytes: int
    peak_bytes: int
    probabilities: object


def tensor_shapes(shards: list[Path]) -> tuple[int, int]:
    """The table's bytes, or 0, and the size of the vocabulary."""
    tensors = {tensor.name: tensor for shard in shards for tensor in gguf.GGUFReader(shard).tensors}
    return int(tensors[TABLE].n_bytes) if TABLE in tensors else 0, int(tensors["token_embd.weight"].shape[1])


def run(args: argparse.Namespace, shards: list[Path], prompt: list[int], resident: bool) -> Run:
    flags = ["-m", shards[0], "-c", args.prompt + 64, "-b", args.prompt, "-ub", args.micro_batch, "-t", args.threads]
    flags += ["-np", 1, "--cache-ram", 0, "-fit", "off", "--no-repack", "--metrics", "-dev", args.device]
    flags += ["--lazy-mode", "off" if resident else "on"]
    with (
        leave_only(None if resident else args.memory),
        Server(flags, Stream(args.slots, warm=False).variables()) as server,
    ):
        if args.device != "none":
            server.complete(prompt[:1] * len(prompt), 1)  # compiles the shaders, and reads few rows and experts
        for shard in shards:
            system.evict(shard)
        reply = server.complete(prompt, 1, n_probs=5, cache_prompt=False)
        return Run(
            reply["timings"]["prompt_per_second"],
            server.counters()["table_bytes"],
            sum(map(cached_bytes, shards)),
            server.proc("status", "VmHWM"),
            reply["completion_probabilities"],
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", type=libllama.parse_size, help="hold back all other RAM while the table is read")
    parser.add_argument("--slots", default="100%")
    parser.add_argument("--prompt", type=number(32), default=4096)
    parser.add_argument("--micro-batch", type=number(1), default=512)
    parser.add_argument("--rounds", type=number(1), default=5)
    parser.add_argument("--device", default="none", help="as llama-server's -dev")
    parser.add_argument("--threads", type=number(1), default=libllama.default_threads())
    args = parser.parse_args()
    shards = list(map(Path, lookup.inspect(args.model).shards))
    table_bytes, vocabulary = tensor_shapes(shards)
    if table_bytes <= (args.memory or 0):
        parser.error(f"the model's table takes {size(table_bytes)}, and must be larger than --memory")

    runs: dict[str, list[Run]] = {"read": [], "resident": []}
    for turn in range(args.rounds):
        prompt = np.random.default_rng(turn).integers(3, vocabulary, args.prompt).tolist()  # no n-gram recurs
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            runs[name].append(run(args, shards, prompt, name == "resident"))

    pairs = list(zip(runs["read"], runs["resident"], strict=True))
    ratios = [read.tok_s / resident.tok_s for read, resident in pairs]
    exact = all(read.probabilities == resident.probabilities for read, resident in pairs)
    was_read = all(read.table_bytes and not resident.table_bytes for read, resident in pairs)
    left = size(args.memory) if args.memory else "all memory"
    print(f"{args.prompt:,} tokens, a table of {size(table_bytes)}, {left} left; medians and ranges")
    uses = ("table_bytes", "cached_bytes", "peak_bytes")
    rows = [
        [name, spread([r.tok_s for r in each], ".1f"), *(size(max(getattr(r, use) for r in each)) for use in uses)]
        for name, each in runs.items()
    ]
    print(table(["table", "tok/s", "rows read", "page cache", "peak"], rows))
    print(f"read against resident: {spread(ratios, '.3f')}, target {TARGET}; {'exact' if exact else 'NOT EXACT'}")
    return 0 if exact and was_read and statistics.median(ratios) >= TARGET else 1


if __name__ == "__main__":
    raise SystemExit(main())
