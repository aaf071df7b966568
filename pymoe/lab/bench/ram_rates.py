"""How fast RAM's bytes reach a card, and the CPU. Run it with a device and threads."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pymoe.lab.bench import bus
from pymoe.lab.bench.workload import Workload
from pymoe.native import libllama
from pymoe.planning import device_timing, rates

READ_BYTES = 1 << 30  # well past any CPU's cache
READS = 8


def memory_rate(threads: int) -> float:
    """The best of plain reads, since a kernel's own rate would not bound a better kernel."""

    def seconds() -> float:
        start = time.perf_counter()
        list(pool.map(np.max, pieces))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        pieces = list(pool.map(lambda _: np.ones(READ_BYTES // threads, np.uint8), range(threads)))
        return READ_BYTES / min(seconds() for _ in range(READS))


def measure(work: Workload) -> dict[str, float]:
    """In a process of its own, since the CUDA library reads the divisor only once."""
    threads = max(work.threads, libllama.default_threads())
    return rates.run_timing("pymoe.lab.bench.ram_rates", work.device, threads, os.environ | bus.variables(work))


if __name__ == "__main__":
    found = {"bus_bytes_per_s": device_timing.bus_rate(sys.argv[1]), "cpu_bytes_per_s": memory_rate(int(sys.argv[2]))}
    print(json.dumps(found))
