"""What stands between an NVIDIA card and the CUDA back end."""

import ctypes
from dataclasses import dataclass

from pymoe import programs, system
from pymoe.doctor import Check
from pymoe.native import backends, libllama

VENDOR = 0x10DE
LEAST_VERSION, LEAST_DRIVER, LEAST_CAPABILITY = 13000, 580, (7, 5)
CAPABILITY = (75, 76)  # CUdevice_attribute: major and minor
REINSTALL = 'run pip install --force-reinstall --find-links dist "pymoe-stream[cuda]", or rebuild from one checkout'


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, ...]


@dataclass(frozen=True)
class Driver:
    version: int  # of CUDA, as 13000
    cards: list[Card]
    error: str = ""


def read_driver() -> Driver | None:
    """From the driver's own library, which needs neither our back end nor NVIDIA's wheels."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(value), *arguments)
        return value.value

    def card(device: int) -> Card:
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        return Card(libllama.text_of(name.value), tuple(number("cuDeviceGetAttribute", a, device) for a in CAPABILITY))

    if status := cuda.cuInit(0):
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        return Driver(number("cuDriverGetVersion"), [], libllama.text_of(text.value) or f"error {status}")
    cards = [card(number("cuDeviceGet", index)) for index in range(number("cuDeviceGetCount"))]
    return Driver(number("cuDriverGetVersion"), cards)


def load_error() -> str:
    """ggml passes over a back end that it cannot load, in silence."""
    try:
        ctypes.CDLL(str(programs.path(backends.CUDA.files[0])))
    except OSError as error:
        return str(error)
    return ""


def lack(driver: Driver | None) -> tuple[str, str]:
    """The first thing that is missing, and its fix."""
    install_driver = f"install NVIDIA's own driver, {LEAST_DRIVER} or later"
    if not driver:
        return "there is no libcuda.so.1", install_driver
    if old := [card.name for card in driver.cards if card.capability < LEAST_CAPABILITY]:
        fix = "hide it with CUDA_VISIBLE_DEVICES" if len(old) < len(driver.cards) else ""
        return f"{', '.join(old)} is older than the RTX 20 series, so Vulkan is the way", fix
    if driver.version < LEAST_VERSION:
        return f"the driver has CUDA {driver.version // 1000}.{driver.version % 1000 // 10}, not 13", install_driver
    if driver.error:
        return f"the driver says: {driver.error}", "check nvidia-smi, and CUDA_VISIBLE_DEVICES"
    if not backends.CUDA.built:
        return f"this build lacks {backends.CUDA.title}, which is faster than Vulkan", backends.CUDA.rebuild
    if error := load_error():
        return f"the back end does not load: {error}", REINSTALL
    return "the back end is from another version of pymoe, or has no kernels for this card", REINSTALL


def check(has_card: bool) -> Check | None:
    """None on a machine without an NVIDIA card. `has_card` is whether the bus or Vulkan shows one."""
    if system.WINDOWS:
        return Check("CUDA", "ok", backends.CUDA.rebuild) if has_card else None
    driver = read_driver()
    if devices := libllama.cuda_devices():
        names = ", ".join(card.name for card in driver.cards) if driver else ""
        return Check("CUDA", "ok", f"{names} as {', '.join(devices)}, which is the default")
    if not has_card and not (driver and driver.cards):
        return None
    detail, fix = lack(driver)
    return Check("CUDA", "warn" if fix else "ok", detail, fix, public=detail.partition(": ")[0])
