"""By hand: python ci/checks/check_scaling.py

Start-up time and bookkeeping on synthetic models of 25,000 and 250,000 experts, a twentieth of them in slots.
Fails if either grows faster than the number of experts, whose bytes are holes in a sparse file.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import TINY, tokens_for, write_hollow

import pymoe

FEW, MANY = 25_000, 250_000
ROUNDS = 3
TOKENS = 100


def measure(path: Path) -> tuple[float, float]:
    """Seconds to load, and milliseconds of bookkeeping for a token."""
    start = time.perf_counter()
    with pymoe.Model(path, pymoe.Stream(slots="5%", prefetch=0, warm=False), "cpu", context=256) as model:
        loaded = time.perf_counter() - start
        model.logits(tokens_for(200))
        before = model.stats
        model.logits(tokens_for(TOKENS, seed=1), 1)
    after = model.stats
    assert after.misses > before.misses and after.evictions > before.evictions, "the cache had no work to do"
    return loaded, (after.remap_ms - after.wait_ms - before.remap_ms + before.wait_ms) / TOKENS


def best(layers: int, experts: int) -> tuple[float, float]:
    """Of several rounds, since the first load also starts the backends."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.gguf")
        write_hollow(path, TINY | {"layers": layers, "experts": experts // layers, "used": 8})
        loaded, spent = map(min, zip(*(measure(path) for _ in range(ROUNDS)), strict=True))
    print(f"{experts} experts: loaded in {loaded:.2f} s; {spent:.2f} ms of bookkeeping for a token")
    return loaded, spent


def main() -> None:
    few, many = best(50, FEW), best(250, MANY)  # upstream allows 1,024 in a layer
    load, bookkeeping = many[0] / few[0], many[1] / few[1]
    print(f"{MANY // FEW} times the experts: {load:.1f} times the load, {bookkeeping:.1f} times the bookkeeping")
    assert load <= MANY / FEW and bookkeeping <= MANY / FEW


if __name__ == "__main__":
    main()
