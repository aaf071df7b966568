"""By hand: python ci/checks/check_requests.py

The server's time and memory for a request of an agent's usual size, for ten times that, and for one at the limit.
Each prompt is longer than the context, so all is measured but the model. Fails if ten times the request takes more than
twenty times either.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import psutil
from support import ROOT
from support.agent_apis import send

from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller, granite

FEWEST_SECONDS, FEWEST_BYTES = 0.02, 4 << 20  # below these, a figure is noise
Body = dict[str, Any]


def prose(characters: int) -> str:
    return (samples.text() * (1 + characters // len(samples.text())))[:characters]


def said(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}


def tool(number: int, properties: int = 5) -> Body:
    fields = {f"field_{i}": {"type": ("string", "integer")[i % 2], "description": prose(80)} for i in range(properties)}
    schema = {"type": "object", "properties": fields, "required": list(fields)[:2]}
    return {"type": "function", "function": {"name": f"tool_{number}", "description": prose(600), "parameters": schema}}


def history(messages: int) -> Body:
    body = said(prose(2000)) | {"tools": [tool(0)]}
    for i in range(messages // 2 - 1):
        call = {"id": f"c{i}", "type": "function", "function": {"name": "tool_0", "arguments": '{"field_0": "a"}'}}
        body["messages"].append({"role": "assistant", "content": prose(100), "tool_calls": [call]})
        body["messages"].append({"role": "tool", "tool_call_id": f"c{i}", "content": prose(1000)})
    return body


def answer_format(properties: int) -> Body:
    schema = tool(0, properties)["function"]["parameters"]
    return said(prose(2000)) | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


# What grows, from the usual size to the limit.
KINDS: dict[str, tuple[Callable[[int], Body], int, int]] = {
    "bytes of text": (lambda size: said(prose(size)), 300_000, 16_000_000),
    "bytes of one word": (lambda size: said("a" * size), 300_000, 16_000_000),
    "bytes of blanks": (lambda size: said("a" + " " * size + "a"), 300_000, 16_000_000),
    "messages": (history, 200, 20_000),
    "tools": (lambda size: said(prose(2000)) | {"tools": [tool(i) for i in range(size)]}, 50, 2_048),
    "properties of a tool": (lambda size: said(prose(2000)) | {"tools": [tool(0, size)]}, 30, 6_000),
    "properties of a format": (answer_format, 30, 6_000),
}


def measure(model: Path, body: Body) -> tuple[float, int]:
    """Seconds of CPU, and the bytes by which the peak rose."""
    with Server(["-m", model, "-c", 256, "-np", 1, "-t", 1, "-dev", "none"], {}) as server:
        process = psutil.Process(server.process.pid)
        seconds, peak = sum(process.cpu_times()[:2]), server.proc("status", "VmHWM")
        with closing(send(server, "chat", body, timeout=120)) as connection:
            error = json.load(connection.getresponse())["error"]
        assert error["type"] == "exceed_context_size_error" and error["n_ctx"], error
        return sum(process.cpu_times()[:2]) - seconds, server.proc("status", "VmHWM") - peak


def models(folder: Path) -> Iterator[tuple[str, Path]]:
    yield "granite", granite.fetch()
    for name, family in caller.FAMILIES.items():
        caller.write(folder / name, family, [], ROOT / "vendor/llama.cpp/models/templates")
        yield name, folder / name


def main() -> None:
    steep = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models(Path(scratch)):
            for kind, (make, usual, limit) in KINDS.items():
                rows = [(size, *measure(model, make(size))) for size in (usual, 10 * usual, limit)]
                print(name, kind, *(f"| {n:,}: {s:.2f} s, {b >> 20} MiB" for n, s, b in rows), flush=True)
                (_, seconds, memory), (_, more_seconds, more_memory), _ = rows
                growth = max(more_seconds / max(seconds, FEWEST_SECONDS), more_memory / max(memory, FEWEST_BYTES))
                steep += [(name, kind)] * (growth > 20)
    assert not steep, steep


if __name__ == "__main__":
    main()
