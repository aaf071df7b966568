"""Outside CI: GLIBC_TUNABLES=glibc.malloc.hugetlb=1 python tests/check_overhead.py MODEL

Ratios too close to 1 for `pymoe bench model` on a noisy machine. The contenders stay loaded and take turns
every eight decoded tokens, so a slow moment slows them all.
"""

import statistics
import sys
import time

import pymoe
from pymoe import native, samples

TURNS, TOKENS = 48, 8


def race(models):
    """Each model's seconds for every turn."""
    tokens = next(iter(models.values())).tokenize(samples.text())
    times = {name: [] for name in models}
    for turn in range(TURNS):
        for name, model in list(models.items())[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            for end in range(turn * TOKENS, (turn + 1) * TOKENS):
                list(model.generate(tokens[: end + 1], 1, reuse=True))
            times[name].append(time.perf_counter() - start)
    return times


def speed(ours, theirs):
    low, middle, high = statistics.quantiles([b / a for a, b in zip(ours, theirs, strict=True)])
    return f"{middle:.3f} (quartiles {low:.3f} to {high:.3f})"


def open_model(stream=None, **options):
    return pymoe.Model(sys.argv[1], stream, "cpu", context=512, **options)


def load_without_mapping(device, usual=native.model_params):
    params = usual(device)
    params.load_mode = native.lib.LLAMA_LOAD_MODE_NONE  # which gives resident weights huge pages too
    return params


native.model_params = load_without_mapping
for repack in (False, True):
    full = open_model(pymoe.Stream(slots="100%", warm=False), repack=repack)
    full.logits(full.tokenize(samples.text())[:512])
    times = race({"full": full, "resident": open_model(repack=repack)})
    print(f"every expert in a slot against resident, repack={repack}: {speed(times['full'], times['resident'])}")
    full.close()

for slots in ("50%", "75%", "90%"):
    times = race({on: open_model(pymoe.Stream(slots=slots, warm=False, repack=on), repack=True) for on in (1, 0)})
    print(f"{slots}: repacked slots against plain ones: {speed(times[1], times[0])}")

for slots in ("25%", "50%", "75%"):
    models = {mode: open_model(pymoe.Stream(slots=slots, prefetch=mode, warm=False)) for mode in ("auto", 0)}
    times, (on, off) = race(models), (model.stats for model in models.values())
    print(f"{slots}: prefetch against off: {speed(times['auto'], times[0])}, stall {on.wait_ms / off.wait_ms - 1:+.0%}")
