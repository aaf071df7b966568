"""The CUDA back end without a card. Its part of each program is built with AddressSanitizer."""

import subprocess

import pytest
from support import ROOT

from pymoe import programs

PATHS = {"direct", "captured", "captured again", "replayed", "uncut", "in passes", "chosen", "from the tier"}
PATHS |= {"on the CPU", "input sent apart"}
FAULTS = {"warm-up", "no room", "failed copy", "refused pin", "twin differs"}


def test_every_path_gives_the_resident_result_or_an_error(tmp_path):
    command = [programs.path("fake-cuda"), tmp_path / "weights", "100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert {path for path, count in counts.items() if int(count) >= 5} == PATHS | FAULTS


def test_copies_go_one_by_one_where_a_batch_would_kill_the_context():
    printed = subprocess.check_output([programs.path("fake-copies")], text=True, timeout=60)
    assert printed == "Linux: 2 batches, 0 single copies\nWSL2: 0 batches, 3 single copies\n"


@pytest.mark.parametrize(
    ("version", "suits"),
    list(
        {
            "12.9.86": False,
            "13.0.48": True,
            "13.2.51": False,
            "13.2.78": False,
            "13.2.86": True,
            "13.3.33": True,
        }.items()
    ),
)
def test_a_compiler_that_gets_the_kernels_wrong_is_refused(version, suits):
    numbers = [
        f"-D__CUDACC_VER_{name}__={n}" for name, n in zip(("MAJOR", "MINOR", "BUILD"), version.split("."), strict=True)
    ]
    done = subprocess.run(["c++", "-fsyntax-only", *numbers, ROOT / "moe/backends/cuda/toolkit.h"], capture_output=True)
    assert (done.returncode == 0) == suits
