"""Single keys from a terminal, without Enter."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def _quit_within(terminal: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0]:
        keys = os.read(terminal, 1024)
        if not keys or b"q" in keys.lower():  # nothing is read from a terminal that has closed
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
    terminal = sys.stdin.fileno()
    mode = termios.tcgetattr(terminal)
    try:
        tty.setcbreak(terminal, termios.TCSANOW)  # keeps a key that was pressed while starting
        yield lambda seconds: _quit_within(terminal, seconds)
    finally:
        with suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSAFLUSH, mode)
