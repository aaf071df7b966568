"""Use an installed wheel as a new user would, on whichever devices there are. Run it away from the checkout."""

import json
import os
import signal
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import pymoe
from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.system import http_client


def command(*words: object) -> Any:
    return json.loads(subprocess.check_output(["pymoe", "--json", *map(str, words)]))


def check_contents() -> None:
    names = {file.name for file in distribution("pymoe-stream").files or []}
    assert "libggml-vulkan.so" in names, "the Vulkan backend is missing"
    assert not any(name.startswith("libvulkan") for name in names), "the Vulkan loader must be the system's"
    for library in programs.folder().glob("*.so"):  # ggml passes over a backend that it cannot load, in silence
        listing = subprocess.check_output(["ldd", library], text=True)
        missing = {line.split()[0] for line in listing.splitlines() if "not found" in line}
        assert missing <= ({"libvulkan.so.1"} if "vulkan" in library.name else set()), f"{library} lacks {missing}"


def check_programs() -> None:
    for entry in distribution("pymoe-stream").entry_points:
        done = subprocess.run([entry.name, "--help"], capture_output=True, text=True)
        assert "usage" in (done.stdout + done.stderr).lower(), f"{entry.name}: {done.stderr}"


def check_server(model: Path) -> None:
    with Server(["-m", model, "--moe-slots", "25%", "-c", 1024], command=["pymoe", "serve"]) as server:
        assert len(server.complete("Hello", 8)["tokens"]) == 8
        assert server.counters()["bytes_read"] > 0
        with http_client.request(server.url, headers={"Accept-Encoding": "gzip"}) as reply:  # 404 without the chat page
            assert b"<html" in reply.read()


def check_fork(model: Path) -> None:
    """auditwheel renames OpenMP's library, and the child hangs unless pymoe still finds it."""

    def compute() -> None:
        with pymoe.Model(model, device="cpu", context=256, threads=2) as opened:
            opened.logits([300, 301])

    compute()
    if (child := os.fork()) == 0:
        signal.alarm(30)
        compute()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a forked child cannot run a model"


def main(folder: Path) -> None:
    model = Path(command("sample", "synthetic", folder / "tiny.gguf")["path"])
    check_contents()
    check_programs()
    for trial in command("doctor", model, "--report", folder / "report.json")["trials"]:
        assert trial["exact"] and trial["stats"]["evictions"] > 0, trial
        print(f"exact on {trial['device']}")
    check_server(model)
    check_fork(model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
