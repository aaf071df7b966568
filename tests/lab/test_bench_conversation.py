"""The benchmark of a whole conversation: serve as a contender, a small card, a cold cache folder, and the limit."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import TINY, call, call_json

from pymoe import Error, InputError
from pymoe.commands.bench import CONVERSATION
from pymoe.lab.bench import card, foreseen, model, reads, serve, whole
from pymoe.lab.bench.cold import cold_cache
from pymoe.lab.bench.lineup import Lineup
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.workload import Workload, replayed_conversation, shorten
from pymoe.lab.samples import routes, synthetic
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.planning import estimate
from pymoe.system.folders import cache_folder

GIB = 1 << 30
GEOMETRY = TINY | {"experts": 64, "used": 2}
ROUTES = routes.generate(253, 4, 64, 2)
SHORT = ["--workload", "conversation", "--prompt", 40, "--turn", 9, "--decode", 4, "--rounds", 1, "--device", "cpu"]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "replay.gguf"
    synthetic.write(path, GEOMETRY, ROUTES)
    return path


@pytest.fixture
def work(replay):
    return Workload(lookup.inspect(replay), "CPU", 1, prompt=300, decode=20, turn=50, turns=3, batch=512, cold=True)


@pytest.fixture
def on_a_card(work, monkeypatch):
    """Chooses contenders for 74 GiB of experts and a card of 78."""
    monkeypatch.setattr(libllama, "device_memory", lambda _: (78 * GIB, 80 * GIB))
    large = replace(work, device="Vulkan0", facts=replace(work.facts, expert_bytes=74 * GIB))
    return lambda *names, vram=(), **given: Lineup(large, "25%", None, None, [], vram, **given).choose(names)[0]


def test_the_prompt_cycles_and_the_rest_is_new(work):
    full = replace(work, facts=replace(work.facts, replay_tokens=2304), prompt=28000, decode=96, turn=400)
    steps = [token - synthetic.FIRST for token in replayed_conversation(full)]
    assert steps == [i % 600 for i in range(27999)] + list(range(600, 1692))
    shapes = [(phase, len(batches), len(batches[0])) for phase, batches in reads.requests(full)]
    assert shapes == [("prompt", 1, 1024), ("decode", 96, 1), *[("turn", 1, 401), ("decode", 96, 1)] * 2]
    assert set(reads.condense(range(3000))) == set(range(3000))


@pytest.mark.parametrize(("prompt", "batch", "short"), [(100000, 512, 4256), (28000, 4096, 11616), (9000, None, 9000)])
def test_a_rehearsal_drops_whole_micro_batches(work, prompt, batch, short):
    assert shorten(replace(work, prompt=prompt), batch).prompt == short


def test_the_routes_are_read_from_the_routers(tmp_path):
    synthetic.write(tmp_path / "drafting.gguf", GEOMETRY, ROUTES, mtp=0.5)
    found = reads.read_replay(lookup.inspect(tmp_path / "drafting.gguf"))
    assert np.array_equal(found.routes, ROUTES) and found.kv_bytes_per_token == 4 * 2 * 128 * 2


def test_the_limits_reads_are_those_of_a_server_with_one_batch_for_each_prompt(work):
    simulated = reads.Reads(work, reads.read_replay(work.facts))
    each = work.facts.expert_bytes / work.facts.total_experts
    memory = int(work.facts.dense_bytes + work.length * 2048 + 130.5 * each)
    assert simulated.slots(memory) == 130
    small, large = simulated.by_phase(memory), simulated.by_phase(GIB)
    run = model.run_once(work, Lineup(work, "130", None, None, []).make("pymoe:one_pass=0"), warm_up=False)
    assert run["followed"]
    for phase, figures in run["phases"].items():
        assert small[phase] / each == pytest.approx(figures["stats"]["misses"], rel=0.15)
    assert small["prompt"] == large["prompt"] and small["turn"] > 1.3 * large["turn"]
    assert sum(large.values()) <= work.facts.expert_bytes


def test_the_whole_limit_adds_each_phases_longer_time():
    def run(prompt, decode):
        phases = {"prompt": {"seconds": prompt, "bytes": 7}, "decode": {"seconds": decode, "bytes": 9}}
        return {"phases": phases, "drive_bytes_per_s": 100}

    found = whole.against_limit(run(12, 8), [run(2, 4), run(1, 3)], {"prompt": 700, "decode": 100})
    assert [found[phase]["limit_s"] for phase in ("prompt", "decode", "whole")] == [7, 3, 10]
    assert (found["whole"]["share"], found["whole"]["limit_bytes"], found["whole"]["bytes"]) == (0.5, 800, 16)
    assert whole.against_limit(run(12, 8), [run(1, 3)], None)["whole"]["share"] == 0.2
    assert whole.against_limit(run(12, 8), [], None)["whole"]["share"] is None


def test_each_card_has_its_contenders_and_resident_has_the_whole(on_a_card):
    chosen = on_a_card("serve", "serve:vram=24G", "resident", vram=["8G", "12G"], recall=0.75)
    sizes = {"serve:vram=8G": 8 * GIB, "serve:vram=12G": 12 * GIB, "serve:vram=24G": 24 * GIB, "resident": None}
    assert {name: each.vram for name, each in chosen.items()} == sizes
    plain = chosen["serve:vram=8G"]
    assert plain.variables == plain.plain_variables == {"ONEBIT_MOE_SLOTS": "auto", "ONEBIT_MOE_RECALL": "0.75"}
    assert not plain.flags and not plain.foresees and on_a_card("serve")["serve"].foresees


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("serve:vram=79G", "has 78.0 GiB free"),
        ("resident:vram=8G", "whole card"),
        ("moe-cache@100%:vram=1K", "does not fit in 1 KiB"),
    ],
)
def test_a_card_that_cannot_be_made_is_refused(on_a_card, name, message):
    with pytest.raises(InputError, match=message):
        on_a_card(name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--vram", "8G"], "the device is the CPU"), (["--keep-loaded"], "starts cold"), (["--recall", 1], "replays")],
)
def test_what_cannot_be_done_is_refused(tiny, flags, message):
    done = call("bench", "model", tiny, *SHORT, *flags)
    assert done.returncode == 2 and message in done.stderr


def test_a_cards_surplus_is_held_in_cleared_pieces(monkeypatch):
    held, cleared, most = [], [], [3]
    stand_in = SimpleNamespace(
        ggml_backend_dev_buffer_type=lambda _: None,
        ggml_backend_buft_get_max_size=lambda _: 40,
        ggml_backend_buft_alloc_buffer=lambda _, size: len(held) < most[0] and (held.append(size) or size),
        ggml_backend_buffer_clear=lambda buffer, _: cleared.append(buffer),
        ggml_backend_buffer_free=held.remove,
    )
    monkeypatch.setattr(card, "lib", stand_in)
    monkeypatch.setattr(card, "SETTLING_S", 0)
    rising = iter([10, 60])  # the last server's memory is still coming back
    monkeypatch.setattr(libllama, "device_memory", lambda _: (next(rising, 100), 128))
    with card.leave_only("CPU", 12):
        assert held == cleared == [40, 40, 8]
    most[0] = 2
    with pytest.raises(Error, match="gave only"), card.leave_only("CPU", 12):
        pass
    assert not held


def test_a_cold_cache_shares_only_shaders_and_measurements():
    ours = cache_folder()
    for folder in (ours / "prompts", ours.parent / "old_shaders"):
        folder.mkdir(parents=True)
    (ours / "rates.json").write_text("before")
    with cold_cache() as variables:
        scratch = Path(variables["XDG_CACHE_HOME"])
        assert [(path.name, path.read_text()) for path in (scratch / "pymoe").iterdir()] == [("rates.json", "before")]
        (scratch / "pymoe/rates.json").write_text("after")
        for name in ("pymoe/hot", "old_shaders/one", "new_shaders/two"):
            (scratch / name).mkdir(parents=True)
    left = {str(path.relative_to(ours)) for path in ours.rglob("*")}
    assert left == {"prompts", "rates.json"} and (ours / "rates.json").read_text() == "after"
    assert (ours.parent / "old_shaders/one").is_dir() and (ours.parent / "new_shaders/two").is_dir()


def test_serve_is_timed_cold_against_one_limit(replay, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(serve, "plain_context", lambda _, variables: started.append(variables) or 768)
    names = ["serve", "serve@25%:flags=-ub 16 -b 16", "resident"]
    done = call("bench", "model", replay, *SHORT, "--drive", 1, "--save", tmp_path / "out", "--contenders", *names)
    assert done.returncode == 0, done.stderr
    assert f"{names[1]} chose -c 768 -ub 16 -b 16" in done.stdout and "recall of 0.75" in done.stdout
    assert [(each["ONEBIT_MOE_SLOTS"], each["ONEBIT_MOE_PACE"]) for each in started] == [("auto", "1")]
    results = json.loads((tmp_path / "out").read_text())["results"]
    plain, tuned, resident = (row["runs"][0] for row in results)
    assert plain["followed"] and tuned["followed"] and "cost" in plain["plan"]
    assert [step["tokens"] for step in tuned["requests"]] == [40, 4, 10, 4, 10, 4]
    assert all(step["seconds"] > step["server_s"] for step in tuned["requests"])
    ours, theirs = tuned["limit"]["whole"], plain["limit"]["whole"]
    assert ours["limit_s"] == theirs["limit_s"] >= resident["whole_s"] - 1e-9
    assert ours["bytes"] > ours["limit_bytes"] == theirs["limit_bytes"] > 0
    assert results[1]["ratios"]["whole"] == [tuned["whole_s"] / plain["whole_s"]]
    assert {path.name for path in cache_folder().iterdir()} <= {"rates.json"}


def test_the_experts_held_after_the_answers_are_set_against_the_limits(replay, tmp_path, monkeypatch):
    counters, complete, held = Server.counters, Server.complete, []

    def answer(server, prompt, count):
        held.append(10 * len(held) if count > 1 else 999)
        return complete(server, prompt, count)

    monkeypatch.setattr(Server, "complete", lambda server, prompt, count, **_: answer(server, prompt, count))
    monkeypatch.setattr(Server, "counters", lambda server: counters(server) | {"held_experts": [0, *held][-1]})
    flags = ["--drive", 1, "--save", tmp_path / "out", "--contenders", "pymoe@25%", "resident"]
    done = call("bench", "model", replay, *SHORT, *flags)
    data = json.loads((tmp_path / "out").read_text())
    ours, resident = (row["runs"][0] for row in data["results"])
    assert (ours["held_experts"], ours["held_over_limit"]) == (30, 30 / data["cards"][0]["slots"])
    assert "held_experts" not in resident and "against_plan" not in ours and "held / limit's" in done.stdout
    assert whole.held({"requests": [{"phase": "decode"}]}, 100) == {}
    assert whole.held(ours, None) == {"held_experts": 30, "held_over_limit": None}


@pytest.mark.parametrize("mtp", [None, 0.5])
def test_serve_is_set_against_what_plan_predicts(tmp_path, monkeypatch, mtp):
    synthetic.write(path := tmp_path / "model.gguf", GEOMETRY, ROUTES, mtp=mtp)
    monkeypatch.setattr(serve, "plain_context", lambda *_: 768)
    done = call("bench", "model", path, *SHORT, "--drive", 1, "--save", tmp_path / "out", "--contenders", "serve@25%")
    assert "with a trace" in done.stdout and "without a trace" in done.stdout and "scaled by" in done.stdout
    run = json.loads((tmp_path / "out").read_text())["results"][0]["runs"][0]
    work = Workload(lookup.inspect(path), "CPU", 1, prompt=40, decode=4, turn=9, turns=3, cold=True)
    trace, found = foreseen.trace_of(work), run["against_plan"]
    assert (trace.summary["prompt_tokens"], trace.summary["decode_tokens"]) == (40 + 10 + 10, 12)
    assert np.array_equal(trace.routes()[:, :4], ROUTES[np.array(replayed_conversation(work)[:72]) - synthetic.FIRST])
    for kind, given in (("with_trace", trace), ("without_trace", None)):
        likely = estimate.forecast(work.facts, run["plan"], 1e9, given)["conversation"]
        seconds = [likely.prompt_s * 40 / likely.prompt_tokens, likely.turn_s * 18 / 400, likely.token_s * 12]
        assert [each["predicted_s"] for each in found[kind].values()] == pytest.approx([*seconds, sum(seconds)])
        assert found[kind]["whole"]["over_predicted"] == pytest.approx(run["whole_s"] / sum(seconds))
    assert found["with_trace"] != found["without_trace"]
    # The usual conversation is the plan's own.
    usual = replace(work, **CONVERSATION | {"prompt": likely.prompt_tokens})
    assert foreseen.compare(usual, run, likely)["whole"]["predicted_s"] == pytest.approx(likely.conversation_s)


def test_a_model_declares_the_context_that_it_is_given(work, tmp_path):
    call_json("sample", "synthetic", tmp_path / "short.gguf", "--context", 1024)
    assert serve.plain_context(replace(work, facts=lookup.inspect(tmp_path / "short.gguf")), {}) == 1024
    assert synthetic.GEOMETRIES["flash-next"]["context"] == synthetic.GEOMETRIES["bench"]["context"] == 131072
