"""A llama-server process on the loopback address, for benchmarks and tests."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pymoe import programs
from pymoe.errors import Error
from pymoe.lab.bench.service import Service, free_port
from pymoe.serving import metrics
from pymoe.system import http_client

GREEDY = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True}


class Server(Service):
    def __init__(
        self, arguments: Sequence[object], variables: Mapping[str, str] | None = None, command: Sequence[object] = ()
    ) -> None:
        """Returns once the server is healthy. `command` replaces llama-server itself."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        words = [*(command or [programs.path("llama-server")]), *arguments, "--port", self.port]
        http_client.client_for(self.url)  # made now, or it would count as the time to load
        super().__init__("llama-server", words, variables, self._healthy)

    def _healthy(self) -> bool:
        try:
            self.get("/health")
        except OSError:
            return False
        return True

    def get(self, route: str) -> str:
        with http_client.request(self.url + route, timeout=30) as reply:
            return reply.read().decode()

    def post(self, route: str, timeout: float | None = None, **body: object) -> Any:
        with http_client.request(self.url + route, body, timeout=timeout) as reply:
            return json.loads(reply.read())

    def complete(self, prompt: object, count: int, **options: Any) -> Any:
        """Greedy, and never stopping early."""
        options = GREEDY | options
        return self.post("/completion", prompt=prompt, n_predict=count, **options)

    def stream(self, prompt: object, count: int, **options: Any) -> Iterator[Any]:
        """The same as events, with the prompt's progress. Dropping the iterator hangs up."""
        body = {"prompt": prompt, "n_predict": count, "stream": True, "return_progress": True}
        with http_client.request(f"{self.url}/completion", GREEDY | body | options) as reply:
            for event in (json.loads(line[5:]) for line in http_client.lines(reply) if line.startswith(b"data:")):
                if "error" in event:
                    raise Error(f"llama-server failed: {event['error']['message']}")
                yield event
                if event.get("stop"):
                    return
        raise ConnectionError("an answer broke off")

    def counters(self) -> dict[str, int]:
        """The streamer's, from /metrics."""
        return metrics.parse(self.get("/metrics")).streamer

    def proc(self, file: str, key: str) -> int:
        """A figure from /proc/PID/FILE, in bytes."""
        line = next(
            line
            for line in Path(f"/proc/{self.process.pid}/{file}").read_text().splitlines()
            if line.startswith(f"{key}:")
        )
        return int(line.split()[1]) * (1024 if line.endswith("kB") else 1)
