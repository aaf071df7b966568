"""Experts have the memory of unused cells, of a pass and of checkpoints, and give it back with the same results."""

import ctypes
import json
import subprocess

import pytest
from support import GPUS, HAS_CUDA, TINY, ask, server_flags, tokens_for, wait_until

import pymoe
from pymoe import budget, programs
from pymoe.bench.server import Server
from pymoe.native import lib
from pymoe.quality import identical
from pymoe.samples import hybrid, synthetic

MIB = 1 << 20
GEOMETRY = TINY | {"experts": 256, "heads": 4, "kv_heads": 4}  # 116 MiB of experts, and 8 KiB of cells a token
SPARSE = ["CPU", *["CUDA0"] * HAS_CUDA]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    synthetic.write(folder / "plain.gguf", GEOMETRY)
    hybrid.write(folder / "hybrid.gguf", GEOMETRY, table_bytes=MIB)
    return folder


def with_slots_for(share, flags, device, folder):
    """The variables of a machine whose slots hold that share of the experts while all else is in use."""
    variables = {"ONEBIT_MOE_SLOTS": "auto", "ONEBIT_MOE_WARM": "0", "ONEBIT_MOE_DEVICE": device}
    gpus = [] if device == "CPU" else [{"free_bytes": 8 << 30, "sparse_memory": True, "cpu_twin": True}]
    machine = {"usable_bytes": 8 << 30, "gpus": gpus}
    variables["ONEBIT_MOE_MACHINE"] = str(path := folder / "machine.json")
    for _ in range(3):  # the server's caches follow the RAM
        path.write_text(json.dumps(machine))
        pool = budget.ask(list(map(str, flags)), variables)["pools"][-1]
        surplus = int(pool["room_bytes"] - pool["used_bytes"] + pool["slot_bytes"] - share * pool["expert_bytes"])
        (gpus[0] if gpus else machine)["free_bytes" if gpus else "usable_bytes"] -= surplus
    path.write_text(json.dumps(machine))
    return variables


def flags_for(model, device, *more):
    return [*server_flags(model, device), "-c", 12288, "-np", 1, "-b", 2048, "-ub", 128, "--cache-ram", 0, *more]


@pytest.mark.parametrize("device", SPARSE)
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_context_takes_its_memory_as_it_fills(wide, tmp_path, device, kind):
    flags = flags_for(wide / f"{kind}.gguf", device, "--slot-save-path", tmp_path, "--ctx-checkpoints", 2)
    prompt = tokens_for(2300)

    def converse(server, note=lambda: None):
        replies = []
        for length in (200, 2300):
            replies.append(ask(server, prompt[:length]))
            note()
        server.post("/slots/0?action=save", filename="state")
        return replies

    def go_on(server):
        server.post("/slots/0?action=restore", filename="state")
        return ask(server, prompt + expected[-1].tokens + [300])

    with Server(flags) as server:
        expected = converse(server)
        later = go_on(server)
    variables, seen = with_slots_for(0.3, flags, device, tmp_path), []
    with Server(flags, variables) as server:
        sure = budget.ask(list(map(str, flags)), variables)["slots"]
        assert converse(server, lambda: seen.append(server.counters())) == expected
        assert f"slots on {device}" in server.log()
    assert sure < seen[1]["slots"] < seen[0]["slots"] or (kind == "plain" and sure < seen[1]["slots"])
    assert seen[1]["held_experts"] > sure and seen[1]["evictions"] > 0
    with Server(flags, variables) as server:
        assert go_on(server) == later and later.reused >= len(prompt)
