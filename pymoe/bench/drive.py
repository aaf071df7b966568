"""Random direct reads through the streamer's own reader."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pymoe import native
from pymoe.files import writing
from pymoe.stream import Stream


def measure(
    path: Path, chunk_kb: int = 256, depth: int = 16, engine: str = "auto", seconds: float = 0.5
) -> dict[str, Any]:
    variables = native.variable_list(Stream(chunk_kb=chunk_kb, io=depth, engine=engine).variables())
    return {"chunk_kb": chunk_kb, "depth": depth} | native.call("measure_drive", path, variables, seconds)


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


def best_with_fio(path: Path, chunk_kb: int = 256) -> float | None:
    return max(measure_with_fio(path, chunk_kb, depth, 0.5) or 0 for depth in (4, 16, 64)) or None


@contextmanager
def probe_file(folder: Path) -> Iterator[Path]:
    """A file to measure a drive with, where there is no model on it yet."""
    with ExitStack() as cleanup:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=folder))
            for _ in range(16):
                file.write(os.urandom(16 << 20))
            file.flush()
            os.fsync(file.fileno())
        evict(Path(file.name))
        yield Path(file.name)


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
