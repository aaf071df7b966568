"""Outside CI: python tests/check_scaling.py

Start-up time and bookkeeping on synthetic models of 25,000 and 250,000 experts, a twentieth of them in slots.
The experts' bytes are holes in a sparse file, since only their number matters here.
"""

import tempfile
import time
from pathlib import Path

from support import TINY, tokens_for, write_hollow

import pymoe

with tempfile.TemporaryDirectory() as scratch:
    for layers, experts in ((50, 25_000), (250, 250_000)):  # upstream allows 1,024 in a layer
        write_hollow(Path(scratch, "model.gguf"), TINY | {"layers": layers, "experts": experts // layers, "used": 8})
        start = time.perf_counter()
        with pymoe.Model(
            Path(scratch, "model.gguf"), pymoe.Stream(slots="5%", prefetch=0, warm=False), "cpu", context=256
        ) as model:
            loaded = time.perf_counter() - start
            model.logits(tokens_for(200))
            before = model.stats
            model.logits(tokens_for(100, seed=1), 1)
        spent = (model.stats.remap_ms - model.stats.wait_ms) - (before.remap_ms - before.wait_ms)
        misses = (model.stats.misses - before.misses) / 100
        print(
            f"{experts} experts: loaded in {loaded:.2f} s; {spent / 100:.2f} ms of bookkeeping "
            f"for a token with {misses:.0f} misses; {model.stats.evictions} evictions"
        )
