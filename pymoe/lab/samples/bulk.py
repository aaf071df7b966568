"""Makes and writes large arrays on every core, since one spends most of its time taking page faults."""

import errno
import mmap
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import psutil

LARGE, PIECE = 64 << 20, 2 << 20  # bytes


def in_pieces(count: int, work: Callable[[slice], None], step: int = PIECE) -> None:
    with ThreadPoolExecutor(min(16, len(psutil.Process().cpu_affinity()))) as pool:
        list(pool.map(work, (slice(start, min(count, start + step)) for start in range(0, count, step))))


def random_bytes(rng: np.random.Generator, count: int) -> np.ndarray:
    """The same for a seed, however many cores there are."""
    if count <= LARGE:
        return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
    out, seed = np.empty(count, np.uint8), int(rng.integers(2**63))

    def fill(piece: slice) -> None:
        out[piece] = random_bytes(np.random.default_rng([seed, piece.start]), piece.stop - piece.start)

    in_pieces(count, fill)
    return out


def append_mapped(file: BinaryIO, nbytes: int) -> np.ndarray:
    """Grows the file, and returns its new bytes as a memory map: writes to one file would take turns."""
    start = file.tell()
    skip = start % mmap.ALLOCATIONGRANULARITY
    # A full disk would be a SIGBUS, and reserving the room takes tmpfs longer than filling it.
    if shutil.disk_usage(file.name).free < nbytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file.name)
    file.truncate(start + nbytes)
    file.seek(start + nbytes)
    with open(file.name, "r+b") as readable:
        return np.frombuffer(mmap.mmap(readable.fileno(), skip + nbytes, offset=start - skip), np.uint8)[skip:]


class Mapped:
    """An array whose `tofile` goes through a memory map."""

    def __init__(self, array: np.ndarray) -> None:
        self.data, self.nbytes = array.reshape(-1).view(np.uint8), array.nbytes

    def tofile(self, file: BinaryIO) -> None:
        target = append_mapped(file, self.nbytes)
        in_pieces(self.nbytes, lambda piece: np.copyto(target[piece], self.data[piece]))


@dataclass(frozen=True)
class Rows:
    """An array that is made in the file itself, and so takes no memory."""

    count: int
    row_bytes: int
    fill: Callable[[np.ndarray, int], None]  # sets every byte of some rows, given the number of the first

    @property
    def nbytes(self) -> int:
        return self.count * self.row_bytes

    def tofile(self, file: BinaryIO) -> None:
        target = append_mapped(file, self.nbytes).reshape(self.count, self.row_bytes)
        # Longer pieces than usual, since the threads take turns at the Python around each.
        in_pieces(self.count, lambda rows: self.fill(target[rows], rows.start), max(1, 4 * PIECE // self.row_bytes))
