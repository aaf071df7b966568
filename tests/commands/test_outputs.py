"""A command writes its file whole, or says why not and leaves the folder as it was."""

import errno
import subprocess
from unittest import mock

import pytest
from support import ROOT, call, call_json, full_disk

import pymoe
from pymoe.commands.sample import most_used
from pymoe.lab.samples import granite


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def assert_failed(done, path):
    assert done.returncode == 1 and f"cannot write {path}" in done.stderr and "File too large" in done.stderr


@pytest.mark.parametrize("room", [10, 1000])  # within the first line, and within the routes
def test_a_trace_on_a_full_disk_leaves_the_earlier_one(tiny, folder, room):
    (folder / "trace.tsv").write_text("earlier")
    with full_disk(room):
        done = call("trace", "-m", tiny, "-p", "Hello", "-n", 32, "-o", folder / "trace.tsv", "--device", "cpu")
    assert_failed(done, folder / "trace.tsv")
    assert [path.read_text() for path in folder.iterdir()] == ["earlier"]


@pytest.mark.parametrize("room", [1000, 1 << 20])  # within the header, and within a tensor
def test_a_sample_on_a_full_disk(folder, room):
    with full_disk(room):
        assert_failed(call("sample", "synthetic", folder / "a.gguf"), folder / "a.gguf")
    assert not list(folder.iterdir())


def test_a_sample_larger_than_the_disk_is_not_begun(folder):
    done = call("sample", "synthetic", folder / "a.gguf", "--layers", 512, "--embd", 1 << 24, "--ff", 1 << 24)
    assert done.returncode == 1 and "no space left" in done.stderr and not list(folder.iterdir())


def test_granite_on_a_disk_that_fills_while_it_is_quantized(tiny, folder):
    def quantize(command, run=subprocess.run, **options):
        return run([command[0], "--allow-requantize", tiny, *command[2:]], restore_signals=False, **options)

    with (
        mock.patch.multiple(granite, snapshot_download=lambda *_, **__: folder, convert=lambda *_: None),
        mock.patch.object(subprocess, "run", quantize),
        full_disk(1 << 20),
    ):
        done = call("sample", "granite", env={"XDG_CACHE_HOME": str(folder)})
    assert_failed(done, folder / "pymoe/models/granite-moe-Q4_K_M.gguf")
    assert not list((folder / "pymoe/models").iterdir())


def test_a_plot_on_a_full_disk(folder):
    import matplotlib.font_manager  # noqa: F401 (it writes a cache of its own)

    trace = ROOT / "traces/granite-code.tsv"
    with full_disk(1000):
        done = call("policy", trace, "--slots", 64, "--policy", "lru", "--plot", folder / "a.svg")
    assert_failed(done, folder / "a.svg")
    assert not list(folder.iterdir())


def test_a_disk_that_is_found_full_only_at_the_end(folder):
    with mock.patch("os.fsync", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")):
        done = call("sample", "synthetic", folder / "a.gguf")
    assert done.returncode == 1 and "quota" in done.stderr and not list(folder.iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        "--heads 1",
        "--kv-heads 3",
        "--embd 100",
        "--ff 1",
        "--layers 513",
        "--experts 1025",
        "--used 17",
        "--used 24 --experts 32 --layers 40",
        "--vocab 9",
    ],
)
def test_a_geometry_that_cannot_load_is_refused(folder, flags):
    done = call("sample", "synthetic", folder / "a.gguf", *flags.split())
    assert done.returncode == 2 and f"{flags.split()[0]} must be" in done.stderr and not list(folder.iterdir())


def test_an_odd_geometry_that_is_allowed_runs(folder):
    flags = ["--heads", 6, "--kv-heads", 3, "--layers", 4, "--experts", 99, "--used", most_used(4), "--vocab", 260]
    with pymoe.Model(call_json("sample", "synthetic", folder / "a.gguf", *flags)["path"], device="cpu") as model:
        assert model.logits([1, 259]).std() > 0
    assert [path.name for path in folder.iterdir()] == ["a.gguf"]
