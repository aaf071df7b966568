"""A `pymoe worker` process, for benchmarks and tests."""

import sys
from collections.abc import Mapping, Sequence

from pymoe.lab.bench.service import Service, free_port


class Worker(Service):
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
        words = [*prefix, sys.executable, "-m", "pymoe", "worker", *arguments, "--host", host, "--port", self.port]
        super().__init__("the worker", words, variables, lambda: "listening on" in self.log())
