"""The drive, the filesystem and the memory."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

from pymoe import system
from pymoe.doctor import Check, check
from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.facts import Facts
from pymoe.planning import drives
from pymoe.terminal.display import size

if sys.platform == "win32":
    from pymoe.doctor import windows_limits as limits
else:
    from pymoe.doctor import linux_limits as limits

GOOD_RATE = 1.5e9
PROBE_BYTES = 1 << 20
PROBES_PER_SHARD = 8
Place = tuple[Path, int]  # a file and an offset
MOVE = "move the model to ext4 or XFS on an NVMe drive"
ZFS_VERSION = Path("/sys/module/zfs/version")
FILESYSTEM_FIXES = {
    "btrfs": "compressed files are buffered: copy the model into a folder made with chattr +m",
    "zfs": f"use OpenZFS 2.3 or later with direct=standard, or {MOVE}",
    "overlay": "mount the model's folder into the container as a volume",
    "tmpfs": f"this model is held in RAM already: {MOVE}",
}


def filesystem_of(path: Path) -> str:
    above = [
        (len(mount.mountpoint), order, mount.fstype)
        for order, mount in enumerate(psutil.disk_partitions(all=True))
        if path.resolve().is_relative_to(mount.mountpoint)
    ]
    return max(above)[2] if above else "an unknown filesystem"  # a chroot need not be a mount


def cached_bytes(path: Path) -> int:
    """How much of a file is in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        ctypes.CDLL(None).mincore(
            ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), ctypes.c_void_p(pages.ctypes.data)
        )
    return int((pages & 1).sum()) * mmap.PAGESIZE


def expert_places(facts: Facts) -> list[Place]:
    """Where to probe. btrfs compresses extent by extent, so the header says nothing about the experts."""
    starts = sorted((part.shard, part.offset) for each in facts.size_classes for part in each.parts)
    first_shard, first_offset = min(starts, default=(len(facts.shards) - 1, 0))
    places = [(Path(facts.shards[shard]), offset) for shard, offset in starts]
    for shard, path in enumerate(map(Path, facts.shards[first_shard:]), first_shard):
        start = first_offset if shard == first_shard else 0
        step = (path.stat().st_size - start) / PROBES_PER_SHARD
        places += [(path, start + int((i + 0.5) * step)) for i in range(PROBES_PER_SHARD)]
    holes = {path: drives.holes(path) for path in map(Path, facts.shards)}  # which are read without the drive
    return [(path, at) for path, at in places if all(at + PROBE_BYTES <= h.start or h.stop <= at for h in holes[path])]


def check_finished(path: Path) -> Iterator[Check]:
    try:
        libllama.call("check_finished", path)
    except InputError as error:
        yield Check("model", "warn", str(error), "it cannot be loaded until it is whole", "its download is unfinished")


def is_old_zfs(path: Path) -> bool:
    """Before 2.3 it ignores O_DIRECT, and counts reads from its own cache as the drive's. Unknown counts as old."""
    if filesystem_of(path) != "zfs":
        return False
    version = ZFS_VERSION.read_text() if ZFS_VERSION.exists() else ""
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 3)


def reaches_the_drive(path: Path, offset: int = 0) -> bool:
    """A filesystem may accept O_DIRECT and buffer all the same. Then reading twice costs the drive once."""
    if is_old_zfs(path):
        return False
    offset -= offset % mmap.PAGESIZE
    try:
        with (
            open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
            mmap.mmap(-1, PROBE_BYTES) as aligned,
        ):
            length = os.preadv(file.fileno(), [aligned], offset)
            before = psutil.Process().io_counters().read_bytes
            os.preadv(file.fileno(), [aligned], offset)
            return psutil.Process().io_counters().read_bytes - before >= 0.9 * length
    except OSError:
        return False


def check_direct(places: Sequence[Place], accepted: bool) -> Check:
    buffered = [path for path, offset in places if not (accepted and reaches_the_drive(path, offset))]
    kind = filesystem_of(buffered[0] if buffered else places[0][0])
    detail = f"reads on {kind} {'are buffered' if buffered else 'reach the drive'}"
    where = ""
    if 0 < len(buffered) < len(places):
        detail += f" at {len(buffered)} of the {len(places)} places tried"
        where = f", first in {buffered[0].name}"
    return check("O_DIRECT", not buffered, detail + where, FILESYSTEM_FIXES.get(kind, MOVE), public=detail)


def check_unbuffered(path: Path, accepted: bool) -> Check:
    """Windows has no count of what reaches the drive, but says of a whole file whether it is compressed."""
    detail = f"reads on {filesystem_of(path)} {'bypass' if accepted else 'go through'} the cache"
    return check(
        "unbuffered reads", accepted, detail, "undo any compression with compact /u, or move the model to NTFS"
    )


def checks(path: Path, places: Sequence[Place] = ()) -> Iterator[Check]:
    """Of the drive that holds `path`. Buffering is looked for at `places`, or else at the file's start."""
    measured = drives.measure(path, chunk_kb=min(256, max(4, path.stat().st_size >> 12)), engine=limits.ENGINE)
    rate, accepted = measured["bytes_per_s"], measured["direct_io"]
    direct = check_unbuffered(path, accepted) if system.WINDOWS else check_direct(places or [(path, 0)], accepted)
    yield check(
        "drive",
        rate >= GOOD_RATE,
        f"{rate / 1e9:.2f} GB/s in random reads" + (", which a cache may have answered" if direct.fix else ""),
        "streaming wants an NVMe drive in a slot with four PCIe lanes, not shared with other work",
    )
    yield direct
    yield limits.check_engine(measured["engine"])

    memory = libllama.call("host_memory")
    detail = f"{size(memory['available'])} available of {size(memory['total'])}" + (
        f", a {'job' if system.WINDOWS else 'cgroup'}'s limit" if memory["limited"] else ""
    )
    yield check(
        "memory", memory["available"] > memory["total"] / 2, detail, "close other programs: free memory becomes slots"
    )
    yield from limits.checks(memory)
