"""A llama-server process on the loopback address, for benchmarks and tests."""

import json
import re
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pymoe import programs
from pymoe.errors import Error
from pymoe.lab.bench.service import Service, free_port
from pymoe.system import proxies

GREEDY = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True}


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

    def _open(self, route: str, body: Mapping[str, object], timeout: float | None = None) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return proxies.urlopen(request, timeout=timeout)

    def post(self, route: str, timeout: float | None = None, **body: object) -> Any:
        with self._open(route, body, timeout) as reply:
            return json.load(reply)

    def complete(self, prompt: object, count: int, **options: Any) -> Any:
        """Greedy, and never stopping early."""
        options = GREEDY | options
        return self.post("/completion", prompt=prompt, n_predict=count, **options)

    def stream(self, prompt: object, count: int, **options: Any) -> Iterator[Any]:
        """The same as events, with the prompt's progress. Dropping the iterator hangs up."""
        body = {"prompt": prompt, "n_predict": count, "stream": True, "return_progress": True}
        with self._open("/completion", GREEDY | body | options) as reply:
            for event in (json.loads(line[5:]) for line in reply if line.startswith(b"data:")):
                if "error" in event:
                    raise Error(f"llama-server failed: {event['error']['message']}")
                yield event
                if event.get("stop"):
                    return
        raise ConnectionError("an answer broke off")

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
