"""The back ends that a build may leave out, and what to tell whoever needs one."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pymoe import programs, system
from pymoe.errors import InputError

GPU_VENDORS = {0x1002: "AMD", 0x10DE: "NVIDIA", 0x8086: "Intel"}  # a server's or a virtual machine's display is no GPU
DISPLAY_CLASS = 0x03


@dataclass(frozen=True)
class Backend:
    title: str
    option: str
    files: tuple[str, ...]
    extra: str = ""  # that installs it without a build

    @property
    def built(self) -> bool:
        return all(programs.path(name).exists() for name in self.files)

    @property
    def rebuild(self) -> str:
        if system.WINDOWS and self.extra:
            return "it is not shipped for Windows, where Vulkan drives the same card"
        wheel = f'install its wheel with pip install --find-links dist "pymoe-stream[{self.extra}]", or '
        install = wheel if self.extra else ""
        return f"{install}rebuild with pip install -C cmake.define.{self.option}=ON ."

    def require(self, asked_by: str) -> None:
        if not self.built:
            raise InputError(f"{asked_by} needs {self.title}, which this build lacks: {self.rebuild}")


VULKAN = Backend("the Vulkan back end", "PYMOE_VULKAN", (system.library_file("ggml-vulkan"),))
CUDA = Backend("the CUDA back end", "PYMOE_CUDA", (system.library_file("ggml-cuda"),), "cuda")
WORKERS = Backend("support for workers", "PYMOE_WORKERS", (system.library_file("ggml-rpc"), "pymoe-worker"))


def is_cuda(device: str) -> bool:
    return device.strip().lower().startswith("cuda")


def require_devices(names: Iterable[str | None]) -> None:
    """Each may be a list, with commas."""
    for name in (name.strip() for listed in names for name in (listed or "").split(",")):
        for prefix, backend in (("vulkan", VULKAN), ("cuda", CUDA), ("rpc", WORKERS)):
            if name.lower().startswith(prefix):
                backend.require(f"the device {name}")


def gpus_on_the_bus(root: Path = Path("/")) -> list[str]:
    """From /sys under `root`: where the build has no Vulkan, there may be no loader to ask."""
    found = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            kind, vendor, model = (int((device / name).read_text(), 16) for name in ("class", "vendor", "device"))
            if kind >> 16 == DISPLAY_CLASS and vendor in GPU_VENDORS:
                found.append(f"{GPU_VENDORS[vendor]} {vendor:04x}:{model:04x}")
    return found


def cannot_use(gpus: Iterable[str]) -> str:
    return f"this build lacks {VULKAN.title}, so it cannot use this machine's GPU ({', '.join(gpus)})"


def hints(cuda_devices: Callable[[], list[str]]) -> list[str]:
    """What keeps this machine's GPUs from their best back end. Listing the devices starts every driver, so it is done
    only if there is something to say."""
    gpus = gpus_on_the_bus()
    lines = [f"{cannot_use(gpus)}: {VULKAN.rebuild}"] if gpus and not VULKAN.built else []
    if any(gpu.startswith("NVIDIA") for gpu in gpus):
        lines.append("CUDA is not in use, and an NVIDIA card is faster with it: pymoe doctor says what is missing")
    return [] if lines and cuda_devices() else lines
