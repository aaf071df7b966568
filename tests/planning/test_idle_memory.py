"""Experts have the memory of unused cells, of a pass and of checkpoints, and give it back with the same results."""

import pytest
from support import HAS_CUDA, TINY, ask, server_flags, tokens_for, with_slots_for

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import hybrid, synthetic
from pymoe.planning import budget

MIB = 1 << 20
GEOMETRY = TINY | {"experts": 256, "heads": 4, "kv_heads": 4}  # 116 MiB of experts, and 8 KiB of cells a token
SPARSE = ["CPU", *["CUDA0"] * HAS_CUDA]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    synthetic.write(folder / "plain.gguf", GEOMETRY)
    hybrid.write(folder / "hybrid.gguf", GEOMETRY, table_bytes=MIB)
    return folder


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


@pytest.mark.parametrize("device", SPARSE)
def test_a_shift_claims_every_cell_and_the_next_batch_gives_them_back(wide, tmp_path, device):
    flags, prompt = flags_for(wide / "plain.gguf", device, "--cache-reuse", 16), tokens_for(200)

    def converse(server):
        return [ask(server, prompt), ask(server, prompt[:20] + prompt[60:] + [300])]

    with Server(flags) as server:
        expected = converse(server)
    assert expected[1].reused > 100
    with Server(flags, with_slots_for(0.3, flags, device, tmp_path)) as server:
        idle = server.counters()["idle_bytes"]
        assert converse(server) == expected
        counters = server.counters()
        assert f"slots on {device}" in server.log()
    assert counters["idle_bytes"] == idle > 0 and counters["evictions"] > 0


def test_elastic_0_lends_nothing(wide, tmp_path):
    flags = flags_for(wide / "plain.gguf", "CPU")
    variables = with_slots_for(0.3, flags, "CPU", tmp_path)
    lent, kept = (budget.ask(list(map(str, flags)), variables | {"ONEBIT_MOE_ELASTIC": each}) for each in "10")
    assert lent["idle_bytes"] > 50 * MIB and kept["idle_bytes"] == 0 and lent["slots"] == kept["slots"]
