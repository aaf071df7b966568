"""Files and settings that a load takes, and those that it refuses."""

import os
import re
import resource
import shutil
import struct
import subprocess

import numpy as np
import pytest
from support import STREAMED, TINY, assert_exact, pymoe_command, server_flags, write_hollow

import pymoe
from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.models import lookup


def refusal(model, *flags, **variables):
    """What llama-server says as it refuses to load, with little memory to do it in."""
    env = os.environ | STREAMED | {f"ONEBIT_MOE_{name}": str(value) for name, value in variables.items()}
    done = subprocess.run(
        [programs.path("llama-server"), *map(str, server_flags(model)), *flags, "--port", "0"],
        env=env,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=30,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    assert done.returncode == 1
    return done.stderr


def test_shards_that_are_symlinks_and_any_shard_given(tiny, shards, tmp_path):
    for number, shard in enumerate(shards):
        (tmp_path / shard.name).symlink_to(shutil.copy(shard, tmp_path / f"blob{number}"))
    assert len(shards) == 3
    assert_exact(tmp_path / shards[1].name, pymoe.Stream(slots="25%"), reference=tiny)


def test_a_folder_whose_name_is_not_utf8(tiny, shards, tmp_path):
    folder = tmp_path / os.fsdecode(b"mod\xe8les")
    folder.mkdir()
    copies = [shutil.copy(shard, folder) for shard in shards]
    assert lookup.inspect(copies[1]).shards == copies
    assert_exact(copies[1], pymoe.Stream(slots="25%"), reference=tiny)
    strict = {"PYTHONIOENCODING": "utf-8:strict"}  # as in most locales
    done = pymoe_command("serve", "-m", copies[1], "--dry-run", "-dev", "none", env=strict, errors="surrogateescape")
    assert done.returncode == 0 and copies[0] in done.stdout


BAD_FILES = {
    "truncated": lambda good: good[: len(good) // 2],
    "truncated GGUF header": lambda good: good[:200],
    "not a GGUF": lambda good: b"<html>Too many requests</html>",
    "is not a GGUF": lambda good: b"",
    "Git LFS pointer": lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "the limits are": lambda good: good[:8] + struct.pack("<QQ", 1 << 50, 1 << 50) + good[24:],
    "damaged": lambda good: good[:24] + struct.pack("<Q", 1 << 40) + good[32:],
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_cause(tiny, tmp_path, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(BAD_FILES[cause](tiny.read_bytes()))
    done = pymoe_command("run", "-m", path)
    assert done.returncode == 2
    for message in (done.stderr, refusal(path)):
        assert any(str(path) in line and cause in line for line in message.splitlines())


@pytest.mark.parametrize("key", [b"block_count", b"expert_count", b"expert_used_count"])
def test_absurd_counts_are_refused_before_upstream_can_abort(tiny, tmp_path, key):
    data = bytearray(tiny.read_bytes())
    struct.pack_into("<I", data, data.index(key) + len(key) + 4, 2**32 - 1)
    (tmp_path / "absurd.gguf").write_bytes(data)
    done = pymoe_command("run", "-m", tmp_path / "absurd.gguf")
    assert done.returncode == 2 and "the limits are" in done.stderr
    assert f"its {key.decode()} is" in refusal(tmp_path / "absurd.gguf")


def test_a_missing_file_or_shard_is_named(shards, tmp_path):
    for shard in shards[:2]:
        shutil.copy(shard, tmp_path)
    assert f"{shards[2].name}: No such file" in refusal(tmp_path / shards[0].name)
    with pytest.raises(pymoe.Error, match=r"absent\.gguf: No such file"):
        pymoe.Model(tmp_path / "absent.gguf")


def test_check_tensors_checks_the_experts_too(tiny, tmp_path):
    part, data = lookup.inspect(tiny).size_classes[-1].parts[-1], bytearray(tiny.read_bytes())
    start = part.offset + (TINY["experts"] - 1) * part.bytes
    data[start : start + part.bytes] = b"\xff" * part.bytes
    (tmp_path / "bad.gguf").write_bytes(data)
    for slots in ("", "25%"):
        assert "invalid data" in refusal(tmp_path / "bad.gguf", "--check-tensors", SLOTS=slots)
    with Server([*server_flags(tiny), "--check-tensors"], STREAMED) as server:
        assert server.counters()["slots"] == 16


def test_bad_variables_fail_the_load(tiny, other_tiny):
    assert "ONEBIT_MOE_SLOTS='lots' is not valid" in refusal(tiny, SLOTS="lots")
    assert "smallest value that works is 2" in refusal(tiny, SLOTS=0)
    assert "ONEBIT_MOE_DEVICE='cuda7'" in refusal(tiny, DEVICE="CUDA7")
    assert f"ONEBIT_MOE_FILE names {other_tiny}, another model" in refusal(tiny, FILE=other_tiny)
    assert "ONEBIT_MOE_TRACE: cannot write" in refusal(tiny, TRACE="/proc/none/trace")
    before = other_tiny.read_bytes()
    assert "ONEBIT_MOE_STATS names a model" in refusal(tiny, STATS=other_tiny)
    assert other_tiny.read_bytes() == before


def test_more_slots_than_experts_holds_them_all(tiny):
    with pymoe.Model(tiny, pymoe.Stream(slots="900G"), "cpu") as model:
        assert model.stats.slots == 64


def test_more_slots_than_memory_are_refused_with_a_value_that_fits(tmp_path):
    write_hollow(tmp_path / "huge.gguf", TINY | {"layers": 64, "experts": 512, "ff": 65536})  # a terabyte
    assert re.search(
        r"ONEBIT_MOE_SLOTS asks for .* use at most \d+, or auto", refusal(tmp_path / "huge.gguf", SLOTS="100%")
    )


def test_a_model_without_experts_loads_as_usual(architectures, caplog):
    with pymoe.Model(architectures / "llama-dense.gguf", pymoe.Stream(slots="25%"), "cpu") as model:
        assert model.logits([1, 2]).any() and model.stats.slots == 0
    assert caplog.text.count("no routed experts") == 1


def test_embeddings_work_or_name_the_cause(tiny, hybrid):
    flags = ["--embeddings", "-np", 2, "-ub", 33, "-dev", "none", "--pooling"]
    with Server(["-m", tiny, *flags, "mean"]) as server:
        assert np.std(server.post("/embedding", content="Hello")[0]["embedding"][0]) > 0
    with pytest.raises(pymoe.Error, match=r"(?s)exited with 1:.*cannot give embeddings of this architecture"):
        Server(["-m", hybrid, *flags, "last"])
