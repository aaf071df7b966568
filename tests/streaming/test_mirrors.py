"""Copies of a model on further drives: making them, reading from them, and doing without those that go wrong."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import pytest
from support import (
    DEVICES,
    PROMPT,
    STREAMED,
    assert_exact,
    call,
    call_json,
    full_disk,
    pymoe_command,
    server_flags,
    wait_until,
)

import pymoe
from pymoe.commands.mirror import claiming
from pymoe.lab.bench.server import Server
from pymoe.models import lookup

PYMOE = [sys.executable, "-m", "pymoe"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "drive/mirrors"


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """The bytes of a mirror that was made in one go."""
    (file,) = call_json("mirror", tiny, tmp_path_factory.mktemp("whole"))["files"]
    return Path(file).read_bytes()


def exact_with(model, *mirrors, device="CPU", **settings):
    return assert_exact(model, pymoe.Stream(slots="25%", warm=False, mirrors=mirrors, **settings), device)


def causes(log):
    """Why each mirror was dropped."""
    return re.findall(r"dropping the mirror (.+?): (.+)", log)


def assert_dropped(model, mirror, caplog):
    caplog.clear()
    assert exact_with(model, mirror).mirror_bytes == 0
    ((name, cause),) = causes(caplog.text)
    assert str(mirror) in name
    return cause


def extents(data):
    """A mirror's header, as docs/dev/formats.md describes it."""
    magic, shard, count, *lines = data[: data.index(b"\0")].decode().splitlines()
    assert magic == "pymoe-mirror 1" and count == f"extents {len(lines)}"
    return int(shard.removeprefix("shard ")), [tuple(map(int, line.split())) for line in lines]


def expert_parts(model):
    for tensor in gguf.GGUFReader(model).tensors:
        if "_exps" in tensor.name:
            size = tensor.n_bytes // len(tensor.data)
            yield from (
                (start, start + size) for start in range(tensor.data_offset, tensor.data_offset + tensor.n_bytes, size)
            )


def shares_held(model, file):
    """Of each part of each expert, after checking the mirror's bytes against the model's."""
    original, data = model.read_bytes(), Path(file).read_bytes()
    size, held = extents(data)
    assert size == len(original)
    assert all(data[at : at + end - start] == original[start:end] for start, end, at in held)
    return [
        sum(max(0, min(end, last) - max(start, first)) for start, end, _ in held) / (last - first)
        for first, last in expert_parts(model)
    ]


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("device", DEVICES)
def test_a_plain_copy(tiny, tmp_path, device, caplog):
    stats = exact_with(tiny, shutil.copy(tiny, tmp_path / "copy.gguf"), device=device)
    assert 0 < stats.mirror_bytes < stats.bytes_read and not causes(caplog.text)


def test_a_folder_with_every_expert(tiny, folder):
    made, facts = call_json("mirror", tiny, folder), lookup.inspect(tiny)
    (file,) = folder.iterdir()
    assert file.name == "tiny.gguf.mirror" and made == {
        "files": [str(file)],
        "bytes": file.stat().st_size,
        "expert_bytes": facts.expert_bytes,
        "share": 1,
        "resumed_bytes": 0,
    }
    assert set(shares_held(tiny, file)) == {1} and made["bytes"] < facts.expert_bytes + facts.dense_bytes / 2
    stats = exact_with(tiny, folder)
    assert 0 < stats.mirror_bytes < stats.bytes_read
    again = call("mirror", tiny, folder, "--size", "1T").stdout
    assert "there already" in again and f"--moe-mirror {folder}" in again


def test_a_partial_mirror_holds_some_of_every_expert(tiny, folder):
    call_json("mirror", tiny, folder)
    made = call_json("mirror", tiny, folder, "--size", "3M")
    shares = shares_held(tiny, *folder.iterdir())
    assert 2 << 20 < made["bytes"] <= 3 << 20
    assert 0.25 < min(shares) <= made["share"] <= max(shares) < 0.6
    stats = exact_with(tiny, folder)
    assert 0 < stats.mirror_bytes < max(shares) * stats.bytes_read


def test_shards_in_a_folder_whose_name_is_not_utf8(shards, tmp_path, caplog):
    folder = tmp_path / os.fsdecode(b"disque \xe0 c\xf4t\xe9")
    made = call_json("mirror", shards[1], folder)
    assert made["files"] == [f"{folder / shard.name}.mirror" for shard in shards]
    assert all(set(shares_held(*pair)) == {1} for pair in zip(shards, made["files"], strict=True))
    assert exact_with(shards[0], folder).mirror_bytes > 0 and not causes(caplog.text)


def test_plain_copies_of_shards_by_the_first_or_by_their_folder(shards, folder, caplog):
    folder.mkdir(parents=True)
    first, *_, last = (shutil.copy(shard, folder) for shard in shards)
    for mirror in (first, folder):
        assert exact_with(shards[0], mirror).mirror_bytes > 0
    assert not causes(caplog.text)
    flip(last, max(expert_parts(last))[0])
    assert_dropped(shards[0], first, caplog)


def test_the_comparison_is_remembered_until_either_file_changes(tiny, tmp_path, caplog):
    def comparisons():
        caplog.clear()
        pymoe.Model(model, pymoe.Stream(slots="25%", mirrors=copy), "cpu", context=256).close()
        assert not causes(caplog.text)
        return caplog.text.count(f"comparing the mirror {copy} with the model, once")

    model, copy = (shutil.copy(tiny, tmp_path / name) for name in ("model.gguf", "copy.gguf"))
    assert [comparisons(), comparisons()] == [1, 0]
    for path in (model, copy):
        os.utime(path, (1, 1))
        assert [comparisons(), comparisons()] == [1, 0]
    shutil.copy2(copy, tmp_path / "new").replace(copy)  # only its inode differs
    assert comparisons() == 1
    for record in (tmp_path / "cache/pymoe/mirrors").iterdir():
        record.write_bytes(record.read_bytes()[:-5])
    assert [comparisons(), comparisons()] == [1, 0]


def test_one_wrong_byte_drops_a_mirror_every_time(tiny, tmp_path, folder, caplog):
    copy, (file,) = shutil.copy(tiny, tmp_path), call_json("mirror", tiny, folder)["files"]
    assert exact_with(tiny, copy, folder).mirror_bytes > 0 and not causes(caplog.text)
    parts = sorted(expert_parts(tiny))
    flip(copy, parts[-1][1] - 1)
    start, _, at = extents(Path(file).read_bytes())[1][0]
    flip(file, at + parts[0][0] - start)
    for mirror in (copy, copy, folder):
        assert_dropped(tiny, mirror, caplog)


def test_what_is_not_a_mirror_is_dropped_and_the_rest_are_used(tiny, other_tiny, whole, tmp_path, caplog):
    contents = {
        "empty": None,
        "cut": whole[: len(whole) // 2],
        "blank": b"",
        "newer": whole.replace(b"pymoe-mirror 1", b"pymoe-mirror 2", 1),
        "garbled": whole.replace(b"extents ", b"extents 9", 1),
        "good": whole,
    }
    for name, content in contents.items():
        (tmp_path / name).mkdir()
        if content is not None:
            (tmp_path / name / "tiny.gguf.mirror").write_bytes(content)
    mirrors = [tmp_path / "absent", other_tiny, *(tmp_path / name for name in contents)]
    assert exact_with(tiny, *mirrors).mirror_bytes > 0
    assert [name for name, _ in causes(caplog.text)] == list(map(str, mirrors[:-1]))


def test_the_model_is_its_own_mirror_only_on_paced_drives(tiny, tmp_path, caplog):
    (tmp_path / "link.gguf").symlink_to(tiny)
    assert "itself" in assert_dropped(tiny, tmp_path / "link.gguf", caplog)
    fast, slow = (exact_with(tiny, tiny, pace=pace) for pace in ([0.02, 0.2], [0.2, 0.02]))
    assert fast.mirror_bytes / fast.bytes_read > 0.5 > slow.mirror_bytes / slow.bytes_read


@pytest.mark.parametrize("engine", ["auto", "threads"])
def test_a_mirror_that_is_overwritten_or_cut_while_in_use(tiny, other_tiny, tmp_path, engine, caplog):
    copies = [shutil.copy2(tiny, tmp_path / name) for name in ("overwritten.gguf", "cut.gguf")]
    with (
        pymoe.Model(tiny, None, "cpu", context=256) as resident,
        pymoe.Model(tiny, pymoe.Stream(slots="25%", mirrors=copies, engine=engine), "cpu", context=256) as model,
    ):

        def dropped_after_a_batch():
            assert (model.logits(PROMPT) == resident.logits(PROMPT)).all()
            return [name for name, _ in causes(caplog.text)]

        assert not dropped_after_a_batch() and model.stats.mirror_bytes > 0
        copies[0].write_bytes(other_tiny.read_bytes())
        wait_until(lambda: dropped_after_a_batch() == [str(copies[0])], 20)
        os.truncate(copies[1], 100)
        wait_until(lambda: dropped_after_a_batch() == list(map(str, copies)), 20)


def test_mirrors_that_fail_and_stall_under_a_server(tiny, tmp_path, folder, faults):
    def answer(server):
        return server.complete(PROMPT, 6, n_probs=5, cache_prompt=False)["completion_probabilities"]

    def dropped_after_a_request():
        assert answer(server) == expected
        return causes(server.log())

    copy, (file,) = shutil.copy(tiny, tmp_path), call_json("mirror", tiny, folder)["files"]
    flags = [*server_flags(tiny), "-b", 512, "-ub", 512]
    with Server(flags) as resident:
        expected = answer(resident)
    flags += ["--moe-slots", "25%", "--moe-mirror", copy, "--moe-mirror", folder]
    with Server(flags, faults.variables, [*PYMOE, "serve"]) as server:
        assert server.log().count("comparing the mirror") == 2
        assert not dropped_after_a_request() and server.counters()["mirror_bytes"] > 0
        faults.set("eio", "any", copy)
        wait_until(dropped_after_a_request, 20)
        faults.set("stall", "any", file)
        wait_until(lambda: len(dropped_after_a_request()) == 2, 20)
        assert faults.stalled
        before = server.counters()
        faults.set("")  # the late bytes must harm nothing
        wait_until(lambda: not faults.stalled, 10)
        failed, stalled = dropped_after_a_request()
        assert server.counters()["mirror_bytes"] == before["mirror_bytes"] and before["evictions"] > 0
    assert failed[0] == copy and "Input/output error" in failed[1]
    assert stalled[0] == str(folder) and "stalled" in stalled[1]


def test_a_mirror_that_fails_as_it_is_compared(tiny, tmp_path, faults):
    copy = shutil.copy(tiny, tmp_path)
    faults.set("eio", "any", copy)
    with Server(server_flags(tiny), STREAMED | faults.variables | {"ONEBIT_MOE_MIRRORS": copy}) as server:
        assert [name for name, _ in causes(server.log())] == [copy]
    assert not list(tmp_path.glob("cache/pymoe/mirrors/*"))


def test_a_disk_that_fills_leaves_a_part_to_resume(tiny, folder, whole, caplog):
    with full_disk(len(whole) // 2 + 1):
        done = call("mirror", tiny, folder)
    (part,) = folder.iterdir()
    assert done.returncode == 1 and "File too large" in done.stderr and part.name == "tiny.gguf.mirror.part"
    assert_dropped(tiny, folder, caplog)
    made = call_json("mirror", tiny, folder)
    assert len(whole) / 4 < made["resumed_bytes"] <= len(whole) // 2 + 1
    assert [path.read_bytes() for path in folder.iterdir()] == [whole]


@pytest.mark.parametrize("offset", [0, 20, 1 << 20], ids=["magic", "header", "experts"])
def test_a_damaged_part_is_written_again(tiny, folder, whole, offset):
    folder.mkdir(parents=True)
    (folder / "tiny.gguf.mirror.part").write_bytes(whole[: len(whole) // 2])
    flip(folder / "tiny.gguf.mirror.part", offset)
    assert call_json("mirror", tiny, folder)["resumed_bytes"] == 0
    assert [path.read_bytes() for path in folder.iterdir()] == [whole]


def heed_ctrl_c():
    """A shell has its background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_ctrl_c_on_a_terminal_leaves_a_part_to_resume(tiny, folder, whole, faults):
    def shows_progress():
        with suppress(OSError):
            shown.extend(os.read(screen, 1 << 16))
        return b"copying" in shown

    (screen, terminal), shown = pty.openpty(), bytearray()
    os.set_blocking(screen, False)
    faults.set("slow", "any", tiny)
    env = os.environ | faults.variables | {"TERM": "xterm"}
    with subprocess.Popen(
        [*PYMOE, "mirror", tiny, folder], env=env, stdout=subprocess.PIPE, stderr=terminal, preexec_fn=heed_ctrl_c
    ) as copying:
        wait_until(shows_progress, 30)
        copying.send_signal(signal.SIGINT)
        assert copying.communicate(timeout=30)[0] == b"" and copying.returncode == 130
    assert shows_progress() and b"Traceback" not in shown
    for end in (screen, terminal):
        os.close(end)
    assert [path.name for path in folder.iterdir()] == ["tiny.gguf.mirror.part"]
    call_json("mirror", tiny, folder)
    assert [path.read_bytes() for path in folder.iterdir()] == [whole]


def test_too_little_space_is_refused_with_a_size_that_fits(tiny, folder, whole):
    with mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=5 << 20)):
        done = call("mirror", tiny, folder)
        assert done.returncode == 1 and not list(folder.iterdir())
        with full_disk(5 << 20):
            assert (
                call_json("mirror", tiny, folder, "--size", re.search(r"--size (\w+)", done.stderr)[1])["share"] > 0.3
            )
        (folder / "tiny.gguf.mirror").unlink()
        (folder / "tiny.gguf.mirror.part").write_bytes(whole[: 5 << 20])
        assert call_json("mirror", tiny, folder)["share"] == 1


def test_a_folder_that_another_run_is_filling(tiny, tmp_path):
    with claiming(tmp_path):
        done = pymoe_command("mirror", tiny, tmp_path)
    assert done.returncode == 1 and "another pymoe mirror" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{model} {folder} --size 0", "above 0"),
        ("{model} {folder.parent.parent} --size 8K", "needs at least"),
        ("{model} {folder} --size 3", "give a unit"),
        ("{model} {model}", "not a folder"),
        ("{model} {model}/below", "Not a directory"),
        ("{model} {folder}:b", "colon"),
        ("{folder}.gguf {folder}", "No such file"),
    ],
)
def test_a_mistake_exits_with_2_and_makes_nothing(tiny, tmp_path, folder, arguments, cause):
    done = call("mirror", *(word.format(model=tiny, folder=folder) for word in arguments.split()))
    assert done.returncode == 2 and cause in done.stderr and not list(tmp_path.iterdir())
