"""How the interface is observed, both by ci/checks/capture_release.py and by the tests of what it wrote."""

import http.client
import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from support import ROOT, STREAMED, TINY, call, call_json, light_flags, mock_hub, pymoe_json

from pymoe import programs
from pymoe.doctor import report, storage
from pymoe.lab.bench import lineup
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker
from pymoe.lab.bench.workload import Workload
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.fork import Fork

RELEASED = ROOT / "tests/released"
REPO = "org/moe:Q8_0"
# A name here labels a line of names.txt, so it must stay.
COMMANDS = {
    "serve": "serve -m MODEL --dry-run -dev none",
    "serve a router": "serve --models-max 1 --dry-run",
    "run": "run -m MODEL -n 2 --moe-slots 25% --device cpu",
    "verify": "verify -m MODEL --tokens 8 --device cpu",
    "inspect": "inspect MODEL",
    "plan": "plan MODEL -c 256 -ub 8 --device cpu",
    "plan for machines": "plan MODEL -c 256 -ub 8 --machine laptop-16 --machine laptop-16",
    "doctor": "doctor MODEL",
    "doctor --report": "doctor MODEL --report NEW",
    "trace": "trace -m MODEL -p Hi -n 4 -o NEW --device cpu",
    "policy": "policy TRACE",
    "moe-cache": "moe-cache -m MODEL --trace TRACE",
    "bench model": "bench model MODEL --slots 25% --contenders pymoe --prompt 4 --decode 2 --rounds 1 --device cpu",
    "bench an agent": "bench model MODEL --slots 25% --contenders pymoe pymoe:pace=1 resident --drive 2 --rounds 1 "
    "--workload agent --prompt 4 --turn 4 --decode 2 --turns 2 --device cpu --threads 1 --keep-loaded",
    "bench drive": "bench drive MODEL --chunk-kb 64 --depth 1 --seconds 0.01",
    "bench experts": "bench experts MODEL --device cpu",
    "sweep": "sweep MODEL --slots 50% --subst 0 --tokens 4 --device cpu",
    "top": "top URL --interval 0.1",
    "guard": "guard --floor 1M -- true",
    "sample synthetic": "sample synthetic NEW",
    "fork": "fork check",
    "mirror": "mirror MODEL NEW",
    "launch codex": "launch codex --url URL",
    "launch opencode": "launch opencode --url URL",
    "launch claude": "launch claude --url URL",
    "pull": f"pull {REPO}",
    "list": "list",
    "rm": f"rm {REPO} --prompts",
    "completion": "completion bash",
}
ANSWERS = [*COMMANDS, "an error", "worker"]
PRIVATE_VARIABLES = "variables.PYMOE_"  # between `serve` and the server, and on no page


@dataclass(frozen=True)
class Running:
    """A server with a prompt store and a worker, so that it has every metric."""

    model: Path
    server: Server
    worker: Worker


@contextmanager
def running(model: Path, cache: Path) -> Iterator[Running]:
    variables = STREAMED | {"XDG_CACHE_HOME": str(cache)}
    with Worker(["--json", "-m", model, "--device", "cpu", "-t", 1], variables) as worker:
        flags = [*light_flags(model)[:-2], "--rpc", worker.address, "-dev", "RPC0", "-ts", "1,1"]
        with Server(flags, variables | {"ONEBIT_MOE_PROMPT_STORE": "1M"}) as server:
            yield Running(model, server, worker)


def keys(value: object, prefix: str = "") -> set[str]:
    """Every key, with those above it. A list stands for its items."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (prefix + name, *keys(item, f"{prefix}{name}."))}


def run_command(name: str, at: Running, folder: Path) -> Any:
    places = {"MODEL": at.model, "URL": at.server.url, "TRACE": RELEASED / "trace.tsv", "NEW": folder / "new"}
    words = [places.get(word, word) for word in COMMANDS[name].split()]
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(ROOT)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setattr(Fork, "check", lambda _: "")
        if name in ("pull", "list", "rm"):
            stack.enter_context(mock_hub.serving({"moe-Q8_0.gguf": at.model.read_bytes()}, patch))
            call_json("pull", REPO)
        if name == "doctor --report":  # brief: one small trial, and no timing of the drive
            stack.enter_context(mock.patch.multiple(report, GEOMETRY=TINY, PROMPT=8, DECODE=4))
            cpu = libllama.devices()["CPU"]
            patch.setattr(libllama, "devices", lambda: {"CPU": cpu})
            patch.setattr(storage, "checks", lambda *_: [])
        return (pymoe_json if name == "guard" else call_json)(*words)  # guard takes over its process's signals


def json_keys(name: str, at: Running, folder: Path) -> set[str]:
    """Of one of ANSWERS."""
    if name == "an error":
        answer = json.loads(call("--json", "inspect", folder / "absent.gguf").stdout)
    elif name == "worker":
        answer = json.loads(next(line for line in at.worker.log().splitlines() if line.startswith("{")))
    else:
        answer = run_command(name, at, folder)
    return {key.replace(at.worker.address, "ADDRESS") for key in keys(answer) if not key.startswith(PRIVATE_VARIABLES)}


def flags_in(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def server_flags() -> set[str]:
    return flags_in(subprocess.run([programs.path("llama-server"), "--help"], capture_output=True, text=True).stdout)


def has_route(router: Server, path: str) -> bool:
    def status(method: str) -> int:
        with closing(http.client.HTTPConnection("127.0.0.1", router.port, timeout=20)) as connection:
            connection.request(method, path, "{" if method == "POST" else None)
            return connection.getresponse().status

    return any(status(method) != 404 for method in ("GET", "POST"))


def flags(command: str) -> set[str]:
    usage = call(*command.split(), "--help").stdout
    choices = ",".join(re.findall(r"{([\w,.-]+)}", usage))
    return {*flags_in(usage), *filter(None, choices.split(","))}


def metrics(server: Server) -> set[str]:
    return set(re.findall(r"(?m)^pymoe_\w+(?:{\w+)?", server.get("/metrics")))


def contenders(model: Path) -> set[str]:
    work = Workload(lookup.inspect(model), "Vulkan0", 1, 4, 2)  # only a name: a GPU has every kind
    return set(lineup.contenders(work, "25%", None, None, 1 << 20))
