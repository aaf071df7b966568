"""A server and its workers on loopback: exact, and streaming on every machine."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from support import (
    GPUS,
    STREAMED,
    TINY,
    ask,
    call,
    call_json,
    light_flags,
    scrape,
    tokens_for,
    wait_until,
    write_hollow,
)
from support.rpc_peer import Tunnel, listening

from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker
from pymoe.lab.samples import hybrid, synthetic
from pymoe.models import lookup
from pymoe.top import screen, views

DEEP = TINY | {"layers": 12}
PROMPT = tokens_for(100)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp(kind) / "deep.gguf" for kind in ("plain", "hybrid")}
    synthetic.write(paths["plain"], DEEP)
    hybrid.write(paths["hybrid"], DEEP, table_bytes=1 << 20)
    return paths


def flags_for(model, *more):
    return [*light_flags(model)[:-2], "-b", 128, "-ub", 16, *more]


@contextmanager
def workers_on(models, devices=("cpu", "cpu"), variables=STREAMED | {"ONEBIT_MOE_SLOTS": "50%"}):
    with ExitStack() as stack:
        pairs = zip(models, devices, strict=True)
        yield [stack.enter_context(Worker(["-m", path, "--device", on, "-t", 1], variables)) for path, on in pairs]


def rpc(workers, *shares):
    """The shares are the workers', and then the server's own CPU's."""
    names = ",".join(f"RPC{i}" for i in range(len(workers)))
    split = ["-ts", ",".join(map(str, shares))] if shares else []
    return ["--rpc", ",".join(worker.address for worker in workers), "-dev", names, *split]


def alone(model):
    with Server(flags_for(model, "-dev", "none")) as server:
        return ask(server, PROMPT, 8)


def assert_all_streamed(server, workers):
    seen = scrape(server)["workers"]
    assert list(seen) == sorted(worker.address for worker in workers)
    assert all(figures["bytes_read"] > 0 and figures["evictions"] > 0 for figures in seen.values())
    return seen


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_three_cpus_equal_one_and_read_a_prompts_experts_once(models, kind):
    model = models[kind]
    variables = STREAMED | {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_PREFETCH": "1"}
    with workers_on([model] * 2, variables=variables) as workers:
        with Server(flags_for(model, *rpc(workers, 1, 1, 1)), variables) as server:
            server.complete(PROMPT, 1, cache_prompt=False)
            prompted = server.counters()

            def decodes_with_predictions():
                assert ask(server, PROMPT, 8, cache_prompt=False) == alone(model)
                return all(figures["prefetched"] > 0 for figures in assert_all_streamed(server, workers).values())

            wait_until(decodes_with_predictions, 120)  # no token waits for a predictor's thread
            seen, total = assert_all_streamed(server, workers), server.counters()
        assert all("streaming with 32 of 64 experts" in worker.log() for worker in workers)
    assert "has layers 0,3,6,9; RPC1" in server.log() and "CPU has layers 2,5,8,11" in server.log()
    assert prompted["one_pass_tokens"] >= 96 and prompted["bytes_read"] < 1.25 * lookup.inspect(model).expert_bytes
    assert total["evictions"] > sum(figures["evictions"] for figures in seen.values())  # the server's own


@pytest.mark.parametrize("gpu", GPUS)
def test_a_gpu_worker_equals_the_same_split_resident(tiny, gpu):
    variables = STREAMED | {"ONEBIT_MOE_SLOTS": "60%", "ONEBIT_MOE_RAM": "1M"}
    with workers_on([tiny] * 2, (gpu, "cpu"), variables) as workers:
        flags = flags_for(tiny, *rpc(workers, 1, 1))
        with Server(flags) as resident:
            expected = ask(resident, PROMPT[:32])
            assert resident.counters()["bytes_read"] == 0
        with Server(flags, STREAMED) as server:
            assert ask(server, PROMPT[:32]) == expected
            assert assert_all_streamed(server, workers)[workers[0].address]["ram_slots"] > 0
            assert server.counters()["one_pass_tokens"] == 32
        assert f"in slots on {gpu}" in workers[0].log()


def test_serve_splits_by_memory_and_only_activations_cross(models):
    model = models["plain"]
    with (
        Worker(["-m", model, "--device", "cpu", "-t", 1, "--moe-slots", 96]) as large,
        Worker(["-m", model, "--device", "cpu", "-t", 1, "--moe-slots", 32]) as small,
        listening(tunnel := Tunnel(large)) as address,
    ):
        flags = flags_for(model, "--rpc", f"{address},{small.address}", "-dev", "RPC0,RPC1")
        with Server(flags, command=[sys.executable, "-m", "pymoe", "serve"]) as server:
            loading = tunnel.bytes
            before = scrape(server)
            assert ask(server, PROMPT, 8) == alone(model)
            view = views.difference(before, scrape(server))
    assert [view["workers"][each]["layers"] for each in (address, small.address)] == [8, 4]
    assert f"worker    {small.address}: 4 layers, 32 slots" in screen.render(server.url, view)
    assert re.search(rf"pymoe: RPC0 \({address}\) has layers", server.log())
    assert loading < lookup.inspect(model).dense_bytes / 2  # graphs and questions, which do not grow with the weights


def test_workers_size_themselves_from_only_their_shards(models, tmp_path):
    command = [programs.path("llama-gguf-split"), "--split-max-tensors", "80", models["plain"], tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)
    shards = sorted(tmp_path.glob("part-*"))
    copies = [shutil.copy(shard, (tmp_path / shard.stem).mkdir() or tmp_path / shard.stem) for shard in shards]
    with workers_on(copies, variables={}) as workers, Server(flags_for(shards[0], *rpc(workers)), STREAMED) as server:
        assert ask(server, PROMPT, 8) == alone(models["plain"])
        seen = scrape(server)["workers"].values()
    assert all(each["layers"] >= 5 and each["slots"] == 16 * each["layers"] and each["bytes_read"] for each in seen)


def test_a_worker_has_mirrors_stats_and_a_hot_set_and_takes_the_next_server(tiny, tmp_path):
    stats, mirror = tmp_path / "stats.json", shutil.copy(tiny, tmp_path)
    variables = {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_STATS": str(stats), "ONEBIT_MOE_MIRRORS": mirror}
    with workers_on([tiny], ["cpu"], variables) as (worker,):
        with Server(flags_for(tiny, *rpc([worker])), STREAMED) as killed:
            expected = ask(killed, PROMPT)
        wait_until(lambda: "its layers are freed" in worker.log(), 10)
        assert json.loads(stats.read_text())["mirror_bytes"] > 0
        with Server(flags_for(tiny, *rpc([worker])), STREAMED) as server:
            wait_until(lambda: server.counters()["refilled"], 10)
            assert ask(server, PROMPT) == expected
            worker.process.terminate()
            assert worker.process.wait(10) == 0 and json.loads(stats.read_text())["refilled"] > 0


def test_a_worker_warns_beyond_loopback_and_names_bad_input(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "become", lambda name, arguments, env: sys.exit(print(*arguments)))
    usual, opened = call("worker", "-m", tiny), call("worker", "-m", tiny, "--host", "192.0.2.1")
    assert "127.0.0.1:50052" in usual.stdout and not usual.stderr and "no authentication" in opened.stderr
    for flags, cause in (
        (["-m", tiny, "--host", "::1"], "IPv4"),
        (["-m", tiny, "--device", "TPU"], "TPU"),
        (["-m", tmp_path], "no file"),
    ):
        done = call("worker", *flags)
        assert done.returncode == 2 and cause in done.stderr


def test_plan_says_whether_a_second_machine_pays(tmp_path):
    def second(**shape):
        write_hollow(tmp_path / "model.gguf", synthetic.GEOMETRIES["bench"] | {"heads": 2, "kv_heads": 2} | shape)
        return call_json("plan", tmp_path / "model.gguf", *["--machine", "nvidia-24-32"] * 2)["clusters"][1]

    fitting, large = second(), second(ff=5120)
    assert not fitting["pays"] and large["pays"] and large["layers"] == [18, 18]


def test_the_machine_with_the_faster_drive_gets_more_layers(tiny):
    def layers_of(worker, own_rate):
        flags = [*light_flags(tiny)[:-2], "--rpc", worker.address]
        variables = STREAMED | {"PYMOE_DRIVE_RATE": own_rate, "GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
        with Server(flags, variables) as server:
            return int(re.search(r"(?m)^pymoe_worker_layers{.*} (\d+)$", server.get("/metrics"))[1])

    # Far above any default, so that the result turns on both sides' variable.
    with Worker(["-m", tiny, "--device", "cpu", "-t", 1], STREAMED | {"PYMOE_DRIVE_RATE": "280e9"}) as worker:
        assert [layers_of(worker, rate) for rate in ("100e9", "784e9")] == [3, 1]
