"""By hand: python ci/checks/check_start.py FOLDER [SERVE'S FLAGS…]

The time until `pymoe serve` is healthy on Kimi K2's full shape, whose experts are holes in a sparse file. FOLDER needs
7 GB for the dense weights. The first round is not counted: it measures the machine and compiles the shaders.
"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import write_hollow_giant

from pymoe.lab.bench.server import Server
from pymoe.terminal.display import size

ROUNDS = 3
TARGET_S = 5


def seconds_at(words: str, log: str) -> float:
    """Of the last line that has them."""
    minutes, seconds, milliseconds = re.findall(rf"(?m)^(\d+)\.(\d+)\.(\d+)\.\d+ .*{words}", log)[-1]
    return 60 * int(minutes) + int(seconds) + int(milliseconds) / 1000


def own_seconds(path: Path, flags: list[str]) -> float:
    start = time.perf_counter()
    with Server(["-m", path, "-lv", 4, *flags], command=[sys.executable, "-m", "pymoe", "serve"]) as server:
        whole, log = time.perf_counter() - start, server.log()
    dense = seconds_at("constructing llama_context", log) - seconds_at("moe-stream: streaming with", log)
    print(f"healthy in {whole:.1f} s, of which {dense:.1f} s read the dense weights")
    return whole - dense


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        write_hollow_giant(path := Path(scratch, "model.gguf"), "kimi-k2")
        times = [own_seconds(path, sys.argv[2:]) for _ in range(1 + ROUNDS)][1:]
        print(f"{size(path.stat().st_size)}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    assert statistics.median(times) <= TARGET_S


if __name__ == "__main__":
    main()
