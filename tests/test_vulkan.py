import logging
import os
import re
import subprocess
import sys

import pytest
from support import PROMPT, TINY, assert_exact, wait_until

import pymoe
from pymoe.quality import identical
from pymoe.samples import synthetic


def count_splits(path, stream, caplog):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "pymoe"), pymoe.Model(path, stream, "Vulkan0"):
        return re.findall(r"splits\s*=\s*(?:\d+ / )?(\d+)", caplog.text)[-1]  # after a slash, decode's


@pytest.mark.parametrize("subst", [0, 0.5])
def test_no_more_splits_than_resident_and_one_handover_a_layer(tiny, caplog, subst):
    stream = pymoe.Stream(slots="50%", subst=subst)
    assert count_splits(tiny, stream, caplog) == count_splits(tiny, None, caplog)
    with pymoe.Model(tiny, stream, "Vulkan0") as model:
        before = model.stats
        model.logits(PROMPT[:5], 1)
    assert model.stats.handovers - before.handovers == 5 * TINY["layers"]


def handovers_for_a_token(model):
    before = model.stats.handovers
    model.logits(PROMPT[:1])
    return model.stats.handovers - before


def test_layers_with_all_their_experts_need_no_handover(tiny):
    with pymoe.Model(tiny, None, "Vulkan0") as resident:
        expected = resident.logits(PROMPT[:5], 1)
    with pymoe.Model(tiny, pymoe.Stream(slots="100%", staging=True), "Vulkan0") as model:
        model.logits(PROMPT[:1])
        wait_until(lambda: handovers_for_a_token(model) == 0, 30)
        before = model.stats
        assert identical(model.logits(PROMPT[:5], 1), expected)
    assert before.refilled > 0
    assert model.stats.handovers == before.handovers
    assert model.stats.hits - before.hits == 5 * TINY["layers"] * TINY["used"]


def test_slots_beyond_one_binding_stay_on_the_gpu(tmp_path, caplog):
    path = tmp_path / "wide.gguf"  # lavapipe binds 128 MiB, and a size class has 162 MiB of gates
    synthetic.write(path, TINY | {"layers": 6, "experts": 192, "embd": 512, "ff": 1024, "used": 2})
    stats = assert_exact(path, pymoe.Stream(slots="100%"), "Vulkan0", PROMPT[:9], (1, 9))
    assert stats.slots == 6 * 192
    assert count_splits(path, pymoe.Stream(slots="100%"), caplog) == count_splits(path, None, caplog)


def test_experts_on_the_cpu_under_a_gpu_model(tiny):
    with pymoe.Model(tiny, pymoe.Stream(slots="25%", device="cpu"), "Vulkan0") as small:
        logits = small.logits(PROMPT[:8], 1)
    with pymoe.Model(tiny, pymoe.Stream(slots="100%", device="CPU"), "Vulkan0") as full:
        assert identical(logits, full.logits(PROMPT[:8], 1))
    assert small.stats.device == "CPU" and small.stats.evictions > 0


VALIDATED = """
import sys, pymoe
for settings in eval(sys.argv[2]):
    with pymoe.Model(sys.argv[1], settings and pymoe.Stream(**settings), "Vulkan0") as model:
        for batch in (1, 4, 12):
            model.logits(list(range(300, 312)), batch)
"""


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


def test_validation_layers_report_nothing_new(tiny):
    streamed = [
        {"slots": 4},
        {"slots": "50%"},
        {"slots": "40%", "staging": True, "ram": "2M"},
        {"slots": "50%", "subst": 0.5},
    ]
    assert validation_messages(tiny, streamed) <= validation_messages(tiny, [None])
