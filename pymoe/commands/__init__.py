"""One module per command, each with `add_arguments(parser)` and `run(args) -> Result`.

The help texts and each `DETAILS` are also the reference: after a change, run ci/checks/write_reference.py.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pymoe.native.limits import MOST_THREADS

MODEL_HELP = "a GGUF file (any shard), repo:quant on Hugging Face, or a name that pymoe list shows"
SLOTS_HELP = "how many experts to keep in memory: a count, a share (25%%), a size (24G) or auto"


@dataclass
class Result:
    data: dict[str, Any]
    text: str
    status: int = 0


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", required=True, help=MODEL_HELP)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="where to compute: CUDA0, Vulkan0, cpu, ...; default: a GPU if there is one")
    parser.add_argument(
        "-t",
        "--threads",
        type=number(1, MOST_THREADS),
        metavar="N",
        help="how many CPU threads compute; default: the physical cores",
    )


def number(low: float, high: float = 2**31 - 1, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not {'a whole' if kind is int else 'a'} number from {low} to {high}"
            )
        return value

    return parse
