import argparse
from pathlib import Path

from pymoe.api import stream
from pymoe.api.stats import Stats
from pymoe.commands import Result, add_model, number
from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.traces import Trace
from pymoe.terminal import display

PREFETCH = ["none", "k", "2k", "oracle"]

DETAILS = """
`moe-cache` reads from the model's file the experts that a trace names, through the cache that the server uses. The
compute is simulated. See docs/dev/lab.md#replaying-a-trace-with-real-reads.

If `ONEBIT_MOE_RAM` is set, the slots are those of a simulated card, over a real tier of that size. The card's bus takes
no time. `ONEBIT_MOE_CPU_SHARE` is then 1, unless you set it.

The JSON includes `tok_s`, `stall_ms_per_token`, which is the wait for experts, and `stats`. For the keys of `stats`,
see docs/reference/stats.md.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    add_model(parser)
    parser.add_argument("--trace", type=Path, required=True, help="the trace to replay")
    parser.add_argument("--slots", default="25%", help="how many experts to keep in memory: a count, a share or a size")
    parser.add_argument(
        "--per-layer", action="store_true", default=None, help="split the slots evenly between the layers"
    )
    parser.add_argument("--policy", help="an eviction policy that pymoe policy --help lists, other than opt")
    parser.add_argument("--io", help="how many reads may be in flight; default: 16")
    parser.add_argument(
        "--prefetch",
        choices=PREFETCH,
        default="none",
        help="what to read ahead: nothing, the trace's best k or 2k predictions, or the experts that will be used",
    )
    parser.add_argument("--lookahead", type=int, choices=(1, 2), default=1, help="how many layers ahead to read")
    parser.add_argument(
        "--compute-ms",
        type=number(0, 60000, float),
        default=0.0,
        help="the simulated compute for each token, in milliseconds",
    )
    parser.add_argument(
        "--attn-frac",
        type=number(0, 1, float),
        default=0.5,
        help="the share of that compute which comes before a layer needs its experts",
    )
    parser.add_argument(
        "--warm", type=number(0), default=64, metavar="N", help="how many of the last prompt tokens warm the cache"
    )
    parser.add_argument(
        "--tokens", type=number(0), default=0, metavar="N", help="how many decoded tokens to replay; default: all"
    )
    parser.add_argument("--no-pin", action="store_true", help="do not lock the slots in memory")


def run(args: argparse.Namespace) -> Result:
    settings = stream.from_environment(slots=args.slots, per_layer=args.per_layer, policy=args.policy, io=args.io)
    trace = Trace(args.trace)
    recorded = {row["predictor"] for row in trace.summary["predictors"]}
    if args.prefetch in ("k", "2k") and f"{('one', 'two')[args.lookahead - 1]} ahead, k" not in recorded:
        raise InputError(f"{args.trace} has no such predictions: record it with pymoe trace, or use --prefetch oracle")
    options = libllama.lib.pymoe_replay_options(
        PREFETCH.index(args.prefetch),
        args.lookahead,
        args.compute_ms,
        args.attn_frac,
        args.warm,
        args.tokens,
        not args.no_pin,
    )
    result = libllama.call(
        "replay", lookup.resolve(args.model), trace.handle, libllama.variable_list(settings.variables()), options
    )
    stats = Stats(**result["stats"])
    return Result(
        result,
        f"{result['tok_s']:.1f} tok/s over {result['tokens']} tokens, "
        f"{result['stall_ms_per_token']:.2f} ms of stall in each\n"
        f"{stats.hits} hits, {stats.prefetch_hits} prefetch hits, {stats.misses} misses, "
        f"{stats.prefetch_wasted} prefetches wasted, {display.size(stats.bytes_read)} read",
    )
