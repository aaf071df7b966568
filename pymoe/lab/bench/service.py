"""A child process that serves on a port, with its output kept."""

import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pymoe.api.stream import without_settings
from pymoe.errors import Error
from pymoe.system import certificates
from pymoe.terminal import redact

Self = TypeVar("Self", bound="Service")

_ports_given: set[int] = set()
_ports_lock = threading.Lock()


def free_port() -> int:
    """Never the same twice: a server that is still starting has not bound its own yet."""
    with _ports_lock:
        while True:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            if port not in _ports_given:
                _ports_given.add(port)
                return port


class Service:
    def __init__(
        self, name: str, words: Sequence[object], variables: Mapping[str, str] | None, ready: Callable[[], bool]
    ) -> None:
        """Returns once `ready` says so."""
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._words = words
        start = time.monotonic()
        env = certificates.added_to(without_settings() | dict(variables or {}))
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(list(map(str, words)), env=env, stdout=log, stderr=log)
        try:
            while not ready():
                if self.process.poll() is not None:
                    raise Error(f"{name} exited with {self.process.returncode}:\n{self.last_lines()}")
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise
        self.load_s = time.monotonic() - start

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self, seconds: float = 30) -> None:
        """Lets it end by itself first."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.kill()

    def log(self) -> str:
        return self._log.read_text("utf-8", "replace")

    def last_lines(self) -> str:
        """For an error message."""
        return redact.text(self.log(), self._words)[-1500:]
