"""Single keys from a terminal, without Enter."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pymoe import system


def _quit_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (keys := system.keys_within(max(0, deadline - time.monotonic()))) is not None:
        if not keys or b"q" in keys.lower():
            return True
    return False


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return False


@contextmanager
def quit_key(wanted: bool) -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits so many seconds, or returns True as soon as q is pressed."""
    if not (wanted and sys.stdin and sys.stdin.isatty()):
        yield _sleep
        return
    with system.single_keys():
        yield _quit_within
