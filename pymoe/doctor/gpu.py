"""Vulkan devices, their heaps and their order, and resizable BAR."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pymoe import system
from pymoe.doctor import Check, amd, check, cuda
from pymoe.native import backends, libllama
from pymoe.terminal.display import size

INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4  # VkPhysicalDeviceType
DEVICE_LOCAL, HOST_VISIBLE = 1, 2
VULKAN_1_2 = 1 << 22 | 2 << 12
PROPERTIES_2, DRIVER_PROPERTIES = 1000059001, 1000196000  # VkStructureType
MEMORY_PROPERTIES = np.dtype(
    [
        ("type_count", "u4"),
        ("types", [("flags", "u4"), ("heap", "u4")], 32),
        ("heap_count", "u4"),
        ("heaps", [("size", "u8"), ("flags", "u4"), ("padding", "u4")], 16),
    ]
)


@dataclass(frozen=True)
class Gpu:
    name: str
    kind: int
    heaps: list[int]
    device_local: int
    mappable: int  # the largest device-local heap that the host can write to
    vendor: int = 0
    device_id: int = 0
    driver: str = ""


def text_at(data: bytes, offset: int) -> str:
    return data[offset : offset + 256].split(b"\0")[0].decode(errors="replace")


def name_driver(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> str:
    driver = (ctypes.c_uint64 * 128)(DRIVER_PROPERTIES)
    vulkan.vkGetPhysicalDeviceProperties2(device, (ctypes.c_uint64 * 512)(PROPERTIES_2, ctypes.addressof(driver)))
    return f"{text_at(bytes(driver), 20)} {text_at(bytes(driver), 276)}"


def describe(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> Gpu:
    properties, memory = ctypes.create_string_buffer(4096), np.zeros(1, MEMORY_PROPERTIES)
    vulkan.vkGetPhysicalDeviceProperties(device, properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, ctypes.c_void_p(memory.ctypes.data))
    heaps = [int(heap["size"]) for heap in memory[0]["heaps"][: memory[0]["heap_count"]]]

    def largest(flags: int) -> int:
        types = memory[0]["types"][: memory[0]["type_count"]]
        return max((heaps[each["heap"]] for each in types if each["flags"] & flags == flags), default=0)

    version, _, vendor, device_id, kind = struct.unpack_from("5I", properties.raw)
    driver = name_driver(vulkan, device) if version >= VULKAN_1_2 else ""
    local, mappable = largest(DEVICE_LOCAL), largest(DEVICE_LOCAL | HOST_VISIBLE)
    return Gpu(text_at(properties.raw, 20), kind, heaps, local, mappable, vendor, device_id, driver)


def list_gpus() -> list[Gpu]:
    """From the loader itself: ggml does not tell heaps apart."""
    try:
        vulkan = ctypes.CDLL(system.VULKAN_LOADER)
    except OSError:
        return []
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(16), (ctypes.c_void_p * 16)()
    application = (ctypes.c_uint32 * 12)(*[0] * 11, VULKAN_1_2)
    create_info = (ctypes.c_uint64 * 8)(1, 0, 0, ctypes.addressof(application))
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return []
    try:
        found = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0
        return [describe(vulkan, ctypes.c_void_p(device)) for device in devices[: count.value * found]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def in_use(gpus: list[Gpu]) -> list[Gpu]:
    """In ggml's order."""
    chosen = os.environ.get("GGML_VK_VISIBLE_DEVICES")
    if chosen is None:
        return [gpu for gpu in gpus if gpu.kind in (INTEGRATED, DISCRETE)]
    return [gpus[index] for index in map(int, re.findall(r"\d+", chosen)) if index < len(gpus)]


def check_order(gpus: list[Gpu]) -> Iterator[Check]:
    """Upstream pins host memory for the first device alone, unless it can import it, which it never does on AMD."""
    used = in_use(gpus)
    if {gpu.kind for gpu in used} >= {INTEGRATED, DISCRETE} and any(gpu.vendor == amd.VENDOR for gpu in used):
        cards = [str(index) for index, gpu in enumerate(gpus) if gpu.kind == DISCRETE and gpu in used]
        yield check(
            "device order",
            used[0].kind == DISCRETE,
            f"host memory is pinned for the first device, {used[0].name}",
            f"set GGML_VK_VISIBLE_DEVICES={','.join(cards)}, so that copies to the discrete card need no staging",
        )


def check_gpus(gpus: list[Gpu], gtt_bytes: int | None, ram: int) -> Iterator[Check]:
    """`gtt_bytes` is for a caller that has no /sys to pass to `checks`."""
    real = [gpu for gpu in gpus if gpu.kind != SOFTWARE]
    found = (
        ", ".join(gpu.name for gpu in real)
        or ("only a software device" if gpus else "no device") + ", so models run on the CPU"
    )
    on_linux = "libvulkan1 and its driver (mesa-vulkan-drivers, or NVIDIA's) and join the render group"
    yield check(
        "Vulkan", bool(real), found, f"with a GPU, install {'its latest driver' if system.WINDOWS else on_linux}"
    )
    for gpu in gpus:
        yield Check("heaps", "ok", f"{gpu.name}: {', '.join(map(size, gpu.heaps))}")
        if gpu.kind == DISCRETE:
            yield check(
                "resizable BAR",
                gpu.mappable >= 0.9 * gpu.device_local,
                f"{gpu.name}: the host can write to {size(gpu.mappable)} of {size(gpu.device_local)}",
                "turn on Above 4G Decoding and Resizable BAR in the firmware, to spare each miss a staging copy",
            )
    if gtt_bytes is not None and any(gpu.kind == INTEGRATED for gpu in gpus):
        yield amd.check_gtt(amd.Driver(), gtt_bytes, ram, integrated=True)


def check_build(gpus: list[Gpu], root: Path) -> Check:
    """Of one without Vulkan, where nothing else about a GPU matters yet."""
    if names := [gpu.name for gpu in gpus if gpu.kind != SOFTWARE] or backends.gpus_on_the_bus(root):
        return Check("Vulkan", "warn", backends.cannot_use(names), backends.VULKAN.rebuild)
    return Check("Vulkan", "ok", "not in this build, and no GPU was found, so models run on the CPU")


def checks(root: Path = Path("/")) -> Iterator[Check]:
    """`root` holds /sys and /proc."""
    gpus, driver, meminfo = list_gpus(), amd.read_driver(root), amd.read_meminfo(root)
    on_the_bus = any(name.startswith("NVIDIA") for name in backends.gpus_on_the_bus(root))
    if found := cuda.check(on_the_bus or any(gpu.vendor == cuda.VENDOR for gpu in gpus)):
        yield found
    # Beside CUDA, only other makers' GPUs need Vulkan.
    if libllama.cuda_devices() and all(gpu.vendor == cuda.VENDOR or gpu.kind == SOFTWARE for gpu in gpus):
        if not driver.cards:
            return
        gpus = []
    if not backends.VULKAN.built:
        yield check_build(gpus, root)
        return
    yield from check_gpus(gpus, None, 0)
    yield from check_order(gpus)
    # llama.cpp computes on an integrated GPU only where there is no discrete one.
    computing = [gpu for gpu in in_use(gpus) if gpu.kind == DISCRETE] or in_use(gpus)
    gtts = {(amd.VENDOR, card.device_id): card.gtt for card in driver.cards}
    if first := next((gpu for gpu in computing if (gpu.vendor, gpu.device_id) in gtts), None):
        yield amd.check_gtt(driver, gtts[first.vendor, first.device_id], meminfo["MemTotal"], first.kind == INTEGRATED)
    yield from amd.checks(driver, meminfo, {gpu.device_id for gpu in gpus if gpu.vendor == amd.VENDOR})
