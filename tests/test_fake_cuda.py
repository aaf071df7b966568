"""The CUDA hand-over without a card. Its part of the program is built with AddressSanitizer."""

import subprocess

from pymoe import programs

PATHS = {"direct", "captured", "captured again", "replayed", "uncut", "in passes", "chosen", "from the tier"}
FAULTS = {"warm-up", "no room", "failed copy"}


def test_every_path_gives_the_resident_result_or_an_error(tmp_path):
    command = [programs.path("fake-cuda"), tmp_path / "weights", "100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert {path for path, count in counts.items() if int(count) >= 5} == PATHS | FAULTS
