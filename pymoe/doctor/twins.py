"""The CPU's kernels against each CUDA card's, for every type that experts come in. Run it with a device."""

import sys
from dataclasses import dataclass, field
from typing import Any

from pymoe.doctor import isolated, trial
from pymoe.errors import Error
from pymoe.native import libllama, twin


@dataclass(frozen=True)
class Twins:
    compared: list[twin.Comparison] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by device


def run() -> Twins:
    found = Twins()
    for device in libllama.cuda_devices():
        try:
            found.compared.extend(isolated.ask(__name__, device, timeout_s=trial.TIMEOUT_S)["cpu_twin"])
        except Error as error:
            found.errors[device] = str(error)
    return found


def describe(found: Twins) -> list[str]:
    failures = (f"comparing the CPU's results with {device}'s FAILED: {why}" for device, why in found.errors.items())
    return [*twin.describe(found.compared), *failures]


def compare(device: str) -> dict[str, Any]:
    return libllama.call("compare_twin", libllama.find_device(device), failure=Error)


if __name__ == "__main__":
    isolated.answer(lambda: compare(sys.argv[1]))
