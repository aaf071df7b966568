"""Runs a module in a process of its own, so that a driver that crashes or hangs is a result too."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from pymoe.api.stream import without_settings
from pymoe.errors import Error


def ask(module: str, *arguments: object, timeout_s: int) -> dict[str, Any]:
    """What the module answers. Raises an Error with the cause if it does not."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    try:
        done = subprocess.run(command, env=without_settings(), capture_output=True, errors="replace", timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise Error(f"no result after {timeout_s} s") from None
    if done.returncode:
        cause = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit {done.returncode}"
        lines = done.stderr.strip().splitlines()
        # ggml prints its reason first, and then a backtrace.
        raise Error("\n".join([str(cause), *lines[:20], *lines[20:][-5:]]))
    return json.loads(done.stdout.splitlines()[-1])


def answer(find: Callable[[], dict[str, Any]]) -> None:
    """The module's side."""
    try:
        print(json.dumps(find()))
    except Error as error:
        sys.exit(str(error))
