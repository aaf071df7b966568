"""A description of this machine to attach to a bug report. It names no user, host or file."""

import getpass
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pymoe import system
from pymoe.doctor import Check, amd, gpu, trial
from pymoe.doctor.twins import Twins
from pymoe.lab.samples import synthetic
from pymoe.native import libllama
from pymoe.system.files import sync, writing
from pymoe.system.folders import cache_folder
from pymoe.terminal import display

FORMAT = 1
GEOMETRY = dict(layers=4, embd=1024, ff=512, experts=64, used=4, heads=8, kv_heads=2, vocab=512)  # 250 MB
PROMPT, DECODE = 128, 64
KINDS = {gpu.INTEGRATED: "integrated", gpu.DISCRETE: "discrete", gpu.SOFTWARE: "software"}


@contextmanager
def trial_model() -> Iterator[Path]:
    """On the drive that downloads go to, if that can be written."""
    with ExitStack() as cleanup:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=cache_folder()))
        except OSError:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        path = Path(folder, "trial.gguf")
        with writing(path):
            synthetic.write(path, GEOMETRY)
            sync(path)  # or the first direct reads would wait for the writes
        yield path


def run_trials() -> list[trial.Trial]:
    trials = []
    with trial_model() as path, display.progress("checking each device", len(libllama.devices())) as advance:
        for device in libllama.devices():
            trials.append(trial.run(path, device, PROMPT, DECODE))
            advance(1)
    return trials


def anonymous(message: str) -> str:
    """For text that others wrote. A path may hold spaces, so all of a line between its slashes goes."""
    names = [platform.node()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for folder in (os.path.expanduser("~"), str(cache_folder().parent), tempfile.gettempdir()):
        message = re.sub(rf"{re.escape(folder)}\b", "/", message) if len(folder) > 1 else message
    message = re.sub(r"(?<!\w)([A-Za-z]:)?[/\\](.*[/\\])?\S*", "<path>", message)
    for name in filter(None, names):
        message = re.sub(rf"\b{re.escape(name)}\b", "<name>", message, flags=re.IGNORECASE if system.WINDOWS else 0)
    return message


def describe_system() -> dict[str, Any]:
    distribution, kernel = "", platform.release()
    with suppress(OSError):
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    if system.WINDOWS:
        distribution, kernel = f"Windows {platform.release()}", platform.version()
    return {
        "distribution": distribution,
        "kernel": ".".join(re.findall(r"\d+", kernel)[:3]),  # the rest is its builder's choice
        "architecture": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "python": platform.python_version(),
        "threads": libllama.default_threads(),
        "memory": libllama.call("host_memory"),
        "gpus": [asdict(each) | {"kind": KINDS.get(each.kind, "other")} for each in gpu.list_gpus()],
        "amdgpu": [asdict(card) for card in amd.read_driver(Path("/")).cards],
    }


def describe_machine() -> dict[str, Any]:
    """What `pymoe plan --machine` reads."""
    libllama.devices()
    return libllama.call("machine", None)


def describe(checks: Sequence[Check], trials: Sequence[trial.Trial], twins: Twins | None = None) -> dict[str, Any]:
    twins = twins or Twins()
    return {
        "format": FORMAT,
        "pymoe": version("pymoe-stream"),
        "system": describe_system(),
        "machine": describe_machine(),
        "checks": [{"name": each.name, "status": each.status, "detail": each.public or each.detail} for each in checks],
        "workload": {"geometry": GEOMETRY, "slots": trial.SLOTS, "prompt": PROMPT, "decode": DECODE},
        "trials": [asdict(replace(each, error=anonymous(each.error))) for each in trials],
        "cpu_twin": twins.compared,
        "cpu_twin_errors": {device: anonymous(error) for device, error in twins.errors.items()},
        "exact": all(each.exact for each in trials),
    }
