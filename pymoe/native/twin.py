"""What a comparison of the CPU's kernels with a card's found, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

Comparison = Mapping[str, Any]  # an entry of `cpu_twin`

MOST_TOKENS = 8  # in a batch whose experts the CPU can compute for a card


def verdict(each: Comparison) -> str:
    if not each["results"]:
        return "no kernel, so uploaded"
    if not each["tokens"]:
        return "different, so uploaded"
    return f"different in batches above {each['tokens']}, which upload" if each["differing"] else "the same bits"


def describe_device(device: str, compared: Sequence[Comparison]) -> str:
    """A type is named with its shape only where its shapes fared differently."""
    names: dict[str, list[str]] = {}
    for each in compared:
        alike = all(verdict(other) == verdict(each) for other in compared if other["type"] == each["type"])
        shape = "" if alike else f" {each['columns']}x{each['rows']}"
        names.setdefault(verdict(each), []).append(each["type"] + shape)
    outcomes = "; ".join(f"{outcome}: {', '.join(dict.fromkeys(types))}" for outcome, types in names.items())
    return f"compared {sum(each['results'] for each in compared):,} of the CPU's results with {device}'s; {outcomes}"


def describe(compared: Sequence[Comparison]) -> list[str]:
    """A line for each device."""
    devices = dict.fromkeys(each["device"] for each in compared)
    return [describe_device(device, [each for each in compared if each["device"] == device]) for device in devices]
