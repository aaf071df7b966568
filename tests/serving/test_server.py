"""Upstream's programs and features on a streamed model."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import ALWAYS_DRAFTS, DEVICES, GPUS, PROMPT, ROOT, TINY, evict, server_flags
from support.adapters import write_lora

import pymoe
from pymoe import programs
from pymoe.doctor.storage import cached_bytes
from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.models import lookup
from pymoe.native.fork import Fork
from pymoe.native.libllama import lib

STREAMED = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0"}


def answer(server, prompt=PROMPT, count=6, **options):
    reply = server.complete(prompt, count, n_probs=5, cache_prompt=False, **options)
    return reply["tokens"], [
        [(top["id"], top["logprob"]) for top in step["top_logprobs"]] for step in reply["completion_probabilities"]
    ]


def compare(flags, variables=STREAMED, streamed_flags=(), prompt=PROMPT, count=6):
    """Returns the streamed server's counters and log."""
    devices = {name: value for name, value in variables.items() if name.startswith("GGML_")}
    with Server(flags, devices) as resident:
        expected = answer(resident, prompt, count)
        assert "slots" not in resident.counters() and "moe-stream" not in resident.log()
    with Server([*flags, *streamed_flags], variables) as streamed:
        assert streamed.counters()["bytes_read"] == 0
        assert answer(streamed, prompt, count) == expected
        counters = streamed.counters()
    assert counters["misses"] > 0 and counters["evictions"] > 0
    return counters, streamed.log()


@pytest.mark.parametrize("device", DEVICES)
def test_same_tokens_and_probabilities_over_http(granite, device):
    _, log = compare(
        server_flags(granite, device), prompt="The capital of France is", count=12 if device == "CPU" else 3
    )
    assert f"in slots on {device}" in log


def test_a_quantized_cache_on_a_model_with_few_tensors(granite):
    """Its rotations once overfilled the graph, which is sized by the tensors."""
    compare([*server_flags(granite), "-ctk", "q8_0", "-ctv", "q8_0"], prompt="The capital of France is", count=4)


@pytest.mark.parametrize(
    ("model", "device", "batch"), [("granite", "CPU", 128), ("tiny", "CPU", 1), ("tiny", "Vulkan0", 128)]
)
def test_llama_perplexity_prints_the_same_number(request, tmp_path, model, device, batch):
    text, stats = tmp_path / "text", tmp_path / "stats.json"
    text.write_text(samples.text())
    command = [
        programs.path("llama-perplexity"),
        "-m",
        request.getfixturevalue(model),
        "-f",
        text,
        "-c",
        128,
        "-b",
        128,
        "-ub",
        batch,
    ]
    command += ["--chunks", 1, "--no-repack", "-dev", "none" if device == "CPU" else device]

    def perplexity(variables):
        done = subprocess.run(
            list(map(str, command)), env=os.environ | variables, capture_output=True, text=True, check=True
        )
        return re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1]

    assert perplexity(STREAMED | {"ONEBIT_MOE_STATS": str(stats)}) == perplexity({})
    figures = json.loads(stats.read_text())
    assert figures["device"] == device and figures["misses"] > 0 and figures["evictions"] > 0


def test_no_expert_is_read_before_health_or_through_the_page_cache(granite, tmp_path):
    granite = shutil.copy(granite, tmp_path / granite.name)  # the Vulkan tests read the original meanwhile
    facts = lookup.inspect(granite)
    with Server(server_flags(granite), STREAMED):
        pass  # or its libraries would count as read
    evict(granite)
    with Server([*server_flags(granite), "--load-mode", "mmap", "--no-host", "-ot", "exps=CPU"], STREAMED) as server:
        header = granite.stat().st_size - facts.dense_bytes - facts.expert_bytes
        assert server.counters()["bytes_read"] == 0
        assert server.proc("io", "read_bytes") < 1.1 * facts.dense_bytes + header + (32 << 20)  # and cold libraries
        server.complete(samples.text()[:400], 4)
        assert server.counters()["bytes_read"] > facts.expert_bytes / 2
        assert cached_bytes(granite) < 16 << 20
        assert granite.name not in (ROOT / f"/proc/{server.process.pid}/maps").read_text()
    assert server.log().count("do not move streamed experts") == 1


def test_metrics_are_prometheus_text(tiny):
    with Server(server_flags(tiny), STREAMED) as server:
        answer(server)
        families = {family.name: family for family in text_string_to_metric_families(server.get("/metrics"))}
    assert families["pymoe_misses"].type == "counter" and families["pymoe_misses"].samples[0].value > 0
    assert sum(sample.value for sample in families["pymoe_resident_experts"].samples) == 16


def test_stats_summary_at_exit(tiny):
    with Server(server_flags(tiny), STREAMED | {"ONEBIT_MOE_STATS": "1"}) as server:
        answer(server)
        server.process.terminate()
        assert server.process.wait(10) == 0
    assert re.search(r"(?m)^moe-stream: \d+ experts used", server.log())


@pytest.mark.parametrize("device", DEVICES)
def test_lora_on_the_experts(tiny, tmp_path, device):
    write_lora(tmp_path / "lora.gguf")
    flags = [*server_flags(tiny, device), "--lora", tmp_path / "lora.gguf"]
    compare(flags)
    with Server(flags, STREAMED) as server:
        assert answer(server) != answer(server, lora=[{"id": 0, "scale": 0}])


def test_a_draft_model_loads_as_usual_when_file_names_the_target(tiny, tmp_path):
    flags = [
        *server_flags(tiny),
        "-md",
        shutil.copy(tiny, tmp_path),
        "-devd",
        "none",
        "--spec-type",
        "draft-simple",
        "--spec-draft-p-min",
        0,
    ]
    variables = STREAMED | ALWAYS_DRAFTS | {"ONEBIT_MOE_FILE": str(tiny), "ONEBIT_MOE_MAX_BATCH": "1"}
    with Server(flags) as resident, Server(flags, variables) as server:
        reply = server.complete(PROMPT, 24)
        assert reply["tokens"] == resident.complete(PROMPT, 24)["tokens"]
        counters = server.counters()
    assert reply["timings"]["draft_n_accepted"] > 0 and server.log().count("streaming with") == 1
    assert counters["misses"] > 0 and counters["handovers"] < 24 * TINY["layers"]  # drafts are verified together
    assert counters["prompt_tokens"] <= len(PROMPT)  # and count as decode, though longer than MAX_BATCH


def test_fit_and_overrides_of_other_tensors(tiny):
    compare([*server_flags(tiny, "Vulkan0"), "-fit", "on", "-ot", "attn_q=CPU"])


@pytest.mark.parametrize("gpu", GPUS)
def test_host_layers_under_a_gpu_match_upstreams_offloaded_prompts(tiny, gpu):
    counters, log = compare([*server_flags(tiny, gpu), "-ngl", 3])
    assert counters["offloaded_prompts"] > 0 and f"on CPU,{gpu}" in log
    compare([*server_flags(tiny, gpu), "--cpu-moe"], STREAMED | {"ONEBIT_MOE_DEVICE": "cpu"}, ["--moe-cache-mib", 4])


def test_two_gpus(tiny):
    _, log = compare(
        [*server_flags(tiny, "Vulkan0,Vulkan1"), "-ts", "1,1"], STREAMED | {"GGML_VK_VISIBLE_DEVICES": "0,0"}
    )
    assert "on Vulkan0,Vulkan1" in log


def test_sleep_frees_the_slots_and_waking_streams_again(tiny):
    with Server([*server_flags(tiny), "--sleep-idle-seconds", 1], STREAMED) as server:
        expected = answer(server)
        deadline = time.monotonic() + 20
        while not json.loads(server.get("/props"))["is_sleeping"] and time.monotonic() < deadline:
            time.sleep(0.2)
        assert "slots" not in server.counters()
        assert answer(server) == expected and server.counters()["misses"] > 0


def test_router_mode(tiny, tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(tiny, tmp_path / "models")
    with (
        Server(server_flags(tiny)) as resident,
        Server([*server_flags(tiny)[2:], "--models-dir", tmp_path / "models"], STREAMED) as router,
    ):
        try:
            assert answer(router, model="tiny") == answer(resident)
            assert re.search(r"pymoe_misses_total [1-9]", router.get("/metrics?model=tiny"))
        finally:
            router.process.terminate()  # which also ends its children
            router.process.wait(20)


def test_two_models_in_one_process_keep_their_own_settings_and_experts(tiny, other_tiny):
    def logits(path, stream):
        with pymoe.Model(path, stream, "cpu", threads=1) as model:
            return model.logits(PROMPT, 1), model.stats.slots

    jobs = [(tiny, pymoe.Stream(slots=10)), (other_tiny, pymoe.Stream(slots=20)), (tiny, None), (other_tiny, None)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: logits(*job), jobs))
    assert [slots for _, slots in results] == [10, 20, 0, 0]
    assert np.array_equal(results[0][0], results[2][0]) and np.array_equal(results[1][0], results[3][0])


def test_two_contexts_share_one_models_slots(tiny):
    def last_logits(model, tokens):
        params = lib.llama_context_default_params()
        params.n_threads = params.n_threads_batch = 1
        context = lib.llama_init_from_model(model._model, params)
        for token in tokens:
            held = (lib.llama_token * 1)(token)
            assert lib.llama_decode(context, lib.llama_batch_get_one(held, 1)) == 0
        logits = lib.llama_get_logits_ith(context, -1)[: TINY["vocab"]]
        lib.llama_free(context)
        return logits

    def run(stream):
        with pymoe.Model(tiny, stream, "cpu") as model, ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda tokens: last_logits(model, tokens), [PROMPT, PROMPT[::-1]])), model.stats

    logits, stats = run(pymoe.Stream(slots=16))
    assert logits == run(None)[0]
    assert stats.decode_tokens == 2 * len(PROMPT) and stats.evictions > 0


THROUGH_LLAMA_CPP_PYTHON = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_gpu_layers=0, n_ctx=256, verbose=False)
print(model("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"])
"""


def test_llama_cpp_python_streams_through_our_library(granite, tmp_path, monkeypatch):
    monkeypatch.undo()  # the archive is in the user's cache
    with tarfile.open(Fork(ROOT).fetch_archive()) as archive:
        archive.extractall(
            tmp_path, [member for member in archive if member.name.split("/")[1:2] == ["llama_cpp"]], filter="data"
        )
    variables = STREAMED | {
        "LLAMA_CPP_LIB_PATH": str(programs.folder()),
        "PYTHONPATH": str(next(tmp_path.glob("llama*"))),
        "ONEBIT_MOE_STATS": str(tmp_path / "stats"),
    }
    done = subprocess.run(
        [sys.executable, "-c", THROUGH_LLAMA_CPP_PYTHON, granite],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert "Paris" in done.stdout, done.stderr[-2000:]
    assert json.loads((tmp_path / "stats").read_text())["evictions"] > 0
