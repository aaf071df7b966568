"""The benchmark on a narrowed bus: who gets it, who is refused, and the conversation's limit."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import TINY, call

from pymoe import Error, InputError
from pymoe.lab.bench import absent, bus, card, fastest, model, ram_rates, reads, report, serve, whole
from pymoe.lab.bench.lineup import Lineup
from pymoe.lab.bench.workload import Workload
from pymoe.lab.samples import routes, synthetic
from pymoe.models import lookup
from pymoe.native import backends, libllama
from pymoe.planning import rates

GIB = 1 << 30
ROUTES = routes.generate(253, 4, 64, 2)


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "replay.gguf"
    synthetic.write(path, TINY | {"experts": 64, "used": 2}, ROUTES)
    return lookup.inspect(path)


@pytest.fixture
def work(facts, monkeypatch):
    """On a card that both CUDA and Vulkan drive."""
    monkeypatch.setattr(libllama, "device_memory", lambda _: (78 * GIB, 80 * GIB))
    monkeypatch.setattr(libllama, "backends_of_card", lambda _: ["CUDA0", "Vulkan0"])
    monkeypatch.setattr(libllama, "find_device", lambda name: name)
    monkeypatch.setattr(card, "has_own_memory", lambda _: True)
    monkeypatch.setattr(backends.Backend, "built", True)
    return Workload(facts, "CUDA0", 1, prompt=100, decode=20, turn=50, turns=3, cold=True, bus_divisor=2)


def choose(work, *names):
    return Lineup(work, "25%", None, None, []).choose(names)[0]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("moe-cache:device=Vulkan0", "it uses Vulkan0"),
        ("pymoe:device=Vulkan0", "it uses Vulkan0"),
        ("serve:flags=-dev CUDA0,Vulkan1", "it uses Vulkan1"),
        ("resident:flags=-devd Vulkan0", "it uses Vulkan0"),
        ("pymoe:flags=--rpc 127.0.0.1:1", "its workers"),
    ],
)
def test_a_contender_that_keeps_its_bus_is_refused(work, name, why):
    chosen = choose(work, "pymoe", name)
    with pytest.raises(InputError, match=f"^{name} cannot run with --bus-divisor: {why}"):
        bus.require(work, chosen)
    bus.require(replace(work, bus_divisor=1), chosen)


def test_peers_stay_on_cuda(work):
    chosen = choose(work, "moe-cache", "serve", "pymoe:device=cpu", "resident:flags=-dev none")
    bus.require(work, chosen)
    assert fastest.choices(work, chosen["moe-cache"]) == []
    assert fastest.choices(replace(work, bus_divisor=1), chosen["moe-cache"]) == ["CUDA0", "Vulkan0"]


@pytest.mark.parametrize(
    ("divisor", "message"), [(2, "pymoe cannot run with --bus-divisor"), *((n, "from 1 to 16") for n in (0, 17, 1.5))]
)
def test_a_bad_divisor_or_no_bus_is_a_mistake(tiny, divisor, message):
    done = call("bench", "model", tiny, "--device", "cpu", "--contenders", "pymoe", "--bus-divisor", divisor)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("divisor", [1, 4])
def test_every_process_gets_the_divisor_and_not_the_users(work, monkeypatch, divisor):
    given = []

    def server(flags, variables, command=()):
        given.append(variables)
        raise Error("enough")

    monkeypatch.setenv("PYMOE_BUS_DIVISOR", "3")
    monkeypatch.setattr(model, "Server", server)
    monkeypatch.setattr(serve, "Server", server)
    monkeypatch.setattr(serve, "plain_context", lambda _, variables: given.append(variables) or 768)
    monkeypatch.setattr(rates, "run_timing", lambda *arguments: given.append(arguments[-1]))
    work = replace(work, bus_divisor=divisor)
    for contender in choose(work, "pymoe", "moe-cache", "resident", "serve:flags=-ub 16").values():
        with pytest.raises(Error, match="enough"):
            model.Entrant(work, contender)
    ram_rates.measure(work)
    assert [each["PYMOE_BUS_DIVISOR"] for each in given] == [str(divisor)] * 6


def test_the_rates_are_measured_in_another_process(facts):
    assert ram_rates.measure(Workload(facts, "CPU", 1, 1, 1))["cpu_bytes_per_s"] > 1e8


def fewest_misses(visits, slots):
    """Of a cache that starts empty, knows the future, and need not keep what it uses."""
    held, misses = set(), 0
    for now, visit in enumerate(visits):
        misses += len(visit - held)
        later = {key: at for at in range(len(visits) - 1, now, -1) for key in visits[at]}
        held = set(sorted(held | visit, key=lambda key: later.get(key, len(visits)))[:slots])
    return misses


@pytest.mark.parametrize("slots", [2, 16, 40, 256])
def test_no_cache_lacks_less_than_the_limit_says(work, slots):
    least = Counter()
    for phase, batches in reads.requests(work):
        visits = [{(layer, key) for key in ROUTES[batch, layer].flat} for batch in batches for layer in range(4)]
        least[phase] += max(0, fewest_misses(visits if phase == "decode" else visits[:-1], slots) - slots)
    each = work.facts.expert_bytes / work.facts.total_experts
    for phase, count in absent.by_phase(work, np.asarray(ROUTES), slots).items():
        assert 0.7 * least[phase] - 10 <= count / each <= least[phase]


def test_a_turn_that_the_cpu_can_take_needs_no_bus(work):
    assert absent.by_phase(replace(work, turn=7), ROUTES, 2)["turn"] == 0


def test_the_limit_counts_the_bus_and_in_decode_the_cpu_too():
    figures = {"absent_bytes": {"prompt": 900, "decode": 600}, "bus_bytes_per_s": 100, "cpu_bytes_per_s": 200}
    assert whole.bus_seconds(figures, experts_on_cpu=True) == {"prompt": 3, "decode": 2}
    seconds = whole.bus_seconds(figures, experts_on_cpu=False)
    run = {"phases": {phase: {"seconds": 12, "bytes": 0} for phase in seconds}, "drive_bytes_per_s": 100}
    found = whole.against_limit(run, [], {"prompt": 700, "decode": 300}, seconds)
    assert [(each["bus_s"], each["limit_s"]) for each in found.values()] == [(9, 9), (2, 3), (11, 12)]


def test_each_card_has_its_own_absent_bytes_and_outlives_a_failed_measurement(work, monkeypatch):
    def fail(_):
        raise Error("no room")

    small = work.facts.dense_bytes + work.facts.expert_bytes // 8
    monkeypatch.setattr(ram_rates, "measure", lambda _: {"bus_bytes_per_s": 26e9, "cpu_bytes_per_s": 66e9})
    found = whole.cards(work, [small, None], None)
    assert all(found[small]["absent_bytes"].values()) and not any(found[None]["absent_bytes"].values())
    assert "a bus of 26.0 GB/s, and a CPU that reads 66.0" in report.describe_card(found[small])
    monkeypatch.setattr(ram_rates, "measure", fail)
    unmeasured = whole.cards(work, [small], None)[small]
    assert whole.bus_seconds(unmeasured, False) is None and "leaves out the bus" in report.describe_card(unmeasured)


def test_a_tokens_wait_is_split_between_the_drive_the_bus_and_the_cpu():
    stats = Counter(wait_ms=100, copy_wait_ms=20, cpu_wait_ms=50, cpu_computed=70)
    run = {"phases": {"decode": {"stats": stats, "seconds": 1, "tokens": 10}}}
    header, *_, row = report.tabulate_decode([{"contender": "pymoe", "runs": [run]}]).splitlines()
    shown = dict(zip(header.split()[3:], map(float, row.split()[1:]), strict=True))
    assert shown == {
        "ms": 100,
        "wait_ms": 10,
        "drive_wait_ms": 3,
        "copy_wait_ms": 2,
        "cpu_wait_ms": 5,
        "cpu_computed": 7,
    }


def test_a_contender_has_its_own_cpu_share(work):
    (contender,) = choose(work, "pymoe:ram=1G:cpu_share=0.5").values()
    assert contender.setting("cpu_share") == "0.5"
