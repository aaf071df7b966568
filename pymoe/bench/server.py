"""A llama-server process on the loopback address, for benchmarks and tests."""

import json
import re
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pymoe import programs
from pymoe.errors import Error
from pymoe.stream import without_settings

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


class Server:
    def __init__(
        self, arguments: Sequence[object], variables: Mapping[str, str] | None = None, command: Sequence[object] = ()
    ) -> None:
        """Returns once the server is healthy. `command` replaces llama-server itself."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        words = [*(command or [programs.path("llama-server")]), *arguments, "--port", self.port]
        start = time.monotonic()
        self.process = subprocess.Popen(
            list(map(str, words)), env=without_settings() | dict(variables or {}), stdout=self._log, stderr=self._log
        )
        try:
            self._wait_until_healthy()
        except BaseException:
            self.kill()
            raise
        self.load_s = time.monotonic() - start

    def _wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            try:
                self.get("/health")
                return
            except OSError:
                time.sleep(0.05)
        raise Error(f"llama-server exited with {self.process.returncode}:\n{self.log()[-1500:]}")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def get(self, route: str) -> str:
        with urllib.request.urlopen(self.url + route, timeout=30) as reply:
            return reply.read().decode()

    def post(self, route: str, timeout: float | None = None, **body: object) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=timeout) as reply:
            return json.load(reply)

    def complete(self, prompt: object, count: int, **options: Any) -> Any:
        """Greedy, and never stopping early."""
        defaults = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True}
        return self.post("/completion", prompt=prompt, n_predict=count, **defaults | options)

    def counters(self) -> dict[str, int]:
        """The streamer's, from /metrics."""
        return {
            name: int(value) for name, value in re.findall(r"(?m)^pymoe_(\w+?)(?:_total)? (\d+)$", self.get("/metrics"))
        }

    def proc(self, file: str, key: str) -> int:
        """A figure from /proc/PID/FILE, in bytes."""
        line = next(
            line
            for line in Path(f"/proc/{self.process.pid}/{file}").read_text().splitlines()
            if line.startswith(f"{key}:")
        )
        return int(line.split()[1]) * (1024 if line.endswith("kB") else 1)
