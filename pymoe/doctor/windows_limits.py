"""What Windows allows this process."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from pymoe.doctor import Check, check
from pymoe.native import libllama
from pymoe.terminal.display import size

ENGINE = "auto"
MARGIN = 256 << 20  # a machine that has been cut down to the limit comes to just that


def check_engine(engine: str) -> Check:
    return check("overlapped reads", engine == "overlapped", f"the engine is {engine}", "please report this")


def check_commit(memory: Mapping[str, int]) -> Check:
    """A GPU's memory counts against the limit too."""
    libllama.devices()
    gpus = sum(
        gpu["carve_out_bytes" if gpu["integrated"] else "free_bytes"] for gpu in libllama.call("machine", None)["gpus"]
    )
    return check(
        "page file",
        memory["commit"] > memory["available"] + gpus + MARGIN,
        f"Windows can commit {size(memory['commit'])} more, for RAM and the GPUs together",
        "let Windows manage the page file's size, on a drive with room: System Properties, Advanced, Performance",
    )


def check_long_paths() -> Check:
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "x" * 250).touch()
    except OSError:
        fix = r"set LongPathsEnabled to 1 in HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
        return Check("long paths", "warn", "a path of over 260 characters could not be made", fix)
    return Check("long paths", "ok", "available")


def checks(memory: Mapping[str, int]) -> Iterator[Check]:
    yield check_commit(memory)
    yield check_long_paths()
