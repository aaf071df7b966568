"""The server gives memory back when /proc/meminfo, as it sees that, runs low. check_lending.py takes real memory."""

import threading
from functools import partial

import pytest
from support import DEVICES, GPUS, TINY, ask, is_software, server_flags, tokens_for, wait_until

from pymoe.api.stream import Stream
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic
from pymoe.planning import budget

MIB = 1 << 20


def write_meminfo(path, available, total=1 << 40):
    path.with_suffix(".new").write_text(f"MemTotal: {total >> 10} kB\nMemAvailable: {available >> 10} kB\n")
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("device", DEVICES)
def test_slots_are_lent_and_taken_back_with_the_same_results(faults, tmp_path, device):
    if device != "CPU" and not is_software(device):
        pytest.skip("a card's own memory is not lent")
    meminfo, model = tmp_path / "meminfo", tmp_path / "model.gguf"
    synthetic.write(model, TINY | {"layers": 12})

    set_available = partial(write_meminfo, meminfo)
    flags = list(map(str, [*server_flags(model, device), "-np", 1, "-b", 128, "-ub", 32, "--cache-ram", 0]))
    variables = Stream(slots="auto", warm=False, device=device).variables() | faults.variables
    variables |= {"FAULT_MEMINFO": str(meminfo)}
    set_available(4096 * MIB)
    whole = budget.Plan.of(budget.ask(flags, variables | {"ONEBIT_MOE_RAM": "0"}))
    # With the least that is ever left to the desktop.
    set_available(whole.memory_bytes - whole.memory.slots // 8 + 256 * MIB)
    prompt = tokens_for(96 if device == "CPU" else 12)
    with Server(flags, variables) as server:
        expected = ask(server, prompt, cache_prompt=False)
        slot_bytes = server.counters()["slot_bytes"]
        assert 0 < slot_bytes < whole.memory.slots and server.counters()["lent_bytes"] == 0

        threading.Timer(0.02, set_available, [100 * MIB]).start()
        assert ask(server, prompt, cache_prompt=False) == expected
        wait_until(lambda: server.counters()["lent_bytes"], 10)
        before = server.counters()
        assert ask(server, prompt, cache_prompt=False) == expected
        assert server.counters()["evictions"] > before["evictions"] and before["lent_bytes"] > slot_bytes / 4

        set_available(4096 * MIB)
        wait_until(lambda: server.counters()["lent_bytes"] == 0, 30)
        assert ask(server, prompt, cache_prompt=False) == expected
    assert "gave back" in server.log() and "took back" in server.log()


@pytest.mark.parametrize("device", GPUS)
def test_the_tier_is_lent_and_taken_back_with_the_same_results(tiny, faults, tmp_path, device):
    meminfo = tmp_path / "meminfo"
    set_available = partial(write_meminfo, meminfo, total=8192 * MIB)  # or a container's limit would set the reserve
    set_available(4096 * MIB)
    variables = Stream(slots="25%", ram="4M", warm=False).variables() | faults.variables
    variables |= {"FAULT_MEMINFO": str(meminfo), "ONEBIT_MOE_ELASTIC": "1"}
    with Server(server_flags(tiny, device), variables) as server:
        expected = ask(server, tokens_for(4), cache_prompt=False)
        for available, lends in ((100 * MIB, True), (4096 * MIB, False)):
            set_available(available)
            wait_until(lambda lends=lends: (server.counters()["lent_bytes"] > 2 * MIB) == lends, 30)
            hits = server.counters()["ram_hits"]
            assert ask(server, tokens_for(4), cache_prompt=False) == expected
        assert server.counters()["ram_hits"] > hits
