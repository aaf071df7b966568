"""The fork workflow, on a stand-in for upstream's archive."""

import hashlib
import json
import re
import subprocess
import tarfile

import pytest
from support import ROOT

from pymoe.native.fork import Fork, ForkError, read_patches, run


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


def commit(fork, text, subject="Change a"):
    (fork.tree / "a.c").write_text(text)
    run("git", "commit", "-qam", subject, "--author", "test <>", cwd=fork.tree)


def test_patches_round_trip_and_unchanged_files_keep_their_times(fork):
    commit(fork, "two\n")
    with pytest.raises(ForkError, match="differ"):
        fork.check()
    fork.export()
    (patch,) = fork.patches.rglob("*.patch")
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


def test_fixes_are_kept_apart_from_hooks_and_come_first(fork):
    commit(fork, "two\n")
    commit(fork, "three\n", "pymoe: call")
    fork.export()
    assert list(read_patches(fork.patches)) == ["fixes/0001-Change-a.patch", "hooks/0001-pymoe-call.patch"]
    commit(fork, "four\n")
    with pytest.raises(ForkError, match="a fix comes after a hook"):
        fork.export()


def test_hooks_are_thin_and_fixes_know_nothing_of_pymoe():
    patches = read_patches(ROOT / "patches")
    assert {name.partition("/")[0] for name in patches} == {"fixes", "hooks"}
    for name, content in patches.items():
        message, _, changes = content.decode().partition("\n---\n")
        added = [line for line in changes.splitlines() if line.startswith("+") and not line.startswith("+++")]
        if name.startswith("hooks/"):
            assert len(added) < 50, name
        else:
            assert message.partition("\n\n")[2].strip(), f"{name} does not say why"
            assert not re.search(r"(?i)pymoe|onebit|\bmoe(::|_)", "\n".join([message, *added])), name
