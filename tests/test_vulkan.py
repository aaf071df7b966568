"""Vulkan's own checks of how we use it."""

import os
import re
import subprocess
import sys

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
