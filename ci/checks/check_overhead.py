"""Outside CI: GLIBC_TUNABLES=glibc.malloc.hugetlb=1 python ci/checks/check_overhead.py MODEL [--rows ROW…]

Ratios too close to 1 for `pymoe bench model` on a noisy machine. The contenders stay loaded and take turns
every eight decoded tokens, so a slow moment slows them all.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from pymoe import Model, Stream
from pymoe.lab import samples
from pymoe.native import libllama
from pymoe.terminal.display import spread

TURNS, TOKENS = 48, 8
LIMIT_WARM_UP, LIMIT_ROUNDS, LIMIT_TURNS = 8, 5, 16  # turns before the rounds, and in each


@dataclass
class Turns:
    seconds: list[float] = field(default_factory=list)
    bytes_read: list[int] = field(default_factory=list)


def race(models: Mapping[str, Model], turns: int = TURNS) -> dict[str, Turns]:
    tokens = next(iter(models.values())).tokenize(samples.text())
    taken = {name: Turns() for name in models}
    for turn in range(turns):
        for name, model in list(models.items())[:: -1 if turn % 2 else 1]:
            read, start = model.stats.bytes_read, time.perf_counter()
            for end in range(turn * TOKENS, (turn + 1) * TOKENS):
                list(model.generate(tokens[: end + 1], 1, reuse=True))
            taken[name].seconds.append(time.perf_counter() - start)
            taken[name].bytes_read.append(model.stats.bytes_read - read)
    return taken


def speed(ours: Turns, theirs: Turns) -> str:
    low, middle, high = statistics.quantiles([b / a for a, b in zip(ours.seconds, theirs.seconds, strict=True)])
    return f"{middle:.3f} (quartiles {low:.3f} to {high:.3f})"


@contextmanager
def opened(path: Path, streams: Mapping[str, Stream | None], **options: Any) -> Iterator[dict[str, Model]]:
    with ExitStack() as models:
        yield {
            name: models.enter_context(Model(path, stream, "cpu", context=1024, **options))
            for name, stream in streams.items()
        }


def load_without_mapping(device: str | None, usual: Callable[[str | None], Any] = libllama.model_params) -> Any:
    params = usual(device)
    params.load_mode = libllama.lib.LLAMA_LOAD_MODE_NONE  # which gives resident weights huge pages too
    return params


def check_full(path: Path) -> Iterator[str]:
    for repack in (False, True):
        with opened(path, {"full": Stream("100%", warm=False), "resident": None}, repack=repack) as models:
            models["full"].logits(models["full"].tokenize(samples.text())[:512])
            taken = race(models)
        yield f"every expert in a slot against resident, repack={repack}: {speed(taken['full'], taken['resident'])}"


def check_repack(path: Path) -> Iterator[str]:
    for slots in ("50%", "75%", "90%"):
        with opened(path, {on: Stream(slots, warm=False, repack=on) for on in ("1", "0")}, repack=True) as models:
            taken = race(models)
        yield f"{slots}: repacked slots against plain ones: {speed(taken['1'], taken['0'])}"


def check_prefetch(path: Path) -> Iterator[str]:
    for slots in ("25%", "50%", "75%"):
        with opened(path, {mode: Stream(slots, prefetch=mode, warm=False) for mode in ("auto", "0")}) as models:
            taken = race(models)
        stall = models["auto"].stats.wait_ms / models["0"].stats.wait_ms - 1
        yield f"{slots}: prefetch against off: {speed(taken['auto'], taken['0'])}, stall {stall:+.0%}"


def check_limit(path: Path) -> Iterator[str]:
    """Where overlap matters most: the needed reads take as long as the compute. The other core plays the drive."""
    turns = LIMIT_WARM_UP + LIMIT_ROUNDS * LIMIT_TURNS
    timed = slice(LIMIT_WARM_UP, turns)
    rounds = [slice(start, start + LIMIT_TURNS) for start in range(LIMIT_WARM_UP, turns, LIMIT_TURNS)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        copy = Path(shutil.copy(path, folder))
        with opened(copy, {"resident": None, "0": Stream("50%", prefetch=0, warm=False)}, threads=1) as models:
            unpaced = race(models, turns)
        needed = unpaced["0"].bytes_read  # without guesses, every byte read was needed
        rate = sum(needed[timed]) / sum(unpaced["resident"].seconds[timed])
        paced = {mode: Stream("50%", prefetch=mode, warm=False, pace=rate / 1e9) for mode in ("auto", "0")}
        with opened(copy, {"resident": None, **paced}, threads=1) as models:
            taken = race(models, turns)

    def share(mode: str, span: slice) -> float:
        return max(sum(taken["resident"].seconds[span]), sum(needed[span]) / rate) / sum(taken[mode].seconds[span])

    tokens = LIMIT_ROUNDS * LIMIT_TURNS * TOKENS
    compute_ms, reads_ms = (
        1000 * s / tokens for s in (sum(taken["resident"].seconds[timed]), sum(needed[timed]) / rate)
    )
    yield f"50%, one thread, {rate / 1e9:.2f} GB/s: a token's compute {compute_ms:.1f} ms, its reads {reads_ms:.1f} ms"
    for mode in paced:
        yield (
            f"prefetch={mode}: share of the limit {share(mode, timed):.3f}, "
            f"by round {spread([share(mode, span) for span in rounds], '.3f')}; "
            f"read {sum(taken[mode].bytes_read[timed]) / sum(needed[timed]):.2f} of the needed bytes"
        )


ROWS = {"full": check_full, "repack": check_repack, "prefetch": check_prefetch, "limit": check_limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    with mock.patch.object(libllama, "model_params", load_without_mapping):
        for row in args.rows:
            for line in ROWS[row](args.model):
                print(line, flush=True)


if __name__ == "__main__":
    main()
