"""Quantized matrices that are written as fast as memory is copied."""

import itertools
import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pymoe.lab.samples import bulk, synthetic


def prime_from(least: int) -> int:
    return next(n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


class Pools:
    """Rings of random blocks, and each matrix a stretch of one.

    Matrices of one size follow each other around their ring. Its length is prime, so no two of them start at the
    same block until there are as many as it has blocks, and the same holds for the rows of a matrix.
    """

    def __init__(self, rng: np.random.Generator, distinct: int) -> None:
        self._rng, self._length = rng, prime_from(distinct)
        self._rings: dict[tuple[Type, float], np.ndarray] = {}
        self._starts: dict[tuple[Type, tuple[int, ...]], int] = {}

    def _ring(self, kind: Type, columns: int) -> np.ndarray:
        """Its weights keep a product about as large as its input, so that no width overflows an F16."""
        weight = 2.0 ** -round(math.log2(columns) / 2)
        if (kind, weight) not in self._rings:
            shape = self._length, gguf.GGML_QUANT_SIZES[kind][0]
            self._rings[kind, weight] = synthetic.random_blocks(self._rng, shape, kind, weight)
        return self._rings[kind, weight]

    def take(self, shape: tuple[int, ...], kind: Type) -> bulk.Rows:
        ring, count = self._ring(kind, shape[-1]), math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
        start = self._starts.get((kind, shape[-2:]), int(self._rng.integers(len(ring))))
        self._starts[kind, shape[-2:]] = start + count

        def fill(blocks: np.ndarray, first: int) -> None:
            stretch = ring[(start + first) % len(ring) :]
            while len(blocks):
                blocks[: len(stretch)] = stretch[: len(blocks)]
                blocks, stretch = blocks[len(stretch) :], ring

        return bulk.Rows(count, ring.shape[1], fill)


def one_hot_blocks(kind: Type, value: float) -> np.ndarray:
    """Block i holds the value at i, and exact zeros elsewhere. The gguf library cannot make K-quants."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    out, i = np.zeros((block, size), np.uint8), np.arange(block)
    if kind == Type.Q4_K:
        out.view(np.float16)[:, 0] = value
        out[:, 4:16] = [1] * 4 + [0] * 4 + [1] * 4  # eight scales of 1, and minimums of 0
        out[i, 16 + i // 64 * 32 + i % 32] = 1 << 4 * (i // 32 % 2)
    elif kind == Type.Q6_K:
        out.view(np.float16)[:, -1] = value
        out[:, 128:208] = [0xAA] * 64 + [1] * 16  # the high bits of 32, which stands for 0, and scales of 1
        out[i, i // 128 * 64 + i % 64] = 1 << 4 * (i // 64 % 2)
    else:
        return gguf.quantize(value * np.eye(block, dtype=np.float32), kind)
    return out


def one_hot(columns: np.ndarray, width: int, kind: Type, value: float) -> bulk.Rows:
    """A row for each of `columns`, with the value there. A negative column leaves its row zero."""
    blocks = one_hot_blocks(kind, value)
    block, size = blocks.shape

    def fill(rows: np.ndarray, first: int) -> None:
        own = columns[first : first + len(rows)]
        hot = np.flatnonzero(own >= 0)
        rows.fill(0)  # a hole would pass for an unfinished download
        rows.reshape(len(rows), -1, size)[hot, own[hot] // block] = blocks[own[hot] % block]

    return bulk.Rows(len(columns), width // block * size, fill)
