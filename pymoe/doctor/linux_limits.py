"""What Linux allows this process."""

import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from pymoe.doctor import Check, check
from pymoe.terminal.display import size

ENGINE = "uring"  # even on tmpfs


def check_engine(engine: str) -> Check:
    uring = engine == "uring"
    return check(
        "io_uring",
        uring,
        "available" if uring else "forbidden, so threads do the reads",
        "set kernel.io_uring_disabled=0, or allow io_uring in the container's seccomp profile",
    )


def checks(memory: Mapping[str, int]) -> Iterator[Check]:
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
