"""PYMOE_PLAN, PYMOE_PLAN_MEMORY and PYMOE_DRIVE_RATE do what they did at b0835ad. The planner's choices may change."""

import json
import re
import subprocess

from support import STREAMED, light_flags

from pymoe import programs
from pymoe.api.stream import without_settings
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker

AUTO = {"ONEBIT_MOE_SLOTS": "auto"}
GIB = 1 << 30


def printed(mode, flags, variables):
    """A server that went on to serve would time out."""
    command = [programs.path("llama-server"), *map(str, flags)]
    env = without_settings() | variables | {"PYMOE_PLAN": mode}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_print_plans_within_the_memory_given(tiny):
    for memory in (2 * GIB, 3 * GIB):
        plan = printed("print", ["-m", tiny, "-dev", "none"], AUTO | {"PYMOE_PLAN_MEMORY": str(memory)})
        assert plan["fits"] and plan["memory_bytes"] <= plan["budget_bytes"] == memory
        assert plan["server"]["model"] == str(tiny)


def test_pretend_plans_for_a_gpu_that_is_not_here(tiny):
    variables = AUTO | {"ONEBIT_MOE_MACHINE": "nvidia-12-32", "GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
    pretended, real = (printed(mode, ["-m", tiny, "-c", 256], variables) for mode in ("pretend", "print"))
    assert [pool["device"] for pool in real["pools"]] == ["CPU"]
    (card,) = (pool for pool in pretended["pools"] if pool["device"] != "CPU")
    assert 8 * GIB < card["room_bytes"] < 12 * GIB


def test_choose_serves_with_the_context_that_print_shows(tiny):
    # Upstream alone would take the model's own context, which this memory cannot hold.
    flags = ["-m", tiny, "-dev", "none", "-t", 1, "-np", 1, "-fit", "off", "--no-warmup"]
    flags += ["--override-kv", "qwen3moe.context_length=int:262144"]
    variables = STREAMED | {"PYMOE_PLAN_MEMORY": str(GIB // 2)}

    def context(more):
        with Server(flags, variables | more) as server:
            return json.loads(server.get("/props"))["default_generation_settings"]["n_ctx"]

    assert context({"PYMOE_PLAN": "choose"}) == printed("print", flags, variables)["context"] < context({})


def test_the_machine_with_the_faster_drive_gets_more_layers(tiny):
    def layers_of(worker, own_rate):
        flags = [*light_flags(tiny)[:-2], "--rpc", worker.address]
        variables = STREAMED | {"PYMOE_DRIVE_RATE": own_rate, "GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
        with Server(flags, variables) as server:
            return int(re.search(r"(?m)^pymoe_worker_layers{.*} (\d+)$", server.get("/metrics"))[1])

    # Far above any default, so that the result turns on both sides' variable.
    with Worker(["-m", tiny, "--device", "cpu", "-t", 1], STREAMED | {"PYMOE_DRIVE_RATE": "280e9"}) as worker:
        assert [layers_of(worker, rate) for rate in ("100e9", "784e9")] == [3, 1]
