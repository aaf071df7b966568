"""Every command works, or names what it lacks, in a build without GPUs' back ends and workers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import pymoe
from pymoe import programs
from pymoe.lab.bench.service import free_port

LEFT_OUT = ("libggml-vulkan*", "libggml-cuda*", "libggml-rpc*", "pymoe-worker")
WORKING = [
    "serve -m MODEL --dry-run -c 256",
    "run -m MODEL -n 2 --moe-slots 25%",
    "verify -m MODEL --tokens 8",
    "inspect MODEL",
    "plan MODEL -c 256 -ub 8",
    "plan MODEL -c 256 -ub 8 --machine nvidia-12-32 --machine laptop-16",
    "doctor MODEL",
    "trace -m MODEL -p Hi -n 2 -o trace.tsv",
    "moe-cache -m MODEL --trace trace.tsv",
    "sweep MODEL --slots 50% --subst 0 --tokens 4",
    "bench experts MODEL",
    "bench model MODEL --slots 25% --contenders pymoe --prompt 4 --decode 2 --rounds 1 --drive 100",
]
REFUSED = {
    "serve -m MODEL --dry-run -dev Vulkan0": "VULKAN",
    "run -m MODEL --device vulkan0": "VULKAN",
    "verify -m MODEL --device Vulkan0": "VULKAN",
    "plan MODEL --device Vulkan0": "VULKAN",
    "bench experts MODEL --device Vulkan0": "VULKAN",
    "bench model MODEL --contenders pymoe:device=Vulkan0": "VULKAN",
    "serve -m MODEL --dry-run -dev CUDA0": "CUDA",
    "run -m MODEL --device cuda0": "CUDA",
    "serve -m MODEL --dry-run --rpc 127.0.0.1:PORT": "WORKERS",
    "bench model MODEL --contenders pymoe -- --rpc 127.0.0.1:PORT": "WORKERS",
    "worker -m MODEL": "WORKERS",
}
# One process for them all, since each start costs more than its command.
RUNNER = """
import json, sys
from support import call
print(json.dumps([(done.returncode, done.stderr) for done in (call(*words) for words in json.loads(sys.argv[1]))]))
"""


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    """The programs and libraries find their back ends beside themselves, so links to them would not do."""
    folder = tmp_path_factory.mktemp("smaller")
    shutil.copytree(Path(pymoe.__file__).parent, folder / "pymoe", ignore=shutil.ignore_patterns("_native"))
    shutil.copytree(programs.folder(), folder / "pymoe/_native", ignore=shutil.ignore_patterns(*LEFT_OUT))
    shutil.copytree(ROOT / "tests/support", folder / "support")
    lines = [*WORKING, *REFUSED]
    commands = [line.replace("PORT", str(free_port())).split() for line in lines]
    commands = [[str(tiny) if word == "MODEL" else word for word in words] for words in commands]
    # Without site's hooks, by which an editable install would lead back to the whole build.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "XDG_CACHE_HOME": str(folder)}
    command = [sys.executable, "-S", "-c", RUNNER, json.dumps(commands)]
    printed = subprocess.check_output(command, cwd=folder, env=env, timeout=300)
    shutil.rmtree(folder)
    return dict(zip(lines, json.loads(printed), strict=True))


def test_what_needs_neither_works(results):
    assert {line: results[line] for line in WORKING if results[line][0]} == {}


def test_what_needs_one_says_how_to_get_it(results):
    for line, option in REFUSED.items():
        status, said = results[line]
        assert status == 2 and f"pip install -C cmake.define.PYMOE_{option}=ON ." in said, line
