"""The planner on real headers: built-in machines, and upstream's flags."""

import json

import pytest
from projector import projector_flags, write_projector
from support import TINY, call, call_json, tokens_for, write_hollow

from pymoe import budget
from pymoe.bench.server import Server
from pymoe.samples.synthetic import GEOMETRIES
from pymoe.stream import Stream

GIB = 1 << 30
MACHINES = ["strix-halo-128", "strix-halo-128-tuned", "nvidia-8-32", "nvidia-12-32", "nvidia-24-32", "amd-16-32"]
SHAPES = {18: (36, 128, 1024), 61: (36, 128, 3584), 111: (48, 512, 1280), 200: (60, 256, 3584)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By their size in GB."""
    folder = tmp_path_factory.mktemp("hollow")
    for size, (layers, experts, ff) in SHAPES.items():
        shape = {"layers": layers, "experts": experts, "ff": ff, "heads": 2, "kv_heads": 2}
        write_hollow(folder / f"{size}.gguf", GEOMETRIES["bench"] | shape)
    return {size: folder / f"{size}.gguf" for size in SHAPES}


def planned(model, machine, *flags):
    variables = Stream(slots="auto", machine=machine, prompt_store="8G").variables()
    return budget.Plan.of(budget.ask(["-m", str(model), *map(str, flags)], variables, pretend=True))


@pytest.mark.parametrize("machine", [*MACHINES, "laptop-16"])
def test_a_built_in_machine_serves_an_agent_from_full_pools(models, machine):
    for size, path in models.items():
        assert path.stat().st_size / 1e9 == pytest.approx(size, rel=0.08)
        plan = planned(path, machine)
        assert plan.fits and plan.context >= 32768, size
        assert all(pool.used_bytes <= pool.room_bytes for pool in plan.pools), size
        ram, all_experts = plan.pools[0], sum(pool.expert_bytes for pool in plan.pools)
        if plan.memory.slots + plan.tier_bytes < 0.99 * all_experts:
            assert ram.room_bytes - ram.used_bytes < 1.01 * GIB, size


def test_upstreams_flags_change_the_plan(models, tmp_path):
    def plan(*flags):
        return planned(models[61], "nvidia-12-32", "-c", 32768, "-ub", 512, "-b", 2048, *flags)

    plain = plan()
    assert plain.fits and plan("-ctk", "q4_0", "-ctv", "q4_0").memory.kv < 0.3 * plain.memory.kv
    assert (plain.context, plan("-np", 4).context) == (32768, 8192)
    for flags in (["-ngl", 20], ["-ot", r"blk\.[0-9]\.ffn_.*_exps=CPU"], ["--n-cpu-moe", 10]):
        moved = plan(*flags)
        assert moved.fits and moved.pools[0].slot_bytes > 4 * GIB, flags
    seeing = plan(*projector_flags(write_projector(tmp_path / "mmproj.gguf", embd=2048)))
    assert plain.memory.companions == 0 and seeing.memory.companions > (tmp_path / "mmproj.gguf").stat().st_size
    assert seeing.tier_bytes + seeing.memory.slots <= plain.tier_bytes + plain.memory.slots


def test_plan_takes_a_name_or_a_file(models, tmp_path):
    (named,) = call_json("plan", models[111], "--machine", "strix-halo-128")["plans"]
    assert named["device"] == "Vulkan0" and named["tier_bytes"] > 30 * GIB
    assert 0 < named["decode_tok_s"][0] < named["decode_tok_s"][1]
    file = tmp_path / "machine.json"
    file.write_text(json.dumps({"machine": {"usable_bytes": 8 * GIB}}))
    (filed,) = call_json("plan", models[18], "--machine", file)["plans"]
    assert (filed["device"], filed["budget_bytes"]) == ("CPU", 8 * GIB)
    for content, cause in (("{", "describe"), ('{"version": 2}', "later"), ('{"usable_bytes": -1}', "positive")):
        file.write_text(content)
        done = call("plan", models[18], "--machine", file)
        assert done.returncode == 2 and cause in done.stderr
    assert "laptop-16" in call("plan", models[18], "--machine", "abacus").stderr


@pytest.mark.parametrize("flags", [[], ["-ngl", 2], ["-ot", "exps=CPU"]])
def test_a_plan_for_a_small_vulkan_card_loads(tiny, tmp_path, flags):
    """The card has room for about half the experts."""
    common = ["-m", str(tiny), "-c", "256", "-b", "32", "-ub", "32", "-np", "1", "--metrics", *map(str, flags)]
    file = tmp_path / "machine.json"
    variables = Stream(slots="auto", machine=str(file), warm=False).variables()

    def describe(free_bytes):
        file.write_text(json.dumps({"usable_bytes": 4 * GIB, "gpus": [{"free_bytes": free_bytes, "bus_rate": 1e12}]}))
        return budget.Plan.of(budget.ask(common, variables))

    card = describe(GIB).pools[1]
    plan = describe(GIB - (card.room_bytes - card.used_bytes) - card.expert_bytes // 4)
    assert plan.fits and plan.resident == ("-ot" in flags)
    with Server(common, variables) as server:
        assert len(server.complete(tokens_for(8), 4)["tokens"]) == 4
        held = server.counters().get("slot_bytes", plan.memory.slots)
    assert plan.memory.slots * (1 - 2 / TINY["experts"]) <= held <= plan.memory.slots


def test_a_dry_run_refuses_what_the_server_would(tiny):
    for flags, cause in ((["--bogus"], "--bogus"), (["-ctk", "q3"], "q3"), (["-md", "absent.gguf"], "absent.gguf")):
        done = call("serve", "-m", tiny, "--dry-run", "-dev", "none", *flags)
        assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_serve_gives_its_address_and_warns_of_an_open_one(tiny):
    def printed(*flags):
        return call("serve", "-m", tiny, "--dry-run", "-dev", "none", "-c", 1024, "-ub", 64, *flags).stdout

    assert "http://127.0.0.1:9931" in printed() and "warning" not in printed()
    assert "context 256 tokens" in printed("-np", 4)
    assert "--api-key" in printed("--host", "0.0.0.0").splitlines()[-1]
    assert "warning" not in printed("--host", "0.0.0.0", "--api-key", "secret")
