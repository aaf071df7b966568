import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import TINY, pymoe_command, pymoe_json

from pymoe import Error, InputError, Stats, Stream
from pymoe.lab.bench import limit, model, report
from pymoe.lab.bench.lineup import Lineup
from pymoe.lab.bench.race import Race
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.workload import Workload, check_replay, prompt_tokens, rehearse
from pymoe.lab.samples import routes, synthetic
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.traces import Trace

CPU = ["--device", "cpu", "-t", 1]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "replay.gguf"
    pymoe_json("sample", "synthetic", path, "--routes", "generated", "--mtp", 0.7)
    return path


@pytest.fixture
def work(replay):
    return Workload(lookup.inspect(replay), "Vulkan0", 1, prompt=16, decode=8)


def choose(work, *names, **given):
    return Lineup(work, "25%", None, None, ["--for-all"], **given).choose(names)


def choose_alone(work, name):
    return Lineup(work, "25%", None, None, []).make(name)


def test_stream_spells_drives(tiny):
    assert Stream(pace=14.0, mirrors=tiny).variables().items() >= {
        ("ONEBIT_MOE_PACE", "14"),
        ("ONEBIT_MOE_MIRRORS", str(tiny)),
    }
    listed = Stream(pace=[3.7, 1], mirrors=[tiny, str(tiny)])
    assert listed.variables() == Stream(pace="3.7,1", mirrors=f"{tiny}:{tiny}").variables()
    with pytest.raises(InputError, match="separates"):
        Stream(mirrors=["a:b"])


def test_a_miss_that_the_tier_serves_does_not_lower_the_hit_rate():
    assert Stats(used=8, misses=4, ram_hits=2).hit_rate == 0.75


def test_a_name_carries_its_settings(work, tiny):
    names = ["pymoe", f"pymoe@50%:prefetch=auto:mirrors={tiny}:{tiny}:flags=-a 'b c'", "pymoe:pace=4,0.5"]
    plain, own, two = choose(work, *names, pace="3")[0].values()
    assert (plain.setting("slots"), plain.setting("prefetch"), plain.paced_bytes_per_s) == ("25%", "0", 3e9)
    assert (own.setting("slots"), own.setting("prefetch"), own.paced_bytes_per_s) == ("50%", "auto", 9e9)
    assert own.flags[-3:] == ["--for-all", "-a", "b c"]
    assert two.mirrors == work.facts.shards and two.paced_bytes_per_s == 4.5e9


def test_upstreams_cache_is_pinned_and_as_large_as_the_slots(work):
    ours, cache, shared = choose(work, "pymoe@50%", "moe-cache@50%", "moe-cache-cpu")[0].values()
    assert cache.flags[:5] == ["--cpu-moe", "--load-mode", "none", "--moe-cache-mib", str(ours.on_device >> 20)]
    assert "--no-host" not in cache.flags and "--moe-cache-cpu-share" in shared.flags


def test_a_memory_map_is_left_out_beside_a_paced_drive(work):
    chosen, left_out = choose(work, pace="3.7")
    assert list(left_out) == ["mmap"] and {"pymoe", "resident", "moe-cache"} <= set(chosen)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pymoe:pace=3.7", "mmap"], "cannot be paced"),
        (["pymoe:pase=3.7"], "no setting 'pase'"),
        (["pymoe:pace=0"], "(?i)pace|rate"),
        (["pymoe:mirrors=/nowhere"], "/nowhere"),
        (["pymoe:flags='"], "do not parse"),
        (["resident:pace=3.7"], "only settings are flags and device"),
        (["pymoe:pace"], "no contender"),
    ],
)
def test_bad_contenders_are_refused(work, names, message):
    with pytest.raises(InputError, match=message):
        choose(work, *names)


def test_a_replay_starts_over_only_once_the_policy_has_forgotten_it(work):
    with pytest.raises(InputError, match="replays 253 tokens"):
        check_replay(work, conversations=11)
    long = replace(work, facts=replace(work.facts, replay_tokens=1024))
    check_replay(long, conversations=100)
    assert prompt_tokens(None, long, 1023, 2) == [synthetic.FIRST + 1023, synthetic.FIRST]


@pytest.mark.parametrize(("needed", "share", "over_sum"), [(100, 0.4, 5 / 3), (400, 0.8, 5 / 6)])
def test_the_limit_is_the_slower_of_compute_and_reads(needed, share, over_sum):
    def run(seconds):
        return {"phases": {"decode": {"seconds": seconds, "needed_bytes": needed}}, "drive_bytes_per_s": 100}

    found = limit.against_limit(run(5), [run(3), run(2)])["decode"]
    assert (found["share"], found["over_sum"]) == pytest.approx((share, over_sum))


def test_a_filling_tier_is_waited_for():
    held = iter([0, 3, 3, 8, 8, None])
    model.settle(SimpleNamespace(counters=lambda: {"bytes_read": 0, "ram_slots": 8, "ram_resident": next(held)}))
    assert list(held) == [None]


def test_a_rehearsal_has_the_prompts_shapes(work):
    agent = replace(work, device="CPU", prompt=40, decode=2, turn=20, turns=3)
    with Server([*model.server_flags(agent), "--metrics"], Stream("100%", warm=False).variables()) as server:
        rehearse(server, agent)
        counters = server.counters()
    assert (counters["prompt_tokens"], counters["decode_tokens"]) == (40 + 21, 2 + 2)


def test_an_agents_conversation_on_loaded_servers(replay, tmp_path):
    always_drafts = "pymoe:prefetch=2:schedule=batch:flags=--spec-type draft-mtp"
    names = ["pymoe", always_drafts, "resident", "pymoe:flags=--no-such-flag"]
    done = pymoe_command(
        *("bench", "model", replay, "--slots", "25%", "--drive", 2, "--keep-loaded", "--rounds", 2, *CPU),
        *("--workload", "agent", "--prompt", 24, "--turn", 11, "--decode", 16, "--turns", 2),
        *("--save", tmp_path / "out.json", "--contenders", *names, "--", "--no-warmup"),
    )
    result = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 1 and "--no-such-flag" in result["error"]
    assert "share of limit" in done.stdout and f"{names[1]}: prediction is perfect" in done.stdout
    plain, drafting, resident = result["results"]
    assert all(row["same_tokens"] and "--no-warmup" in row["flags"] for row in result["results"])
    for run, yardstick in zip(plain["runs"], resident["runs"], strict=True):
        prompt, turn, decode = (run["phases"][phase] for phase in ("prompt", "turn", "decode"))
        assert run["followed"] and (prompt["tokens"], turn["tokens"], decode["tokens"]) == (24, 12, 32)
        assert (turn["stats"]["prompt_tokens"], decode["stats"]["decode_tokens"]) == (12, 32)
        assert run["limit"]["decode"]["reads_s"] == decode["needed_bytes"] / 2e9 > 0
        assert run["limit"]["decode"]["resident_s"] == yardstick["phases"]["decode"]["seconds"]
    drafts = [run["phases"]["decode"] for run in drafting["runs"]]
    assert all(0 < each["accepted"] < each["drafted"] for each in drafts)


def test_generated_routes_are_as_hard_to_cache_as_recorded_ones(tmp_path):
    generated = routes.generate(2048, 36, 128, 4)
    np.savez(tmp_path / "routes.npz", routes=generated, n_expert=128)
    trace = Trace(tmp_path / "routes.npz")
    lru, best = (trace.simulate(policy, "25%", 512)["hit_rate"] for policy in ("g-lru", "opt"))
    assert lru == pytest.approx(0.851, abs=0.02) and best == pytest.approx(0.926, abs=0.02)


def test_generated_routes_follow_their_seed():
    first, again, other = (routes.generate(64, TINY["layers"], 16, 4, seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert (np.diff(np.sort(first)) > 0).all()


@pytest.fixture
def twins(monkeypatch):
    """The software device stands in for a card that two back ends drive, and the CPU for the other of them."""
    monkeypatch.setattr(libllama, "card_of", lambda name: "card" if name in ("CPU", "Vulkan0") else name)


@pytest.mark.parametrize(("rates", "best"), [({"Vulkan0": 50, "CPU": 90}, "CPU"), ({"Vulkan0": 50}, "Vulkan0")])
def test_each_peer_gets_its_fastest_back_end(work, twins, monkeypatch, rates, best):
    def run_once(_, contender, warm_up):
        if contender.device not in rates:
            raise Error("out of memory")
        return {"prompt_tok_s": 1000, "decode_tok_s": rates[contender.device]}

    monkeypatch.setattr(model, "run_once", run_once)
    names = ["pymoe", "moe-cache", "moe-cache:device=vulkan0", "resident:flags=-dev Vulkan0"]
    race = Race(work, choose(work, *names)[0], False, True)
    race.choose_backends()
    assert [each.device for each in race.chosen.values()] == [None, best, "Vulkan0", None]
    assert list(race.trials) == ["moe-cache"] and race.trials["moe-cache"]["Vulkan0"] == 16 / 1000 + 8 / 50
    assert f"moe-cache ran on {best}" in report.describe_trials(race)[0]


def test_a_peer_runs_on_the_back_end_that_it_was_given(work, twins):
    with model.entered(work, choose_alone(work, "resident:device=cpu")) as entrant:
        assert entrant.server.process.args[entrant.server.process.args.index("-dev") + 1] == "none"


def test_a_peer_cannot_move_to_another_card(work):
    with pytest.raises(InputError, match="the benchmark's own card: use Vulkan0"):
        choose_alone(work, "resident:device=cpu")


def test_a_card_with_two_back_ends_counts_once(monkeypatch):
    monkeypatch.setattr(libllama, "devices", lambda: dict.fromkeys(["CUDA0", "Vulkan0", "Vulkan1", "CPU"]))
    monkeypatch.setattr(libllama, "card_of", lambda name: "01:00" if name in ("CUDA0", "Vulkan1") else name)
    assert libllama.gpus() == ["CUDA0", "Vulkan0"] and libllama.backends_of_card("Vulkan1") == ["CUDA0", "Vulkan1"]
