"""A drive's rate by fio, beside our own measurement."""

import json
import shutil
import subprocess
from pathlib import Path


def measure_with_fio(path: Path, chunk_kb: int, depth: int, seconds: float) -> float | None:
    """Bytes per second, or None where fio is missing or fails."""
    if not shutil.which("fio"):
        return None
    with open(path, "rb") as file:  # by descriptor, as fio reads colons in a name as separators
        job = [
            "--name=peer",
            f"--filename=/proc/self/fd/{file.fileno()}",
            "--readonly",
            "--rw=randread",
            "--direct=1",
            "--ioengine=libaio",
        ]
        job += [
            f"--bs={chunk_kb}k",
            f"--iodepth={depth}",
            f"--runtime={int(seconds * 1000)}ms",
            "--time_based",
            "--randrepeat=0",
        ]
        done = subprocess.run(
            ["fio", *job, "--output-format=json"], capture_output=True, text=True, pass_fds=[file.fileno()]
        )
    return None if done.returncode else json.loads(done.stdout)["jobs"][0]["read"]["bw_bytes"]


def best_with_fio(path: Path) -> float | None:
    return max(measure_with_fio(path, 256, depth, 0.5) or 0 for depth in (4, 16, 64)) or None
