"""What a plan assumes is what a load does: the largest models' headers, on machines drawn from those that it knows."""

import json
import os
import random
import subprocess

import pytest

from pymoe import programs
from pymoe.lab.samples import giants

BUILT_IN = ["strix-halo-128-tuned", "nvidia-8-32", "nvidia-12-32", "nvidia-24-32", "amd-16-32", "laptop-16"]
ROUNDS = int(os.environ.get("MOE_TEST_ROUNDS", 1))


def machines_for(name):
    draw = random.Random(name)
    yield "strix-halo-128"
    for _ in range(ROUNDS):
        yield draw.choice(BUILT_IN)
        yield f"{draw.choice(['nvidia', 'amd'])}-{draw.randint(12, 96)}-{draw.randint(24, 192)}"


def plan_and_load(path, machine):
    variables = {"ONEBIT_MOE_SLOTS": "auto", "ONEBIT_MOE_MACHINE": machine}
    command = [programs.folder() / "dry-load", path]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    return json.loads(done.stdout).values()


@pytest.mark.parametrize("name", giants.GIANTS)
def test_a_load_has_the_plans_slots_and_its_one_pass(tmp_path, name):
    giants.write(path := tmp_path / "model.gguf", name, header_only=True, vocab=600)
    for machine in machines_for(name):
        plan, load = plan_and_load(path, machine)
        if machine == "strix-halo-128":
            assert plan["fits"] and plan["reread_layers"] == 0 and load["bindings"] > 2 * load["banks"]
        if load is None:
            continue
        assert (load["slots"], load["reread_layers"]) == (plan["slots"], plan["reread_layers"]), machine
        for pool in plan["pools"]:
            assert 0 <= pool["slot_bytes"] - load["slot_bytes"].get(pool["device"], 0) < 32 << 20, machine
