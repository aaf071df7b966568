"""The CPU's kernels against answers that real cards gave. `twin record CUDA0` writes another card's file."""

import platform
import subprocess

import pytest
from support import ROOT

from pymoe import programs

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the twin is for x86-64")

CARDS = sorted((ROOT / "tests/backends/cards").glob("*.txt"))
TYPES = {"q2_0", "q4_0", "q5_0", "q5_1", "q8_0", "mxfp4", "iq4_nl", "iq4_xs", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"}
TYPES |= {"iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"}


def differing(card, *warps):
    """By variant and type."""
    lines = subprocess.check_output([programs.path("twin"), "check", card, *warps], text=True, timeout=60).splitlines()
    rows = [line.split() for line in lines]
    assert all(int(results) > 200 for _, _, results, _ in rows)
    assert {kind for variant, kind, *_ in rows if variant == "AVX2"} == TYPES
    return {(variant, kind): int(count) for variant, kind, _, count in rows}


@pytest.mark.parametrize("card", CARDS, ids=lambda path: path.stem)
def test_every_kernel_has_the_card_s_bits(card):
    assert not {kernel for kernel, count in differing(card).items() if count}


def test_the_answers_tell_another_order_of_the_sums_apart():
    assert all(differing(CARDS[0], "2").values())


def test_no_step_of_a_kernel_is_left_as_a_call():
    symbols = subprocess.check_output(["nm", "-C", programs.path("twin")], text=True).splitlines()
    kernels = [line for line in symbols if "::multiply<" in line]
    assert len(kernels) >= 2 * len(TYPES)
    assert not [line for line in symbols if "twin::" in line and ("::add<" in line or "::add_group<" in line)]
