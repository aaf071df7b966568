"""One model through each contender, with the same tokens, threads and memory."""

import mmap
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pymoe import native, samples
from pymoe.bench import drive
from pymoe.bench.server import Server
from pymoe.errors import InputError
from pymoe.samples.synthetic import FIRST
from pymoe.stream import Stream

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class Contender:
    flags: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    memory: int | None = None  # what is left for it; None is all


@dataclass(frozen=True)
class Workload:
    facts: dict[str, Any]
    device: str
    threads: int
    prompt: int
    decode: int


def contenders(
    work: Workload, slots: str, memory: int | None, map_memory: int | None, gpu_cache: int
) -> dict[str, Contender]:
    # A replaying model's routers are perfect predictors, so prefetch would flatter us.
    prefetch = 0 if work.facts["replay_tokens"] else None

    def streamed(memory: int | None, flag: str = "--no-repack", **settings: Any) -> Contender:
        return Contender(
            [flag, "--metrics"],
            replace(Stream(slots, warm=False, prefetch=prefetch), **settings).variables(),
            memory,
        )

    on_gpu = work.device != "CPU"
    mapped = ["--no-repack", "--load-mode", "mmap", *(["--cpu-moe", "--no-host"] if on_gpu else [])]
    found = {
        "pymoe": streamed(memory),
        "pymoe-no-prefetch": streamed(memory, prefetch=0),
        "pymoe-threads": streamed(memory, engine="threads"),
        "pymoe-full": streamed(None, slots="100%"),
        "pymoe-repack": streamed(memory, "--repack", repack=True),
        "prior-art": streamed(memory, policy="lru", overlap=False, engine="threads", prefetch=0),
        "resident": Contender(["--no-repack", "--load-mode", "dio"], HUGE_PAGES),
        "resident-repack": Contender(["--load-mode", "dio"], HUGE_PAGES),
        "mmap": Contender(mapped, {}, map_memory or memory),
    }
    if on_gpu:
        found["pymoe-ram"] = streamed(memory, ram=work.facts["expert_bytes"])
        found["pymoe-staging"] = streamed(memory, staging=True)
        found["moe-cache"] = Contender([*mapped, "--moe-cache-mib", str(gpu_cache >> 20)], {}, map_memory or memory)
    return found


@contextmanager
def leave_only(memory: int | None) -> Iterator[None]:
    """Holds the rest of the available memory, so that the page cache has a budget too."""
    surplus = native.call("host_memory")["available"] - memory if memory else 0
    if surplus <= 0:
        yield
        return
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise InputError("--memory cannot hold memory back while swap is on: run swapoff -a")
    with mmap.mmap(-1, surplus, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as held:
        held.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, surplus, mmap.PAGESIZE):
            held[offset] = 1
        yield


def prompt_tokens(server: Server, work: Workload) -> list[int]:
    if work.facts["replay_tokens"]:
        return list(range(FIRST, FIRST + work.prompt))
    return server.post("/tokenize", content=samples.text() * (1 + work.prompt // 512))["tokens"][: work.prompt]


def server_flags(work: Workload) -> list[object]:
    batch = max(512, work.prompt)
    flags: list[object] = ["-m", work.facts["shards"][0], "-c", work.prompt + work.decode + 64, "-t", work.threads]
    flags += ["-np", 1, "-b", batch, "-ub", batch, "--cache-ram", 0, "-fit", "off"]
    return [*flags, "-dev", "none" if work.device == "CPU" else work.device]


def streamer_figures(before: dict[str, int], after: dict[str, int]) -> dict[str, Any]:
    """From the counters before and after decoding."""
    change = {name: after[name] - before[name] for name in after}
    return {
        "slots": after["slots"],
        "slot_bytes": after["slot_bytes"],
        "prompt_misses": before["misses"],
        "decode_stats": change,
        "waiting_bytes_per_s": change["bytes_read"] / change["drive_ms"] * 1000 if change["drive_ms"] else None,
    }


def run_once(work: Workload, contender: Contender, warm_up: bool) -> dict[str, Any]:
    for shard in work.facts["shards"]:
        drive.evict(Path(shard))
    with leave_only(contender.memory), Server([*server_flags(work), *contender.flags], contender.variables) as server:
        read = [server.proc("io", "read_bytes")]
        tokens = prompt_tokens(server, work)
        if warm_up:
            server.complete(tokens, work.decode + 1)
        first = server.complete(tokens, 1, cache_prompt=False)
        read.append(server.proc("io", "read_bytes"))
        before = server.counters() if "--metrics" in contender.flags else {}
        second = server.complete(tokens + first["tokens"], work.decode)  # the prompt is cached: this is decode alone
        read.append(server.proc("io", "read_bytes"))
        result = {
            "load_s": server.load_s,
            "load_bytes": read[0],
            "prompt_tok_s": first["timings"]["prompt_per_second"],
            "prompt_bytes": read[1] - read[0],
            "decode_tok_s": second["timings"]["predicted_per_second"],
            "decode_bytes_per_token": (read[2] - read[1]) / work.decode,
            "peak_bytes": server.proc("status", "VmHWM"),
            "tokens": second["tokens"],
        }
        return result | (streamer_figures(before, server.counters()) if before else {})


def limits(work: Workload, runs: list[dict[str, Any]], drive_rate: float) -> dict[str, float | None]:
    """The rates at which the drive could deliver what pymoe had to read, were it never idle."""
    decode = statistics.median(run["decode_bytes_per_token"] for run in runs)
    needed = (
        statistics.median(run.get("prompt_misses", 0) for run in runs)
        * work.facts["expert_bytes"]
        / work.facts["total_experts"]
    )
    return {
        "drive_bytes_per_s": drive_rate,
        "decode_tok_s": drive_rate / decode if decode else None,
        "prompt_tok_s": drive_rate * work.prompt / needed if needed else None,
    }
