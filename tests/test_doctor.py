import os
from unittest import mock

import pytest
from support import call_json, pymoe_json

from pymoe import hub
from pymoe.doctor import gpu, storage

EVERY_CHECK = {"drive", "O_DIRECT", "io_uring", "memory", "memlock", "huge pages", "Vulkan", "heaps"}


def by_name(result):
    return {row["name"]: row for row in result["checks"]}


def test_doctor_finds_problems_and_gives_fixes(tiny, fault_shim):
    checks = by_name(pymoe_json("doctor", tiny, env={"LD_PRELOAD": str(fault_shim), "FAULT_FILE": "/dev/null"}))
    assert checks["io_uring"]["status"] == "warn" and "seccomp" in checks["io_uring"]["fix"]
    assert set(checks) >= EVERY_CHECK
    cards = [
        gpu.Gpu("card", gpu.DISCRETE, [8 << 30], 8 << 30, 256 << 20),
        gpu.Gpu("apu", gpu.INTEGRATED, [1 << 30], 1 << 30, 1 << 30),
    ]
    assert {row.name for row in gpu.check_gpus(cards, 32 << 30, 64 << 30) if row.fix} == {"resizable BAR", "GTT"}


def test_every_check_runs_without_a_writable_home(tiny):
    checks = by_name(call_json("doctor", env={"XDG_CACHE_HOME": "", "HOME": str(tiny)}))  # which stops root too
    assert set(checks) >= EVERY_CHECK
    assert (
        f"cannot write {tiny}" in checks["cache folder"]["detail"] and "XDG_CACHE_HOME" in checks["cache folder"]["fix"]
    )


def buffering(shard, offsets):
    """As btrfs does with compressed extents: O_DIRECT is accepted, and some reads come from the page cache."""

    def preadv(descriptor, buffers, offset, usual=os.preadv):
        if offset not in offsets or not os.path.samefile(descriptor, shard):
            return usual(descriptor, buffers, offset)
        with open(shard, "rb") as file:
            return usual(file.fileno(), buffers, offset)

    return mock.patch.object(os, "preadv", preadv)


def test_buffering_is_looked_for_among_the_experts_of_every_shard(shards):
    if not storage.reaches_the_drive(shards[0]):
        pytest.skip("the temporary folder's filesystem buffers every read")
    places = storage.expert_places(hub.inspect(shards[0]))
    with buffering(shards[0], range(4096)):
        assert storage.check_direct(places, accepted=True).status == "ok"
    for shard in shards:
        with buffering(shard, range(shard.stat().st_size // 2, 1 << 40)):
            assert shard.name in storage.check_direct(places, accepted=True).detail
    with buffering(shards[1], range(4096, 1 << 40)):
        assert by_name(call_json("doctor", shards[0]))["O_DIRECT"]["status"] == "warn"
