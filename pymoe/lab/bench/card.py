"""Makes a large card stand in for a small one, by holding the rest of its memory."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pymoe.errors import Error, InputError
from pymoe.native import libllama
from pymoe.native.libllama import lib
from pymoe.terminal.display import size

LARGEST_PIECE = 1 << 30
SETTLING_S, MOST_SETTLING_S = 0.2, 5


def require(device: str, wanted: int, free: int) -> None:
    if device == "CPU":
        raise InputError("vram holds back a card's memory, and the device is the CPU: use --memory for RAM")
    if not 0 < wanted <= free:
        raise InputError(f"vram cannot leave {size(wanted)} on {device}, which has {size(free)} free")


def has_own_memory(device: str) -> bool:
    return bool(lib.ggml_backend_dev_type(libllama.devices()[device]) == lib.GGML_BACKEND_DEVICE_TYPE_GPU)


def settled_free(device: str) -> int:
    """A driver may still be taking back the memory of a server that has ended."""
    deadline, free = time.monotonic() + MOST_SETTLING_S, libllama.device_memory(device)[0]
    while True:
        time.sleep(SETTLING_S)
        before, free = free, libllama.device_memory(device)[0]
        if free <= before or time.monotonic() > deadline:
            return free


@contextmanager
def leave_only(device: str, wanted: int | None) -> Iterator[None]:
    """None leaves all of it."""
    if wanted is None:
        yield
        return
    kind = lib.ggml_backend_dev_buffer_type(libllama.devices()[device])  # opens the device, which takes memory too
    surplus, piece = settled_free(device) - wanted, min(LARGEST_PIECE, lib.ggml_backend_buft_get_max_size(kind))
    with ExitStack() as held:
        for start in range(0, surplus, piece):
            buffer = lib.ggml_backend_buft_alloc_buffer(kind, min(piece, surplus - start))
            if not buffer:
                raise Error(f"{device} gave only {size(start)} of the {size(surplus)} that vram must hold back")
            held.callback(lib.ggml_backend_buffer_free, buffer)
            lib.ggml_backend_buffer_clear(buffer, 0)  # a driver may place a buffer only once it is written
        yield
