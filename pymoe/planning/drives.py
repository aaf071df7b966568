"""Random direct reads through the streamer's own reader."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pymoe import system
from pymoe.api.stream import Stream
from pymoe.native import libllama
from pymoe.system.files import sync, writing

MOST_IN_HOLES = 0.05


def holes(path: Path) -> list[range]:
    return [range(*hole) for hole in libllama.call("holes", path)["holes"]]


def measure(
    path: Path, chunk_kb: int = 256, depth: int = 16, engine: str = "auto", seconds: float = 0.5
) -> dict[str, Any]:
    """A hole is read without the drive, so a file with many is replaced by a probe beside it."""
    variables = libllama.variable_list(Stream(chunk_kb=chunk_kb, io=depth, engine=engine).variables())
    hollow = sum(map(len, holes(path))) > MOST_IN_HOLES * path.stat().st_size
    with probe_file(path.resolve().parent) if hollow else nullcontext(path) as solid:
        return {"chunk_kb": chunk_kb, "depth": depth} | libllama.call("measure_drive", solid, variables, seconds)


@contextmanager
def probe_file(folder: Path) -> Iterator[Path]:
    """A file to measure a drive with, where there is no model on it yet."""
    with ExitStack() as cleanup:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder)), "probe")
            with open(path, "wb") as file:
                for _ in range(16):
                    file.write(os.urandom(16 << 20))
            sync(path)
        system.evict(path)
        yield path
