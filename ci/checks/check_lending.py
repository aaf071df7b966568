"""By hand: python ci/checks/check_lending.py MODEL

Serves a synthetic model that does not fit, while this program takes half of the machine's memory at 1 GiB/s and
later frees it. Fails if an answer changes, or if the slots or the speed do not return.
"""

import mmap
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pymoe.lab.bench.server import Server
from pymoe.lab.samples.synthetic import FIRST
from pymoe.terminal.display import size

STEP, RATE = 32 << 20, 1 << 30


def meminfo(key: str) -> int:
    return next(int(line.split()[1]) << 10 for line in Path("/proc/meminfo").read_text().splitlines() if key in line)


def take(total: int) -> tuple[list[mmap.mmap], float, int]:
    """Returns the memory, the rate at which it was taken, and the least that was available meanwhile."""
    pieces, start, least = [], time.monotonic(), meminfo("MemAvailable")
    for taken in range(STEP, total, STEP):
        pieces.append(mmap.mmap(-1, STEP, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        pieces[-1].madvise(mmap.MADV_HUGEPAGE)  # small pages come too slowly
        pieces[-1][:: mmap.PAGESIZE] = bytes(STEP // mmap.PAGESIZE)
        least = min(least, meminfo("MemAvailable"))
        time.sleep(max(0, start + taken / RATE - time.monotonic()))
    return pieces, total / (time.monotonic() - start), least


def main(model: str) -> None:
    flags = ["-m", model, "-dev", "none", "-c", 2048, "-np", 1, "--cache-ram", 0, "--metrics"]
    with Server(flags, {"ONEBIT_MOE_SLOTS": "auto", "ONEBIT_MOE_WARM": "0"}) as server, ThreadPoolExecutor() as pool:

        def answer() -> tuple[object, float]:
            reply = server.complete(list(range(FIRST, FIRST + 512)), 32, cache_prompt=False, n_probs=3)
            return reply["completion_probabilities"], reply["timings"]["predicted_per_second"]

        def speed() -> float:
            answers = [answer() for _ in range(2)]
            assert all(probabilities == expected for probabilities, _ in answers)
            return statistics.mean(rate for _, rate in answers)

        expected, _ = answer()
        before = speed()
        running = pool.submit(answer)
        pieces, rate, least = take(meminfo("MemTotal") // 2)
        assert running.result()[0] == expected
        during, counters = speed(), server.counters()
        pieces.clear()
        time.sleep(15)
        answer()
        after, still_lent = speed(), server.counters()["lent_bytes"]
    print(f"Took half the memory at {size(rate)}/s, in mid-prompt. At least {size(least)} stayed available")
    print(f"The server lent {size(counters['lent_bytes'])} of {size(counters['slot_bytes'])}, then {size(still_lent)}")
    print(f"Decode: {before:.1f} tok/s before, {during:.1f} meanwhile and {after:.1f} afterwards")
    assert still_lent < counters["lent_bytes"] / 10 and after > 0.85 * before


if __name__ == "__main__":
    main(sys.argv[1])
