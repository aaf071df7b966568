"""How steady the patches are: their hunks that fail against the llama.cpp of another llama-cpp-python.

python ci/checks/check_hunks.py [VERSION]. The series is applied in order with GNU patch, at its default fuzz of 2.
A hunk for a file that the version lacks counts as failed. Nothing is compiled.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from pymoe.native.fork import Fork, download, read_patches, unpack

OLDER = "0.3.36"
MOST_FAILED_HOOKS = 24


def apply(patch: bytes, tree: Path) -> int:
    """Gives the number of hunks that did not apply."""
    command = ["patch", "-p1", "--force", "--fuzz=2", "--no-backup-if-mismatch", "--reject-file=-"]
    done = subprocess.run(command, input=patch, cwd=tree, capture_output=True)
    failed = sum(map(int, re.findall(rb"(?m)^(\d+) out of \d+ hunks? (?:FAILED|ignored)", done.stdout)))
    if done.returncode != bool(failed):
        sys.exit(f"patch failed in another way:\n{(done.stdout + done.stderr).decode()}")
    return failed


def main(version: str = OLDER) -> int:
    fork = Fork(Path(__file__).parents[2])
    name = f"llama_cpp_python-{version}"
    hunks, failed = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as tree:
        unpack(download(f"llama-cpp-python=={version}", f"{name}.tar.gz"), f"{name}/{fork.pin['folder']}", Path(tree))
        print("hunks failed")
        for path, patch in read_patches(fork.patches).items():
            count, failures = patch.count(b"\n@@ "), apply(patch, Path(tree))
            print(f"{count:5} {failures:6}  {path}")
            folder = path.partition("/")[0]
            hunks[folder] += count
            failed[folder] += failures
    for folder in hunks:
        print(f"{folder}: {failed[folder]} of {hunks[folder]} hunks fail against {version}")
    return int(failed["hooks"] > MOST_FAILED_HOOKS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
