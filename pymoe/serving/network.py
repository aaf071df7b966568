"""What a server and a worker both need to know about their machine."""

import ipaddress
import math
from pathlib import Path

from pymoe.api.stream import Stream
from pymoe.planning import drives
from pymoe.planning.rates import SMALLEST_TO_MEASURE


def is_local(host: str) -> bool:
    try:
        return host == "localhost" or host.endswith(".sock") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def drive_variable(model: Path, settings: Stream) -> dict[str, str]:
    """The drive's rate, for splitting the layers. A power of two GB/s, so that a restart keeps the split."""
    if settings.pace or model.stat().st_size < SMALLEST_TO_MEASURE:
        return {}
    return {"PYMOE_DRIVE_RATE": str(1e9 * 2 ** round(math.log2(drives.measure(model)["bytes_per_s"] / 1e9)))}
