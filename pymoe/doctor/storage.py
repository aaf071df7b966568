"""The drive, the filesystem and the kernel's limits."""

import ctypes
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pymoe import native
from pymoe.bench import drive
from pymoe.display import size
from pymoe.doctor import Check, check

GOOD_RATE = 1.5e9
MOVE = "move the model to ext4 or XFS on an NVMe drive"
FILESYSTEM_FIXES = {
    "btrfs": "compressed files are buffered: copy the model into a folder made with chattr +m",
    "zfs": f"use OpenZFS 2.3 or later with direct=standard, or {MOVE}",
    "overlay": "mount the model's folder into the container as a volume",
    "tmpfs": f"this model is held in RAM already: {MOVE}",
}


def filesystem_of(path: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    above = [
        (len(point), order, kind)
        for order, (_, point, kind, *_) in enumerate(mounts)
        if path.resolve().is_relative_to(point.replace("\\040", " "))
    ]
    return max(above)[2]


def cached_bytes(path: Path) -> int:
    """How much of a file is in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        ctypes.CDLL(None).mincore(
            ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), ctypes.c_void_p(pages.ctypes.data)
        )
    return int((pages & 1).sum()) * mmap.PAGESIZE


def reaches_the_drive(path: Path) -> bool:
    """A filesystem may accept O_DIRECT and buffer all the same. Then reading twice costs the drive once."""

    def read_bytes() -> int:
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    length = min(4 << 20, path.stat().st_size)
    try:
        with (
            open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
            mmap.mmap(-1, 4 << 20) as aligned,
        ):
            os.preadv(file.fileno(), [aligned], 0)
            before = read_bytes()
            os.preadv(file.fileno(), [aligned], 0)
            return read_bytes() - before >= length // 2
    except OSError:
        return False


def checks(path: Path) -> Iterator[Check]:
    kind, measured = (
        filesystem_of(path),
        drive.measure(path, chunk_kb=min(256, max(4, path.stat().st_size >> 12)), engine="uring"),
    )
    direct = measured["direct_io"] and reaches_the_drive(path)
    rate = measured["bytes_per_s"]
    yield check(
        "drive",
        rate >= GOOD_RATE,
        f"{rate / 1e9:.2f} GB/s in random reads",
        "streaming wants an NVMe drive in a slot with four PCIe lanes, not shared with other work",
    )
    yield check(
        "O_DIRECT",
        direct,
        f"reads on {kind} {'reach the drive' if direct else 'are buffered'}",
        FILESYSTEM_FIXES.get(kind, MOVE),
    )
    uring = measured["engine"] == "uring"
    yield check(
        "io_uring",
        uring,
        "available" if uring else "forbidden, so threads do the reads",
        "set kernel.io_uring_disabled=0, or allow io_uring in the container's seccomp profile",
    )

    memory = native.call("host_memory")
    detail = f"{size(memory['available'])} available of {size(memory['total'])}" + (
        ", a cgroup's limit" if memory["limited"] else ""
    )
    yield check(
        "memory", memory["available"] > memory["total"] / 2, detail, "close other programs: free memory becomes slots"
    )
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = int(Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0], 16)
    unlimited = limit == resource.RLIM_INFINITY or bool(capabilities >> 14 & 1)  # CAP_IPC_LOCK
    yield check(
        "memlock",
        unlimited or limit >= memory["usable"],
        "no limit" if unlimited else f"{size(limit)}, so slots could be swapped out",
        "raise memlock in /etc/security/limits.conf; LimitMEMLOCK=infinity in systemd; --ulimit memlock=-1 in Docker",
    )
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    huge = setting.exists() and "[never]" not in setting.read_text()
    yield check("huge pages", huge, "available" if huge else "off", f"echo madvise | sudo tee {setting}")
