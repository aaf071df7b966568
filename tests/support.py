import io
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np

import pymoe
from pymoe import cli, hub
from pymoe.quality import identical
from pymoe.samples import synthetic

ROOT = Path(__file__).parents[1]
TINY = synthetic.GEOMETRIES["tiny"]
DEVICES = ["CPU", "Vulkan0"]
PROMPT = list(range(300, 340))
STREAMED = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0"}


def tokens_for(count, vocabulary=TINY["vocab"], seed=0):
    return np.random.default_rng(seed).integers(3, vocabulary, count).tolist()


def write_hollow(path, geometry):
    """A synthetic model whose experts are holes in a sparse file."""
    make = synthetic.random_blocks

    def blocks(random, shape, kind):
        size = int(np.prod(shape)) // 256 * gguf.GGML_QUANT_SIZES[kind][1]
        hole = SimpleNamespace(nbytes=size, tofile=lambda file: file.truncate(file.seek(size, os.SEEK_CUR)))
        return hole if len(shape) == 3 else make(random, shape, kind)

    with mock.patch.object(synthetic, "random_blocks", blocks):
        synthetic.write(path, geometry)


def server_flags(model, device="CPU"):
    return ["-m", model, "-c", 1024, "-t", 2, "--no-repack", "--metrics", "-dev", "none" if device == "CPU" else device]


def assert_used(stats, path):
    """Against the geometry. A layer that skips its hand-over counts nothing, so the least follows the hand-overs."""
    facts = hub.inspect(path)
    visits = (stats.decode_tokens + stats.prompt_tokens) * facts.layers
    assert 0 < stats.handovers <= visits
    assert stats.handovers * facts.top_k <= stats.used <= min(visits * facts.top_k, stats.handovers * facts.experts)


def assert_streamed(stats, device, evictions=True, path=None):
    assert stats.device == device
    assert stats.misses > 0 and stats.bytes_read > 0
    assert (stats.evictions > 0) == evictions
    assert stats.offloaded_prompts == 0
    assert 0 < stats.handovers <= stats.used
    if path:
        assert_used(stats, path)


def run_batches(model, tokens, batches):
    return np.stack([model.logits(tokens, batch) for batch in batches])


def assert_exact(path, stream, device="CPU", tokens=PROMPT[:12], batches=(1, 12), reference=None):
    with (
        pymoe.Model(reference or path, device=device, context=256) as resident,
        pymoe.Model(path, stream, device, context=256) as streamed,
    ):
        expected = run_batches(resident, tokens, batches)
        assert np.isfinite(expected).all() and expected.std() > 0
        assert identical(run_batches(streamed, tokens, batches), expected)
    assert_streamed(streamed.stats, device, evictions=stream.slots != "100%", path=path)
    return streamed.stats


def pymoe_command(*arguments, env=None, **options):
    command = [sys.executable, "-m", "pymoe", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def pymoe_json(command, *arguments, **options):
    done = pymoe_command("--json", command, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def call(*arguments, env=None):
    """As pymoe_command, but in this process, which spares starting Python and the backends."""
    with (
        mock.patch.dict(os.environ, env or {}),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def call_json(*arguments, env=None):
    done = call("--json", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def full_disk(room):
    """No file grows past `room` bytes. The cause is then "File too large"."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def build_fault_shim(folder):
    library = folder / "fault_shim.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", library, ROOT / "tests/fault_shim.c"],
        check=True,
    )
    return library


class Faults:
    """Switches the fault that a server started with `variables` meets in its reads."""

    def __init__(self, shim, folder):
        self.file, self.log = folder / "fault", folder / "fault.log"
        self.variables = {"LD_PRELOAD": str(shim), "FAULT_FILE": str(self.file), "FAULT_LOG": str(self.log)}
        self.log.touch()

    def set(self, name, reads="direct", path=""):
        """`reads` is direct (the experts), buffered (headers and routers) or any. `path` spares every other file."""
        self.file.write_text(f"{name} {reads} {path}")

    @property
    def stalled(self):
        """How many reads are stalled, or were when their process ended."""
        marks = self.log.read_text()
        return marks.count("+") - marks.count("-")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
