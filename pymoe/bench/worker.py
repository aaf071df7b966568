"""A `pymoe worker` process, for benchmarks and tests."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pymoe.bench.server import free_port
from pymoe.errors import Error
from pymoe.stream import without_settings


class Worker:
    def __init__(
        self,
        arguments: Sequence[object],
        variables: Mapping[str, str] | None = None,
        port: int = 0,
        host: str = "127.0.0.1",
        prefix: Sequence[str] = (),
    ) -> None:
        """Returns once it listens. `prefix` goes before the command."""
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        words = [*prefix, sys.executable, "-m", "pymoe", "worker", *arguments, "--host", host, "--port", self.port]
        self.process = subprocess.Popen(
            list(map(str, words)), env=without_settings() | dict(variables or {}), stdout=self._log, stderr=self._log
        )
        while "listening on" not in self.log():
            if self.process.poll() is not None:
                raise Error(f"the worker exited with {self.process.returncode}:\n{self.log()[-1500:]}")
            time.sleep(0.02)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")
