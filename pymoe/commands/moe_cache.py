import argparse
from pathlib import Path

from pymoe.api import stream
from pymoe.commands import Result, add_model, number
from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.traces import Trace
from pymoe.terminal import display

PREFETCH = ["none", "k", "2k", "oracle"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--slots", default="25%", help="a count, a share or a size")
    parser.add_argument("--per-layer", action="store_true", default=None)
    parser.add_argument("--policy")
    parser.add_argument("--io", help="reads in flight")
    parser.add_argument("--prefetch", choices=PREFETCH, default="none")
    parser.add_argument("--lookahead", type=int, choices=(1, 2), default=1)
    parser.add_argument("--compute-ms", type=number(0, 60000, float), default=0.0, help="simulated compute per token")
    parser.add_argument(
        "--attn-frac", type=number(0, 1, float), default=0.5, help="its share before the experts are needed"
    )
    parser.add_argument("--warm", type=number(0), default=64, help="last prompt tokens to warm the cache with")
    parser.add_argument("--tokens", type=number(0), default=0, help="decoded tokens to replay; default: all")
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
    stats = stream.Stats(**result["stats"])
    return Result(
        result,
        f"{result['tok_s']:.1f} tok/s over {result['tokens']} tokens, "
        f"{result['stall_ms_per_token']:.2f} ms of stall in each\n"
        f"{stats.hits} hits, {stats.prefetch_hits} prefetch hits, {stats.misses} misses, "
        f"{stats.prefetch_wasted} prefetches wasted, {display.size(stats.bytes_read)} read",
    )
