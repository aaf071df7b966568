import os
import re
import subprocess
import sys
import time

import pytest
from support import DEVICES, ROOT, TINY, call, call_json, pymoe_command, pymoe_json, server_flags

from pymoe import programs
from pymoe.commands import catalog
from pymoe.commands.sweep import best_pick
from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.models import lookup
from pymoe.native import libllama

TRACES = sorted((ROOT / "traces").glob("*.tsv"))
CPU = ["--device", "cpu"]


def test_inspect(tiny):
    facts = call_json("inspect", tiny)
    q4, q6 = 256 * 144, 256 * 210
    assert (facts["layers"], facts["experts"], facts["top_k"]) == (4, 16, 4)
    assert facts["expert_bytes"] == 16 * (10 * q4 + 2 * q6) == 4 * facts["bytes_per_token"]


def test_run(granite):
    result = pymoe_json("run", "-m", granite, "-p", "The capital of France is", "-n", 4, "--moe-slots", "25%", *CPU)
    assert "Paris" in result["text"] and result["stats"]["evictions"] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_verify(tiny, device):
    result = call_json("verify", "-m", tiny, "--device", device, "--tokens", 32)
    assert result["exact"] and result["kl"] == 0 and result["top1"] == 1
    assert result["perplexity"] == result["resident_perplexity"]
    assert result["stats"]["device"] == device and result["stats"]["evictions"] > 0


def test_verify_agrees_with_llama_perplexity_on_substitution(granite, tmp_path):
    text = tmp_path / "text"
    text.write_text(samples.text())
    variables = {"ONEBIT_MOE_PREFETCH": "0", "ONEBIT_MOE_WARM": "0"}  # so that both runs substitute alike
    ours = call_json(
        "verify",
        "-m",
        granite,
        "--moe-slots",
        "50%",
        "--moe-subst",
        0.5,
        "--text",
        text,
        "--tokens",
        128,
        *CPU,
        env=variables,
    )
    command = [programs.path("llama-perplexity"), "-m", granite, "-f", text, "--kl-divergence-base", tmp_path / "base"]
    command += ["-c", "128", "-b", "128", "-ub", "1", "--chunks", "1", "--no-repack", "-dev", "none"]
    subprocess.run(command, check=True, capture_output=True)
    variables |= {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_SUBST": "0.5"}
    theirs = subprocess.run(
        [*command, "--kl-divergence"], env=os.environ | variables, capture_output=True, text=True, check=True
    ).stdout
    assert not ours["exact"] and ours["stats"]["substituted"] > 0
    _, _, kl, _, top1 = map(float, re.findall(r"(\S+) ±", theirs)[:5])  # the table's one row
    assert ours["kl"] == pytest.approx(kl, rel=0.02)
    assert 100 * ours["top1"] == pytest.approx(top1, abs=0.01)


def test_trace_records_a_chat_with_predictions(granite, tmp_path):
    chat, out = tmp_path / "chat.txt", tmp_path / "trace.tsv"
    chat.write_bytes(b"\xef\xbb\xbfName some colours.\r\n\r\nAnd some animals?\r\n")
    result = call_json("trace", "-m", granite, "--chat", chat, "-n", 6, "-o", out, *CPU)
    phases = "".join(line.split("\t")[2] for line in out.read_text().splitlines()[1:] if line.split("\t")[1] == "0")
    assert re.fullmatch("P+D{5}P+D{5}", phases)
    assert {row["predictor"]: row["recall"] for row in result["predictors"]}["one ahead, k"] > 0.8


def test_the_simulator_and_the_live_cache_agree(tiny, tmp_path):
    out = tmp_path / "trace.tsv"
    variables = {
        "ONEBIT_MOE_TRACE": str(out),
        "ONEBIT_MOE_POLICY": "lru",
        "ONEBIT_MOE_PREFETCH": "0",
        "ONEBIT_MOE_WARM": "0",
    }
    live = call_json("verify", "-m", tiny, "--moe-slots", 32, "--moe-subst", 1, "--tokens", 64, *CPU, env=variables)[
        "stats"
    ]
    (simulated,) = call_json("policy", out, "--slots", 32, "--policy", "lru")["results"]
    replayed = call_json("moe-cache", "--model", tiny, "--trace", out, "--slots", 32, "--policy", "lru")["stats"]
    assert live["misses"] == replayed["misses"] == round((1 - simulated["hit_rate"]) * live["used"]) > 32


@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.stem)
def test_the_default_policy_meets_its_target_on_the_shipped_traces(trace, tmp_path):
    shares = ["12.5%", "25%", "2%", "5%", "37%", "50%", "75%", "90%"]
    results = call_json(
        "policy", trace, "--slots", *shares, "--policy", "g-lru", "default", "opt", "--plot", tmp_path / "plot.svg"
    )["results"]
    lru, ours, bound = (
        [row["hit_rate"] for row in results if row["policy"] == name] for name in ("g-lru", "default", "opt")
    )
    assert sum((ours[i] - lru[i]) / (bound[i] - lru[i]) for i in (0, 1)) / 2 > 0.25
    assert all(low - 0.005 <= rate <= high for low, rate, high in zip(lru, ours, bound, strict=True))
    assert "g-lru" in (tmp_path / "plot.svg").read_text()


def test_with_the_cpu_a_slot_is_earned():
    flags = ["policy", ROOT / "traces/granite-code.tsv", "--slots", "12.5%", "--policy", "default", "--warm", 8]
    (usual,) = call_json(*flags)["results"]
    found = call_json(*flags, "--cpu-share", 1)
    (row,) = found["results"]
    assert row["admitted_per_token"] == row["admitted"] / (found["decode_tokens"] - 8)
    assert 0 < row["admitted_per_token"] < min(row["misses_per_token"], usual["misses_per_token"])
    text = call(*flags, "--cpu-share", 1).stdout
    assert "admissions a token" in text and f", {row['admitted_per_token']:.1f}" in text
    assert "admissions" not in call(*flags).stdout


def test_a_trace_sorted_by_layer_gives_the_same_result(tmp_path):
    header, *lines = (ROOT / "traces/granite-code.tsv").read_text().splitlines()
    (tmp_path / "sorted.tsv").write_text("\n".join([header, *sorted(lines, key=lambda line: int(line.split()[1]))]))
    flags = ["--slots", "25%", "--policy", "g-lru", "default"]
    ours, usual = (
        call_json("policy", path, *flags) for path in (tmp_path / "sorted.tsv", ROOT / "traces/granite-code.tsv")
    )
    assert ours["results"] == usual["results"]


def test_upstreams_own_trace_is_read(tiny, tmp_path):
    flags = [*server_flags(tiny, "Vulkan0"), "--cpu-moe", "--moe-cache-mib", 4]
    with Server(flags, {"LLAMA_MOE_CACHE_TRACE": str(tmp_path / "trace")}) as server:
        server.complete([300], 8)
        server.process.terminate()
        server.process.wait()
    result = call_json("policy", tmp_path / "trace")
    assert (result["layers"], result["experts"], result["top_k"]) == (4, 16, 4) and result["decode_tokens"] >= 8


def test_replay_prefetch_modes(granite):
    def replay(*flags):
        return call_json(
            "moe-cache",
            "--model",
            granite,
            "--trace",
            TRACES[0],
            "--slots",
            "50%",
            "--tokens",
            8,
            "--warm",
            4,
            "--compute-ms",
            48,
            *flags,
        )["stats"]

    plain, guessed, oracle = replay(), replay("--prefetch", "2k", "--lookahead", 2), replay("--prefetch", "oracle")
    assert plain["used"] == guessed["used"] == oracle["used"] == 8 * 24 * 8
    assert plain["prefetched"] == oracle["prefetch_wasted"] == 0
    assert min(guessed["prefetch_hits"], guessed["prefetch_wasted"], oracle["prefetch_hits"]) > 0


def test_a_replay_over_a_tier_gives_slots_only_to_those_that_earn_them(granite):
    def replay(share):
        env = {"ONEBIT_MOE_RAM": "400M", "ONEBIT_MOE_CPU_SHARE": share}
        flags = ["--slots", "25%", "--tokens", 32, "--warm", 4, "--compute-ms", 1]
        return call_json("moe-cache", "--model", granite, "--trace", TRACES[0], *flags, env=env)["stats"]

    uploaded, shared = replay("0"), replay("auto")
    assert uploaded["cpu_computed"] == uploaded["promoted"] == 0
    assert 0 < shared["promoted"] < shared["cpu_computed"] <= shared["misses"]
    assert 0 < shared["uploaded_bytes"] < uploaded["uploaded_bytes"] / 2
    assert min(uploaded["ram_hits"], shared["ram_hits"], shared["bytes_read"]) > 0


def test_bench_model_on_a_model_that_replays_a_trace(tmp_path):
    path = tmp_path / "replay.gguf"
    call_json("sample", "synthetic", path, "--routes", TRACES[0])
    result = call_json("bench", "model", path, "--slots", "25%", "--prompt", 16, "--decode", 8, "--rounds", 1, *CPU)
    runs = {row["contender"]: row for row in result["results"]}
    assert list(runs) == ["pymoe", "resident", "resident-repack", "mmap", "prior-art"]
    assert all(row["same_tokens"] for row in runs.values())
    assert runs["pymoe"]["runs"][0]["decode_stats"]["prefetched"] == 0 and result["limit"]["decode_tok_s"] > 0


def test_bench_drive_and_experts(tiny):
    rates = call_json("bench", "drive", tiny, "--chunk-kb", 64, "--depth", 1, 4, "--seconds", 0.05)["results"]
    blocks = call_json("bench", "experts", tiny)["results"]
    assert len(rates) == 4 and {block["device"] for block in blocks} == set(DEVICES)
    assert all(row["bytes_per_s"] > 0 for row in rates + blocks)


def test_sweep(tiny, tmp_path):
    small = tmp_path / "$small$.gguf"
    subprocess.run(
        [programs.path("llama-quantize"), "--allow-requantize", tiny, small, "Q2_K"], check=True, capture_output=True
    )
    result = call_json(
        "sweep", small, tiny, "--slots", "50%", "--tokens", 32, "--max-kl", 0, "--plot", tmp_path / "plot.svg", *CPU
    )
    assert [row["kl"] == 0 for row in result["results"]] == [False, False, True, False]
    assert result["best"] == result["results"][2] and "$small$" in (tmp_path / "plot.svg").read_text()
    assert best_pick(result["results"], lookup.inspect(small).dense_bytes, 1) is None
    for asked, picked in (([], 0), (["--subst", 0.5], 0.5)):
        assert (
            call_json("sweep", tiny, "--slots", 8, "--tokens", 32, "--max-kl", 100, *asked, *CPU)["best"]["subst"]
            == picked
        )


def test_plan_narrows_with_a_trace(granite):
    wide, narrow = (
        call_json("plan", granite, "--memory", "800M", *CPU, *flags)["plans"][0]
        for flags in ([], ["--trace", TRACES[0]])
    )
    assert not wide["resident"] and wide["slots"] == narrow["slots"] > 0 and wide["memory_bytes"] <= 800 << 20
    assert 1 < narrow["decode_tok_s"][1] / narrow["decode_tok_s"][0] < wide["decode_tok_s"][1] / wide["decode_tok_s"][0]


def test_guard_ends_its_own_group_and_nothing_else():
    floor = f"{libllama.call('host_memory')['available'] - (400 << 20)}B"
    hog = "import os, time; os.fork(); held = [os.urandom(1 << 20) for _ in range(900)]; time.sleep(30)"
    with subprocess.Popen(["sleep", "60"]) as bystander:
        start = time.monotonic()
        done = pymoe_command(
            "guard", "--floor", floor, "--", sys.executable, "-c", hog
        )  # returns once no child holds its pipes
        assert done.returncode == 1 and "below the floor" in done.stderr and time.monotonic() - start < 25
        assert bystander.poll() is None
        bystander.kill()
    assert pymoe_command("guard", "--floor", "1M", "--", "sh", "-c", "exit 7").returncode == 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run -m MODEL --moe-slots lots", "ONEBIT_MOE_SLOTS"),
        ("run -m MODEL -n -1", "whole number"),
        ("verify -m MODEL --device Metal", "no device"),
        ("verify -m MODEL --moe-cpu-share 2", "ONEBIT_MOE_CPU_SHARE"),
        ("verify -m MODEL --text MODEL", "not UTF-8"),
        ("serve -m MODEL --dry-run -c many", "--ctx-size"),
        ("serve -m a.gguf -m MODEL --dry-run", "both a.gguf and"),
        ("serve -hf=a.gguf --hf_repo b.gguf --dry-run", "both a.gguf and b.gguf"),
        ("serve -m MODEL -hff a.gguf --hf-file=b.gguf --dry-run", "both a.gguf and b.gguf"),
        ("serve -m MODEL --docker-repo other --dry-run --offline", "and other are named"),
        ("run -m a.gguf --model MODEL -n 0 --device cpu", "both a.gguf and"),
        ("bench drive a.gguf -m MODEL --seconds 0.01", "both a.gguf and"),
        ("inspect /", "not a regular file"),
        ("plan MODEL --memory 8", "give a unit"),
        ("plan MODEL --trace TRACE", "not of this model"),
        ("policy MODEL", "not a trace"),
        ("policy TRACE --policy best", "no policy"),
        ("policy TRACE --cpu-share 2", "from 0 to 1"),
        ("policy TRACE --slots 0", "less than one slot"),
        ("moe-cache --model MODEL --trace TRACE", "not this model's"),
        ("trace -m MODEL -p a -o MODEL", "cannot write"),
        ("trace -m MODEL -p a -o /", "not a regular file"),
        ("trace -m MODEL -p a -o /absent/trace.tsv", "No such file"),
        ("guard --floor 1M -- /absent", "cannot run"),
        (f"sample synthetic MODEL --experts {TINY['experts']}", "exists already"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(tiny, arguments, cause):
    done = call(*({"MODEL": tiny, "TRACE": TRACES[0]}.get(word, word) for word in arguments.split()))
    assert done.returncode == 2 and cause in done.stderr


def test_what_is_overridden_or_ignored_is_named(tiny, tmp_path):
    flags = ["-m", tiny, "-m", tiny, "--moe-slots", 8, "--moe-slots", 16, "--models-dir", tmp_path, "-hff", "a.gguf"]
    done = call("serve", *flags, "--dry-run", "-c", 256, "-ub", 8, "-dev", "none")
    assert "ONEBIT_MOE_SLOTS=16" in done.stdout
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["--moe-slots", "--hf-file", "--models-dir"]


def test_the_bare_command_lists_the_commands():
    done = pymoe_command()
    assert done.returncode == 0 and all(re.search(rf"(?m)^ +{name}\b", done.stdout) for name in catalog.COMMANDS)
    assert call_json() == {"commands": catalog.COMMANDS}
