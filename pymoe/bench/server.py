"""A llama-server process on the loopback address, for benchmarks and tests."""

import json
import re
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pymoe import programs, proxies
from pymoe.bench.service import Service, free_port


class Server(Service):
    def __init__(
        self, arguments: Sequence[object], variables: Mapping[str, str] | None = None, command: Sequence[object] = ()
    ) -> None:
        """Returns once the server is healthy. `command` replaces llama-server itself."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        words = [*(command or [programs.path("llama-server")]), *arguments, "--port", self.port]
        super().__init__("llama-server", words, variables, self._healthy)

    def _healthy(self) -> bool:
        try:
            self.get("/health")
        except OSError:
            return False
        return True

    def get(self, route: str) -> str:
        with proxies.urlopen(self.url + route, timeout=30) as reply:
            return reply.read().decode()

    def post(self, route: str, timeout: float | None = None, **body: object) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with proxies.urlopen(request, timeout=timeout) as reply:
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
