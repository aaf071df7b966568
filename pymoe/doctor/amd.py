"""What the kernel's amdgpu driver limits: the GTT, its pool of freed pages and the time that a job may take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pymoe.doctor import Check, check
from pymoe.terminal.display import size

VENDOR = 0x1002
PAGE = 4096
GOOD_TIMEOUT_MS = 10_000
# Everything that /proc/meminfo can explain. The pool is in none of them.
ACCOUNTED = "MemFree Buffers Cached SwapCached AnonPages Slab KernelStack PageTables VmallocUsed Percpu Hugetlb Zswap"


@dataclass(frozen=True)
class Card:
    device_id: int
    gtt: int
    gtt_used: int


@dataclass(frozen=True)
class Driver:
    cards: tuple[Card, ...] = ()
    ttm: str = "ttm"  # the module whose parameters count; amdgpu-dkms brings its own
    boot_parameters: tuple[str, ...] = ()  # names only
    lockup_timeout: str = ""
    kernel: tuple[int, ...] = ()


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_meminfo(root: Path) -> dict[str, int]:
    return {name: int(kb) << 10 for name, kb in re.findall(r"(?m)^(\S+): +(\d+) kB", read(root / "proc/meminfo"))}


def read_driver(root: Path) -> Driver:
    def number(path: Path) -> int:
        return int(read(path) or "0", 0)

    cards = [
        Card(number(total.with_name("device")), number(total), number(total.with_name("mem_info_gtt_used")))
        for total in sorted(root.glob("sys/class/drm/card*/device/mem_info_gtt_total"))
    ]
    return Driver(
        tuple(cards),
        "amdttm" if (root / "sys/module/amdttm").exists() else "ttm",
        tuple(word.partition("=")[0] for word in read(root / "proc/cmdline").split()),
        read(root / "sys/module/amdgpu/parameters/lockup_timeout"),
        tuple(map(int, re.findall(r"\d+", read(root / "proc/sys/kernel/osrelease"))[:3])),
    )


def check_gtt(driver: Driver, gtt: int, ram: int, integrated: bool) -> Check:
    """An integrated GPU's slots are in the GTT. A discrete card only pins host memory there, so half will do."""
    enough, wanted = (0.75, 0.9) if integrated else (0.4, 0.5)
    fix = f"add {driver.ttm}.pages_limit={int(wanted * ram) // PAGE} to the kernel's command line"
    if driver.ttm != "ttm" and "ttm.pages_limit" in driver.boot_parameters:
        fix += "; amdgpu-dkms ignores ttm.pages_limit"
    if "amdgpu.gttsize" in driver.boot_parameters:
        fix += "; remove amdgpu.gttsize, which overrides it"
    detail = f"the GPU may {'use' if integrated else 'pin'} {size(gtt)} of {size(ram)} of RAM"
    return check("GTT", gtt >= enough * ram, detail, fix)


def check_pool(driver: Driver, meminfo: dict[str, int]) -> Check:
    """TTM keeps what a program freed, up to half of the RAM, and MemAvailable leaves it out."""
    if "GPUReclaim" in meminfo:
        return Check("GPU pool", "ok", f"{size(meminfo['GPUReclaim'])} of freed GPU memory, which counts as available")
    explained = sum(meminfo.get(name, 0) for name in ACCOUNTED.split())
    hidden = max(0, meminfo["MemTotal"] - explained - sum(card.gtt_used for card in driver.cards))
    return check(
        "GPU pool",
        hidden < max(2 << 30, meminfo["MemTotal"] // 10),
        f"this kernel does not report freed GPU memory, and {size(hidden)} of RAM is unaccounted for",
        "release it before a start with echo 2 | sudo tee /proc/sys/vm/drop_caches, "
        f"or add {driver.ttm}.page_pool_size={(1 << 30) // PAGE} to the kernel's command line",
    )


def check_timeout(driver: Driver) -> Check:
    """The parameter is one figure, or one each for graphics, compute, copies and video. 0 is the default."""
    default = 2000 if driver.kernel >= (6, 19) else 10_000
    given = [int(word) for word in re.findall(r"-?\d+", driver.lockup_timeout)] or [0]
    limits = [ms or default for ms in given[:2] if ms >= 0]  # RADV may compute on either queue
    detail = f"resets the GPU when a job takes {min(limits) / 1000:g} s" if limits else "is off"
    return check(
        "GPU timeout",
        all(ms >= GOOD_TIMEOUT_MS for ms in limits),
        f"amdgpu.lockup_timeout {detail}",
        "attention over a long context can take longer: "
        "add amdgpu.lockup_timeout=10000,60000,10000,10000 to the kernel's command line, or lower -ub",
    )


def checks(driver: Driver, meminfo: dict[str, int], known_to_vulkan: set[int]) -> Iterator[Check]:
    for card in driver.cards:
        if card.device_id not in known_to_vulkan:
            yield Check(
                "AMD driver",
                "warn",
                f"the kernel drives the GPU {VENDOR:04x}:{card.device_id:04x}, but Vulkan does not list it",
                "install Mesa 25.0 or later, join the render group, and give a container --device /dev/dri",
            )
    if driver.cards:
        yield check_pool(driver, meminfo)
        yield check_timeout(driver)
