"""Makes a card's bus stand in for a narrower one. Only this build's CUDA library can do that."""

from collections.abc import Mapping

from pymoe.errors import InputError
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.workload import Workload
from pymoe.native import backends

MOST_DIVISOR = 16
NO_BUS = ("", "auto", "cpu", "none")


def variables(work: Workload) -> dict[str, str]:
    """Also for the whole bus, or the user's own variable would narrow it behind the report's back."""
    return {"PYMOE_BUS_DIVISOR": str(work.bus_divisor)}


def objection(work: Workload, contender: Contender) -> str | None:
    if (own := contender.device or work.device) == "CPU":
        return "it runs on the CPU, which has no bus to narrow"
    if contender.options["--rpc"]:
        return "its workers are other programs, which keep their whole bus"
    named = [own, contender.setting("device"), *contender.options.devices()]
    others = [name for name in named if name.lower() not in NO_BUS and not backends.is_cuda(name)]
    return f"it uses {others[0]}, and only CUDA's bus can be narrowed" if others else None


def require(work: Workload, chosen: Mapping[str, Contender]) -> None:
    if work.bus_divisor > 1 and (found := {name: why for name in chosen if (why := objection(work, chosen[name]))}):
        raise InputError("; ".join(f"{name} cannot run with --bus-divisor: {why}" for name, why in found.items()))
