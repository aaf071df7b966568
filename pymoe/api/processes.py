"""What a forked child can still do: open models of its own, unless its parent has used a GPU."""

import ctypes
import os
from contextlib import suppress

from pymoe import system
from pymoe.errors import Error

OMP_PAUSE_HARD = 2
_gpu_owner: int | None = None


def require_same(process: int, what: str) -> None:
    if os.getpid() != process:
        raise Error(f"{what} was opened before a fork, and cannot be used in the child: use the spawn method")


def admit_model(on_gpu: bool) -> None:
    """Once a GPU is in use, even a model on the CPU reaches its driver, whose threads a child lacks."""
    global _gpu_owner
    if _gpu_owner:
        require_same(_gpu_owner, "a GPU")
    elif on_gpu:
        _gpu_owner = os.getpid()


def _end_idle_workers() -> None:
    """The child would wait for ever for this thread's OpenMP workers. The parent starts new ones as it needs them."""
    with suppress(OSError, AttributeError):
        # Found through the library that links it, because a wheel renames OpenMP's own.
        ctypes.CDLL("libggml-base.so", os.RTLD_NOLOAD).omp_pause_resource_all(OMP_PAUSE_HARD)


def _skip_the_drivers_exit() -> None:
    """A GPU driver's exit handlers join threads that a child lacks. This one runs before them, after Python's own."""
    if _gpu_owner:
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


if not system.WINDOWS:
    os.register_at_fork(before=_end_idle_workers, after_in_child=_skip_the_drivers_exit)
