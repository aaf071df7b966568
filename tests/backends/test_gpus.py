"""What every GPU back end does alike."""

import logging
import re

import pytest
from support import GPUS, PROMPT, TINY, assert_exact, wait_until

import pymoe
from pymoe.lab.quality import identical
from pymoe.lab.samples import synthetic

pytestmark = pytest.mark.parametrize("device", GPUS)


def count_splits(path, stream, device, caplog):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "pymoe"), pymoe.Model(path, stream, device):
        return re.findall(r"splits\s*=\s*(?:\d+ / )?(\d+)", caplog.text)[-1]  # after a slash, decode's


@pytest.mark.parametrize("subst", [0, 0.5])
def test_no_more_splits_than_resident_and_one_handover_a_layer(tiny, device, caplog, subst):
    stream = pymoe.Stream(slots="50%", subst=subst)
    assert count_splits(tiny, stream, device, caplog) == count_splits(tiny, None, device, caplog)
    with pymoe.Model(tiny, stream, device) as model:
        before = model.stats
        model.logits(PROMPT[:5], 1)
    assert model.stats.handovers - before.handovers == 5 * TINY["layers"]


def handovers_for_a_token(model):
    before = model.stats.handovers
    model.logits(PROMPT[:1])
    return model.stats.handovers - before


def test_layers_with_all_their_experts_need_no_handover(tiny, device):
    with pymoe.Model(tiny, None, device) as resident:
        expected = resident.logits(PROMPT[:5], 1)
    with pymoe.Model(tiny, pymoe.Stream(slots="100%", staging=True), device) as model:
        model.logits(PROMPT[:1])
        wait_until(lambda: handovers_for_a_token(model) == 0, 30)
        before = model.stats
        assert identical(model.logits(PROMPT[:5], 1), expected)
    assert before.refilled > 0
    assert model.stats.handovers == before.handovers
    assert model.stats.hits - before.hits == 5 * TINY["layers"] * TINY["used"]


def test_slots_beyond_one_binding_stay_on_the_gpu(tmp_path, device, caplog):
    path = tmp_path / "wide.gguf"  # lavapipe binds 128 MiB, and a size class has 162 MiB of gates
    synthetic.write(path, TINY | {"layers": 6, "experts": 192, "embd": 512, "ff": 1024, "used": 2})
    stats = assert_exact(path, pymoe.Stream(slots="100%"), device, PROMPT[:9], (1, 9))
    assert stats.slots == 6 * 192
    assert count_splits(path, pymoe.Stream(slots="100%"), device, caplog) == count_splits(path, None, device, caplog)


def test_experts_on_the_cpu_under_a_gpu_model(tiny, device):
    with pymoe.Model(tiny, pymoe.Stream(slots="25%", device="cpu"), device) as small:
        logits = small.logits(PROMPT[:8], 1)
    with pymoe.Model(tiny, pymoe.Stream(slots="100%", device="CPU"), device) as full:
        assert identical(logits, full.logits(PROMPT[:8], 1))
    assert small.stats.device == "CPU" and small.stats.evictions > 0
