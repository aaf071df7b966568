"""By hand, as root: python ci/checks/check_hosts.py

A server and two workers on three hosts, each a network namespace with no way out. In mid-answer one worker's link is
cut, and later the other is killed. Each time the request must fail in time and the next must be right again.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker
from pymoe.lab.samples import synthetic
from pymoe.system.http_client import StatusError

MOST_SECONDS = 12


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def add_host(number: int, stack: ExitStack) -> list[str]:
    """Returns the words that run a command there."""
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
    stack.callback(holder.kill)
    assert holder.stdout and holder.stdout.readline()
    there = ["nsenter", "--net", "--target", str(holder.pid)]
    run("ip", "link", "add", f"to{number}", "type", "veth", "peer", "name", "wire", "netns", holder.pid)
    for prefix, link, end in (([], f"to{number}", 1), (there, "wire", 2)):
        run(*prefix, "ip", "address", "add", f"10.0.{number}.{end}/24", "dev", link)
        run(*prefix, "ip", "link", "set", link, "up")
    return there


def answer(server: Server, count: int = 8) -> object:
    return server.complete(list(range(300, 364)), count, cache_prompt=False, n_probs=5)["completion_probabilities"]


def interrupt(server: Server, worker: Worker, name: str, fault: Callable[[], None]) -> None:
    with ThreadPoolExecutor() as pool:
        before, running = server.counters()["decode_tokens"], pool.submit(answer, server, 900)
        while server.counters()["decode_tokens"] < before + 4:
            time.sleep(0.05)
        start = time.monotonic()
        fault()
        error, seconds = running.exception(), time.monotonic() - start
    assert isinstance(error, StatusError), error
    message = error.said
    print(f"{name}: failed after {seconds:.1f} s with {message!r}")
    assert worker.address in message and seconds < MOST_SECONDS


def main(model: Path, stack: ExitStack) -> None:
    synthetic.write(model, synthetic.GEOMETRIES["tiny"] | {"layers": 12})
    run("ip", "link", "set", "lo", "up")
    hosts = [add_host(number, stack) for number in range(2)]
    variables = {"ONEBIT_MOE_SLOTS": "25%", "XDG_CACHE_HOME": str(model.parent)}

    def start_worker(number: int) -> Worker:
        flags = ["-m", model, "--device", "cpu", "-t", 1]
        return stack.enter_context(Worker(flags, variables, 50052, f"10.0.{number}.2", hosts[number]))

    flags = ["-m", model, "-c", 1024, "-t", 1, "-np", 1, "--no-repack"]
    with Server([*flags, "-dev", "none"]) as resident:
        expected = answer(resident)
    cut, killed = start_worker(0), start_worker(1)
    flags += ["--rpc", f"{cut.address},{killed.address}", "-dev", "RPC0,RPC1", "-ts", "1,1,1"]
    server = stack.enter_context(Server(flags, variables, [sys.executable, "-m", "pymoe", "serve"]))
    assert answer(server) == expected and server.counters()["evictions"] > 0

    interrupt(server, cut, "a cut link", lambda: run(*hosts[0], "ip", "link", "set", "wire", "down"))
    time.sleep(2)
    assert "its layers are freed" in cut.log()
    run(*hosts[0], "ip", "link", "set", "wire", "up")
    assert answer(server) == expected
    interrupt(server, killed, "a killed worker", killed.kill)
    start_worker(1)
    assert answer(server) == expected
    print("Three hosts equal one, before and after each fault")


if __name__ == "__main__":
    if sys.argv[1:] != ["--isolated"]:
        sys.exit(subprocess.run(["unshare", "--net", sys.executable, __file__, "--isolated"]).returncode)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        main(Path(folder, "model.gguf"), cleanup)
