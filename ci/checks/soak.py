"""By hand: python ci/checks/soak.py MINUTES [MODEL]

A server with mixed clients, cancels and injected faults. Fails on a wrong token, on an error while no fault
is injected, or if memory or descriptors grow. It runs one request at a time with three more queued, because
sharing a batch changes logits and only fixed batches can be compared with the resident server's.
"""

import http.client
import json
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import Faults, build_fault_shim, server_flags, tokens_for

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic
from pymoe.system.http_client import StatusError

PROMPTS = [tokens_for(length, seed=length) for length in (1, 3, 8, 9, 20, 40, 90, 200)]


def ask(server: Server, prompt: list[int]) -> list[int]:
    return server.complete(prompt, 12, cache_prompt=False, timeout=120)["tokens"]


def client(
    server: Server, expected: list[list[int]], seed: int, deadline: float, faulty_until: list[float]
) -> Counter[str]:
    dice, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        which, start = dice.randrange(len(PROMPTS)), time.monotonic()
        if dice.random() < 0.15:
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            connection.request(
                "POST", "/completion", json.dumps({"prompt": PROMPTS[which], "n_predict": 50, "stream": True})
            )
            time.sleep(dice.random() * 0.3)
            connection.close()
            outcomes["cancelled"] += 1
            continue
        try:
            outcomes["right" if ask(server, PROMPTS[which]) == expected[which] else "WRONG"] += 1
        except StatusError:
            outcomes["failed under a fault" if start < faulty_until[0] else "FAILED"] += 1
        time.sleep(dice.random())
    return outcomes


def inject(faults: Faults, deadline: float, faulty_until: list[float]) -> None:
    dice = random.Random(0)
    while time.monotonic() < deadline:
        time.sleep(dice.uniform(2, 8))
        fault, seconds = dice.choice([("eio", 0.5), ("flaky", 3), ("stall", 2.5)])
        if fault != "flaky":
            faulty_until[0] = time.monotonic() + seconds + 0.5
        faults.set(fault)
        time.sleep(seconds)
        faults.set("")


def main(minutes: float, folder: Path, model: Path) -> None:
    flags = [*server_flags(model), "-np", 1, "-t", 1, "--cache-ram", 0]
    with Server(flags) as resident:
        expected = [ask(resident, prompt) for prompt in PROMPTS]
    faults, faulty_until, usage = Faults(build_fault_shim(folder), folder), [0.0], []
    with (
        Server(flags, {"ONEBIT_MOE_SLOTS": "40%", "XDG_CACHE_HOME": str(folder)} | faults.variables) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        deadline = time.monotonic() + 60 * minutes
        threading.Thread(target=inject, args=(faults, deadline, faulty_until), daemon=True).start()
        clients = [pool.submit(client, server, expected, seed, deadline, faulty_until) for seed in range(4)]
        while time.monotonic() < deadline:
            time.sleep(minutes * 60 / 100)
            usage.append((server.proc("status", "VmRSS"), len(os.listdir(f"/proc/{server.process.pid}/fd"))))
        outcomes, counters = sum((each.result() for each in clients), Counter[str]()), server.counters()
    early, late = (tuple(map(max, zip(*part, strict=True))) for part in (usage[10:30], usage[-20:]))
    print(dict(outcomes), {name: counters[name] for name in ("misses", "evictions", "read_errors")})
    print(f"RSS {early[0] >> 10} KiB early and {late[0] >> 10} KiB late; descriptors {early[1]} and {late[1]}")
    assert outcomes["right"] and counters["read_errors"] and not outcomes["WRONG"] and not outcomes["FAILED"]
    assert late[0] < early[0] * 1.03 and late[1] <= early[1] + 4  # sockets come and go


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) < 3:
            synthetic.write(Path(scratch, "tiny.gguf"), synthetic.GEOMETRIES["tiny"])
        main(float(sys.argv[1]), Path(scratch), Path(sys.argv[2]) if len(sys.argv) > 2 else Path(scratch, "tiny.gguf"))
