"""Slots in several bindings, and Vulkan's own checks of how we use it."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import TINY, assert_streamed, tokens_for

import pymoe
from pymoe.lab.quality import identical
from pymoe.lab.samples import synthetic
from pymoe.models import lookup

EXPERTS = 64
BINDING_BYTES = 1 << 20  # 28 slots at most
VALIDATED = """
import sys, pymoe
for settings in eval(sys.argv[2]):
    with pymoe.Model(sys.argv[1], settings and pymoe.Stream(**settings), "Vulkan0") as model:
        for batch in (1, 4, 12):
            model.logits(list(range(300, 312)), batch)
"""


def run(path, stream):
    with pymoe.Model(path, stream, "Vulkan0", context=256, batch=256, micro_batch=16) as model:
        batches = (3, 1), (24, 8), (9, 9), (32, 32)
        return np.concatenate([model.logits(tokens_for(count, seed=count), batch) for count, batch in batches]), model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """With its resident logits."""
    synthetic.write(path := tmp_path_factory.mktemp("models") / "wide.gguf", TINY | {"experts": EXPERTS, "layers": 6})
    assert min(part["bytes"] for part in lookup.inspect(path).size_classes[0]["parts"]) * EXPERTS > 2 * BINDING_BYTES
    logits, _ = run(path, None)
    assert np.isfinite(logits).all() and logits.std() > 0
    return path, logits


@pytest.mark.parametrize(
    ("settings", "one_pass"),
    [
        ({"slots": 2 * EXPERTS, "prefetch": 2}, True),
        ({"slots": 4 * EXPERTS + 20, "staging": True, "ram": "4M"}, True),
        ({"slots": EXPERTS + 10}, False),
        ({"slots": "100%"}, False),
    ],
    ids=["two layers", "more bindings than are all run", "in passes", "every expert"],
)
def test_a_layer_may_lie_in_several_bindings(wide, monkeypatch, caplog, settings, one_pass):
    caplog.set_level(logging.INFO, "pymoe")
    monkeypatch.setenv("GGML_VK_SUBALLOCATION_BLOCK_SIZE", str(BINDING_BYTES))
    logits, model = run(wide[0], pymoe.Stream(warm=False, **settings))
    assert identical(logits, wide[1])
    assert int(re.findall(r"in (\d+) bindings", caplog.text)[0]) >= model.stats.slots / 28
    assert_streamed(model.stats, "Vulkan0", evictions=settings["slots"] != "100%")
    assert model.stats.one_pass_tokens == 32 * one_pass


def validation_messages(path, runs):
    layer = {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
        "VK_LOADER_DEBUG": "layer",
    }
    done = subprocess.run(
        [sys.executable, "-c", VALIDATED, path, repr(runs)],
        env=os.environ | layer,
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.search(r"Insert\w* instance layer .*VK_LAYER_KHRONOS_validation", done.stderr)
    return set(re.findall(r"\[ ((?:VUID|SYNC|UNASSIGNED)-\S+) \]", done.stdout + done.stderr))


def test_validation_layers_report_nothing_new(tiny, monkeypatch):
    monkeypatch.setenv("GGML_VK_SUBALLOCATION_BLOCK_SIZE", str(BINDING_BYTES))
    streamed = [
        {"slots": 4},
        {"slots": "50%"},
        {"slots": "95%"},
        {"slots": "40%", "staging": True, "ram": "2M"},
        {"slots": "50%", "subst": 0.5},
    ]
    assert validation_messages(tiny, streamed) <= validation_messages(tiny, [None])
