"""Vulkan devices, their heaps, resizable BAR and the GTT."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pymoe import native
from pymoe.display import size
from pymoe.doctor import Check, check

INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4  # VkPhysicalDeviceType
DEVICE_LOCAL, HOST_VISIBLE = 1, 2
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


def describe(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> Gpu:
    properties, memory = ctypes.create_string_buffer(4096), np.zeros(1, MEMORY_PROPERTIES)
    vulkan.vkGetPhysicalDeviceProperties(device, properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, ctypes.c_void_p(memory.ctypes.data))
    heaps = [int(heap["size"]) for heap in memory[0]["heaps"][: memory[0]["heap_count"]]]

    def largest(flags: int) -> int:
        types = memory[0]["types"][: memory[0]["type_count"]]
        return max((heaps[each["heap"]] for each in types if each["flags"] & flags == flags), default=0)

    name = properties.raw[20:276].split(b"\0")[0].decode(errors="replace")
    return Gpu(name, properties.raw[16], heaps, largest(DEVICE_LOCAL), largest(DEVICE_LOCAL | HOST_VISIBLE))


def list_gpus() -> list[Gpu]:
    """From the loader itself: ggml does not tell heaps apart."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(16), (ctypes.c_void_p * 16)()
    create_info = (ctypes.c_uint64 * 8)(1)  # its type, and nothing else
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return []
    try:
        found = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0
        return [describe(vulkan, ctypes.c_void_p(device)) for device in devices[: count.value * found]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def check_gpus(gpus: list[Gpu], gtt_bytes: int | None, ram: int) -> Iterator[Check]:
    real = [gpu for gpu in gpus if gpu.kind != SOFTWARE]
    found = (
        ", ".join(gpu.name for gpu in real)
        or ("only a software device" if gpus else "no device") + ", so models run on the CPU"
    )
    yield check(
        "Vulkan",
        bool(real),
        found,
        "with a GPU, install libvulkan1 and its driver (mesa-vulkan-drivers, or NVIDIA's) and join the render group",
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
        yield check(
            "GTT",
            gtt_bytes >= 0.75 * ram,
            f"the GPU may use {size(gtt_bytes)} of {size(ram)} of RAM",
            f"add ttm.pages_limit={int(0.9 * ram) // 4096} to the kernel's command line",
        )


def checks() -> Iterator[Check]:
    gtt = [int(path.read_text()) for path in Path("/sys/class/drm").glob("card*/device/mem_info_gtt_total")]
    return check_gpus(list_gpus(), max(gtt, default=None), native.call("host_memory")["total"])
