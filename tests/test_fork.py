"""The fork workflow, on a stand-in for upstream's archive."""

import hashlib
import json
import subprocess
import tarfile

import pytest
from support import ROOT

from pymoe.fork import Fork, ForkError, run


@pytest.fixture
def fork(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in ("a.c", "b.c", ".git"):
        (source / name).write_text("one\n")
    with tarfile.open(tmp_path / "up-1.tar.gz", "w:gz") as archive:
        archive.add(source, "up-1/vendor/llama.cpp")
    root = tmp_path / "project"
    (root / "patches").mkdir(parents=True)
    (root / "vendor").mkdir()
    subprocess.run(["git", "init", "-q", root], check=True)
    digest = hashlib.sha256((tmp_path / "up-1.tar.gz").read_bytes()).hexdigest()
    (root / "vendor/pin.json").write_text(
        json.dumps({"commit": "abc", "archive": "up-1.tar.gz", "sha256": digest, "folder": "vendor/llama.cpp"})
    )
    made = Fork(root, str(tmp_path / "up-1.tar.gz"))
    made.prepare()
    return made


def commit(fork, text):
    (fork.tree / "a.c").write_text(text)
    run("git", "commit", "-qam", "Change a", "--author", "test <>", cwd=fork.tree)


def test_patches_round_trip_and_unchanged_files_keep_their_times(fork):
    commit(fork, "two\n")
    with pytest.raises(ForkError, match="differ"):
        fork.check()
    fork.export()
    (patch,) = fork.patches.iterdir()
    patch.write_text(patch.read_text().replace("+two", "+three"))
    with pytest.raises(ForkError, match="would undo"):
        fork.export()
    untouched = (fork.tree / "b.c").stat().st_mtime_ns
    fork.prepare()
    assert (fork.tree / "a.c").read_text() == "three\n"
    assert (fork.tree / "b.c").stat().st_mtime_ns == untouched


@pytest.mark.parametrize(
    "edit", [lambda fork: commit(fork, "mine\n"), lambda fork: (fork.tree / "a.c").write_text("mine\n")]
)
def test_edits_that_were_not_exported_are_never_overwritten(fork, edit):
    edit(fork)
    fork.prepare()
    (fork.patches / "0001-new.patch").write_text("anything")
    with pytest.raises(ForkError, match="not exported"):
        fork.prepare()
    assert (fork.tree / "a.c").read_text() == "mine\n"


def test_an_archive_with_another_hash_is_refused(fork):
    fork.pin["sha256"] = "0" * 64
    with pytest.raises(ForkError, match="SHA-256"):
        fork.prepare()


def test_the_patches_hold_only_hooks():
    for patch in (ROOT / "patches").iterdir():
        added = [line for line in patch.read_text().splitlines() if line.startswith("+") and not line.startswith("+++")]
        assert len(added) < 50, patch.name
