"""What `verify` does and says where the CPU computes for a card, with a stand-in for that card's stats."""

from dataclasses import replace

import pytest
from support import call, call_json

from pymoe import Model, Stats
from pymoe.commands import verify
from pymoe.native import twin

SAME = {"device": "CUDA0", "type": "q4_K", "columns": 512, "rows": 256, "results": 1000, "differing": 0, "tokens": 8}
DIFFERENT = SAME | {"differing": 7, "tokens": 0}
FLAGS = ["--device", "cpu", "--tokens", 16, "--moe-ram", "1G", "--moe-cpu-share", 1]


class OnACard(Model):
    wrong_batch = None

    def __init__(self, path, stream, *rest, **options):
        self.streamed = stream is not None
        assert not stream or (stream.ram, stream.cpu_share) == ("1G", "1")
        super().__init__(path, stream and replace(stream, ram=None), *rest, **options)

    @property
    def stats(self):
        card = {"device": "CUDA0", "ram_slots": 8, "cpu_computed": 42, "cpu_twin": [SAME]}
        return replace(super().stats, **card) if self.streamed else Stats()

    def logits(self, tokens, batch=None, **options):
        wrong = self.streamed and batch is not None and batch == self.wrong_batch
        return super().logits(tokens, batch, **options) + wrong


def test_verify_says_what_was_compared_and_computed(tiny, monkeypatch):
    monkeypatch.setattr(verify, "Model", OnACard)
    result = call_json("verify", "-m", tiny, *FLAGS)
    assert result["exact"] and (result["cpu_computed"], result["cpu_twin"]) == (42, [SAME])
    assert call("verify", "-m", tiny, *FLAGS).stdout.splitlines()[-2:] == [
        "compared 1,000 of the CPU's results with CUDA0's; the same bits: q4_K",
        "the CPU computed 42 experts for the card",
    ]


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_verify_tries_each_batch_that_the_cpu_takes(tiny, monkeypatch, batch):
    monkeypatch.setattr(verify, "Model", OnACard)
    monkeypatch.setattr(OnACard, "wrong_batch", batch)
    done = call("verify", "-m", tiny, *FLAGS)
    assert done.returncode == 1 and "NOT EXACT" in done.stdout


def test_verify_says_how_to_reach_the_cpu():
    assert not verify.describe_cpu(Stats(device="Vulkan0", ram_slots=8))
    assert "--moe-ram" in verify.describe_cpu(Stats(device="CUDA0"))[-1]
    assert "--moe-cpu-share" in verify.describe_cpu(Stats(device="CUDA0", ram_slots=8, cpu_twin=[SAME]))[-1]
    assert "--moe" not in verify.describe_cpu(Stats(device="CUDA0", ram_slots=8, cpu_twin=[DIFFERENT]))[-1]


def test_each_outcome_names_its_types():
    others = [SAME | {"type": "q6_K", "rows": rows} for rows in (256, 512)]
    others += [DIFFERENT | {"type": "q5_0", "tokens": 1}, SAME | {"type": "f16", "results": 0, "tokens": 0}]
    assert twin.describe([SAME, DIFFERENT | {"rows": 64}, *others, DIFFERENT | {"device": "CUDA1"}]) == [
        "compared 5,000 of the CPU's results with CUDA0's; the same bits: q4_K 512x256, q6_K; "
        "different, so uploaded: q4_K 512x64; different in batches above 1, which upload: q5_0; "
        "no kernel, so uploaded: f16",
        "compared 1,000 of the CPU's results with CUDA1's; different, so uploaded: q4_K",
    ]
